-- Builds the world that scripts see: the harmless part of Lua 5.1, and what Redis adds to it.
-- Only what is listed here is reachable, and all of it is frozen. Returns that environment, and the
-- function that runs a script in it.

-- luacheck: std lua51, read globals bit32 debug.info table.freeze

---The broker's side. A function that can fail returns its error as a second result.
---@class Host
---@field command fun(...: any): any, string?, boolean The last says whether the error is final.
---@field encode fun(value: any): string?, string?
---@field decode fun(json: string): any, string?
---@field sha1 fun(text: string): string
---@field log fun(level: integer, message: string)
---@field out_of_memory fun() Stops the run.
---@field fail fun(message: string) Stops the run.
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

local env = pick(_G, "getmetatable ipairs next pairs rawequal rawget rawset select type unpack")
env._G = env
env._VERSION = "Lua 5.1"

-- What only Redis can do --------------------------------------------------------------------------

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

---Ends the run. A script that could catch this would go on to commit what it never does in Redis.
---@param message string
local function fail(message)
  host.fail(message .. ", on user_script:" .. (script_line() or "?"))
end

---Has the run end when it reads one of these members of a library.
---@param library table<string, any>
---@param prefix string
---@param names string Separated by spaces.
local function lacks(library, prefix, names)
  local is_lacking = {}
  for name in string.gmatch(names, "%S+") do
    is_lacking[name] = true
  end
  setmetatable(library, freeze({
    __index = function(_, name)
      if is_lacking[name] then
        fail("ERR " .. prefix .. name .. " is not supported")
      elseif library == env then
        local quoted = "'" .. tostring(name) .. "'"
        error("Script attempted to access nonexistent global variable " .. quoted, 2)
      end
    end,
  }))
end

-- Protected calls ---------------------------------------------------------------------------------

---Ends a protected call. Running out of memory is final, like every other budget. So is running out
---of stack, since a tail call takes none in Lua 5.1.
---@param handler fun(err: any): any
---@param ok boolean
---@param ... any
---@return boolean, any ...
local function settle(handler, ok, ...)
  if ok then
    return true, ...
  end
  local err = ...
  if err == "not enough memory" then
    host.out_of_memory()
  elseif type(err) == "string" and string.sub(err, -14) == "stack overflow" then
    host.fail(string.sub(err, 1, 4) == "ERR " and err or "ERR " .. err)
  end
  return false, handler(err)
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
---@return any # A number's text, or else `value` itself.
local function as_text(value)
  if type(value) == "number" then
    return string.format("%.14g", value)
  end
  return value
end

-- The source is rewritten to pass the operands of `..` through this.
env.__operand = as_text

-- It is also rewritten to have `a ^ __exponent ^ b` in place of `a ^ b`.
env.__exponent = setmetatable({}, freeze({
  __pow = function(_, power)
    return power
  end,
}))

---@param value any
---@return string
function env.tostring(value)
  return tostring(as_text(value))
end

---In any base but 10, a number is read from its text.
---@param ... any A value, and perhaps a base.
---@return number?
function env.tonumber(...)
  local value, base = ...
  if base ~= nil and tonumber(base) ~= 10 then
    return tonumber(as_text(value), base)
  end
  return tonumber(...)
end

---A number becomes text where it is given a position.
---@param err any
---@param level? integer
function env.error(err, level)
  level = level == nil and 1 or math.floor(level)
  if level > 0 then
    error(as_text(err), level + 1)
  end
  error(err, 0)
end

---@param ... any A condition, and perhaps a message.
---@return any ...
function env.assert(...)
  local holds, message = ...
  if holds then
    return ...
  elseif message ~= nil and type(as_text(message)) ~= "string" then
    error("bad argument #2 to 'assert' (string expected, got " .. type(message) .. ")", 2)
  end
  error(as_text(message) or "assertion failed!", 2)
end

---@param subject table
---@param metatable table?
---@return table
function env.setmetatable(subject, metatable)
  if type(metatable) == "table" and (rawget(metatable, "__len") or rawget(metatable, "__iter")) then
    fail("ERR __len and __iter are not supported: Luau obeys them, and Lua 5.1 does not")
  end
  return setmetatable(subject, metatable)
end

env.math = pick(math, [[
  abs acos asin atan atan2 ceil cos cosh deg exp floor fmod frexp huge ldexp log10 max min modf pi
  pow rad sin sinh sqrt tan tanh]])
env.math.mod = math.fmod

---Lua 5.1 takes no base. For a negative number, the C library gives Redis a NaN with no sign.
---@param number number
---@return number
function env.math.log(number)
  local result = math.log(number)
  return result ~= result and tonumber(number) < 0 and math.abs(result) or result
