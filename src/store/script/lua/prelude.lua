-- Builds the world that scripts see: the harmless part of Lua 5.1, and what Redis adds to it.
-- Only what is listed here is reachable, and all of it is frozen. Returns that environment, and the
-- function that runs a script in it.

-- luacheck: std lua51, read globals bit32 debug.info table.freeze

---The broker's side. A function that can fail returns its error as a second result.
---@class Host
---@field command fun(...: any): any, string?
---@field encode fun(value: any): string?, string?
---@field decode fun(json: string): any, string?
---@field sha1 fun(text: string): string
---@field log fun(level: integer, message: string)
---@field out_of_memory fun() Stops the run.
---@field null lightuserdata
---@type Host
local host = ...

local freeze = table.freeze

---@param library table<string, any>
---@param names string Separated by spaces.
---@return table<string, any>
local function pick(library, names)
  local picked = {}
  for name in string.gmatch(names, "%S+") do
    picked[name] = assert(library[name], name)
  end
  return picked
end

local env = pick(_G, [[
  assert error getmetatable ipairs next pairs rawequal rawget rawset select setmetatable
  tonumber type unpack]])
env._G = env
env._VERSION = "Lua 5.1"

-- Protected calls ---------------------------------------------------------------------------------

---Ends a protected call. Running out of memory is final, like every other budget.
---@param handler fun(err: any): any
---@param ok boolean
---@param ... any
---@return boolean, any ...
local function settle(handler, ok, ...)
  if ok then
    return true, ...
  end
  if (...) == "not enough memory" then
    host.out_of_memory()
  end
  return false, handler((...))
end

---@param err any
---@return any # The text of an error reply, or else `err` itself.
local function plain_error(err)
  return type(err) == "table" and rawget(err, "err") or err
end

---@param body function
---@param ... any
---@return boolean, any ...
function env.pcall(body, ...)
  return settle(plain_error, pcall(body, ...))
end

---@param body function
---@param handler fun(err: any): any
---@return boolean, any ...
function env.xpcall(body, handler)
  return settle(function(err)
    return (select(2, env.pcall(handler, err)))
  end, pcall(body))
end

-- Lua 5.1's libraries -----------------------------------------------------------------------------

---Luau writes up to 17 digits of a number, and Lua 5.1 writes 14.
---@param value any
---@return string
function env.tostring(value)
  return type(value) == "number" and string.format("%.14g", value) or tostring(value)
end

env.math = pick(math, [[
  abs acos asin atan atan2 ceil cos cosh deg exp floor fmod frexp huge ldexp log log10 max min modf
  pi pow rad random randomseed sin sinh sqrt tan tanh]])
env.math.mod = math.fmod

env.string = pick(string, "byte char format gmatch gsub len lower match rep reverse sub upper")
env.string.gfind = string.gmatch

---A plain search cannot be interrupted, and at worst compares every pair of bytes. So a large one
---goes to the pattern matcher, which can be.
---@param text string
---@param pattern string
---@param start? integer
---@param plain? boolean
---@return integer?, integer?, string ...
function env.string.find(text, pattern, start, plain)
  if type(text) == "string" and type(pattern) == "string" and #text * #pattern > 2 ^ 28 then
    if plain or not string.find(pattern, "[%^$*+?.([%%-]") then
      return string.find(text, string.gsub(pattern, "%p", "%%%0") .. ".-", start)
    end
  end
  return string.find(text, pattern, start, plain)
end

env.table = pick(table, "concat foreach foreachi getn insert maxn remove")

---@generic T
---@param a T
---@param b T
---@return boolean
local function ascending(a, b)
  return a < b
end

---Only a sort that calls into Lua can be interrupted.
---@generic T
---@param list T[]
---@param before? fun(a: T, b: T): boolean
function env.table.sort(list, before)
  table.sort(list, before or ascending)
end

-- bit ---------------------------------------------------------------------------------------------

---@param number number
---@return integer
local function signed(number)
  return (bit32.bor(number) + 2 ^ 31) % 2 ^ 32 - 2 ^ 31
end

env.bit = { tobit = signed }
for name, operation in pairs({
  band = bit32.band, bor = bit32.bor, bxor = bit32.bxor, bnot = bit32.bnot, bswap = bit32.byteswap,
}) do
  env.bit[name] = function(...)
    return signed(operation(...))
  end
