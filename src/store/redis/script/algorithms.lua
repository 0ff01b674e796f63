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

-- Adds the cost, up to the ceiling, but never lowers the count. A window's count can be above the
-- ceiling after its limit is lowered: with 100 used and a new ceiling of 20, it stays at 100.
local function with_more(used, cost, ceiling)
  local after = used + cost
  return after < ceiling and after or used < ceiling and ceiling or used
end

-- Algorithms ---------------------------------------------------------------------------------
--
-- A bucket's usage is three numbers, `at, used, carry`, as in Rust's `Usage`. They are passed as
-- they are, because a table for each bucket would cost Redis a tenth more CPU. An algorithm has
-- these functions, each of which takes a charge and a usage:
--
--   advance     returns the usage as of now, and then the tokens in use;
--   refund      takes a cost in place of the charge, and returns the usage less that;
--   give_back   also takes a cost and when it lapses, and returns the usage without it;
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

  local function refund(cost, at, used, carry)
    if cost >= used then return at, 0, 0 end
    return at, used - cost, carry
  end

  local function give_back(charge, cost, lapses_at, at, used, carry)
    local time = max(now, at)
    local owed, part = divide(lapses_at - time, charge.tokens, 0, charge.span)
    if owed >= cost then return refund(cost, at, used, carry) end
    return time, max(used - owed - min(part, 1), 0), 0
  end

  local function full_at(charge, at, used)
    return at + used * charge.span / charge.tokens
  end

  return {advance = advance, refund = refund, give_back = give_back, full_at = full_at}
end

-- The start and end of the window that holds `time`. With `is_start`, those of a count that
-- began then, as in `Windows::begun_at`.
local function window(charge, time, is_start)
  local starts, start, finish = charge.calendar, 0, 0
  if starts then
    local n = 8
    while n > 0 and time < starts[n] do n = n - 1 end
    start = starts[n] or 0
    finish = starts[n + 1] or max(start, time) + charge.span
  else
    start = time - (time - charge.phase) % charge.span
    finish = start + charge.span
  end
  if not is_start then return start, finish end
  if time - start >= finish - time then return window(charge, finish) end
  return time, time + finish - start
end

-- For a window that starts after now, because the clock has stepped back: the time at which to
-- read it, and its usage. After a long step it is moved to the window that holds now.
local function after_step_back(charge, at, used, carry)
  if at <= now + LONGEST_STEP_WAITED then return at, at, used, carry end
  local start = window(charge, now)
  return now, start, max(min(used + carry, charge.capacity), used), 0
end

local function as_give_back(refund)
  return function(_, cost, _, at, used, carry) return refund(cost, at, used, carry) end
end

local function fixed_window()
  local function advance(charge, at, used)
    local time = now
    if at > now then time, at, used = after_step_back(charge, at, used, 0) end
    local start = window(charge, time)
    if start ~= at and (at == 0 or select(2, window(charge, at, true)) <= time) then at, used = start, 0 end
    return at, used, 0, used
  end

  local function refund(cost, at, used)
    return at, max(used - cost, 0), 0
  end

  local function full_at(charge, at)
    local _, finish = window(charge, at, true)
    return finish + (charge.kept_after_end or 0)
  end

  return {advance = advance, refund = refund, give_back = as_give_back(refund), full_at = full_at}
end

-- `carry` is the previous window's count.
local function sliding_window()
  local function advance(charge, at, used, carry)
    local time = now
    if at > now then time, at, used, carry = after_step_back(charge, at, used, carry) end
    local start, finish = window(charge, time)
    if start ~= at then
      local own, own_end = window(charge, at, true)
      if time < own_end then
        start, finish = own, own_end
      else
        at, used, carry = start, 0, own_end >= start and used or 0
      end
    end
    if carry == 0 then return at, used, 0, used end
    local overlap = finish - max(now, start)
    local whole, part = divide(overlap, min(carry, charge.capacity), 0, finish - start)
    return at, used, carry, used + whole + min(part, 1)
  end

  local function refund(cost, at, used, carry)
    local rest = max(cost - used, 0)
    return at, max(used - cost, 0), max(carry - rest, 0)
  end

  local function full_at(charge, at, used)
    local _, finish = window(charge, at, true)
    if used > 0 then _, finish = window(charge, finish) end
    return finish + (charge.kept_after_end or 0)
  end

  return {advance = advance, refund = refund, give_back = as_give_back(refund), full_at = full_at}
end

-- Only leased slots are ever in use.
local function concurrency()
  local function refund(_, at, used, carry) return at, used, carry end
  return {
    advance = function() return 0, 0, 0, 0 end, refund = refund, give_back = as_give_back(refund),
    full_at = function() return now end,
  }
end
