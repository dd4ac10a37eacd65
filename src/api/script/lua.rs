//! The fields of the ops that need the interpreter.

use std::sync::Arc;

use serde_json::value::RawValue;

use super::ScriptOp;
use crate::api::Action;
use crate::api::fields::{Fields, excerpt, invalid};
use crate::store::script::{Script, ScriptCall, require_interpreter};
use crate::store::{Code, Error, Key, Result};

const MAX_KEYS: usize = 10_000;
const MAX_ARGS: usize = 100_000;

#[derive(Debug)]
pub enum LuaOp {
    Load(Script),
    Run(Arc<ScriptCall>),
}

pub(in crate::api) fn load(fields: &mut Fields<'_>) -> Result<Action> {
    require_interpreter()?;
    let script = Script::new(&fields.need("source", Fields::text)?)?;
    Ok(Action::Script(ScriptOp::Lua(LuaOp::Load(script))))
}

pub(in crate::api) fn run(fields: &mut Fields<'_>) -> Result<Action> {
    require_interpreter()?;
    let sha = fields.need("sha", Fields::word)?;
    let key = |text: String| {
        let key = (!text.is_empty()).then(|| Key::plain(&text));
        key.transpose().map_err(|why| why.to_string())
    };
    let call = ScriptCall {
        keys: words(fields, "keys", MAX_KEYS, key)?,
        args: words(fields, "args", MAX_ARGS, Ok)?,
        sha: sha.parse().map_err(|()| unknown_script(&sha))?,
    };
    Ok(Action::Script(ScriptOp::Lua(LuaOp::Run(call.into()))))
}

pub fn unknown_script(sha: &str) -> Error {
    let sha = excerpt(sha);
    Code::NotFound.because(format!("no script has the sha {sha:?}: see script/load"))
}

/// Reads a list of strings, in which a number stands for its digits.
fn words<T>(
    fields: &mut Fields<'_>,
    name: &str,
    max: usize,
    check: impl Fn(String) -> std::result::Result<T, String>,
) -> Result<Vec<T>> {
    let items = fields.list(name, max)?;
    if items.len() > max {
        return Err(Code::TooLarge.because(format!("{name} has more than {max} items")));
    }
    let word = |(index, item): (usize, &RawValue)| {
        let text = match item.get().as_bytes() {
            [b'-' | b'0'..=b'9', ..] => Ok(item.get().to_owned()),
            _ => {
                serde_json::from_str(item.get()).map_err(|_| "must be a string or a number".into())
            }
        };
        let word = text.and_then(&check);
        word.map_err(|why| invalid(&format!("{name}[{index}]"), why))
    };
    items.into_iter().enumerate().map(word).collect()
}
