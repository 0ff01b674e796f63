-- Applies a batch of calls, in order, and stores the buckets that they touched.
--
-- KEYS     The batch's distinct buckets. Where there may be a proxy, a routing key comes before
--          them, which is not read (see sharding.rs).
-- ARGV[1]  MessagePack values, written by batch.rs:
--            the time, or 0 for Redis's own;
--            whether to store anything;
--            how many routing keys there are: 0 or 1;
--            the distinct charges, without their buckets (see `charge_fields` in batch.rs);
--            the steps. A negative step -n selects the nth charge, and a positive step n applies
--            the selected charge to the nth bucket. So {-1, 1, 2} charges two buckets alike.
-- Returns  MessagePack values: the time; each bucket's value as it was found, or false; and, if
--          Redis refused to store the batch, its error. Rust replays the batch on those values to
--          get each caller's answer.
--
-- The arithmetic repeats that of src/engine/bucket/, under the same names. Numbers are exact up to 2^53.
-- Rust keeps what it sends below that, and `divide` handles the products that are not. A failed
-- script is not rolled back, so nothing is written until all is computed.
--
-- Redis runs Lua 5.1, and Dragonfly 5.4, where whole numbers are integers whose product wraps at
-- 2^63. Adding 0.0 to a factor makes it a float in both.

local TAKE, OVERDRAW, REFUND, GIVE_BACK, INHERIT, RECORD, LEASE, RELEASE = 0, 1, 2, 3, 4, 5, 6, 7
local ENFORCE, QUOTA = 0, 1
local MAX_COST = 4e12
local DAY = 86400000000
local LONGEST_STEP_WAITED, LATEST_END, LEASE_SHARE = 60000000, 120000000, 4

local floor, min, max, call = math.floor, math.min, math.max, redis.call
local unpack = table.unpack or unpack
local now, writes, routing_keys, charges, steps = cmsgpack.unpack(ARGV[1])
if now == 0 then
  local time = call('TIME')
  now = time[1] * 1000000 + time[2]
end

-- The quotient and remainder of (a * b + c) / d, for b below 2^42, and c and d below 2^45.
local function divide(a, b, c, d)
  local sum = (a + 0.0) * b + c
  if sum < 2 ^ 52 then
    local rest = sum % d
    return (sum - rest) / d, rest
  end
  -- Long multiplication, six bits of b at a time, keeps every step exact.
  local small = a % d
  local quotient, rest = 0, 0
  for shift = 36, 0, -6 do
    sum = rest * 64 + small * (floor(b / 2 ^ shift) % 64) + (shift == 0 and c or 0)
    rest = sum % d
    quotient = quotient * 64 + (sum - rest) / d
  end
  return (a - small) / d * b + quotient, rest
end

-- Algorithms ---------------------------------------------------------------------------------
--
-- A bucket's usage is three numbers, `at, used, carry`, as in Rust's `Usage`. They are passed as
-- they are, because a table for each bucket would cost Redis a tenth more CPU. An algorithm has
-- these functions, each of which takes a charge and a usage:
--
--   advance     returns the usage as of now, and then the tokens in use;
--   refund      returns the usage less the charge's cost;
--   give_back   returns the usage without a charge that has not yet lapsed;
--   full_at     returns the time at which the bucket's key can expire.
--
-- Redis defines every function anew on each run, so an algorithm is set up only if it is used.

-- `charge.tokens` come back in every `charge.span` microseconds.
local function token_bucket()
  local function advance(charge, at, used, carry)
    if used == 0 then return now, 0, 0, 0 end
    local time = now
    if at > now then
      if at > now + LONGEST_STEP_WAITED then at = now end
      time = at
    end
    local tokens, span = charge.tokens, charge.span
    if used > charge.ceiling then used = charge.ceiling end
    if carry > 0 and (carry >= tokens or carry >= span) then carry = 0 end
    local progress = (time - at) * tokens + carry
    if progress >= span then
      local returned
      returned, progress = divide(time - at, tokens, carry, span)
      if returned >= used then return time, 0, 0, 0 end
      used = used - returned
    end
    carry = progress % tokens
    return time - (progress - carry) / tokens, used, carry, used
  end

  local function refund(charge, at, used, carry)
    if charge.cost >= used then return at, 0, 0 end
    return at, used - charge.cost, carry
  end

  local function give_back(charge, at, used, carry)
    local time = max(now, at)
    local owed, part = divide(charge.time - time, charge.tokens, 0, charge.span)
    if owed >= charge.cost then return refund(charge, at, used, carry) end
    return time, max(used - owed - min(part, 1), 0), 0
  end

  local function full_at(charge, at, used)
    return at + used * charge.span / charge.tokens
  end

  return {advance = advance, refund = refund, give_back = give_back, full_at = full_at}
end

