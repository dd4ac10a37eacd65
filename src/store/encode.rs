//! Writing typed values as JSON, around parts that are JSON already.

use std::borrow::Cow;
use std::io;
use std::marker::PhantomData;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Serialize, Serializer};
use serde_json::ser::Formatter;

use crate::mqtt::position::format_time;

/// The JSON of a value.
pub fn to_json(value: &impl Serialize) -> Vec<u8> {
    let mut out = Vec::with_capacity(128);
    write_json(&mut out, value);
    out
}

pub fn write_json(out: &mut Vec<u8>, value: &impl Serialize) {
    let mut serializer = serde_json::Serializer::with_formatter(out, BytesAreJson);
    (value.serialize(&mut serializer)).expect("plain data always serializes");
}

/// The JSON of a `T`, which [`write_json`] copies as it stands. `RawValue` would parse it again.
pub struct Encoded<'a, T = serde_json::Value>(&'a [u8], PhantomData<T>);

impl<'a, T> Encoded<'a, T> {
    pub fn new(json: &'a [u8]) -> Self {
        Self(json, PhantomData)
    }
}

impl<T> Serialize for Encoded<'_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}

impl<T: JsonSchema> JsonSchema for Encoded<'_, T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        T::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        generator.subschema_for::<T>()
    }
}

/// JSON has no bytes, which leaves that type of serde's free for [`Encoded`].
struct BytesAreJson;

impl Formatter for BytesAreJson {
    fn write_byte_array<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        json: &[u8],
    ) -> io::Result<()> {
        out.write_all(json)
    }
}

/// Unix milliseconds, which are written as RFC 3339.
#[derive(Clone, Copy, JsonSchema)]
#[schemars(inline, description = "", extend("format" = "date-time"))]
pub struct WallTime(#[schemars(with = "String")] pub u64);

impl Serialize for WallTime {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_time(self.0))
    }
}

/// A JSON object whose members vary, as in a trace's line or a command's request.
pub struct Object(Vec<u8>);

impl Object {
    /// The JSON of the members that `fill` adds.
    pub fn with(fill: impl FnOnce(&mut Self)) -> Vec<u8> {
        let mut object = Self(b"{".to_vec());
        fill(&mut object);
        object.0.push(b'}');
        object.0
    }

    pub fn put(&mut self, name: &str, value: impl Serialize) -> &mut Self {
        self.0.extend((self.0 != b"{").then_some(b','));
        write_json(&mut self.0, &name);
        self.0.push(b':');
        write_json(&mut self.0, &value);
        self
    }
}
