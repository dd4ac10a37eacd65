//! Typed keys into the core's tables. A key that outlives its entry finds nothing.

use std::marker::PhantomData;
use std::num::NonZeroU32;
use std::ops::{Index, IndexMut};

use slab::Slab;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot {
    index: u32,
    generation: NonZeroU32,
}

pub trait Key: Copy {
    fn new(slot: Slot) -> Self;
    fn slot(self) -> Slot;

    /// Small, dense, and reused once the entry has gone.
    #[inline]
    fn index(self) -> usize {
        self.slot().index as usize
    }
}

macro_rules! keys {
    ($($name:ident),*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(Slot);

        impl Key for $name {
            fn new(slot: Slot) -> Self {
                Self(slot)
            }

            #[inline]
            fn slot(self) -> Slot {
                self.0
            }
        }
    )*};
}

keys!(ConnectionKey, SessionKey, FeedKey);

pub struct Table<K, V> {
    entries: Slab<(NonZeroU32, V)>,
    generation: NonZeroU32,
    key: PhantomData<K>,
}

impl<K: Key, V> Table<K, V> {
    pub fn new() -> Self {
        Self {
            entries: Slab::new(),
            generation: NonZeroU32::MIN,
            key: PhantomData,
        }
    }

    fn key(index: usize, generation: NonZeroU32) -> K {
        let index = u32::try_from(index).expect("memory ends before 2^32 entries");
        K::new(Slot { index, generation })
    }

    pub fn insert(&mut self, value: V) -> K {
        self.generation = self.generation.checked_add(1).unwrap_or(NonZeroU32::MIN);
        let index = self.entries.insert((self.generation, value));
        Self::key(index, self.generation)
    }

    pub fn remove(&mut self, key: K) -> V {
        assert!(self.get(key).is_some(), "the key is stale");
        self.entries.remove(key.index()).1
    }

    #[inline]
    pub fn get(&self, key: K) -> Option<&V> {
        let (generation, value) = self.entries.get(key.index())?;
        (*generation == key.slot().generation).then_some(value)
    }

    #[inline]
    pub fn get_mut(&mut self, key: K) -> Option<&mut V> {
        let (generation, value) = self.entries.get_mut(key.index())?;
        (*generation == key.slot().generation).then_some(value)
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// A copy, so that the table can change while it is gone through.
    pub fn keys(&self) -> Vec<K> {
        (self.entries.iter())
            .map(|(index, (generation, _))| Self::key(index, *generation))
            .collect()
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.entries.iter().map(|(_, (_, value))| value)
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.entries.iter_mut().map(|(_, (_, value))| value)
    }
}

impl<K: Key, V> Index<K> for Table<K, V> {
    type Output = V;

    #[inline]
    fn index(&self, key: K) -> &V {
        self.get(key).expect("the key is stale")
    }
}

impl<K: Key, V> IndexMut<K> for Table<K, V> {
    #[inline]
    fn index_mut(&mut self, key: K) -> &mut V {
        self.get_mut(key).expect("the key is stale")
    }
}
