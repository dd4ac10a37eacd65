//! How the store is written to the log, and read back from it.

use super::Store;
use super::dependents::Lapse;
use super::key::Key;
use super::members::SetId;
use super::record::{KeyRecord, Owner};
use super::table::Absence;
use crate::log::Journal;
use crate::log::codec::{Decoder, Encode, Malformed};

/// This table has one row with an empty key: the highest version and revision that were forgotten.
const FORGOTTEN: u8 = 32;
/// This table maps a topic to its key's state, as laid out in `record.rs`.
const RECORDS: u8 = 33;
/// This table maps an owner's client id and user to two clock times: when it disconnected, and
/// until when its keys stay whatever their grace.
const ABSENCES: u8 = 34;
/// This table maps a topic to the id of its set.
const SETS: u8 = 35;
/// This table has an empty row for each member, keyed by the set's id and then the member.
const MEMBERS: u8 = 36;
/// This table has one row with an empty key: a number that every key's next version is above.
const VERSION_FLOOR: u8 = 37;
/// This table maps an owner to its lapses, each a grace and a revision.
const OWNER_LAPSES: u8 = 38;
/// This table maps an instance's topic to the lapse of its rooms.
const PARENT_LAPSES: u8 = 39;
/// This table maps a script's SHA-1 to its source.
pub(super) const SCRIPTS: u8 = 60;
/// This table maps a number to an encoded will whose script has yet to take effect.
pub(super) const OWED_WILLS: u8 = 61;

fn write(journal: &mut Journal, table: u8, key: &[u8], value: Option<&[u8]>) {
    match value {
        Some(value) => journal.put(table, key, value),
        None => journal.delete(table, key),
    }
}

pub(super) fn write_forgotten(journal: &mut Journal, version: u64, revision: u64) {
    let mut row = Vec::new();
    row.put_varint(version);
    row.put_varint(revision);
    write(journal, FORGOTTEN, &[], Some(&row));
}

pub(super) fn write_version_floor(journal: &mut Journal, floor: u64) {
    let mut row = Vec::new();
    row.put_varint(floor);
    write(journal, VERSION_FLOOR, &[], Some(&row));
}

pub(super) fn write_record(journal: &mut Journal, key: &Key, record: Option<&KeyRecord>) {
    write(
        journal,
        RECORDS,
        key.topic().as_bytes(),
        record.map(KeyRecord::row),
    );
}

pub(super) fn write_absence(journal: &mut Journal, owner: &Owner, absence: Option<Absence>) {
    let (mut key, mut row) = (Vec::new(), Vec::new());
    owner.encode(&mut key);
    if let Some(absence) = absence {
        row.put_varint(absence.since);
        row.put_varint(absence.extended_until);
    }
    write(journal, ABSENCES, &key, absence.map(|_| &row[..]));
}

pub(super) fn write_owner_lapses(journal: &mut Journal, owner: &Owner, lapses: &[Lapse]) {
    let mut key = Vec::new();
    owner.encode(&mut key);
    write(
        journal,
        OWNER_LAPSES,
        &key,
        encode_lapses(lapses).as_deref(),
    );
}

pub(super) fn write_parent_lapses(journal: &mut Journal, parent: &Key, lapses: &[Lapse]) {
    write(
        journal,
        PARENT_LAPSES,
        parent.topic().as_bytes(),
        encode_lapses(lapses).as_deref(),
    );
}

fn encode_lapses(lapses: &[Lapse]) -> Option<Vec<u8>> {
    let mut row = Vec::new();
    row.put_list(lapses, |row, it| {
        row.put_varints([it.grace_ms, it.revision])
    });
    (!lapses.is_empty()).then_some(row)
}

fn decode_lapses(row: Option<&[u8]>) -> Result<Vec<Lapse>, Malformed> {
    let lapse = |input: &mut Decoder<'_>| {
        let (grace_ms, revision) = (input.varint()?, input.varint()?);
        (revision < u64::MAX)
            .then_some(Lapse { grace_ms, revision })
            .ok_or(Malformed)
    };
    row.map_or(Ok(Vec::new()), |row| Decoder::new(row).list(lapse))
}

pub(super) fn write_set(journal: &mut Journal, key: &Key, set: Option<SetId>) {
    let row = set.map(encode_set_id);
    write(journal, SETS, key.topic().as_bytes(), row.as_deref());
}

pub(super) fn write_member(journal: &mut Journal, set: SetId, member: &[u8], is_member: bool) {
    let mut key = encode_set_id(set);
    key.extend_from_slice(member);
    write(journal, MEMBERS, &key, is_member.then_some(&[]));
}

fn encode_set_id(set: SetId) -> Vec<u8> {
    let mut out = Vec::new();
    out.put_varint(set.revision);
    out.put_varint(set.step);
    out
}

fn decode_set_id(input: &mut Decoder<'_>) -> Result<SetId, Malformed> {
    Ok(SetId {
        revision: input.varint()?,
        step: input.varint()?,
    })
}

impl Store {
    /// Takes in one recovered row, or its deletion.
    pub fn restore(
        &mut self,
        table: u8,
        key: &[u8],
        value: Option<&[u8]>,
    ) -> Result<(), Malformed> {
        match (table, value) {
            (FORGOTTEN, Some(row)) => {
                let mut row = Decoder::new(row);
                self.forgotten_version = row.varint()?;
                self.forgotten_revision = row.varint()?;
                self.revision = self.revision.max(self.forgotten_revision);
            }
            (VERSION_FLOOR, Some(row)) => self.version_floor = Decoder::new(row).varint()?,
            (RECORDS, _) => {
                let topic = str::from_utf8(key)
                    .ok()
                    .filter(|topic| u16::try_from(topic.len()).is_ok());
                let key = Key::stored(topic.ok_or(Malformed)?);
                let record = value
                    .map(|row| KeyRecord::from_row(&key, row))
                    .transpose()?;
                self.revision = self
                    .revision
                    .max(record.as_ref().map_or(0, KeyRecord::revision));
                self.table.replace(&key, record);
            }
            (ABSENCES, _) => {
                let owner = Owner::decode(&mut Decoder::new(key))?;
                let absence = value.map(Decoder::new).map(|mut row| {
                    Ok(Absence {
                        since: row.varint()?,
                        extended_until: row.varint()?,
                    })
                });
                self.table.set_absence(&owner, absence.transpose()?);
            }
            (OWNER_LAPSES, _) => {
                let owner = Owner::decode(&mut Decoder::new(key))?;
                self.table.set_owner_lapses(&owner, decode_lapses(value)?);
            }
            (PARENT_LAPSES, _) => {
                let parent = Key::stored(str::from_utf8(key).map_err(|_| Malformed)?);
                self.table
                    .children
                    .set_lapses(&parent, decode_lapses(value)?);
            }
            (SETS, _) => {
                let key = Key::stored(str::from_utf8(key).map_err(|_| Malformed)?);
                let set = value.map(|row| decode_set_id(&mut Decoder::new(row)));
                self.members.assign(&key, set.transpose()?);
            }
            (MEMBERS, _) => {
                let mut key = Decoder::new(key);
                let set = decode_set_id(&mut key)?;
                self.members.set(set, key.rest(), value.is_some());
            }
            (SCRIPTS, _) => self.scripts.restore_script(key, value)?,
            (OWED_WILLS, _) => self.scripts.restore_will(key, value)?,
            _ => return Err(Malformed),
        }
        Ok(())
    }
}
