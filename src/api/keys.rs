//! The fields of `kv/*` and `txn`.

use serde_json::value::RawValue;

use super::fields::{Fields, excerpt, invalid};
use super::{Action, table};
use crate::store::{self, Code, Condition, Key, MAX_KEY_LEN, Op, Result, SetOp, Test, Watch};

/// How many conditions and steps a transaction may have in all.
const MAX_TXN_ITEMS: usize = 128;

pub(super) fn get(fields: &mut Fields<'_>) -> Result<Action> {
    let key = readable_key(fields)?;
    let watch = fields.counter("waitVersion")?.map(|above| Watch::Version {
        key: key.clone(),
        above,
    });
    fields.after_wait(watch, Op::Get { key })
}

pub(super) fn set(fields: &mut Fields<'_>) -> Result<Action> {
    Ok(Action::Store(Op::Set(SetOp {
        key: plain_key(fields)?,
        value: fields.need("value", Fields::json)?,
        if_version: fields.counter("ifVersion")?,
        expire: fields.lifetime("expire")?,
        grace: match (fields.flag("ephemeral")?, fields.grace()?) {
            (Some(true), grace) => Some(grace.unwrap_or(0)),
            (_, None) => None,
            (_, Some(_)) => return Err(invalid("grace", "needs \"ephemeral\":true")),
        },
    })))
}

pub(super) fn merge(fields: &mut Fields<'_>) -> Result<Action> {
    Ok(Action::Store(Op::Merge {
        key: plain_key(fields)?,
        patch: fields.need("value", Fields::json)?,
        if_version: fields.counter("ifVersion")?,
    }))
}

pub(super) fn add(fields: &mut Fields<'_>) -> Result<Action> {
    Ok(Action::Store(Op::Add {
        key: plain_key(fields)?,
        by: fields.need("by", |fields, name| {
            fields.integer(name, i64::MIN..=i64::MAX)
        })?,
    }))
}

pub(super) fn delete(fields: &mut Fields<'_>) -> Result<Action> {
    Ok(Action::Store(Op::Delete {
        key: plain_key(fields)?,
        if_version: fields.counter("ifVersion")?,
    }))
}

pub(super) fn list(fields: &mut Fields<'_>) -> Result<Action> {
    let prefix = fields
        .checked("prefix", |text| {
            store::check_prefix(text).map(|()| text.to_owned())
        })?
        .unwrap_or_default();
    let watch = fields
        .counter("waitRevision")?
        .map(|since| Watch::keys(&prefix, since));
    let paging = fields.paging(MAX_KEY_LEN)?;
    fields.after_wait(watch, Op::List { prefix, paging })
}

pub(super) fn txn(fields: &mut Fields<'_>) -> Result<Action> {
    let conditions = fields.list("if", MAX_TXN_ITEMS)?;
    let then = fields.list("then", MAX_TXN_ITEMS)?;
    let otherwise = fields.list("else", MAX_TXN_ITEMS)?;
    if conditions.len() + then.len() + otherwise.len() > MAX_TXN_ITEMS {
        return Err(Code::TooLarge.because(format!(
            "if, then and else have more than {MAX_TXN_ITEMS} items in all"
        )));
    }
    Ok(Action::Store(Op::Branch {
        conditions: each("if", &conditions, condition)?,
        then: each("then", &then, step)?,
        otherwise: each("else", &otherwise, step)?,
    }))
}

fn each<T>(
    list: &str,
    items: &[&RawValue],
    read: fn(&mut Fields<'_>) -> Result<T>,
) -> Result<Vec<T>> {
    let read = |(index, item): (usize, &&RawValue)| {
        Fields::nested(item)
            .and_then(|mut fields| read(&mut fields))
            .map_err(|error| error.within(list, index))
    };
    items.iter().enumerate().map(read).collect()
}

fn condition(fields: &mut Fields<'_>) -> Result<Condition> {
    fields.allow_only(
        "a condition",
        &["key", "version", "exists", "equals", "notEquals", "field"],
    )?;
    let key = readable_key(fields)?;
    let field = fields.word("field")?.map(String::from);
    let tests = (
        fields.counter("version")?,
        fields.flag("exists")?,
        fields.json("equals")?,
        fields.json("notEquals")?,
    );
    let test = match tests {
        (None, None, Some(to), None) => Test::Equals {
            field,
            to,
            is_equal: true,
        },
        (None, None, None, Some(to)) => Test::Equals {
            field,
            to,
            is_equal: false,
        },
        (_, _, None, None) if field.is_some() => {
            return Err(invalid("field", "needs equals or notEquals"));
        }
        (Some(version), None, None, None) => Test::Version(version),
        (None, Some(exists), None, None) => Test::Exists(exists),
        _ => {
            return Err(invalid(
                "a condition",
                "needs exactly one of version, exists, equals and notEquals",
            ));
        }
    };
    Ok(Condition { key, test })
}

fn step(fields: &mut Fields<'_>) -> Result<Op> {
    let name = fields.need("op", Fields::text)?;
    let spec =
        table::find(&name).filter(|spec| spec.name.starts_with("kv/") || spec.name == "publish");
    let spec = spec.ok_or_else(|| {
        invalid(
            "op",
            format_args!("must be a kv/* op or publish, not {:?}", excerpt(&name)),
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

fn plain_key(fields: &mut Fields<'_>) -> Result<Key> {
    fields.need("key", |fields, name| fields.checked(name, Key::plain))
}

fn readable_key(fields: &mut Fields<'_>) -> Result<Key> {
    fields.need("key", |fields, name| fields.checked(name, Key::readable))
}
