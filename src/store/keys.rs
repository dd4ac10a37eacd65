//! The `kv/*` ops and `txn`.

use super::json::{self, Json, JsonNode};
use super::key::{KEYS, Key};
use super::list::Paging;
use super::ops::{Condition, Op, OpOutcome, SetOp, Test};
use super::record::{KeyEntry, Lease};
use super::{Code, Result, Txn};

impl Txn<'_> {
    pub(super) fn get(&mut self, key: &Key) -> Result<OpOutcome> {
        self.read(key, |entry| match entry.value {
            Some(_) => OpOutcome::Entry(entry.to_json().into()),
            None => OpOutcome::Absent(entry.to_json().into()),
        })
    }

    pub(super) fn set(&mut self, set: &SetOp) -> Result<OpOutcome> {
        let no_connection = || {
            Code::BadRequest
                .because("ephemeral needs an MQTT connection to last as long as: use expire")
        };
        let ownership = set
            .grace
            .map(|grace| self.ownership(grace).ok_or_else(no_connection))
            .transpose()?;
        self.check_version(&set.key, set.if_version)?;
        let lease = Lease {
            expiry: set.expire.map(|expire| self.now.after(expire)),
            ownership,
            parent: None,
        };
        self.put(&set.key, set.value.as_bytes(), lease)
            .map(OpOutcome::Entry)
    }

    pub(super) fn merge(
        &mut self,
        key: &Key,
        patch: &Json,
        if_version: Option<u64>,
    ) -> Result<OpOutcome> {
        self.check_read(key)?;
        self.check_version(key, if_version)?;
        // A set is refused, since its members would go and leave a `setSize` that counts them.
        if self.store.entry(key).is_set {
            let why = format!("{:?} holds a set, which cannot be merged", key.text());
            return Err(Code::Conflict.because(why));
        }
        let (value, lease) = self.read(key, |entry| {
            (json::merged(entry.value, patch.as_bytes()), entry.lease)
        })?;
        self.put(key, &value, lease).map(OpOutcome::Entry)
    }

    pub(super) fn add(&mut self, key: &Key, by: i64) -> Result<OpOutcome> {
        self.check_write(key.topic())?;
        let integer = |value: &[u8]| str::from_utf8(value).ok()?.parse::<i64>().ok();
        let (number, lease) = self.read(key, |entry| {
            (entry.value.map_or(Some(0), integer), entry.lease)
        })?;
        let conflict = |why| Code::Conflict.because(format!("{:?} {why}", key.text()));
        let number = number.ok_or_else(|| conflict("does not hold a 64-bit integer"))?;
        let sum = number
            .checked_add(by)
            .ok_or_else(|| conflict("would overflow a 64-bit integer"))?;
        self.put(key, sum.to_string().as_bytes(), lease)
            .map(OpOutcome::Entry)
    }

    pub(super) fn delete_key(&mut self, key: &Key, if_version: Option<u64>) -> Result<OpOutcome> {
        self.check_version(key, if_version)?;
        self.delete(key)?;
        Ok(OpOutcome::Entry(self.store.entry(key).to_json().into()))
    }

    pub(super) fn list_keys(&mut self, prefix: &str, paging: &Paging) -> Result<OpOutcome> {
        let page = self.page_under(KEYS, prefix, paging)?;
        Ok(OpOutcome::Entries {
            page,
            revision: self.revision(),
        })
    }

    pub(super) fn branch(
        &mut self,
        conditions: &[Condition],
        then: &[Op],
        otherwise: &[Op],
    ) -> Result<OpOutcome> {
        // Every condition is evaluated, so that the rights needed do not depend on earlier results.
        let mut succeeded = true;
        for Condition { key, test } in conditions {
            succeeded &= self.read(key, |entry| test.holds_for(&entry))?;
        }
        let (name, steps) = if succeeded {
            ("then", then)
        } else {
            ("else", otherwise)
        };
        let mut results = Vec::with_capacity(steps.len());
        let mut lists = Vec::new();
        for (index, step) in steps.iter().enumerate() {
            results.push(self.run(step).map_err(|error| error.within(name, index))?);
            if let Op::List { .. } = step {
                lists.push((index, self.count_changes()));
            }
        }
        // A list that came before a change must not have its revision, or a wait would miss it.
        for (index, changes_seen) in lists {
            if let OpOutcome::Entries { revision, .. } = &mut results[index]
                && changes_seen < self.count_changes()
            {
                *revision = self.store.revision;
            }
        }
        Ok(OpOutcome::Branch { succeeded, results })
    }

    /// Checks the right to write and then the version, so a conflict tells no stranger the version.
    fn check_version(&self, key: &Key, expected: Option<u64>) -> Result<()> {
        let Some(expected) = expected else {
            return Ok(());
        };
        self.check_write(key.topic())?;
        let entry = self.store.entry(key);
        if entry.is_at(expected) {
            return Ok(());
        }
        Err(Code::Conflict.because(format!(
            "ifVersion is {expected}, but {:?} is at version {}",
            key.text(),
            entry.version
        )))
    }
}

impl Test {
    fn holds_for(&self, entry: &KeyEntry<'_>) -> bool {
        match self {
            Self::Version(version) => entry.is_at(*version),
            Self::Exists(exists) => entry.value.is_some() == *exists,
            Self::Equals {
                field,
                to,
                is_equal,
            } => {
                let value = entry.value.map(JsonNode::parse);
                let compared = match field {
                    Some(field) => value.as_ref().and_then(|value| value.member(field)),
                    None => value.as_ref(),
                };
                compared.is_some_and(|value| value.equals(&JsonNode::parse(to.as_bytes())))
                    == *is_equal
            }
        }
    }
}
