-- A lock that its holder can extend. Returns 1 if the action took effect, and otherwise 0.
-- KEYS: the lock. ARGV: "take", "extend" or "release", a text that only the holder knows, and for
-- the first two the lock's lifetime in milliseconds.
-- luacheck: std lua51, read globals redis cjson KEYS ARGV

---@type string, string, string, string?
local lock, action, holder, lifetime = KEYS[1], ARGV[1], ARGV[2], ARGV[3]

if action == "take" then
  return redis.call("SET", lock, holder, "NX", "PX", lifetime) and 1 or 0
elseif redis.call("GET", lock) ~= holder then
  return 0
elseif action == "extend" then
  return redis.call("PEXPIRE", lock, lifetime)
elseif action == "release" then
  return redis.call("DEL", lock)
end
return redis.error_reply("ERR the action is take, extend or release")
