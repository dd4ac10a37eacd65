//! `cjson.encode` and `cjson.decode`, with the settings and messages that they have in Redis.
//!
//! They are written out here because Lua strings are bytes, which `serde_json` cannot carry.

mod decode;
mod encode;

pub use decode::decode;
pub use encode::encode;

const MAX_DEPTH: usize = 1000;

pub enum Error {
    /// An error that is raised in the script, which may catch it.
    Invalid(String),
    Vm(mlua::Error),
}

impl From<mlua::Error> for Error {
    fn from(error: mlua::Error) -> Self {
        Self::Vm(error)
    }
}
