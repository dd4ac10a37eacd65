-- Deletes a room if its serial and its state are the ones given. Returns 1 if so, or else 0.
-- luacheck: std lua51, read globals redis KEYS ARGV

---@type string, string
local guilds, room = KEYS[1], KEYS[2]
---@type string, string, string
local guild, serial, state = ARGV[1], ARGV[2], ARGV[3]

---@type (string|false)[]
local found = redis.call("HMGET", room, "serial", "state")
if found[1] ~= serial or found[2] ~= state then
  return 0
end
redis.call("SREM", guilds, guild)
return redis.call("DEL", room)
