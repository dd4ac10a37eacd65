//! What takes the sandbox's place in a build without the `scripts` feature.
//!
//! The state refuses requests that need it, so only wills get this far.

use super::{KeySnapshot, Script, ScriptBudget, ScriptCall, Success, missing_interpreter};
use crate::auth::Rights;
use crate::store::Result;

pub const STACK_SIZE: usize = 64 << 10;

pub struct Sandbox;

impl Sandbox {
    pub fn new(_: ScriptBudget) -> Self {
        Self
    }

    pub fn check(_: &Script) -> Result<()> {
        Err(missing_interpreter())
    }

    pub fn run(
        &mut self,
        _: &Script,
        _: &ScriptCall,
        _: KeySnapshot,
        _: Rights,
    ) -> Result<Success> {
        Err(missing_interpreter())
    }
}