end

-- The 48 bits of POSIX's lrand48, in two halves. With it a seed gives the same numbers as in Redis.
local random_high, random_low = 0, 0

---@param seed number
function env.math.randomseed(seed)
  seed = math.modf(seed) % 2 ^ 32
  random_high, random_low = math.floor(seed / 256), seed % 256 * 65536 + 0x330E
end

---@param first? integer
---@param last? integer
---@return number
function env.math.random(first, last)
  local low = random_low * 0xECE66D + 11
  local high = math.floor(low / 2 ^ 24) + random_low * 0x5DE + random_high * 0xECE66D
  random_high, random_low = high % 2 ^ 24, low % 2 ^ 24
  local fraction = (random_high * 128 + math.floor(random_low / 2 ^ 17)) % 0x7FFFFFFF / 0x7FFFFFFF
  if not first then
    return fraction
  elseif not last then
    first, last = 1, first
  end
  first, last = math.modf(first), math.modf(last)
  if first > last then
    error("bad argument to 'random' (interval is empty)", 2)
  end
  return math.floor(fraction * (last - first + 1)) + first
end

---Luau cuts a position in a string to 32 bits. Lua 5.1 has 64, and on x86-64 takes any number
---beyond them for the lowest.
---@param position any
---@return any
local function as_position(position)
  local number = tonumber(position)
  if not number or math.abs(number) < 2 ^ 30 then
    return position
  end
  return number > 0 and number < 2 ^ 63 and 2 ^ 30 or -2 ^ 30
end

