-- What a few buckets store besides their usage, as in state.rs: `locked_until`, `owes`, `granted`,
-- and their groups of leases as a list `ends_at, tokens, ends_at, tokens, ...`.
--
-- Redis defines every function anew on each run, so these are made only if a batch needs them.
local function state_functions()
  local EXACT_SLOTS, MOST_GROUPS, LONGEST_REFILL = 8, 24, 3653 * 86400000000
  -- A bucket's state follows its usage's long form, in 14 bytes and 13 for each group of leases.
  local STATE, GROUP = '>I7BI6', '>I7I6'

  local function state_at(key)
    state_of[key] = state_of[key] or {locked_until = 0, owes = false, granted = 0}
    return state_of[key]
  end

  local function leased_tokens(state)
    local tokens = 0
    for n = 2, #state, 2 do tokens = tokens + state[n] end
    return tokens
  end

  local function remove_group(state, n)
    table.remove(state, n)
    return table.remove(state, n)
  end

  -- Like an algorithm's `advance`, but it forgets no debt.
  local function advance_owing(charge, at, used, carry)
    local ceiling = charge.ceiling
    charge.ceiling = 2 ^ 53
    local start, count, previous, in_use = charge.algorithm.advance(charge, at, used, carry)
    charge.ceiling = ceiling
    if charge.tokens > 0 or start <= at then return start, count, previous, in_use end
    local before = max(used - max(floor((start - at) / charge.span + 0.5) - 1.0, 0) * charge.capacity, 0)
    return charge.algorithm.advance(charge, start, max(before - charge.capacity, 0), min(before, charge.capacity))
  end

  -- Returns what is in use once the grant has paid for all that is above the limit.
  local function spend_grant(charge, state, used)
    local spent = min(max(used - max(charge.capacity, leased_tokens(state)), 0), state.granted)
    state.granted = state.granted - spent
    return used - spent
  end

  -- A copy of the charge, under its limit as a grant raises that.
  local function with_grant(charge, granted)
    local raised = {}
    for field, value in pairs(charge) do raised[field] = value end
    raised.capacity = charge.capacity + granted
    raised.ceiling = raised.capacity * (charge.ceiling > charge.capacity and 2 or 1)
    raised.amount = min(charge.amount + granted, 4e12)
    return raised
  end

  -- Like an algorithm's `advance`, for a bucket that has a state. Leased tokens cannot come back.
  local function advance_state(charge, state, at, used, carry)
    if state.granted > 0 and charge.tokens == 0 and now >= select(2, window(charge, at, true)) then
      used = spend_grant(charge, state, used)
      state.granted = 0
    end
    local advance, present = state.owes and advance_owing or charge.algorithm.advance, now
    local leased, in_use = leased_tokens(state), nil
    for n = 1, charge.is_concurrency and 0 or #state, 2 do state[n] = min(state[n], now + LATEST_END) end
    while #state > 0 and not in_use do
      now = min(present, max(state[1] - 1, 0))
      if charge.tokens > 0 then
        at, used, carry = advance(charge, at, used - leased, carry)
        used, in_use = used + leased, used + leased
      else
        at, used, carry, in_use = advance(charge, at, used, carry)
        used, in_use = max(used, leased), in_use + max(leased - used, 0)
      end
      now = present
      if now >= state[1] then leased, in_use = leased - remove_group(state, 1), nil end
    end
    if not in_use then at, used, carry, in_use = advance(charge, at, used, carry) end
    state.owes = state.owes and used > charge.capacity
    if state.locked_until <= now then state.locked_until = 0 end
    return at, used, carry, in_use, leased
  end

  local function lease(charge, state, tokens, ends_at)
    local last = #state - 1
    for n = 1, last, 2 do
      if ends_at <= state[n] then
        state[n + 1] = state[n + 1] + tokens
        return
      end
    end
    local count, eighth = #state / 2, floor(charge.span / 8)
    local is_extended = count >= 2
    if charge.is_concurrency then
      is_extended = count >= MOST_GROUPS
        or count >= EXACT_SLOTS and state[last] - state[last] % eighth == ends_at - ends_at % eighth
    end
    if is_extended then
      state[last], state[last + 1] = ends_at, state[last + 1] + tokens
    else
      state[last + 2] = ends_at
      state[last + 3] = tokens
    end
  end

  -- Returns the number of tokens that it frees.
  local function release(state, ends_at, unused, spent)
    for n = 1, #state, 2 do
      if ends_at <= state[n] then
        local tokens = state[n + 1]
        state[n + 1] = tokens - unused - spent
        if state[n + 1] <= 0 then remove_group(state, n) end
        return min(unused, tokens)
      end
    end
    return 0
  end

  -- Returns the tokens that stay in use.
  local function reset(state)
    while #state > 0 and now >= state[1] do remove_group(state, 1) end
    state.locked_until, state.owes = 0, false
    return leased_tokens(state)
  end

  local function take_on_credit(charge, key, used, cost)
    used = with_more(used, cost, charge.amount)
    if used > charge.capacity or state_of[key] then state_at(key).owes = used > charge.capacity end
    return used
  end

  -- Returns the usage less those of `cost` tokens that have not come back on their own.
  local function give_back(charge, cost, lapses_at, leased, at, used, carry)
    if max(now, at) >= lapses_at then return at, used, carry end
    at, used, carry = charge.algorithm.give_back(charge, cost, lapses_at, at, used - leased, carry)
    return at, used + leased, carry
  end

  -- Returns nothing if the value is not ours.
  local function read_state(value, used)
    local locked_until, owes, granted = unpack_usage(STATE, value, 20)
    local state = {locked_until = locked_until, owes = owes > 0, granted = granted}
    for n = 1, (#value - 33) / 13 do
      local ends_at, tokens = unpack_usage(GROUP, value, 21 + 13 * n)
      if ends_at >= 2 ^ 52 then return nil end
      state[2 * n - 1] = ends_at
      state[2 * n] = tokens
    end
    return locked_until < 2 ^ 52 and granted <= 1e12 and leased_tokens(state) <= used and state
  end

  -- The stored form of a bucket that has a state.
  local function with_state(state, at, used, carry)
    local value = pack_usage(LONG, at, used, carry)
      .. pack_usage(STATE, state.locked_until, state.owes and 1 or 0, state.granted)
    for n = 1, #state, 2 do value = value .. pack_usage(GROUP, state[n], state[n + 1]) end
    return value
  end

  -- When such a bucket's key can expire.
  local function expiry_with_state(latest, state, at, used)
    local leased_until = state[#state - 1] or 0
    if latest.is_concurrency then return leased_until + min(latest.span, 60000000) end
    -- Leased tokens may start to refill as late as their lease's end.
    local full_at = latest.algorithm.full_at(latest, latest.tokens > 0 and max(at, leased_until) or at, used)
    if state.owes and latest.tokens == 0 then
      -- `span` is the mean length of a window, and some are longer.
      full_at = full_at + used / latest.capacity * latest.span * 31 / 30
    end
    if state.granted > 0 and latest.tokens > 0 then full_at = full_at + LONGEST_REFILL end
    return max(full_at, leased_until, state.locked_until)
  end

  return {
    state_at = state_at, advance = advance_state, lease = lease, release = release, reset = reset,
    take_on_credit = take_on_credit, give_back = give_back, read = read_state, write = with_state,
    expiry = expiry_with_state, with_grant = with_grant, spend_grant = spend_grant,
  }
end