-- The start and end of the window that holds `time`. It lasts `charge.months` calendar months or,
-- if that is 0, `charge.span` microseconds.
local function window(charge, time)
  local months = charge.months
  if months == 0 then
    local start = time - time % charge.span
    return start, start + charge.span
  end
  -- Months count from January 1970. Years start in March here, which puts the leap day last.
  local function start_of(month)
    local year = 1969 + floor((month + 10) / 12)
    local leap_days = floor(year / 4) - floor(year / 100) + floor(year / 400)
    return (year * 365 + leap_days + floor((153 * ((month + 10) % 12) + 2) / 5) - 719468) * DAY
  end
  local month = floor(time / (30.436875 * DAY)) + 1
  while start_of(month) > time do
    month = month - 1
  end
  month = month - month % months
  return start_of(month), start_of(month + months)
end

-- For a window that starts after now, because the clock has stepped back: the time at which to
-- read it, and its usage. After a long step it is moved to the window that holds now.
local function after_step_back(charge, at, used, carry)
  if at <= now + LONGEST_STEP_WAITED then return at, at, used, carry end
  local start = window(charge, now)
  return now, start, max(min(used + carry, charge.capacity), used), 0
end

local function fixed_window()
  local function advance(charge, at, used)
    local time = now
    if at > now then time, at, used = after_step_back(charge, at, used, 0) end
    local start = window(charge, time)
    if start ~= at then used = 0 end
    return start, used, 0, used
  end

  local function refund(charge, at, used)
    return at, max(used - charge.cost, 0), 0
  end

  local function full_at(charge, at)
    local _, finish = window(charge, at)
    return finish
  end

  return {advance = advance, refund = refund, give_back = refund, full_at = full_at}
end

-- `carry` is the previous window's count.
local function sliding_window()
  local function advance(charge, at, used, carry)
    local time = now
    if at > now then time, at, used, carry = after_step_back(charge, at, used, carry) end
    local start, finish = window(charge, time)
    if start ~= at then
      local follows = used > 0 and select(2, window(charge, at)) == start
      used, carry = 0, follows and used or 0
    end
    if carry == 0 then return start, used, 0, used end
    local overlap = finish - max(now, start)
    local whole, part = divide(overlap, min(carry, charge.capacity), 0, finish - start)
    return start, used, carry, used + whole + min(part, 1)
  end

  local function refund(charge, at, used, carry)
    local rest = max(charge.cost - used, 0)
    return at, max(used - charge.cost, 0), max(carry - rest, 0)
  end

  local function full_at(charge, at, used)
    local _, finish = window(charge, at)
    if used > 0 then _, finish = window(charge, finish) end
    return finish
  end

  return {advance = advance, refund = refund, give_back = refund, full_at = full_at}
end

-- Leases -------------------------------------------------------------------------------------
--
-- A bucket's leases are two groups, `{ends_at, tokens, ends_at, tokens}`, as in Rust's `Bucket`.

-- By the number of the bucket's key. Few buckets have any.
local leases_of = {}

-- Like an algorithm's `advance`, while the leased tokens cannot come back.
local function advance_leased(charge, leases, at, used, carry)
  local advance, present, in_use = charge.algorithm.advance, now, 0
  while leases[2] + leases[4] > 0 do
    local leased = leases[2] + leases[4]
    leases[1], leases[3] = min(leases[1], now + LATEST_END), min(leases[3], now + LATEST_END)
    now = min(present, max(leases[1] - 1, 0))
    if charge.tokens > 0 then
      at, used, carry = advance(charge, at, used - leased, carry)
      used, in_use = used + leased, used + leased
    else
      at, used, carry, in_use = advance(charge, at, used, carry)
      used, in_use = max(used, leased), in_use + max(leased - used, 0)
    end
    now = present
    if now < leases[1] then return at, used, carry, in_use end
    leases[1], leases[2], leases[3], leases[4] = leases[3], leases[4], 0, 0
  end
  return advance(charge, at, used, carry)
end

local function lease(charge, key, at)
  local ends_at, leases = now + charge.time, leases_of[key]
  if charge.tokens == 0 then ends_at = min(ends_at, (select(2, window(charge, at)))) end
  if not leases or leases[2] + leases[4] == 0 then
    leases_of[key] = {ends_at, charge.cost, 0, 0}
  elseif ends_at <= leases[1] then
    leases[2] = leases[2] + charge.cost
  else
    leases[3], leases[4] = max(leases[3], ends_at), leases[4] + charge.cost
  end
end

-- Returns the number of tokens that it frees.
local function release(charge, leases)
  if not leases or now >= charge.time then return 0 end
  local group = charge.time <= leases[1] and 2 or charge.time <= leases[3] and 4
  if not group then return 0 end
  local freed = min(charge.cost, leases[group])
  leases[group] = max(leases[group] - charge.cost - charge.spent, 0)
  return freed
