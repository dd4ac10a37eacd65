-- Allows a burst of so many calls, and then that many in each period, evenly spaced.
-- KEYS: the bucket. ARGV: its capacity, and the milliseconds in which an empty one fills.
-- Returns 1 or 0, how many calls are left, and after a 0 the milliseconds to wait.
-- luacheck: std lua51, read globals redis cjson KEYS ARGV

---@type string, number, number
local bucket, capacity, period = KEYS[1], tonumber(ARGV[1]), tonumber(ARGV[2])
local time = redis.call("TIME")
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local stored = redis.call("HMGET", bucket, "tokens", "at")
local elapsed = math.max(0, now - (tonumber(stored[2]) or now))
local tokens = math.min(capacity, (tonumber(stored[1]) or capacity) + elapsed * capacity / period)
if tokens < 1 then
  return { 0, 0, math.ceil((1 - tokens) * period / capacity) }
end
redis.call("HSET", bucket, "tokens", tokens - 1, "at", now)
-- A bucket that has filled up is the same as none.
redis.call("PEXPIRE", bucket, period)
return { 1, math.floor(tokens - 1), 0 }