---Lua 5.1 searches from the end where the start is past it, and Luau finds nothing.
---@param start any
---@param text any
---@return any
local function as_start(start, text)
  local number = tonumber(as_position(start))
  return number and type(text) == "string" and math.min(number, #text + 1) or start
end

---In Lua 5.1 a pattern ends at a zero byte, and `%g` is no class.
---@param pattern any
---@return any
local function as_pattern(pattern)
  if type(pattern) == "string" and string.find(pattern, "[%zgG]") then
    local unescaped = string.gsub(pattern, "%%%%", "")
    if string.find(pattern, "%z") or string.find(unescaped, "%%[gG]") then
      fail("ERR a zero byte or %g in a pattern is not supported")
    end
  end
  return as_text(pattern)
end

env.string = pick(string, "char")
for name, operation in pairs(pick(string, "len lower rep reverse upper")) do
  env.string[name] = function(text, ...)
    return operation(as_text(text), ...)
  end
end
for name, operation in pairs(pick(string, "byte sub")) do
  env.string[name] = function(text, first, last)
    return operation(as_text(text), as_position(first), as_position(last))
  end
end

---@param text string
---@param pattern string
---@param start? integer
---@return string ...
function env.string.match(text, pattern, start)
  text = as_text(text)
  return string.match(text, as_pattern(pattern), as_start(start, text))
end

---@param text string
---@param pattern string
---@return fun(): string ...
function env.string.gmatch(text, pattern)
  return string.gmatch(as_text(text), as_pattern(pattern))
end
env.string.gfind = env.string.gmatch

---@param format string
---@param ... any
---@return string
function env.string.format(format, ...)
  local values, index = { ... }, 0
  for conversion in string.gmatch(format, "%%[-+ #%d.]*(.)") do
    index = index + (conversion == "%" and 0 or 1)
    if conversion == "s" or conversion == "q" then
      values[index] = as_text(values[index])
    end
    -- Lua 5.1 hands these to C, where a zero byte ends the text.
    local value = values[index]
    if conversion == "c" and tonumber(value) == 0
      or conversion == "s" and type(value) == "string" and string.find(value, "\0", 1, true)
    then
      fail("ERR a zero byte in %s or %c is not supported")
    end
  end
  return string.format(as_text(format), unpack(values, 1, select("#", ...)))
end

---In Lua 5.1's replacements any character may be escaped, even the zero byte that ends one.
---@param character string
---@return string? # The character, unless Luau takes its escape too.
local function unescape(character)
  if character == "" then
    return "\0"
  end
  return string.match(character, "[^%d%%]")
end

---@param text string
---@param pattern string
---@param replacement string|number|table|function
---@param most? integer
---@return string, integer
function env.string.gsub(text, pattern, replacement, most)
  local replace = as_text(replacement)
  if type(replacement) == "string" then
    replace = string.gsub(replacement, "%%(.?)", unescape)
  elseif type(replacement) == "table" then
    replace = function(capture)
      return as_text(replacement[capture])
    end
  elseif type(replacement) == "function" then
    replace = function(...)
      return as_text((replacement(...)))
    end
  end
  return string.gsub(as_text(text), as_pattern(pattern), replace, most)
end

---A plain search cannot be interrupted, and at worst compares every pair of bytes. So a large one
---goes to the pattern matcher, which can be.
---@param text string
---@param pattern string
---@param start? integer
---@param plain? boolean
---@return integer?, integer?, string ...
function env.string.find(text, pattern, start, plain)
  text, pattern = as_text(text), as_text(pattern)
  start = as_start(start, text)
  if type(text) == "string" and type(pattern) == "string" then
    if not plain and string.find(pattern, "[%^$*+?.([%%-]") then
      pattern = as_pattern(pattern)
    elseif #text * #pattern > 2 ^ 28 then
      return string.find(text, string.gsub(pattern, "%p", "%%%0") .. ".-", start)
    end
  end
  return string.find(text, pattern, start, plain)
end

env.table = pick(table, "foreach foreachi getn maxn remove")

---Lua 5.1 moves the whole list up for a position before its start, and Luau moves nothing.
---@param list any[]
---@param ... any A value, or a position and a value.
function env.table.insert(list, ...)
  if select("#", ...) == 2 and (tonumber((...)) or 1) < 1 then
    fail("ERR table.insert before position 1 is not supported")
  end
  table.insert(list, ...)
end

---@param list (string|number)[]
---@param separator? string
---@param first? integer
---@param last? integer
---@return string
function env.table.concat(list, separator, first, last)
  local texts = {}
  first, last = first or 1, last or #list
  for index = first, last do
    texts[index] = as_text(rawget(list, index))
  end
  return table.concat(texts, as_text(separator), first, last)
end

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

---Redis adds this constant and takes the low bits of the sum's mantissa. So it rounds to the
---nearest, where `bit32` would cut the fraction off.
---@param number number
---@return integer
local function unsigned(number)
  local mantissa = math.abs((math.frexp(number + 1.5 * 2 ^ 52)))
  return mantissa < 1 and mantissa * 2 ^ 53 % 2 ^ 32 or 0
end

---@param number number
---@return integer
local function signed(number)
  return (unsigned(number) + 2 ^ 31) % 2 ^ 32 - 2 ^ 31
end

env.bit = { tobit = signed }
for name, operation in pairs({ bnot = bit32.bnot, bswap = bit32.byteswap }) do
  env.bit[name] = function(number)
    return signed(operation(unsigned(number)))
  end
end

for name, operation in pairs(pick(bit32, "band bor bxor")) do
  env.bit[name] = function(first, ...)
    local result, others = unsigned(first), { ... }
    for index = 1, select("#", ...) do
      result = operation(result, unsigned(others[index]))
    end
    return signed(result)
  end
end
for name, shift in pairs({
  lshift = bit32.lshift, rshift = bit32.rshift, arshift = bit32.arshift,
  rol = bit32.lrotate, ror = bit32.rrotate,
}) do
  env.bit[name] = function(number, places)
    return signed(shift(unsigned(number), unsigned(places) % 32))
  end
end

---@param number number
---@param digits? integer Negative for upper case.
---@return string
function env.bit.tohex(number, digits)
  digits = signed(digits or 8)
  local hex = string.format(digits < 0 and "%08X" or "%08x", unsigned(number))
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
  local reply, err, is_final = host.command(...)
  if is_final then
    fail(err)
  elseif err then
    error({ err = err })
  end
  return reply
end

---@param ... string|number
---@return any
function redis.pcall(...)
  local reply, err, is_final = host.command(...)
  if is_final then
    fail(err)
  end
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

lacks(env, "", "arg cmsgpack collectgarbage coroutine gcinfo load loadstring os struct")
lacks(env.string, "string.", "dump")
lacks(env.cjson, "cjson.", [[
  decode_array_with_array_mt decode_invalid_numbers decode_max_depth encode_invalid_numbers
  encode_keep_buffer encode_max_depth encode_number_precision encode_sparse_array new]])
lacks(redis, "redis.", [[
  REDIS_VERSION REDIS_VERSION_NUM REPL_ALL REPL_AOF REPL_NONE REPL_REPLICA REPL_SLAVE acl_check_cmd
  breakpoint debug set_repl setresp]])

for _, member in pairs(env) do
  if type(member) == "table" and member ~= env then
    freeze(member)
  end
end

-- Methods on strings must not lead back to the whole library.
getmetatable("").__index = env.string
freeze(getmetatable(""))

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
  env.math.randomseed(seed)
  return settle(plain_error, xpcall(script, describe))
end

return env, run
