-- Makes a room active if it is still the same creation. Returns 1 if so, or else 0.
-- luacheck: std lua51, read globals redis KEYS ARGV

---@type string, string
local guilds, room = KEYS[1], KEYS[2]
---@type string, string
local guild, serial = ARGV[1], ARGV[2]

if redis.call("SISMEMBER", guilds, guild) == 0 or redis.call("HGET", room, "serial") ~= serial then
  return 0
end
redis.call("HSET", room, "state", "active")
return 1
