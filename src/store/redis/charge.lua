-- Settles a batch of calls, in order, and stores the buckets that they touched.
--
-- KEYS     The batch's distinct buckets.
-- ARGV[1]  MessagePack values, written by batch.rs:
--            the time, or 0 for Redis's own;
--            whether to store anything;
--            the distinct kinds of charge, each an array (see `prepare`);
--            the calls, flat: a count, then that many pairs of key number and kind number.
-- Returns  MessagePack values: the time, and the three fields of each bucket as it was found.
--          Rust replays the batch on those to get each caller's answer.
--
-- The arithmetic mirrors src/bucket/. Numbers are exact up to 2^53; Rust keeps what it sends
-- below that, and `divide` handles the products that are not. A failed script is not rolled
-- back, so nothing is written until all is computed.

local TOKEN_BUCKET, SLIDING_WINDOW = 0, 2
local TAKE, OVERDRAW, REFUND = 0, 1, 2
local ENFORCE, QUOTA = 0, 1
local DAY = 86400000000

-- Twelve bytes fit Redis's smallest allocation for a string, and hold nearly every bucket.
local SHORT, LONG = '>I7I3I2', '>I7I6I6'

local floor, call, pack, unpack_struct = math.floor, redis.call, struct.pack, struct.unpack
local now, writes, kinds, calls = cmsgpack.unpack(ARGV[1])
if now == 0 then
  local time = call('TIME')
  now = time[1] * 1000000 + time[2]
end

-- The quotient and remainder of (a * b + c) / d, for b below 2^42, and c and d below 2^45.
local function divide(a, b, c, d)
  local sum = a * b + c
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

-- Months count from January 1970. Years start in March here, which puts the leap day last.
local function start_of_month(month)
  local year = 1969 + floor((month + 10) / 12)
  local leap_days = floor(year / 4) - floor(year / 100) + floor(year / 400)
  return (year * 365 + leap_days + floor((153 * ((month + 10) % 12) + 2) / 5) - 719468) * DAY
end

-- The start and end of the window that holds `time`.
local function window(time, length, months)
  if months == 0 then
    local start = time - time % length
    return start, start + length
  end
  local month = floor(time / (30.436875 * DAY)) + 1
  while start_of_month(month) > time do
    month = month - 1
  end
  month = month - month % months
  return start_of_month(month), start_of_month(month + months)
end

