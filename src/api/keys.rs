//! The `kv/*` ops.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use super::fields::invalid;
use super::values::{
    AnyJson, Lifetime, LooseText, PageLimit, Seconds, ShortText, WaitTimeout, Whole, after_wait,
    paging, whole,
};
use super::{Action, OpRequest};
use crate::store::{
    self, Encoded, EntryJson, Key, KeyError, MAX_KEY_LEN, Op, Result, SetOp, Watch,
};

#[derive(Deserialize, JsonSchema)]
#[serde(try_from = "LooseText")]
#[schemars(inline, with = "LooseText", extend("pattern" = "^[^$+#][^+#]*$", "maxLength" = MAX_KEY_LEN))]
pub(super) struct PlainKey(pub Key);

impl TryFrom<LooseText> for PlainKey {
    type Error = KeyError;

    fn try_from(text: LooseText) -> std::result::Result<Self, KeyError> {
        Key::plain(&text.0).map(Self)
    }
}

/// A key, or the topic of a room or of an instance.
#[derive(Deserialize, JsonSchema)]
#[serde(try_from = "LooseText")]
#[schemars(inline, with = "LooseText", extend("pattern" = "^[^+#]+$"))]
pub(super) struct ReadableKey(pub Key);

impl TryFrom<LooseText> for ReadableKey {
    type Error = KeyError;

    fn try_from(text: LooseText) -> std::result::Result<Self, KeyError> {
        Key::readable(&text.0).map(Self)
    }
}

/// Reads a key.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct GetKey {
    key: ReadableKey,
    /// Waits until the version is greater than this.
    wait_version: Option<Whole>,
    wait_timeout: Option<WaitTimeout>,
}

impl OpRequest for GetKey {
    type Reply = EntryJson<'static>;

    fn action(self) -> Result<Action> {
        let key = self.key.0;
        let watch = self.wait_version.map(|Whole(above)| Watch::Version {
            key: key.clone(),
            above,
        });
        Ok(after_wait(watch, self.wait_timeout, Op::Get { key }))
    }
}

/// Sets a key, and replaces its expiry and owner.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct SetKey {
    key: PlainKey,
    value: AnyJson,
    if_version: Option<IfVersion>,
    /// Deletes the key this many seconds after this write.
    expire: Option<Lifetime>,
    /// Deletes the key when the caller's MQTT connection ends.
    ephemeral: Option<bool>,
    /// The seconds for which an ephemeral key outlives its connection.
    grace: Option<Seconds>,
}

impl OpRequest for SetKey {
    type Reply = EntryJson<'static>;

    fn action(self) -> Result<Action> {
        Ok(Action::Store(Op::Set(SetOp {
            key: self.key.0,
            value: self.value.checked("value")?,
            if_version: self.if_version.map(IfVersion::get),
            expire: self.expire.map(|it| it.ms),
            grace: match (self.ephemeral, self.grace) {
                (Some(true), grace) => Some(grace.map_or(0, |it| it.ms)),
                (_, None) => None,
                (_, Some(_)) => return Err(invalid("grace", "needs \"ephemeral\":true")),
            },
        })))
    }
}

/// The version that the key must have. 0 also matches any absent key.
#[derive(Deserialize, JsonSchema)]
#[serde(transparent)]
struct IfVersion(Whole);

impl IfVersion {
    fn get(self) -> u64 {
        self.0.into()
    }
}

/// Changes some members of a key's value.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct MergeKey {
    key: PlainKey,
    /// An RFC 7396 merge patch.
    value: AnyJson,
    if_version: Option<IfVersion>,
}

impl OpRequest for MergeKey {
    type Reply = EntryJson<'static>;

    fn action(self) -> Result<Action> {
        Ok(Action::Store(Op::Merge {
            key: self.key.0,
            patch: self.value.checked("value")?,
            if_version: self.if_version.map(IfVersion::get),
        }))
    }
}

/// Adds to a key's whole number. An absent key counts as 0.
#[derive(Deserialize, JsonSchema)]
pub(super) struct AddToKey {
    key: PlainKey,
    #[serde(deserialize_with = "signed")]
    by: i64,
}

fn signed<'de, D: Deserializer<'de>>(input: D) -> std::result::Result<i64, D::Error> {
    whole(input, i64::MIN..=i64::MAX)
}

impl OpRequest for AddToKey {
    type Reply = EntryJson<'static>;

    fn action(self) -> Result<Action> {
        let (key, by) = (self.key.0, self.by);
        Ok(Action::Store(Op::Add { key, by }))
    }
}

/// Deletes a key.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct DeleteKey {
    key: PlainKey,
    if_version: Option<IfVersion>,
}

impl OpRequest for DeleteKey {
    type Reply = EntryJson<'static>;

    fn action(self) -> Result<Action> {
        Ok(Action::Store(Op::Delete {
            key: self.key.0,
            if_version: self.if_version.map(IfVersion::get),
        }))
    }
}

/// Lists keys in byte order.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct ListKeys {
    prefix: Option<LooseText>,
    /// The last key of the page before.
    after: Option<ShortText<MAX_KEY_LEN>>,
    limit: Option<PageLimit>,
    /// Waits for a change since the list that had this `revision`.
    wait_revision: Option<Whole>,
    wait_timeout: Option<WaitTimeout>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct KeyList<'a> {
    pub entries: Encoded<'a, Vec<EntryJson<'a>>>,
    pub more: bool,
    pub revision: u64,
}

impl OpRequest for ListKeys {
    type Reply = KeyList<'static>;

    fn action(self) -> Result<Action> {
        let prefix = self.prefix.map(String::from).unwrap_or_default();
        store::check_prefix(&prefix).map_err(|why| invalid("prefix", why))?;
        let watch = (self.wait_revision).map(|Whole(since)| Watch::keys(&prefix, since));
        let paging = paging(self.after, self.limit);
        Ok(after_wait(
            watch,
            self.wait_timeout,
            Op::List { prefix, paging },
        ))
    }
}