end
for name, shift in pairs({
  lshift = bit32.lshift, rshift = bit32.rshift, arshift = bit32.arshift,
  rol = bit32.lrotate, ror = bit32.rrotate,
}) do
  env.bit[name] = function(number, places)
    return signed(shift(number, places % 32))
  end
end

---@param number number
---@param digits? integer Negative for upper case.
---@return string
function env.bit.tohex(number, digits)
  digits = digits or 8
  local hex = string.format(digits < 0 and "%08X" or "%08x", bit32.bor(number))
  return string.sub(hex, 9 - math.min(math.abs(digits), 8))
end

-- cjson -------------------------------------------------------------------------------------------

env.cjson = { null = host.null }

---@param ... any One value.
---@return string?
function env.cjson.encode(...)
  if select("#", ...) ~= 1 then
    error("bad argument #1 to 'encode' (expected 1 argument)", 2)
  end
  local json, err = host.encode(...)
  if err then
    error(err, 2)
  end
  return json
end

---@param json string|number
---@return any
function env.cjson.decode(json)
  if type(json) ~= "string" and type(json) ~= "number" then
    error("bad argument #1 to 'decode' (string expected, got " .. type(json) .. ")", 2)
  end
  local value, err = host.decode(env.tostring(json))
  if err then
    error(err, 2)
  end
  return value
end

-- redis -------------------------------------------------------------------------------------------

local redis = { LOG_DEBUG = 0, LOG_VERBOSE = 1, LOG_NOTICE = 2, LOG_WARNING = 3 }
env.redis = redis

local BAD_ARGUMENTS = "ERR wrong number or type of arguments"

---@param ... string|number
---@return any
function redis.call(...)
  local reply, err = host.command(...)
  if err then
    error({ err = err })
  end
  return reply
end

---@param ... string|number
---@return any
function redis.pcall(...)
  local reply, err = host.command(...)
  return err and { err = err } or reply
end

---@param text any
---@return { ok: string?, err: string? }
function redis.status_reply(text)
  return type(text) == "string" and { ok = text } or { err = BAD_ARGUMENTS }
end

---The first word of an error is its code, so a single word gets one.
---@param text any
---@return { err: string }
function redis.error_reply(text)
  if type(text) ~= "string" then
    return { err = BAD_ARGUMENTS }
  end
  text = string.gsub(text, "^%-", "")
  return { err = string.find(text, " ", 1, true) and text or "ERR " .. text }
end

---@param text any
---@return string
function redis.sha1hex(text)
  return host.sha1((type(text) == "string" or type(text) == "number") and env.tostring(text) or "")
end

---@param level integer
---@param ... any
function redis.log(level, ...)
  if type(level) ~= "number" or level < redis.LOG_DEBUG or level > redis.LOG_WARNING then
    error({ err = "ERR Invalid debug level." })
  end
  local words = {}
  for index = 1, select("#", ...) do
    words[index] = env.tostring((select(index, ...)))
  end
  host.log(math.floor(level), table.concat(words, " "))
end

---Scripts written before Redis 5 ask for this. Effects are all that is ever stored here.
---@return boolean
function redis.replicate_commands()
  return true
end

-- Sealing and running -----------------------------------------------------------------------------

for _, member in pairs(env) do
  if type(member) == "table" and member ~= env then
    freeze(member)
  end
end

-- Methods on strings must not lead back to the whole library.
getmetatable("").__index = env.string
freeze(getmetatable(""))

setmetatable(env, freeze({
  __index = function(_, name)
    error("Script attempted to access nonexistent global variable '" .. tostring(name) .. "'", 2)
  end,
}))

---@return integer? # The line at which the script itself is, under any library calls.
local function script_line()
  for level = 2, 32 do
    local source, line = debug.info(level, "sl")
    if source == "user_script" then
      return line
    end
  end
  return nil
end

---@param err any
---@return string
local function describe(err)
  if err == "not enough memory" then
    return err
  end
  local text = plain_error(err)
  if text == err or type(text) ~= "string" then
    text = "ERR " .. env.tostring(text)
  end
  local line = script_line()
  if line and not string.find(text, "user_script:", 1, true) then
    return text .. ", on user_script:" .. line
  end
  return text
end

---@param script fun(): any
---@param seed integer
---@return boolean ok
---@return any result_or_error
local function run(script, seed)
  math.randomseed(seed)
  return settle(plain_error, xpcall(script, describe))
end

return env, run
