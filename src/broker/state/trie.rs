//! Values under topic filters, found by topic.
//!
//! A run of levels in which no filters part is one node. So a filter adds at most two nodes and its
//! own text, however many levels it has.

use foldhash::HashMap;
use slab::Slab;
use smallvec::SmallVec;

const ROOT: usize = 0;

pub struct Trie<K, V> {
    nodes: Slab<Node<K, V>>,
}

struct Node<K, V> {
    /// The levels after the one that its parent knows it by, each with the `/` before it.
    tail: Box<str>,
    /// Most nodes are leaves, which a map in place would make half as large again.
    literals: Option<Box<HashMap<Box<str>, usize>>>,
    /// The child for `+`, which every lookup asks for.
    plus: Option<u32>,
    /// The entries of the filter that ends here, sorted by key.
    exact: Vec<(K, V)>,
    /// The entries of the filter that goes on with `#`.
    subtree: Vec<(K, V)>,
}

impl<K, V> Node<K, V> {
    fn new(tail: &str) -> Self {
        Self {
            tail: tail.into(),
            literals: None,
            plus: None,
            exact: Vec::new(),
            subtree: Vec::new(),
        }
    }

    #[inline]
    fn child(&self, level: &str) -> Option<usize> {
        match level {
            "+" => self.plus.map(|it| it as usize),
            _ => self.literals.as_ref()?.get(level).copied(),
        }
    }

    fn children(&self) -> impl Iterator<Item = (&str, usize)> {
        let literals = self.literals.iter().flat_map(|it| it.iter());
        let plus = self.plus.map(|it| ("+", it as usize));
        (plus.into_iter()).chain(literals.map(|(level, &child)| (&**level, child)))
    }

    fn child_count(&self) -> usize {
        self.literals.as_ref().map_or(0, |it| it.len()) + usize::from(self.plus.is_some())
    }

    fn add_child(&mut self, level: &str, child: usize) {
        match level {
            "+" => self.plus = Some(child.try_into().expect("memory runs out sooner")),
            _ => _ = (self.literals.get_or_insert_default()).insert(level.into(), child),
        }
    }

    fn remove_child(&mut self, level: &str) {
        if level == "+" {
            self.plus = None;
        } else if let Some(literals) = &mut self.literals {
            literals.remove(level);
            if literals.len() < literals.capacity() / 4 {
                literals.shrink_to_fit();
            }
            self.literals.take_if(|it| it.is_empty());
        }
    }

    fn entries(&mut self, has_hash: bool) -> &mut Vec<(K, V)> {
        match has_hash {
            true => &mut self.subtree,
            false => &mut self.exact,
        }
    }
}

/// A filter's levels up to any `#`, and whether it has one.
fn without_hash(filter: &str) -> (Option<&str>, bool) {
    match filter.strip_suffix('#') {
        Some(rest) => (rest.strip_suffix('/'), true),
        None => (Some(filter), false),
    }
}

/// Splits off the first level. The rest is empty, or starts with `/`.
#[inline]
fn first_level(levels: &str) -> (&str, &str) {
    let slash = levels.bytes().position(|byte| byte == b'/');
    levels.split_at(slash.unwrap_or(levels.len()))
}

/// How many bytes of whole levels two tails start with alike.
fn shared_len(a: &str, b: &str) -> usize {
    let (a, b) = (a.as_bytes(), b.as_bytes());
    let alike = a.iter().zip(b).take_while(|(a, b)| a == b).count();
    let ends_level = |tail: &[u8], at| matches!(tail.get(at), None | Some(b'/'));
    let mut lengths = (0..=alike).rev();
    (lengths.find(|&at| ends_level(a, at) && ends_level(b, at))).unwrap_or(0)
}

/// What is left of a topic after the levels that `tail` matches, if it matches.
#[inline]
fn strip_tail<'t>(topic: &'t str, tail: &str) -> Option<&'t str> {
    let (bytes, mut at) = (topic.as_bytes(), 0);
    for wanted in tail.bytes() {
        match wanted {
            b'+' => at += bytes[at..].iter().take_while(|&&it| it != b'/').count(),
            _ if bytes.get(at) == Some(&wanted) => at += 1,
            _ => return None,
        }
    }
    matches!(bytes.get(at), None | Some(b'/')).then(|| &topic[at..])
}

impl<K: Copy + Ord, V: Copy> Trie<K, V> {
    pub fn new() -> Self {
        let mut nodes = Slab::new();
        nodes.insert(Node::new(""));
        Self { nodes }
    }

    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// Adds the entry, or replaces the one that `filter` has under `key`.
    pub fn insert(&mut self, filter: &str, key: K, value: V) {
        let (mut node, (mut rest, has_hash)) = (ROOT, without_hash(filter));
        while let Some((level, tail)) = rest.map(first_level) {
            node = self.nodes[node].child(level).unwrap_or_else(|| {
                let child = self.nodes.insert(Node::new(tail));
                self.nodes[node].add_child(level, child);
                child
            });
            let shared = shared_len(&self.nodes[node].tail, tail);
            self.split(node, shared);
            rest = tail[shared..].strip_prefix('/');
        }
        let entries = self.nodes[node].entries(has_hash);
        if entries.is_empty() {
            // Most filters have one subscriber, and a Vec would start with room for four.
            entries.reserve_exact(1);
        }
        match entries.binary_search_by_key(&key, |entry| entry.0) {
            Ok(index) => entries[index].1 = value,
            Err(index) => entries.insert(index, (key, value)),
        }
    }

