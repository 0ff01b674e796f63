-- Renews a replica's entry, and fetches the logs that have changed.
-- KEYS: the two logs' heads, the two logs, the slot, and the slot's report.
-- ARGV: the two heads last seen, the entry's owner, the entry, its life in ms, a log's most bytes, and any report.
-- Returns nothing if another replica has the slot, and otherwise a head and a log for each log.
local found = redis.call('MGET', KEYS[1], KEYS[2], KEYS[5])
if found[3] and found[3]:sub(1, #ARGV[3]) ~= ARGV[3] then return {} end
if ARGV[7] then redis.call('SET', KEYS[6], ARGV[7], 'PX', ARGV[5]) end
redis.call('SET', KEYS[5], ARGV[3] .. ARGV[4], 'PX', ARGV[5])
local reply = {}
for n = 1, 2 do
  local head = (found[n] or '0'):sub(1, 20)
  local log = head ~= ARGV[n] and redis.call('MGET', KEYS[n + 2])[1] or ''
  reply[2 * n - 1], reply[2 * n] = head, log:sub(-tonumber(ARGV[6]))
end
return reply
