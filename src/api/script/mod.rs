//! The fields of `script/*`.

#[cfg(feature = "scripts")]
pub(super) mod lua;

#[cfg(feature = "scripts")]
pub(super) use lua::{load, run};
#[cfg(not(feature = "scripts"))]
pub(super) use {absent as load, absent as run};

use super::Action;
use super::fields::Fields;
use crate::store::Result;
use crate::store::script::Sha;

#[derive(Debug)]
pub enum ScriptOp {
    #[cfg(feature = "scripts")]
    Lua(lua::LuaOp),
    List,
    /// `None` for text that is no sha, and so names no script.
    Delete(Option<Sha>),
}

/// Whether an op is answered only after the interpreter has had it.
#[inline]
pub fn needs_lua(op: &str) -> bool {
    cfg!(feature = "scripts") && matches!(op, "script/run" | "script/load")
}

pub(super) fn list(_: &mut Fields<'_>) -> Result<Action> {
    Ok(Action::Script(ScriptOp::List))
}

pub(super) fn delete(fields: &mut Fields<'_>) -> Result<Action> {
    let sha = fields.need("sha", Fields::word)?.parse().ok();
    Ok(Action::Script(ScriptOp::Delete(sha)))
}

#[cfg(not(feature = "scripts"))]
pub(super) fn absent(_: &mut Fields<'_>) -> Result<Action> {
    Err(crate::store::Code::ScriptError
        .because("this broker was built without the scripts feature"))
}
