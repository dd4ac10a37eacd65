//! The Luau sandbox in which scripts run. `prelude.lua` says what they can see.

mod cjson;
mod convert;
mod grisu;
mod host;
mod meter;
mod number;

use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;

use mlua::chunk::{ChunkMode, Compiler};
use mlua::{Function, Lua, LuaOptions, LuaString, StdLib, Table, Value, VmState};

use super::budget::{ScriptBudget, ScriptFailure};
use super::redis::Workspace;
use super::{KeySnapshot, Script, ScriptCall, Sha, Success, source};
use crate::auth::Rights;
use crate::store::{Code, Key, Result};
use host::{ActiveRun, Host};
use meter::Meter;

/// The stack size of a thread that uses a [`Sandbox`]. The compiler, the VM and `cjson` all
/// recurse, each to a fixed depth.
pub const STACK_SIZE: usize = 32 << 20;

/// The longest error or log message of a script's own, in bytes.
const MAX_MESSAGE_LEN: usize = 4096;

/// What Redis calls a script in its messages.
const CHUNK_NAME: &str = "user_script";

/// Runs scripts one after another, in a VM that it keeps between them.
pub struct Sandbox {
    budget: ScriptBudget,
    vm: Option<Vm>,
}

impl Sandbox {
    pub fn new(budget: ScriptBudget) -> Self {
        Self { budget, vm: None }
    }

    /// Refuses a script that does not compile.
    pub fn check(script: &Script) -> Result<()> {
        compile(script).map(drop)
    }

    /// Runs a script. It changes nothing outside the sandbox: what the script did is in the plan.
    pub fn run(
        &mut self,
        script: &Script,
        call: &ScriptCall,
        snapshot: KeySnapshot,
        rights: Rights,
    ) -> Result<Success> {
        let mut vm = match self.vm.take() {
            Some(vm) => vm,
            None => Vm::new(self.budget).map_err(internal)?,
        };
        let function = vm.function(script)?;
        let mut workspace = Workspace::new(snapshot, rights, self.budget);
        workspace.is_read_only = split_flags(script).0.contains("no-writes");
        vm.host.run.replace(Some(ActiveRun {
            sha: script.sha(),
            workspace,
            log_lines: 0,
        }));
        vm.host.meter.start();
        let result = vm.host.meter.watch(vm.call(function, call));
        let failure = vm.host.meter.finish();
        let run = vm.host.run.take();
        // Replacing a VM that has grown bounds its cache of scripts, and keeps one run's garbage
        // from using up much of the next one's budget.
        let is_lean = vm.lua.used_memory() <= self.budget.memory / 8;
        if is_lean && vm.bind(Value::Nil, Value::Nil).is_ok() {
            self.vm = Some(vm);
        }
        if let Some(failure) = failure {
            return Err(failure.into());
        }
        Ok(Success {
            result: result.map_err(internal)?,
            plan: run.map(|run| run.workspace.into_plan()).unwrap_or_default(),
        })
    }
}

struct Vm {
    lua: Lua,
    host: Rc<Host>,
    /// The globals of every script. They are read-only, like all that they lead to.
    env: Table,
    /// The prelude's `run`.
    run: Function,
    names: [LuaString; 2],
    compiled: HashMap<Sha, Function>,
}

impl Vm {
    fn new(budget: ScriptBudget) -> mlua::Result<Self> {
        let libraries = StdLib::STRING | StdLib::TABLE | StdLib::MATH | StdLib::BIT | StdLib::DEBUG;
        let lua = Lua::new_with(libraries, LuaOptions::default())?;
        let host = Rc::new(Host {
            meter: Meter::new(budget),
            run: RefCell::new(None),
        });
        let prelude = lua.load(include_str!("prelude.lua")).set_name("=prelude");
        let (env, run): (Table, Function) = prelude.call(host.exports(&lua)?)?;
        env.set_readonly(true);
        // Globals that never change can be resolved once, as a script is loaded.
        env.set_safeenv(true);
        lua.globals().set_safeenv(true);

        let interrupted = Rc::clone(&host);
        lua.set_interrupt(move |_| interrupted.meter.check().map(|()| VmState::Continue));
        lua.set_memory_limit(budget.memory)?;
        Ok(Self {
            names: [lua.create_string("KEYS")?, lua.create_string("ARGV")?],
            lua,
            host,
            env,
            run,
            compiled: HashMap::new(),
        })
    }

