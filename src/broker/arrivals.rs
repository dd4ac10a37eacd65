//! Clients that have reached the broker, and wait for it.

use super::Core;
use crate::log::codec::{Decoder, Malformed};

#[derive(Default)]
pub struct Arrivals {}

/// More time for clients that wait for the broker.
pub struct Extension {}

impl Extension {
    pub fn encode(&self, _out: &mut Vec<u8>) {}

    pub fn decode(_input: &mut Decoder<'_>) -> Result<Self, Malformed> {
        Ok(Self {})
    }
}

impl Core {
    pub(super) fn apply_extension(&mut self, _extension: &Extension) {}
}
