-- Holds, waiting and lockouts, as in settle.rs and hold.rs. `record` is the number of a hold's key.
local function hold_functions(states)
  local state_at, lease, release = states.state_at, states.lease, states.release
  local take_on_credit, give_back = states.take_on_credit, states.give_back

  local function is_open(charge, record)
    return record and carry_of[record] > 0 and (not charge.is_concurrency or now < at_of[record])
  end

  -- Whether a charge fits, given whether there is room for it now. It may start a lockout.
  local function check(charge, key, has_room, leased, at, used, carry)
    local fits, needs = has_room, max(charge.cost, 1)
    if not fits and charge.max_wait > 0 and leased + needs <= charge.capacity then
      local span = now + charge.max_wait - at
      fits = span >= 0 and divide(span, charge.tokens, carry, charge.span) >= used + needs - charge.capacity
    end
    if charge.lockout > 0 and (not fits or state_of[key]) then
      local state, latest = state_at(key), now + 1000 * charge.lockout
      if state.locked_until > 0 then
        state.locked_until = min(state.locked_until, latest)
      elseif not fits and needs <= charge.capacity and charge.cost > 0 then
        state.locked_until = latest
      end
      fits = fits and state.locked_until == 0
    end
    return fits
  end

  -- When the tokens that are in use will have come back on their own.
  local function lapses_at(charge, at, used)
    if charge.tokens == 0 then return (select(2, window(charge, at, true))) end
    local whole, part = divide(charge.span, used, 0, charge.tokens)
    return at + whole + min(part, 1) - 1
  end

  -- Takes the cost of an admitted charge that is not plain.
  local function take(charge, key, record)
    if record then expiry_of[record], is_record[record] = charge, true end
    local is_renewed, used, at = is_open(charge, record), used_of[key], at_of[key]
    if charge.is_concurrency then
      at = now + charge.span
      if is_renewed then used = used - release(state_at(key), at_of[record], 1, 0) end
      if charge.cost > 0 then
        lease(charge, state_at(key), 1, at)
        used = used + 1
      end
    elseif is_renewed then
      return
    else
      used = charge.max_wait > 0 and take_on_credit(charge, key, used, charge.cost)
        or with_more(used, charge.cost, charge.ceiling)
    end
    used_of[key] = used
    if record then at_of[record], used_of[record], carry_of[record] = at, charge.cost, used + 1 end
  end

  -- Ends an open hold, and returns its bucket's usage.
  local function settle(charge, key, record, leased, at, used, carry)
    local estimate, its_at, its_used = used_of[record], at_of[record], carry_of[record] - 1
    local cost = charge.action == SETTLE and charge.cost or charge.action == CANCEL and 0 or estimate
    at_of[record], used_of[record], carry_of[record] = 0, 0, 0
    if charge.is_concurrency then return at, used - release(state_at(key), its_at, 1, 0), carry end
    if cost > estimate then return at, take_on_credit(charge, key, used, cost - estimate), carry end
    if cost == estimate then return at, used, carry end
    return give_back(charge, estimate - cost, lapses_at(charge, its_at, min(its_used, charge.amount)), leased, at, used, carry)
  end

  return {is_open = is_open, check = check, lapses_at = lapses_at, take = take, settle = settle}
end
