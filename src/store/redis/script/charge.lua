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
