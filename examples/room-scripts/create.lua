-- Creates a guild's room unless it has one, and returns the room either way.
-- luacheck: std lua51, read globals redis KEYS ARGV

---@type string, string
local guilds, room = KEYS[1], KEYS[2]
---@type string, string, string
local guild, serial, server = ARGV[1], ARGV[2], ARGV[3]

if redis.call("SADD", guilds, guild) == 1 then
  redis.call("HMSET", room, "serial", serial, "server", server, "state", "creating")
end
return redis.call("HGETALL", room)