    /// Ends a node after `len` bytes of its tail. If that leaves any, a new child takes all that it had.
    fn split(&mut self, index: usize, len: usize) {
        let (kept, moved) = self.nodes[index].tail.split_at(len);
        let Some((level, tail)) = moved.strip_prefix('/').map(first_level) else {
            return;
        };
        let (mut upper, tail) = (Node::new(kept), tail.into());
        upper.add_child(level, self.nodes.vacant_key());
        let lower = std::mem::replace(&mut self.nodes[index], upper);
        self.nodes.insert(Node { tail, ..lower });
    }

    pub fn remove(&mut self, filter: &str, key: K) {
        let (mut node, (mut rest, has_hash)) = (ROOT, without_hash(filter));
        let mut above = None;
        while let Some((level, tail)) = rest.map(first_level) {
            let Some(child) = self.nodes[node].child(level) else {
                return;
            };
            rest = match tail.strip_prefix(&*self.nodes[child].tail) {
                Some(left) if left.is_empty() || left.starts_with('/') => left.strip_prefix('/'),
                _ => return,
            };
            (above, node) = (Some((node, level)), child);
        }
        let entries = self.nodes[node].entries(has_hash);
        if let Ok(index) = entries.binary_search_by_key(&key, |entry| entry.0) {
            entries.remove(index);
        }
        if entries.len() <= entries.capacity() / 4 {
            entries.shrink_to_fit();
        }
        if let Some((parent, level)) = above.filter(|_| self.is_bare(node, 0)) {
            self.nodes.remove(node);
            self.nodes[parent].remove_child(level);
            node = parent;
        }
        if node != ROOT && self.is_bare(node, 1) {
            self.join_with_child(node);
        }
    }

    /// Whether a node has no entries, and this many children.
    fn is_bare(&self, index: usize, children: usize) -> bool {
        let node = &self.nodes[index];
        node.exact.is_empty() && node.subtree.is_empty() && node.child_count() == children
    }

    fn join_with_child(&mut self, index: usize) {
        let node = &self.nodes[index];
        let (level, child) = node.children().next().expect("it has one child");
        let tail = [&node.tail, "/", level, &self.nodes[child].tail].concat();
        self.nodes[index] = Node {
            tail: tail.into(),
            ..self.nodes.remove(child)
        };
    }

    /// Appends the entries of every filter that matches `topic`.
    pub fn collect(&self, topic: &str, found: &mut impl Extend<(K, V)>) {
        let (root, wildcards_apply) = (&self.nodes[ROOT], !topic.starts_with('$'));
        if wildcards_apply {
            found.extend(root.subtree.iter().copied());
        }
        // The `+` children that are still to be followed, each with the levels below it.
        let mut forks: SmallVec<[(usize, &str); 8]> = SmallVec::new();
        let (level, below) = first_level(topic);
        forks.extend((root.child("+").filter(|_| wildcards_apply)).map(|it| (it, below)));
        let mut next = root.child(level).map(|it| (it, below));
        while let Some((index, rest)) = next.take().or_else(|| forks.pop()) {
            let node = &self.nodes[index];
            let Some(rest) = strip_tail(rest, &node.tail) else {
                continue;
            };
            if !node.subtree.is_empty() {
                found.extend(node.subtree.iter().copied());
            }
            match rest.strip_prefix('/') {
                None => found.extend(node.exact.iter().copied()),
                Some(_) if node.child_count() == 0 => {}
                Some(rest) => {
                    let (level, below) = first_level(rest);
                    forks.extend(node.child("+").map(|it| (it, below)));
                    next = node.child(level).map(|it| (it, below));
                }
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
        for _ in 0..4000 {
            let filter = path(&mut rng, &["a", "ab", "é", "è", "", "$x", "+", "+", "#"]);
            let (name, key) = (path(&mut rng, &["a", "ab", "é", "", "$x"]), rng.u8(..2));
            if topic::validate_filter(&filter).is_err() || name.is_empty() {
                continue;
            }
            if model.remove(&(key, filter.clone())) {
                trie.remove(&filter, key);
            } else {
                trie.insert(&filter, key, filter.len());
                model.insert((key, filter));
            }
            // Few filters make for long runs of levels.
            if model.len() > 60 {
                let (key, filter) = model.iter().nth(rng.usize(..60)).unwrap().clone();
                trie.remove(&filter, key);
                model.remove(&(key, filter));
            }
            assert!(trie.node_count() <= 1 + 2 * model.len());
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

    #[test]
    fn a_deep_filter_takes_one_node_and_no_more_than_its_text() {
        let mut trie = Trie::new();
        let deep = |first: usize| format!("{first}{}", "/a/+".repeat(127));
        (0..100).for_each(|first| trie.insert(&deep(first), 0, ()));
        // A filter that comes and goes leaves no split behind.
        for len in (1..500).step_by(4) {
            trie.insert(&deep(0)[..len], 0, ());
            trie.remove(&deep(0)[..len], 0);
        }
        assert_eq!(trie.node_count(), 101);
        assert!(
            trie.nodes
                .iter()
                .all(|(_, it)| it.tail.len() < deep(0).len())
        );
    }
}
