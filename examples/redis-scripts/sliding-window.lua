-- Allows so many calls in any stretch of time of the window's length. It keeps the time of each, so
-- it suits limits of up to a few hundred.
-- KEYS: the list of times. ARGV: the limit, and the window in milliseconds.
-- Returns 1 or 0, how many calls are left, and after a 0 the milliseconds to wait.
-- luacheck: std lua51, read globals redis cjson KEYS ARGV

---@type string, number, number
local log, limit, window = KEYS[1], tonumber(ARGV[1]), tonumber(ARGV[2])
local time = redis.call("TIME")
local now = time[1] * 1000 + math.floor(time[2] / 1000)

---@type integer[]
local recent = {}
for _, at in ipairs(cjson.decode(redis.call("GET", log) or "[]")) do
  if at > now - window then
    recent[#recent + 1] = at
  end
end
if #recent >= limit then
  return { 0, 0, (recent[#recent - limit + 1] or now) + window - now }
end
recent[#recent + 1] = now
redis.call("PSETEX", log, window, cjson.encode(recent))
return { 1, limit - #recent, 0 }