-- Load. A value that is not ours counts as an unused bucket, and is overwritten.
local key_count = #KEYS
local stored, ats, useds, carries = {}, {}, {}, {}
for first = 1, key_count, 4096 do -- `unpack` takes about 8,000 values at most
  local values = call('MGET', unpack(KEYS, first, math.min(first + 4095, key_count)))
  for i = 1, #values do
    local value, at, used, carry = values[i], 0, 0, 0
    if value and (#value == 12 or #value == 19) then
      at, used, carry = unpack_struct(#value == 12 and SHORT or LONG, value)
      if at >= 2 ^ 52 or used >= 2 ^ 42 or carry >= 2 ^ 42 then
        at, used, carry = 0, 0, 0
      end
    end
    local key = first + i - 1
    stored[key], ats[key], useds[key], carries[key] = value, at, used, carry
  end
end
local found = cmsgpack.pack(now, ats, useds, carries)
if not writes then
  return found
end

-- Brings a bucket up to now, applies a refund, and tells whether the charge fits.
local function prepare(key, kind)
  -- For a token bucket, `tokens` come back in `span`. For a window, `span` is its length.
  local algorithm, tokens, span, months, capacity, ceiling, cost, action, _, lapses = unpack(kind)
  local at, used, carry = ats[key], useds[key], carries[key]
  local time = now > at and now or at
  local lingering = 0

  if algorithm == TOKEN_BUCKET then
    if used > ceiling then used = ceiling end
    if carry >= tokens or carry >= span then carry = 0 end
    local returned, progress = 0, 0
    if used > 0 then
      returned, progress = divide(time - at, tokens, carry, span)
    end
    if returned >= used then
      at, used, carry = time, 0, 0
    else
      carry = progress % tokens
      at, used = time - (progress - carry) / tokens, used - returned
    end
  else
    local start, finish = window(time, span, months)
    if start ~= at then
      carry = 0
      if algorithm == SLIDING_WINDOW and used > 0 and select(2, window(at, span, months)) == start then
        carry = used < capacity and used or capacity
      end
      at, used = start, 0
    end
    if algorithm == SLIDING_WINDOW and carry > 0 then
      local whole, part = divide(finish - (now > start and now or start), carry, 0, finish - start)
      lingering = part > 0 and whole + 1 or whole
    end
  end

  local fits = true
  if action == TAKE or action == OVERDRAW then
    fits = used + lingering + (cost > 0 and cost or 1) <= capacity
  else
    if action ~= REFUND then -- a give-back: only what has not come back on its own
      if time >= lapses then
        cost = 0
      elseif algorithm == TOKEN_BUCKET then
        local owed, part = divide(lapses - time, tokens, 0, span)
        if owed < cost then
          at, carry, cost = time, 0, part > 0 and owed + 1 or owed
        end
      end
    end
    if cost >= used then
      carry = algorithm == SLIDING_WINDOW and math.max(carry - (cost - used), 0) or 0
    end
    used = cost < used and used - cost or 0
  end
  ats[key], useds[key], carries[key] = at, used, carry
  return fits
end

-- Settle each call: all its charges or none.
local fits, last_kinds = {}, {}
local position, call_values = 1, #calls
while position < call_values do
  local first, last = position + 1, position + 2 * calls[position]
  local denied, quota = false, nil
  for i = first, last, 2 do
    local kind = kinds[calls[i + 1]]
    local fit, role = prepare(calls[i], kind), kind[9]
    fits[(i - first) / 2 + 1] = fit
    if role == ENFORCE then
      denied = denied or not fit
    elseif role == QUOTA then
      quota = quota or fit
    end
  end
  denied = denied or quota == false
  for i = first, last, 2 do
    local key, kind = calls[i], kinds[calls[i + 1]]
    local action = kind[8]
    if action == OVERDRAW or action == TAKE and not denied and fits[(i - first) / 2 + 1] then
      local used, ceiling = useds[key], kind[6]
      if used < ceiling then
        used = used + kind[7]
        useds[key] = used < ceiling and used or ceiling
      end
    end
    last_kinds[key] = kind
  end
  position = last + 1
end

-- Store. Even an unchanged bucket is written, since an edited limit may need a longer expiry.
local expiry_texts, unused = {}, {}
for key = 1, key_count do
  local at, used, carry, kind = ats[key], useds[key], carries[key], last_kinds[key]
  if used > 0 or carry > 0 then
    local algorithm, span, full_at, _ = kind[1], kind[3]
    if algorithm == TOKEN_BUCKET then
      full_at = at + used * span / kind[2]
    else
      _, full_at = window(at, span, kind[4])
      if algorithm == SLIDING_WINDOW and used > 0 then
        _, full_at = window(full_at, span, kind[4])
      end
    end
    -- Printing a number is slow, and most buckets of a batch expire together.
    local expiry = (full_at - full_at % 1000) / 1000 + 1
    local text = expiry_texts[expiry]
    if not text then
      text = string.format('%d', expiry)
      expiry_texts[expiry] = text
    end
    local form = used < 2 ^ 24 and carry < 2 ^ 16 and SHORT or LONG
    call('SET', KEYS[key], pack(form, at, used, carry), 'PXAT', text)
  elseif stored[key] then
    unused[#unused + 1] = KEYS[key]
  end
end
-- Last, because a Redis that is out of memory refuses a script only at its first write.
for i = 1, #unused do
  call('DEL', unused[i])
end
return found
