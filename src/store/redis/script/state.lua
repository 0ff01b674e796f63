-- What a few buckets store besides their usage, as in state.rs: `locked_until`, `owes`, and their
-- groups of leases as a list `ends_at, tokens, ends_at, tokens, ...`.

local EXACT_SLOTS, MOST_GROUPS = 8, 24

-- By the number of the bucket's key.
local state_of = {}

local function state_at(key)
  state_of[key] = state_of[key] or {locked_until = 0, owes = false}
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
  local mean = charge.months > 0 and charge.months * 2629746000000 or charge.span
  local before = max(used - (floor((start - at) / mean + 0.5) - 1.0) * charge.capacity, 0)
  return charge.algorithm.advance(charge, start, max(before - charge.capacity, 0), min(before, charge.capacity))
end

-- Like an algorithm's `advance`, for a bucket that has a state. Leased tokens cannot come back.
local function advance_state(charge, state, at, used, carry)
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

-- Adds the cost, up to the ceiling, but never lowers the count. A window's count can be above the
-- ceiling after its limit is lowered: with 100 used and a new ceiling of 20, it stays at 100.
local function with_more(used, cost, ceiling)
  local after = used + cost
  return after < ceiling and after or used < ceiling and ceiling or used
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
