//! The fields of `script/*`.

pub(super) mod lua;

pub(super) use lua::{load, run};

use super::Action;
use super::fields::Fields;
use crate::store::Result;
use crate::store::script::{HAS_INTERPRETER, Sha};

#[derive(Debug)]
pub enum ScriptOp {
    Lua(lua::LuaOp),
    List,
    /// Deletes a script. It holds `None` if the text is not a sha, and so names no script.
    Delete(Option<Sha>),
}

/// Whether an op needs the interpreter before it can be answered.
#[inline]
pub fn needs_lua(op: &str) -> bool {
    HAS_INTERPRETER && matches!(op, "script/run" | "script/load")
}

pub(super) fn list(_: &mut Fields<'_>) -> Result<Action> {
    Ok(Action::Script(ScriptOp::List))
}

pub(super) fn delete(fields: &mut Fields<'_>) -> Result<Action> {
    let sha = fields.need("sha", Fields::word)?.parse().ok();
    Ok(Action::Script(ScriptOp::Delete(sha)))
}
