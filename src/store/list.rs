//! Lists, a page at a time.

use super::key::{KEYS, ROOMS, SERVICES};
use super::record::KeyRecord;
use super::{Code, Encoded, Op, Result, Store, Txn, services};

/// The most bytes in a page. Only a page's first item may take it past this.
pub const MAX_PAGE_BYTES: usize = 4 << 20;

/// A list that would pass over more lapsed keys than this is better put off until they are swept.
const MAX_LAPSED: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Paging {
    /// The name of the last item of the page before.
    pub after: Option<String>,
    pub limit: usize,
}

/// A JSON array that stops growing at a number of items or of bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListPage {
    array: Vec<u8>,
    room: usize,
    has_more: bool,
}

impl ListPage {
    pub fn new(limit: usize) -> Self {
        Self {
            array: b"[]".to_vec(),
            room: limit,
            has_more: false,
        }
    }

    /// Adds an item, or else notes that there are more and returns false.
    pub fn push(&mut self, item: &[u8]) -> bool {
        let is_first = self.is_empty();
        if self.room == 0 || (!is_first && self.array.len() + item.len() >= MAX_PAGE_BYTES) {
            self.has_more = true;
            return false;
        }
        self.room -= 1;
        self.array.pop();
        if !is_first {
            self.array.push(b',');
        }
        self.array.extend_from_slice(item);
        self.array.push(b']');
        true
    }

    pub fn is_empty(&self) -> bool {
        self.array == b"[]"
    }

    /// The array, each of whose items is the JSON of a `T`.
    pub fn items<T>(&self) -> Encoded<'_, Vec<T>> {
        Encoded::new(&self.array)
    }

    pub fn size(&self) -> usize {
        self.array.len()
    }

    pub fn has_more(&self) -> bool {
        self.has_more
    }
}

impl Store {
    /// Whether an op has a list that too many lapsed keys are in the way of.
    pub fn awaits_sweep(&self, op: &Op) -> bool {
        let (tree, prefix, paging) = match op {
            _ if !self.is_sweeping() => return false,
            Op::List { prefix, paging } => (KEYS, [KEYS, prefix].concat(), paging),
            Op::ListRooms { paging } => (ROOMS, ROOMS.into(), paging),
            Op::ListInstances {
                service: None,
                paging,
            } => (SERVICES, SERVICES.into(), paging),
            Op::ListInstances {
                service: Some(name),
                paging,
            } => (SERVICES, services::prefix_of(name.as_str()), paging),
            Op::Branch {
                then, otherwise, ..
            } => return then.iter().chain(otherwise).any(|it| self.awaits_sweep(it)),
            _ => return false,
        };
        let after = paging.after.as_ref().map(|after| [tree, after].concat());
        let entries = self.entries_under(&prefix, after.as_deref());
        let mut listed = 0;
        let passed = entries.take_while(|entry| {
            listed += usize::from(entry.value.is_some());
            listed <= paging.limit
        });
        passed
            .filter(|entry| entry.value.is_none())
            .nth(MAX_LAPSED)
            .is_some()
    }
}

impl Txn<'_> {
    /// A page of the retained payloads of those of `records` that the caller may read.
    pub(super) fn page<'s>(
        &self,
        records: impl Iterator<Item = &'s KeyRecord>,
        limit: usize,
    ) -> Listed {
        let mut listed = Listed {
            page: ListPage::new(limit),
            skipped: 0,
        };
        for record in records.filter(|it| !self.store.table.has_lapsed(&it.entry())) {
            if !self.caller.rights.may_read(record.topic()) {
                listed.skipped += 1;
            } else if !listed.page.push(&record.entry().payload()) {
                break;
            }
        }
        listed
    }

    /// A page of what lies in one of the store's trees under `prefix`.
    pub(super) fn page_under(
        &mut self,
        tree: &str,
        prefix: &str,
        paging: &Paging,
    ) -> Result<ListPage> {
        let prefix = [tree, prefix].concat();
        let after = paging.after.as_ref().map(|after| [tree, after].concat());
        let parts = self.caller.rights.narrow(&prefix);
        let records = parts
            .iter()
            .flat_map(|part| self.store.table.live.under(part, after.as_deref()));
        let listed = self.page(records, paging.limit);
        self.charge_for(listed)
    }

    /// Charges for the keys that a list skipped, lest a transaction walk the store many times.
    pub(super) fn charge_for(&mut self, listed: Listed) -> Result<ListPage> {
        self.skipped += listed.skipped;
        if self.skipped > self.store.usage().keys.max(self.store.limit.keys) {
            return Err(Code::TooLarge
                .because("the lists pass over too many unreadable keys: give each a prefix"));
        }
        self.spend(listed.page.array.len())?;
        Ok(listed.page)
    }
}

pub(super) struct Listed {
    page: ListPage,
    skipped: usize,
}