    /// Loads a script. `KEYS` and `ARGV` must be nil here, or their values would be bound for good.
    fn function(&mut self, script: &Script) -> Result<Function> {
        if let Some(function) = self.compiled.get(&script.sha()) {
            return Ok(function.clone());
        }
        let chunk = self.lua.load(compile(script)?).set_mode(ChunkMode::Binary);
        let chunk = chunk.set_name(format!("={CHUNK_NAME}"));
        let function = chunk.set_environment(self.env.clone()).into_function();
        let function = function.map_err(internal)?;
        self.compiled.insert(script.sha(), function.clone());
        Ok(function)
    }

    fn call(
        &self,
        function: Function,
        call: &ScriptCall,
    ) -> mlua::Result<std::result::Result<String, String>> {
        let keys = call
            .keys
            .iter()
            .map(|key| key.as_ref().map_or("", Key::text));
        let args = call.args.iter().map(String::as_str);
        self.bind(
            Value::Table(self.lua.create_sequence_from(keys)?),
            Value::Table(self.lua.create_sequence_from(args)?),
        )?;
        // Each `RandomState` has new keys, so no script can steer the next one's `math.random`.
        let seed = RandomState::new().hash_one(()) as i32;
        match self.run.call((function, seed))? {
            (true, result) => Ok(match convert::error_reply(&result)? {
                Some(error) => Err(excerpt(&error)),
                None => Ok(convert::result_to_json(&result, &self.host.meter)?),
            }),
            (false, Value::String(error)) => Err(self.host.meter.stop(raised(&error))),
            (false, other) => Err(mlua::Error::runtime(other.to_string()?)),
        }
    }

    fn bind(&self, keys: Value, args: Value) -> mlua::Result<()> {
        self.env.set_readonly(false);
        let mut globals = self.names.iter().zip([keys, args]);
        let bound = globals.try_for_each(|(name, value)| self.env.raw_set(name, value));
        self.env.set_readonly(true);
        bound
    }
}

/// The flags that Redis 7 allows on the first line, and the Lua. That keeps the line's end, and so
/// its numbering.
fn split_flags(script: &Script) -> (&str, &str) {
    let source = script.source();
    let source = source.strip_prefix('\u{feff}').unwrap_or(source);
    match source.strip_prefix("#!lua") {
        Some(rest) => rest.split_at(rest.find(['\n', '\r']).unwrap_or(rest.len())),
        None => ("", source),
    }
}

/// Compiles source. Bytecode that is passed off as a script is a syntax error.
fn compile(script: &Script) -> Result<Vec<u8>> {
    let source = source::with_line_feeds(split_flags(script).1);
    if let Some(line) = source::line_of_negative_zero(&source) {
        let why = "the literal -0 is not supported: use 0, or tonumber(\"-0\")";
        return Err(
            Code::ScriptError.because(format!("syntax error at {CHUNK_NAME}:{line}: {why}"))
        );
    }
    let source = source::as_in_lua_5_1(&source);
    // Luau would call its own versions of these, whatever the prelude has put in their place.
    let compiler = Compiler::new()
        .set_mutable_globals(["KEYS", "ARGV"])
        .set_disabled_builtins(["tostring", "math.log", "setmetatable"]);
    compiler.compile(source).map_err(|error| match error {
        mlua::Error::SyntaxError { message, .. } => {
            let message = message.trim_start_matches(':');
            Code::ScriptError.because(format!("syntax error at {CHUNK_NAME}:{message}"))
        }
        other => internal(other),
    })
}

fn raised(error: &LuaString) -> ScriptFailure {
    ScriptFailure::Raised(excerpt(error))
}

fn excerpt(text: &LuaString) -> String {
    let bytes = text.as_bytes();
    String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_MESSAGE_LEN)]).into_owned()
}

fn internal(error: mlua::Error) -> crate::store::Error {
    Code::ScriptError.because(error.to_string())
}
