-- Applies a batch of calls, in order, and stores the buckets that they touched. The script is the
-- files of this folder, joined in the order that batch.rs gives.
--
-- KEYS     The batch's distinct buckets. Where there may be a proxy, a routing key comes before
--          them, which is not read (see sharding.rs).
-- ARGV[1]  MessagePack values, written by batch.rs:
--            the time, or 0 for Redis's own;
--            whether to store anything;
--            how many routing keys there are: 0 or 1;
--            the distinct charges, without their buckets (see `charge_fields` in batch.rs);
--            the steps. A negative step -n selects the nth charge, and a positive step n applies
--            the selected charge to the nth bucket. So {-1, 1, 2} charges two buckets alike.
--            A charge with a hold takes two steps: the hold's record, and then the bucket;
--            the calendars, each the starts of eight windows in a row (see windows.rs).
-- Returns  MessagePack values: the time; each bucket's value as it was found, or false; and, if
--          Redis refused to store the batch, its error. Rust replays the batch on those values to
--          get each caller's answer. If a calendar does not cover the time, nothing is done and
--          only the time is returned.
--
-- The arithmetic repeats that of src/engine/bucket/, under the same names. Numbers are exact up to 2^53.
-- Rust keeps what it sends below that, and `divide` handles the products that are not. A failed
-- script is not rolled back, so nothing is written until all is computed.
--
-- Redis runs Lua 5.1, and Dragonfly 5.4, where whole numbers are integers whose product wraps at
-- 2^63. Adding 0.0 to a factor makes it a float in both.

local TAKE, OVERDRAW, REFUND, GIVE_BACK, INHERIT, RECORD, LEASE, RELEASE = 0, 1, 2, 3, 4, 5, 6, 7
local RESET, SETTLE, SETTLE_AS_ESTIMATED, CANCEL, GRANT, REVOKE = 8, 9, 10, 11, 12, 13
local ENFORCE, QUOTA = 0, 1
local LONGEST_STEP_WAITED, LATEST_END, LEASE_SHARE, WIDEST_OFFSETS = 60000000, 120000000, 4, 93600000000

local floor, min, max, call = math.floor, math.min, math.max, redis.call
local unpack = table.unpack or unpack
local now, writes, routing_keys, charges, steps, calendars = cmsgpack.unpack(ARGV[1])
if now == 0 then
  local time = call('TIME')
  now = time[1] * 1000000 + time[2]
end
-- A bucket may need two windows on each side of the present one.
for number = 1, #calendars do
  if now < calendars[number][3] or now >= calendars[number][6] then return cmsgpack.pack(now) end
end

-- Each bucket's usage, by the number of its key. A hold's record is stored as a usage too.
local at_of, used_of, carry_of = {0}, {0}, {0}
-- The state of those few buckets that have one (see state.lua), and which keys are records.
local state_of, is_record = {}, {}
-- For each key that is to be written: the latest charge on it, which says when it expires, or `SAME_EXPIRY`.
local expiry_of, SAME_EXPIRY = {false}, true

-- The forms in which a usage is stored. Twelve bytes fit Redis's smallest allocation for a string,
-- and hold nearly every bucket. A value of 26 bytes, from version 0.1, starts with the long form.
local SHORT, LONG = '>I7I3I2', '>I7I6I6'
local pack_usage, unpack_usage = struct.pack, struct.unpack
