//! Values under topic filters, found by topic.

use foldhash::HashMap;
use slab::Slab;
use smallvec::SmallVec;

const ROOT: usize = 0;

pub struct Trie<K, V> {
    nodes: Slab<Node<K, V>>,
}

struct Node<K, V> {
    literals: HashMap<Box<str>, usize>,
    /// The children for `+` and `#`, which every lookup asks for.
    plus: Option<usize>,
    hash: Option<usize>,
    /// Sorted by key.
    entries: Vec<(K, V)>,
}

impl<K, V> Node<K, V> {
    fn new() -> Self {
        Self {
            literals: HashMap::default(),
            plus: None,
            hash: None,
            entries: Vec::new(),
        }
    }

    fn child(&self, level: &str) -> Option<usize> {
        match level {
            "+" => self.plus,
            "#" => self.hash,
            _ => self.literals.get(level).copied(),
        }
    }

    fn set_child(&mut self, level: &str, child: Option<usize>) {
        match (level, child) {
            ("+", _) => self.plus = child,
            ("#", _) => self.hash = child,
            (_, Some(child)) => drop(self.literals.insert(level.into(), child)),
            (_, None) => drop(self.literals.remove(level)),
        }
    }

    fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.literals.is_empty() && self.plus.or(self.hash).is_none()
    }
}

impl<K: Copy + Ord, V: Copy> Trie<K, V> {
    pub fn new() -> Self {
        let mut nodes = Slab::new();
        nodes.insert(Node::new());
        Self { nodes }
    }

    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// Adds the entry, or replaces the one that `filter` has under `key`.
    pub fn insert(&mut self, filter: &str, key: K, value: V) {
        let mut node = ROOT;
        for level in filter.split('/') {
            node = self.nodes[node].child(level).unwrap_or_else(|| {
                let child = self.nodes.insert(Node::new());
                self.nodes[node].set_child(level, Some(child));
                child
            });
        }
        let entries = &mut self.nodes[node].entries;
        if entries.is_empty() {
            // Most filters have one subscriber, and a Vec would start with room for four.
            entries.reserve_exact(1);
        }
        match entries.binary_search_by_key(&key, |entry| entry.0) {
            Ok(index) => entries[index].1 = value,
            Err(index) => entries.insert(index, (key, value)),
        }
    }

    pub fn remove(&mut self, filter: &str, key: K) {
        let mut path: SmallVec<[(usize, &str); 8]> = SmallVec::new();
        let mut node = ROOT;
        for level in filter.split('/') {
            let Some(child) = self.nodes[node].child(level) else {
                return;
            };
            path.push((node, level));
            node = child;
        }
        let entries = &mut self.nodes[node].entries;
        if let Ok(index) = entries.binary_search_by_key(&key, |entry| entry.0) {
            entries.remove(index);
        }
        while self.nodes[node].is_empty()
            && let Some((parent, level)) = path.pop()
        {
            self.nodes.remove(node);
            self.nodes[parent].set_child(level, None);
            node = parent;
        }
    }

    /// Appends the entries of every filter that matches `topic`.
    pub fn collect(&self, topic: &str, found: &mut impl Extend<(K, V)>) {
        // The `+` children that are still to be followed, each with the levels below it.
        let mut forks: SmallVec<[(usize, Option<&str>); 8]> = SmallVec::new();
        let mut next = Some((ROOT, Some(topic)));
        while let Some((index, rest)) = next.take().or_else(|| forks.pop()) {
            let node = &self.nodes[index];
            let wildcards_apply = index != ROOT || !topic.starts_with('$');
            if wildcards_apply && let Some(hash) = node.hash {
                found.extend(self.nodes[hash].entries.iter().copied());
            }
            let Some(rest) = rest else {
                found.extend(node.entries.iter().copied());
                continue;
            };
            let plus = node.plus.filter(|_| wildcards_apply);
            if plus.is_none() && node.literals.is_empty() {
                continue;
            }
            let (level, below) = match rest.bytes().position(|byte| byte == b'/') {
                Some(slash) => (&rest[..slash], Some(&rest[slash + 1..])),
                None => (rest, None),
            };
            let literal = node.literals.get(level).copied();
            next = literal.or(plus).map(|child| (child, below));
            if let Some((_, plus)) = literal.zip(plus) {
                forks.push((plus, below));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::mqtt::topic;

    fn path(rng: &mut fastrand::Rng, levels: &[&str]) -> String {
        let chosen: Vec<_> = (0..rng.usize(1..5))
            .map(|_| levels[rng.usize(..levels.len())])
            .collect();
        chosen.join("/")
    }

    #[test]
    fn finds_what_matching_each_filter_finds_and_frees_every_node() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut trie, mut model) = (Trie::new(), BTreeSet::new());
        for _ in 0..2000 {
            let filter = path(&mut rng, &["a", "b", "", "$x", "+", "#"]);
            let (name, key) = (path(&mut rng, &["a", "b", "", "$x"]), rng.u8(..2));
            if topic::validate_filter(&filter).is_err() || name.is_empty() {
                continue;
            }
            if model.remove(&(key, filter.clone())) {
                trie.remove(&filter, key);
            } else {
                trie.insert(&filter, key, filter.len());
                model.insert((key, filter));
            }
            let mut found = Vec::new();
            trie.collect(&name, &mut found);
            let mut expected: Vec<_> = (model.iter())
                .filter(|(_, filter)| topic::matches(filter, &name))
                .map(|(key, filter)| (*key, filter.len()))
                .collect();
            found.sort_unstable();
            expected.sort_unstable();
            assert_eq!(found, expected, "{name}");
        }
        for (key, filter) in &model {
            trie.remove(filter, *key);
        }
        assert_eq!(trie.nodes.len(), 1);
    }
}
