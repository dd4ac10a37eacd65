//! The functions through which the prelude reaches the broker.

use std::cell::RefCell;
use std::rc::Rc;

use mlua::{FromLuaMulti, IntoLuaMulti, Lua, LuaString, MultiValue, Table, Value};
use smallvec::SmallVec;

use super::convert::{Word, reply_to_lua};
use super::meter::Meter;
use super::{cjson, excerpt, raised};
use crate::store::script::Sha;
use crate::store::script::redis::{self, RedisError, Workspace};

/// How many of a run's `redis.log` calls reach the log.
const MAX_LOG_LINES: usize = 16;

/// A result, or an error for the prelude to raise. One raised from Rust would reach the script as
/// an opaque object, where Redis gives it a string.
type HostResult = mlua::Result<(Value, Option<String>)>;

/// The state that outside code shares with the VM's callbacks.
pub struct Host {
    pub meter: Meter,
    pub run: RefCell<Option<ActiveRun>>,
}

/// The run in progress.
pub struct ActiveRun {
    pub sha: Sha,
    pub workspace: Workspace,
    pub log_lines: usize,
}

impl Host {
    /// The table that the prelude knows as `host`.
    pub fn exports(self: &Rc<Self>, lua: &Lua) -> mlua::Result<Table> {
        let table = lua.create_table()?;
        table.set("command", self.function(lua, Self::command)?)?;
        table.set("encode", self.function(lua, Self::encode)?)?;
        table.set("decode", self.function(lua, Self::decode)?)?;
        table.set("log", self.function(lua, Self::log)?)?;
        let sha1 = |_: &Self, _: &Lua, text: LuaString| Ok(Sha::of(&text.as_bytes()).to_string());
        table.set("sha1", self.function(lua, sha1)?)?;
        let out_of_memory = |host: &Self, _: &Lua, ()| Err::<(), _>(host.meter.out_of_memory());
        table.set("out_of_memory", self.function(lua, out_of_memory)?)?;
        let fail =
            |host: &Self, _: &Lua, text: LuaString| Err::<(), _>(host.meter.stop(raised(&text)));
        table.set("fail", self.function(lua, fail)?)?;
        table.set("null", Value::NULL)?;
        Ok(table)
    }

    fn function<A: FromLuaMulti + 'static, R: IntoLuaMulti + 'static>(
        self: &Rc<Self>,
        lua: &Lua,
        body: fn(&Self, &Lua, A) -> mlua::Result<R>,
    ) -> mlua::Result<mlua::Function> {
        let host = Rc::clone(self);
        lua.create_function(move |lua, arguments| {
            // Results are converted here, so that a failure to allocate them is seen too.
            let results = body(&host, lua, arguments).and_then(|r| r.into_lua_multi(lua));
            host.meter.watch(results)
        })
    }

    /// The third result says whether the error must end the run.
    fn command(
        &self,
        lua: &Lua,
        values: MultiValue,
    ) -> mlua::Result<(Value, Option<String>, bool)> {
        let words: Option<SmallVec<[Word; 8]>> = values.iter().map(Word::new).collect();
        let outcome = match (&words, &mut *self.run.borrow_mut()) {
            (Some(words), Some(run)) => {
                let words: SmallVec<[&[u8]; 8]> = words.iter().map(Word::bytes).collect();
                redis::execute(&mut run.workspace, &words)
            }
            _ => Err("ERR Lua redis lib command arguments must be strings or integers".into()),
        };
        match outcome {
            Ok(reply) => Ok((reply_to_lua(lua, reply)?, None, false)),
            Err(RedisError::Reply(error)) => Ok((Value::Nil, Some(error), false)),
            Err(RedisError::Unsupported(error)) => Ok((Value::Nil, Some(error), true)),
            Err(RedisError::Fatal(failure)) => Err(self.meter.stop(failure)),
        }
    }

    fn encode(&self, lua: &Lua, value: Value) -> HostResult {
        let json = cjson::encode(&value, &self.meter);
        answer(json.and_then(|json| Ok(Value::String(lua.create_string(json)?))))
    }

    fn decode(&self, lua: &Lua, json: LuaString) -> HostResult {
        answer(cjson::decode(lua, &json.as_bytes(), &self.meter))
    }

    fn log(&self, _: &Lua, (level, text): (u8, LuaString)) -> mlua::Result<()> {
        if let Some(run) = &mut *self.run.borrow_mut()
            && run.log_lines < MAX_LOG_LINES
        {
            run.log_lines += 1;
            let (script, text) = (run.sha, excerpt(&text));
            match level {
                0 | 1 => tracing::debug!(%script, ?text, "redis.log"),
                2 => tracing::info!(%script, ?text, "redis.log"),
                _ => tracing::warn!(%script, ?text, "redis.log"),
            }
        }
        Ok(())
    }
}

fn answer(result: Result<Value, cjson::Error>) -> HostResult {
    match result {
        Ok(value) => Ok((value, None)),
        Err(cjson::Error::Invalid(error)) => Ok((Value::Nil, Some(error))),
        Err(cjson::Error::Vm(error)) => Err(error),
    }
}
