//! The `script/*` ops.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

use super::fields::{excerpt, invalid, unquote};
use super::values::{Items, LooseText};
use super::{Action, Deleted, OpRequest};
use crate::store::script::{Script, ScriptCall, Sha};
use crate::store::{Code, Encoded, Error, Key, Result};

#[derive(Debug)]
pub enum ScriptOp {
    Lua(LuaOp),
    List,
    /// Deletes a script. It holds `None` if the text is not a sha, and so names no script.
    Delete(Option<Sha>),
}

/// An op that needs the interpreter.
#[derive(Debug)]
pub enum LuaOp {
    Load(Script),
    Run(Arc<ScriptCall>),
}

/// Whether an op needs the interpreter before it can be answered.
#[inline]
pub fn needs_lua(op: &str) -> bool {
    matches!(op, "script/run" | "script/load")
}

pub fn unknown_script(sha: &str) -> Error {
    let sha = excerpt(sha);
    Code::NotFound.because(format!("no script has the sha {sha:?}: see script/load"))
}

/// Compiles and stores a Lua script.
#[derive(Deserialize, JsonSchema)]
pub(super) struct LoadScript {
    #[schemars(example = &"return redis.call('INCR', KEYS[1])")]
    source: String,
}

#[derive(Serialize, JsonSchema)]
pub struct LoadedScript {
    pub sha: String,
    /// The commands that the source names and that Caddis lacks. A run that reaches one fails.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unsupported: Vec<String>,
}

impl OpRequest for LoadScript {
    type Reply = LoadedScript;

    fn action(self) -> Result<Action> {
        let script = Script::new(&self.source)?;
        Ok(Action::Script(ScriptOp::Lua(LuaOp::Load(script))))
    }
}

/// Runs a stored script as one transaction.
#[derive(Deserialize, JsonSchema)]
pub(super) struct RunScript {
    sha: LooseText,
    /// Every key that the script uses.
    keys: Option<Items<ScriptText, 10_000>>,
    args: Option<Items<ScriptText, 100_000>>,
}

#[derive(Serialize, JsonSchema)]
pub struct ScriptResult<'a> {
    pub result: Encoded<'a>,
}

impl OpRequest for RunScript {
    type Reply = ScriptResult<'static>;

    fn action(self) -> Result<Action> {
        let key = |(index, text): (usize, String)| {
            let key = (!text.is_empty()).then(|| Key::plain(&text)).transpose();
            key.map_err(|why| invalid(format_args!("keys[{index}]"), why))
        };
        let (keys, sha) = (texts("keys", self.keys)?.into_iter(), self.sha.0);
        let call = ScriptCall {
            keys: keys.enumerate().map(key).collect::<Result<_>>()?,
            args: texts("args", self.args)?,
            sha: sha.parse().map_err(|()| unknown_script(&sha))?,
        };
        Ok(Action::Script(ScriptOp::Lua(LuaOp::Run(call.into()))))
    }
}

/// A string. A number stands for its digits.
#[derive(JsonSchema)]
#[schemars(inline)]
struct ScriptText(String);

impl<'de> Deserialize<'de> for ScriptText {
    fn deserialize<D: Deserializer<'de>>(input: D) -> std::result::Result<Self, D::Error> {
        let json = <&RawValue>::deserialize(input)?.get();
        let text = match json.as_bytes() {
            [b'-' | b'0'..=b'9', ..] => Some(json.into()),
            _ => unquote(json),
        };
        let text = text.ok_or_else(|| D::Error::custom("must be a string or a number"))?;
        Ok(Self(text.into_owned()))
    }
}

fn texts<const MAX: usize>(
    name: &str,
    items: Option<Items<ScriptText, MAX>>,
) -> Result<Vec<String>> {
    let items = items.unwrap_or_default();
    if items.0.len() > MAX {
        return Err(Code::TooLarge.because(format!("{name} has more than {MAX} items")));
    }
    Ok(items.read(name)?.into_iter().map(|it| it.0).collect())
}

/// Lists the stored scripts by their shas.
#[derive(Deserialize, JsonSchema)]
pub(super) struct ListScripts {}

#[derive(Serialize, JsonSchema)]
pub struct ScriptList {
    pub scripts: Vec<String>,
}

impl OpRequest for ListScripts {
    type Reply = ScriptList;

    fn action(self) -> Result<Action> {
        Ok(Action::Script(ScriptOp::List))
    }
}

/// Deletes a script.
#[derive(Deserialize, JsonSchema)]
pub(super) struct DeleteScript {
    sha: LooseText,
}

impl OpRequest for DeleteScript {
    type Reply = Deleted;

    fn action(self) -> Result<Action> {
        Ok(Action::Script(ScriptOp::Delete(self.sha.0.parse().ok())))
    }
}
