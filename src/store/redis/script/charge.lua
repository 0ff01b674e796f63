-- Reading ------------------------------------------------------------------------------------

local ALGORITHMS, set_up = {token_bucket, fixed_window, sliding_window, concurrency}, {false, false, false}

-- Most batches need neither of these.
local states, holds
local function set_up_the_rest()
  states = state_functions()
  holds = hold_functions(states)
end

for number = 1, #charges do
  -- In the order of `charge_fields` in batch.rs, which says what `time` and `amount` are for each action.
  local algorithm, tokens, span, phase, capacity, ceiling, cost, action, role, time, amount, hold, max_wait,
    lockout, calendar, ends_call = unpack(charges[number])
  set_up[algorithm] = set_up[algorithm] or ALGORITHMS[algorithm]()
  charges[number] = {
    algorithm = set_up[algorithm], tokens = tokens + 0.0, span = span + 0.0, phase = phase,
    capacity = capacity, ceiling = ceiling, cost = cost, action = action, role = role, time = time,
    amount = amount, hold = hold, max_wait = max_wait, lockout = lockout, ends_call = ends_call == 1,
    is_plain = hold + max_wait + lockout == 0 and algorithm ~= 4,
  }
  if calendar > 0 then
    charges[number].calendar, charges[number].kept_after_end = calendars[calendar], min(span / 2, WIDEST_OFFSETS)
  end
  if algorithm == 4 then charges[number].is_concurrency = true end
  if not states and (action > REFUND or not charges[number].is_plain) then set_up_the_rest() end
end

if routing_keys > 0 then table.remove(KEYS, 1) end
local keys, key_count = KEYS, #KEYS
local found = call('MGET', unpack(keys, 1, key_count < 4096 and key_count or 4096))
for key = 4097, key_count do -- `unpack` takes about 8,000 values at most.
  found[key] = call('MGET', keys[key])[1]
end

for key = 1, key_count do
  local value, at, used, carry = found[key], 0, 0, 0
  if value then
    local length = #value
    local has_state = length >= 33 and length % 13 == 7
    local form = length == 12 and SHORT or (length == 19 or length == 26 or has_state) and LONG
    if form then at, used, carry = unpack_usage(form, value) end
    if has_state then
      if not states then set_up_the_rest() end
      form = states.read(value, used)
      state_of[key] = form
    end
    -- A value that is not ours counts as an unused bucket, and is overwritten.
    if not form or at >= 2 ^ 52 or used >= 2 ^ 42 or carry >= 2 ^ 42 then
      found[key], state_of[key], at, used, carry = false, nil, 0, 0, 0
    end
  end
  at_of[key], used_of[key], carry_of[key] = at, used, carry
end

-- Charging -----------------------------------------------------------------------------------

-- A shadow override starts from the usage of the bucket that it would use if it were enforced.
-- A window (`tokens` is 0) takes the larger of the two counts. A token bucket copies the other
-- only while it is unused itself, and from then on refills at its own rate.
local function inherit(charge, inherited, at, used, carry)
  if charge.tokens == 0 then return at, max(used, inherited.used), max(carry, inherited.carry) end
  if used == 0 then return inherited.at, inherited.used, inherited.carry end
  return at, used, carry
end

-- The selected charge, and the fields of it that every step reads.
local charge, advance, action, role, ends_call, most_in_use, advances, has_hold, is_plain
-- A call takes from all its buckets or from none, so what it takes waits here for its last charge.
local waiting_keys, waiting_charges, waiting_records, waiting = {}, {}, {}, 0
-- `quota_fits` is nil while the call has no quota charge.
local denied, quota_fits = false, nil
local inherited, record
-- The charges of this call on token buckets that may have a grant, by key.
local may_spend_grant

