-- Adds a line to a log, and returns its stamp: Redis's time in microseconds, or just after the last stamp.
-- KEYS: the routing key, the log's head, and the log.
-- ARGV: the text, a line's life in ms, and the log's most bytes.
local time, found = redis.call('TIME'), redis.call('MGET', KEYS[2], KEYS[3])
local now, head, life = time[1] * 1e6 + time[2], tonumber(found[1] or '') or 0, ARGV[2] * 1e3
local stamp = string.format('%.0f', head >= now and head < now + life and head + 1 or now)
local log = ((found[2] or '') .. '\n' .. stamp .. ' ' .. ARGV[1]):sub(-tonumber(ARGV[3]))
for start, at in log:gmatch('()\n(%d+) ') do
  if tonumber(at) > now - life then
    redis.call('SET', KEYS[3], log:sub(start), 'PX', ARGV[2])
    break
  end
end
redis.call('SET', KEYS[2], stamp, 'PX', ARGV[2])
return stamp
