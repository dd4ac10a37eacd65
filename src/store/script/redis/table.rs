//! The table that lists every command.

use super::{Arguments, RedisReply, RedisResult, Workspace, is, text};
use super::{expiry, hashes, keys, lcs, scan, set_algebra, sets, string_options, strings};

pub(super) struct RedisCommand {
    pub name: &'static str,
    pub min_arguments: usize,
    pub max_arguments: usize,
    /// Whether the command's arguments count against the write budget.
    pub writes: bool,
    pub run: fn(&mut Workspace, Arguments) -> RedisResult,
}

const fn command(
    name: &'static str,
    (min_arguments, max_arguments): (usize, usize),
    writes: bool,
    run: fn(&mut Workspace, Arguments) -> RedisResult,
) -> RedisCommand {
    RedisCommand {
        name,
        min_arguments,
        max_arguments,
        writes,
        run,
    }
}

const ANY: usize = usize::MAX;
const READS: bool = false;
const WRITES: bool = true;

pub(super) const COMMANDS: &[RedisCommand] = &[
    command("GET", (1, 1), READS, strings::get),
    command("MGET", (1, ANY), READS, strings::mget),
    command("STRLEN", (1, 1), READS, strings::strlen),
    command("GETRANGE", (3, 3), READS, strings::getrange),
    command("SUBSTR", (3, 3), READS, strings::getrange),
    command("LCS", (2, ANY), READS, lcs::lcs),
    command("SET", (2, ANY), WRITES, string_options::set),
    command("GETEX", (1, ANY), WRITES, string_options::getex),
    command("MSETEX", (3, ANY), WRITES, string_options::msetex),
    command("DELEX", (1, ANY), WRITES, string_options::delex),
    command("SETEX", (3, 3), WRITES, strings::setex),
    command("PSETEX", (3, 3), WRITES, strings::psetex),
    command("SETNX", (2, 2), WRITES, strings::msetnx),
    command("MSET", (2, ANY), WRITES, strings::mset),
    command("MSETNX", (2, ANY), WRITES, strings::msetnx),
    command("GETSET", (2, 2), WRITES, strings::getset),
    command("GETDEL", (1, 1), WRITES, strings::getdel),
    command("APPEND", (2, 2), WRITES, strings::append),
    command("SETRANGE", (3, 3), WRITES, strings::setrange),
    command("INCR", (1, 1), WRITES, strings::incr),
    command("INCRBY", (2, 2), WRITES, strings::incrby),
    command("INCRBYFLOAT", (2, 2), WRITES, strings::incrbyfloat),
    command("DECR", (1, 1), WRITES, strings::decr),
    command("DECRBY", (2, 2), WRITES, strings::decrby),
    command("DEL", (1, ANY), WRITES, keys::del),
    command("UNLINK", (1, ANY), WRITES, keys::del),
    command("EXISTS", (1, ANY), READS, keys::exists),
    command("TOUCH", (1, ANY), READS, keys::exists),
    command("TYPE", (1, 1), READS, keys::type_of),
    command("RENAME", (2, 2), WRITES, keys::rename),
    command("RENAMENX", (2, 2), WRITES, keys::renamenx),
    command("COPY", (2, ANY), WRITES, keys::copy),
    command("EXPIRE", (2, ANY), WRITES, expiry::expire),
    command("PEXPIRE", (2, ANY), WRITES, expiry::pexpire),
    command("EXPIREAT", (2, ANY), WRITES, expiry::expireat),
    command("PEXPIREAT", (2, ANY), WRITES, expiry::pexpireat),
    command("PERSIST", (1, 1), WRITES, expiry::persist),
    command("TTL", (1, 1), READS, expiry::ttl),
    command("PTTL", (1, 1), READS, expiry::pttl),
    command("EXPIRETIME", (1, 1), READS, expiry::expiretime),
    command("PEXPIRETIME", (1, 1), READS, expiry::pexpiretime),
    command("TIME", (0, 0), READS, expiry::time),
    command("HGET", (2, 2), READS, hashes::hget),
    command("HMGET", (2, ANY), READS, hashes::hmget),
    command("HGETALL", (1, 1), READS, hashes::hgetall),
    command("HKEYS", (1, 1), READS, hashes::hkeys),
    command("HVALS", (1, 1), READS, hashes::hvals),
    command("HLEN", (1, 1), READS, hashes::hlen),
    command("HSTRLEN", (2, 2), READS, hashes::hstrlen),
    command("HEXISTS", (2, 2), READS, hashes::hexists),
    command("HRANDFIELD", (1, ANY), READS, scan::hrandfield),
    command("HSCAN", (2, ANY), READS, scan::hscan),
    command("HSET", (3, ANY), WRITES, hashes::hset),
    command("HMSET", (3, ANY), WRITES, hashes::hmset),
    command("HSETNX", (3, 3), WRITES, hashes::hsetnx),
    command("HDEL", (2, ANY), WRITES, hashes::hdel),
    command("HGETDEL", (4, ANY), WRITES, hashes::hgetdel),
    command("HINCRBY", (3, 3), WRITES, hashes::hincrby),
    command("HINCRBYFLOAT", (3, 3), WRITES, hashes::hincrbyfloat),
    command("SISMEMBER", (2, 2), READS, sets::sismember),
    command("SMISMEMBER", (2, ANY), READS, sets::smismember),
    command("SCARD", (1, 1), READS, sets::scard),
    command("SMEMBERS", (1, 1), READS, sets::smembers),
    command("SRANDMEMBER", (1, ANY), READS, scan::srandmember),
    command("SSCAN", (2, ANY), READS, scan::sscan),
    command("SADD", (2, ANY), WRITES, sets::sadd),
    command("SREM", (2, ANY), WRITES, sets::srem),
    command("SMOVE", (3, 3), WRITES, sets::smove),
    command("SPOP", (1, ANY), WRITES, scan::spop),
    command("SINTER", (1, ANY), READS, set_algebra::sinter),
    command("SUNION", (1, ANY), READS, set_algebra::sunion),
    command("SDIFF", (1, ANY), READS, set_algebra::sdiff),
    command("SINTERCARD", (2, ANY), READS, set_algebra::sintercard),
    command("SINTERSTORE", (2, ANY), WRITES, set_algebra::sinterstore),
    command("SUNIONSTORE", (2, ANY), WRITES, set_algebra::sunionstore),
    command("SDIFFSTORE", (2, ANY), WRITES, set_algebra::sdiffstore),
    command("PUBLISH", (2, 2), WRITES, publish),
];

pub(super) fn find(name: &[u8]) -> Option<&'static RedisCommand> {
    COMMANDS.iter().find(|command| is(name, command.name))
}

/// Runs PUBLISH. Redis replies with the number of receivers, which is unknown before the commit.
fn publish(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    workspace.publish(text(arguments[0])?, arguments[1])?;
    Ok(RedisReply::Integer(0))
}
