//! Keys that go when something else does: an owner's ephemeral keys, and an instance's rooms.
//!
//! They must all go at once, and there may be millions. So a [`Lapse`] declares them deleted in one
//! step, and they are swept afterwards, a turn at a time. Until then every read takes them for absent.

use std::collections::{BTreeMap, BTreeSet};

use super::key::Key;

/// Says that a holder's keys are deleted if neither their grace nor their revision is above these.
#[derive(Clone, Copy)]
pub(super) struct Lapse {
    pub grace_ms: u64,
    pub revision: u64,
}

/// A key's grace, its revision and its name. A room has no grace.
pub(super) type Dependent = (u64, u64, Key);

/// Keys by the holder that they depend on.
pub(super) struct Dependents<H> {
    /// No set is empty.
    keys: BTreeMap<H, BTreeSet<Dependent>>,
    /// Only a holder with keys to sweep is here. Each lapse has a shorter grace than the one before.
    lapses: BTreeMap<H, Vec<Lapse>>,
}

impl<H> Default for Dependents<H> {
    fn default() -> Self {
        Self {
            keys: BTreeMap::new(),
            lapses: BTreeMap::new(),
        }
    }
}

impl<H: Ord + Clone> Dependents<H> {
    /// How many keys a holder has, with those that have yet to be swept.
    pub fn count(&self, holder: &H) -> usize {
        self.keys.get(holder).map_or(0, BTreeSet::len)
    }

    pub fn holders(&self) -> impl Iterator<Item = &H> {
        self.keys.keys()
    }

    pub fn set(&mut self, holder: &H, dependent: Dependent, is_listed: bool) {
        if is_listed {
            self.keys
                .entry(holder.clone())
                .or_default()
                .insert(dependent);
        } else if let Some(keys) = self.keys.get_mut(holder) {
            keys.remove(&dependent);
            if keys.is_empty() {
                self.keys.remove(holder);
            }
        }
    }

    /// A holder's keys that have not lapsed, shortest grace first.
    pub fn living<'a>(&'a self, holder: &'a H) -> impl Iterator<Item = &'a Dependent> {
        self.by_grace(holder).flat_map(|(keys, grace_ms)| {
            let first = self.lapsed_up_to(holder, grace_ms).map_or(0, |it| it + 1);
            (keys.range((grace_ms, first, Key::first())..)).take_while(move |it| it.0 == grace_ms)
        })
    }

    /// A holder's keys that have lapsed and are yet to be swept.
    pub fn lapsed<'a>(&'a self, holder: &'a H) -> impl Iterator<Item = &'a Key> {
        let runs = self.by_grace(holder).map_while(|(keys, grace_ms)| {
            let last = self.lapsed_up_to(holder, grace_ms)?;
            Some(keys.range((grace_ms, 0, Key::first())..(grace_ms, last + 1, Key::first())))
        });
        runs.flatten().map(|(.., key)| key)
    }

    pub fn all_lapsed(&self) -> impl Iterator<Item = &Key> {
        self.lapses.keys().flat_map(|holder| self.lapsed(holder))
    }

    /// The first holder that has a lapse.
    pub fn first_lapsed(&self) -> Option<&H> {
        self.lapses.keys().next()
    }

    pub fn longest_grace(&self, holder: &H) -> Option<u64> {
        Some(self.keys.get(holder)?.last()?.0)
    }

    /// Each grace that one of a holder's keys has, with all of the holder's keys.
    fn by_grace(
        &self,
        holder: &H,
    ) -> impl Iterator<Item = (&BTreeSet<Dependent>, u64)> + use<'_, H> {
        let first = self
            .keys
            .get(holder)
            .and_then(|keys| Some((keys, keys.first()?.0)));
        std::iter::successors(first, |&(keys, grace_ms)| {
            let mut later = keys.range((grace_ms.checked_add(1)?, 0, Key::first())..);
            Some((keys, later.next()?.0))
        })
    }

    /// The revision up to which a holder's keys of this grace have lapsed.
    fn lapsed_up_to(&self, holder: &H, grace_ms: u64) -> Option<u64> {
        let lapse = self
            .lapses_of(holder)
            .iter()
            .rfind(|it| it.grace_ms >= grace_ms);
        lapse.map(|it| it.revision)
    }

    pub fn has_lapsed(&self, holder: &H, grace_ms: u64, revision: u64) -> bool {
        self.lapsed_up_to(holder, grace_ms)
            .is_some_and(|last| revision <= last)
    }

    #[inline]
    pub fn has_lapses(&self) -> bool {
        !self.lapses.is_empty()
    }

    pub fn lapses_of(&self, holder: &H) -> &[Lapse] {
        self.lapses.get(holder).map_or(&[], Vec::as_slice)
    }

    /// A holder's lapses with one more, which has the latest revision.
    pub fn lapses_with(&self, holder: &H, new: Lapse) -> Vec<Lapse> {
        let longer = self
            .lapses_of(holder)
            .iter()
            .filter(|it| it.grace_ms > new.grace_ms);
        longer.copied().chain([new]).collect()
    }

    /// Whether a holder has lapses that nothing is left of.
    pub fn is_swept(&self, holder: &H) -> bool {
        self.lapses.contains_key(holder) && self.lapsed(holder).next().is_none()
    }

    /// Returns those that the holder had.
    pub fn set_lapses(&mut self, holder: &H, lapses: Vec<Lapse>) -> Vec<Lapse> {
        let old = match lapses.is_empty() {
            true => self.lapses.remove(holder),
            false => self.lapses.insert(holder.clone(), lapses),
        };
        old.unwrap_or_default()
    }
}
