-- Allows so many calls in a window that starts with the first of them.
-- KEYS: the counter. ARGV: the limit, and the window in milliseconds.
-- Returns 1 or 0, how many calls are left, and after a 0 the milliseconds to wait.
-- luacheck: std lua51, read globals redis cjson KEYS ARGV

---@type string, number, string
local counter, limit, window = KEYS[1], tonumber(ARGV[1]), ARGV[2]

local count = redis.call("INCR", counter)
redis.call("PEXPIRE", counter, window, "NX")
if count > limit then
  return { 0, 0, redis.call("PTTL", counter) }
end
return { 1, limit - count, 0 }