end

-- Reading ------------------------------------------------------------------------------------

local ALGORITHMS, set_up = {token_bucket, fixed_window, sliding_window}, {false, false, false}

for number = 1, #charges do
  -- In the order of `charge_fields` in batch.rs. `time` is when a give-back lapses, how long a lease
  -- is wanted, or when the lease that is released ends.
  local algorithm, tokens, span, months, capacity, ceiling, cost, action, role, time, spent, ends_call
    = unpack(charges[number])
  set_up[algorithm] = set_up[algorithm] or ALGORITHMS[algorithm]()
  charges[number] = {
    algorithm = set_up[algorithm], tokens = tokens + 0.0, span = span + 0.0, months = months,
    capacity = capacity, ceiling = ceiling, cost = cost, action = action, role = role,
    time = time, spent = spent, ends_call = ends_call == 1,
  }
end

if routing_keys > 0 then table.remove(KEYS, 1) end
local keys, key_count = KEYS, #KEYS
local found = call('MGET', unpack(keys, 1, key_count < 4096 and key_count or 4096))
for key = 4097, key_count do -- `unpack` takes about 8,000 values at most.
  found[key] = call('MGET', keys[key])[1]
end

-- The forms in which a usage is stored. Twelve bytes fit Redis's smallest allocation for a string,
-- and hold nearly every bucket. A value of 26 bytes, from version 0.1, starts with the long form.
-- A bucket's leases follow the long form, which makes 45 bytes.
local SHORT, LONG, LEASES = '>I7I3I2', '>I7I6I6', '>I7I6I7I6'
local pack_usage, unpack_usage = struct.pack, struct.unpack

-- Each bucket's usage, by the number of its key.
local at_of, used_of, carry_of = {0}, {0}, {0}
for key = 1, key_count do
  local value, at, used, carry = found[key], 0, 0, 0
  if value then
    local form = #value == 12 and SHORT or (#value == 19 or #value == 26 or #value == 45) and LONG
    if form then at, used, carry = unpack_usage(form, value) end
    if #value == 45 then
      local leases = {unpack_usage(LEASES, value, 20)}
      form = max(leases[1], leases[3]) < 2 ^ 52 and leases[2] + leases[4] <= used
      leases_of[key] = leases
    end
    -- A value that is not ours counts as an unused bucket, and is overwritten.
    if not form or at >= 2 ^ 52 or used >= 2 ^ 42 or carry >= 2 ^ 42 then
      found[key], leases_of[key], at, used, carry = false, nil, 0, 0, 0
    end
  end
  at_of[key], used_of[key], carry_of[key] = at, used, carry
end

-- Charging -----------------------------------------------------------------------------------

-- Adds the cost, up to the ceiling, but never lowers the count. A window's count can be above the
-- ceiling after its limit is lowered: with 100 used and a new ceiling of 20, it stays at 100.
local function take(charge, used)
  local ceiling, after = charge.ceiling, used + charge.cost
  return after < ceiling and after or used < ceiling and ceiling or used
end

-- A shadow override starts from the usage of the bucket that it would use if it were enforced.
-- A window (`tokens` is 0) takes the larger of the two counts. A token bucket copies the other
-- only while it is unused itself, and from then on refills at its own rate.
local function inherit(charge, inherited, at, used, carry)
  if charge.tokens == 0 then return at, max(used, inherited.used), max(carry, inherited.carry) end
  if used == 0 then return inherited.at, inherited.used, inherited.carry end
  return at, used, carry
end

-- The selected charge, and the fields of it that every step reads.
local charge, advance, action, role, ends_call, most_in_use, only_returns
-- The latest charge on each bucket, whose limit says when it expires.
local charge_of, SAME_EXPIRY = {false}, true
-- A call takes from all its buckets or from none, so what it takes waits here for its last charge.
local waiting_keys, waiting_charges, waiting = {}, {}, 0
-- `quota_fits` is nil while the call has no quota charge.
local denied, quota_fits = false, nil
local inherited