for number = 1, #steps do
  local key = steps[number]
  if key < 0 then
    charge = charges[-key]
    advance, action, role, ends_call = charge.algorithm.advance, charge.action, charge.role, charge.ends_call
    -- A cost of 0 still needs one token.
    most_in_use = charge.capacity - (charge.cost > 0 and charge.cost or 1)
    advances = action ~= RESET and (action ~= RELEASE or charge.amount > 0)
    has_hold = charge.hold > 0
    is_plain = charge.is_plain
  elseif has_hold and not record then
    record = key
  elseif action == INHERIT then
    -- The bucket is only read, so its state is copied.
    local state = state_of[key] or {}
    state = {locked_until = 0, owes = state.owes, granted = state.granted or 0, unpack(state)}
    local at, used, carry = states.advance(charge, state, at_of[key], used_of[key], carry_of[key])
    inherited = {at = at, used = used, carry = carry, granted = state.granted}
  else
    local at, used, carry, in_use = at_of[key], used_of[key], carry_of[key], 0
    local state, leased = state_of[key], 0
    if not advances then
      -- Its limit may not be the bucket's, so the bucket keeps its time and its expiry.
      expiry_of[key] = expiry_of[key] or SAME_EXPIRY
    elseif state then
      at, used, carry, in_use, leased = states.advance(charge, state, at, used, carry)
      expiry_of[key] = charge
    else
      at, used, carry, in_use = advance(charge, at, used, carry)
      expiry_of[key] = charge
    end
    if inherited then
      at, used, carry = inherit(charge, inherited, at, used, carry)
      in_use = used
      if not charge.is_concurrency then
        state = states.state_at(key)
        if charge.tokens == 0 then state.granted = inherited.granted end
        at, used, carry, in_use = states.advance(charge, state, at, used, carry)
      end
      inherited = nil
    end
    if (state or action == GRANT) and advances and charge.tokens > 0 then
      may_spend_grant = may_spend_grant or {}
      may_spend_grant[key] = charge
    end
    local charge = charge
    if state and state.granted > 0 and action ~= LEASE and action ~= RELEASE then
      charge, in_use = states.with_grant(charge, state.granted), in_use - state.granted
    end
    local fits, takes = true, false
    if action == TAKE or action == OVERDRAW then
      fits = in_use <= most_in_use
      if not is_plain then
        fits = holds.is_open(charge, record) or holds.check(charge, key, fits, leased, at, used, carry)
      end
      takes = fits or action == OVERDRAW
    elseif action == REFUND then
      at, used, carry = charge.algorithm.refund(charge.cost, at, used - leased, carry)
      used = used + leased
    elseif action == RECORD then
      local excess = used + charge.cost - with_more(used, charge.cost, charge.ceiling)
      used = used + charge.cost - excess
      -- What a token bucket has no room for holds back its refill.
      if charge.tokens > 0 then
        local delay = divide(charge.span, min(excess, charge.capacity), 0, charge.tokens)
        at = min(at + delay, now + LONGEST_STEP_WAITED)
      end
    elseif action == GIVE_BACK then
      at, used, carry = states.give_back(charge, charge.cost, charge.time, leased, at, used, carry)
    elseif action == LEASE then
      fits = in_use <= charge.capacity - LEASE_SHARE * max(charge.cost, 1)
      if fits and charge.cost > 0 then
        local ends_at = now + charge.time
        if charge.tokens == 0 then ends_at = min(ends_at, holds.lapses_at(charge, at)) end
        states.lease(charge, states.state_at(key), charge.cost, ends_at)
        used = used + charge.cost
      end
    elseif action == RELEASE then
      if state and now < charge.time then used = used - states.release(state, charge.time, charge.cost, charge.amount) end
    elseif action == RESET then
      used, carry = state and states.reset(state) or 0, 0
    elseif action == GRANT or action == REVOKE then
      state = states.state_at(key)
      state.granted = action == GRANT and min(state.granted + charge.cost, 1e12) or max(state.granted - charge.cost, 0)
    elseif holds.is_open(charge, record) then
      at, used, carry = holds.settle(charge, key, record, leased, at, used, carry)
      expiry_of[record] = SAME_EXPIRY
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
        if earlier.action == OVERDRAW or admitted and earlier.is_plain then
          used_of[its_key] = with_more(used_of[its_key], earlier.cost, earlier.ceiling)
        elseif admitted then
          holds.take(earlier, its_key, waiting_records[n])
        end
      end
      if takes and (admitted or action == OVERDRAW) then
        if is_plain or action == OVERDRAW then
          used_of[key] = with_more(used_of[key], charge.cost, charge.ceiling)
        else
          holds.take(charge, key, record)
        end
      end
      if may_spend_grant then
        for its_key, its in pairs(may_spend_grant) do
          used_of[its_key] = states.spend_grant(its, state_of[its_key], used_of[its_key])
        end
      end
      waiting, denied, quota_fits, may_spend_grant = 0, false, nil, nil
    elseif takes then
      waiting = waiting + 1
      waiting_keys[waiting], waiting_charges[waiting], waiting_records[waiting] = key, charge, record
    end
    record = nil
  end
end

-- Writing ------------------------------------------------------------------------------------

-- Even an unchanged bucket is written, since an edited limit may need a longer expiry.
if writes then
  local unused, format, try = {}, string.format, redis.pcall
  for key = 1, key_count do
    local at, used, carry, expiry, state = at_of[key], used_of[key], carry_of[key], expiry_of[key], state_of[key]
    if state and #state == 0 and state.locked_until + state.granted == 0 and not state.owes then state = nil end
    if not expiry then
      -- The key was only read, so there is nothing to write.
    elseif used > 0 or carry > 0 or state and state.locked_until + state.granted > 0 then
      local value = state and states.write(state, at, used, carry)
        or pack_usage(used < 2 ^ 24 and carry < 2 ^ 16 and SHORT or LONG, at, used, carry)
      -- A Redis that is out of memory refuses only a script's first write, so either all are made
      -- or none is. What was read is still returned, since a denial needs no write.
      local refusal
      if expiry == SAME_EXPIRY then
        refusal = try('SET', keys[key], value, 'KEEPTTL').err
      else
        if state then
          expiry = states.expiry(expiry, state, at, used)
        elseif is_record[key] then
          expiry = now + expiry.hold
        else
          expiry = expiry.algorithm.full_at(expiry, at, used)
        end
        expiry = expiry / 1000 + 1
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
