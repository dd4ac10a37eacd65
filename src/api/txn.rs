//! The `txn` op.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use super::fields::{Fields, excerpt, invalid};
use super::keys::ReadableKey;
use super::values::{AnyJson, Items, LooseText, Whole};
use super::{Action, OPS, OpRequest, OpSpec, openapi};
use crate::store::{Code, Condition, Encoded, Op, Result, Test};

/// How many conditions and steps a transaction may have in all.
const MAX_TXN_ITEMS: usize = 128;

type TxnItems<T> = Option<Items<T, MAX_TXN_ITEMS>>;

/// Runs `then` if every condition holds, and `else` otherwise. All of it commits, or none.
#[derive(Deserialize, JsonSchema)]
pub(super) struct RunTxn {
    r#if: TxnItems<TxnCondition>,
    then: TxnItems<TxnStep>,
    r#else: TxnItems<TxnStep>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct TxnResults<'a> {
    pub succeeded: bool,
    pub results: Vec<Encoded<'a, StepReply>>,
}

impl OpRequest for RunTxn {
    type Reply = TxnResults<'static>;

    fn action(self) -> Result<Action> {
        let conditions = self.r#if.unwrap_or_default();
        let [then, otherwise] = [self.then, self.r#else].map(Option::unwrap_or_default);
        if conditions.0.len() + then.0.len() + otherwise.0.len() > MAX_TXN_ITEMS {
            return Err(Code::TooLarge.because(format!(
                "if, then and else have more than {MAX_TXN_ITEMS} items in all"
            )));
        }
        Ok(Action::Store(Op::Branch {
            conditions: each("if", conditions, TxnCondition::read)?,
            then: each("then", then, TxnStep::read)?,
            otherwise: each("else", otherwise, TxnStep::read)?,
        }))
    }
}

fn each<Item, T>(
    list: &str,
    items: Items<Item, MAX_TXN_ITEMS>,
    read: fn(&mut Fields<'_>) -> Result<T>,
) -> Result<Vec<T>> {
    let items = items.0.iter().enumerate().map(|(index, item)| {
        Fields::nested(item)
            .and_then(|mut fields| read(&mut fields))
            .map_err(|error| error.within(list, index))
    });
    items.collect()
}

/// A key, and exactly one of `version`, `exists`, `equals` and `notEquals`.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct TxnCondition {
    key: ReadableKey,
    version: Option<Whole>,
    exists: Option<bool>,
    #[serde(default, deserialize_with = "AnyJson::given")]
    equals: Option<AnyJson>,
    #[serde(default, deserialize_with = "AnyJson::given")]
    not_equals: Option<AnyJson>,
    /// The top-level member to compare, in place of the whole value.
    field: Option<LooseText>,
}

impl TxnCondition {
    fn read(fields: &mut Fields<'_>) -> Result<Condition> {
        let given: Self = fields.read("a condition")?;
        let field = given.field.map(String::from);
        let test = match (given.version, given.exists, given.equals, given.not_equals) {
            (None, None, Some(to), None) => Test::Equals {
                field,
                to: to.checked("equals")?,
                is_equal: true,
            },
            (None, None, None, Some(to)) => Test::Equals {
                field,
                to: to.checked("notEquals")?,
                is_equal: false,
            },
            (_, _, None, None) if field.is_some() => {
                return Err(invalid("field", "needs equals or notEquals"));
            }
            (Some(Whole(version)), None, None, None) => Test::Version(version),
            (None, Some(exists), None, None) => Test::Exists(exists),
            _ => {
                let why = "needs exactly one of version, exists, equals and notEquals";
                return Err(invalid("a condition", why));
            }
        };
        let key = given.key.0;
        Ok(Condition { key, test })
    }
}

/// The request of another op, which its field `op` names.
struct TxnStep;

fn step_ops() -> impl Iterator<Item = &'static OpSpec> {
    OPS.iter()
        .filter(|spec| spec.name.starts_with("kv/") || spec.name == "publish")
}

impl TxnStep {
    fn read(fields: &mut Fields<'_>) -> Result<Op> {
        let name = fields
            .take_text("op")?
            .ok_or_else(|| invalid("op", "is required"))?;
        let spec = step_ops().find(|spec| spec.name == name).ok_or_else(|| {
            let name = excerpt(&name);
            invalid(
                "op",
                format_args!("must be a kv/* op or publish, not {name:?}"),
            )
        })?;
        match spec.parse(fields)? {
            Action::Store(op) => Ok(op),
            _ => Err(invalid(
                "a step",
                "cannot wait: leave out waitVersion or waitRevision",
            )),
        }
    }
}

impl JsonSchema for TxnStep {
    fn schema_name() -> Cow<'static, str> {
        "TxnStep".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let steps = step_ops().map(|spec| openapi::step(spec, generator));
        json_schema!({"oneOf": Vec::from_iter(steps)})
    }
}

/// The usual reply of a step's op.
pub(super) struct StepReply;

impl JsonSchema for StepReply {
    fn schema_name() -> Cow<'static, str> {
        "StepReply".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let mut replies = Vec::from_iter(step_ops().map(|spec| openapi::success(spec, generator)));
        replies.dedup();
        json_schema!({"anyOf": replies})
    }
}