for number = 1, #steps do
  local key = steps[number]
  if key < 0 then
    charge = charges[-key]
    advance, action, role, ends_call = charge.algorithm.advance, charge.action, charge.role, charge.ends_call
    -- A cost of 0 still needs one token.
    most_in_use = charge.capacity - (charge.cost > 0 and charge.cost or 1)
    only_returns = action == RELEASE and charge.spent == 0
  elseif action == INHERIT then
    -- The bucket is only read, so its leases are copied.
    local leases = {unpack(leases_of[key] or {0, 0, 0, 0})}
    local at, used, carry = advance_leased(charge, leases, at_of[key], used_of[key], carry_of[key])
    inherited = {at = at, used = used, carry = carry}
  else
    local at, used, carry, in_use = at_of[key], used_of[key], carry_of[key], 0
    local leases, leased = leases_of[key], 0
    if only_returns then
      -- Its limit may be out of date, so the bucket keeps its time and its expiry.
      charge_of[key] = charge_of[key] or SAME_EXPIRY
    elseif leases then
      at, used, carry, in_use = advance_leased(charge, leases, at, used, carry)
      leased = leases[2] + leases[4]
      -- A reset does not know the bucket's limit, and leaves its leased tokens in use.
      local is_reset = action == REFUND and charge.cost >= MAX_COST
      charge_of[key] = is_reset and (charge_of[key] or SAME_EXPIRY) or charge
    else
      at, used, carry, in_use = advance(charge, at, used, carry)
      charge_of[key] = charge
    end
    if inherited then
      at, used, carry, in_use = advance(charge, inherit(charge, inherited, at, used, carry))
      inherited = nil
    end
    local fits, takes = true, false
    if action == TAKE or action == OVERDRAW then
      fits = in_use <= most_in_use
      takes = fits or action == OVERDRAW
    elseif action == REFUND then
      at, used, carry = charge.algorithm.refund(charge, at, used - leased, carry)
      used = used + leased
    elseif action == RECORD then
      local excess = used + charge.cost - take(charge, used)
      used = used + charge.cost - excess
      -- What a token bucket has no room for holds back its refill.
      if charge.tokens > 0 then
        local delay = divide(charge.span, min(excess, charge.capacity), 0, charge.tokens)
        at = min(at + delay, now + LONGEST_STEP_WAITED)
      end
    elseif action == GIVE_BACK and max(now, at) < charge.time then
      at, used, carry = charge.algorithm.give_back(charge, at, used - leased, carry)
      used = used + leased
    elseif action == LEASE then
      fits = in_use <= charge.capacity - LEASE_SHARE * max(charge.cost, 1)
      if fits and charge.cost > 0 then
        lease(charge, key, at)
        used = used + charge.cost
      end
    elseif action == RELEASE then
      used = used - release(charge, leases)
    end
    at_of[key], used_of[key], carry_of[key] = at, used, carry

    if role == QUOTA then
      quota_fits = quota_fits or fits
    elseif not fits and role == ENFORCE then
      denied = true
    end

    if ends_call then
      local admitted = not denied and quota_fits ~= false
      for n = 1, waiting do
        local earlier, its_key = waiting_charges[n], waiting_keys[n]
        if admitted or earlier.action == OVERDRAW then
          used_of[its_key] = take(earlier, used_of[its_key])
        end
      end
      if takes and (admitted or action == OVERDRAW) then
        used_of[key] = take(charge, used_of[key])
      end
      waiting, denied, quota_fits = 0, false, nil
    elseif takes then
      waiting = waiting + 1
      waiting_keys[waiting], waiting_charges[waiting] = key, charge
    end
  end
end

-- Writing ------------------------------------------------------------------------------------

-- Even an unchanged bucket is written, since an edited limit may need a longer expiry.
if writes then
  local unused, format, try = {}, string.format, redis.pcall
  for key = 1, key_count do
    local at, used, carry, latest = at_of[key], used_of[key], carry_of[key], charge_of[key]
    if not latest then
      -- The bucket was only read, for another to inherit its usage, so there is nothing to write.
    elseif used > 0 or carry > 0 then
      local value, leases = nil, leases_of[key]
      if leases and leases[2] + leases[4] > 0 then
        value = pack_usage(LONG, at, used, carry) .. pack_usage(LEASES, unpack(leases, 1, 4))
        -- Leased tokens may start to refill as late as their lease's end.
        if latest ~= SAME_EXPIRY and latest.tokens > 0 then at = max(at, leases[1], leases[3]) end
      else
        value = pack_usage(used < 2 ^ 24 and carry < 2 ^ 16 and SHORT or LONG, at, used, carry)
      end
      -- A Redis that is out of memory refuses only a script's first write, so either all are made
      -- or none is. What was read is still returned, since a denial needs no write.
      local refusal
      if latest == SAME_EXPIRY then
        refusal = try('SET', keys[key], value, 'KEEPTTL').err
      else
        local expiry = latest.algorithm.full_at(latest, at, used) / 1000 + 1
        refusal = try('SET', keys[key], value, 'PXAT', format('%d', expiry - expiry % 1)).err
      end
      if refusal then return cmsgpack.pack(now, found, refusal) end
    elseif found[key] then
      unused[#unused + 1] = keys[key]
    end
  end
  -- Deletes come last. A Redis that is out of memory allows a DEL, and once a script has written
  -- anything it allows every SET too, so deleting first would let the batch exceed `maxmemory`.
  for number = 1, #unused do
    call('DEL', unused[number])
  end
end

return cmsgpack.pack(now, found)
