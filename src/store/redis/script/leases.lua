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
