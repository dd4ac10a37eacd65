//! A fixed set of topic filters, compiled for asking whether any of them matches a topic.

use foldhash::HashMap;

use crate::mqtt::topic;

/// Up to this many filters, comparing each is quicker than hashing a topic's levels.
const FEW: usize = 8;

#[derive(Debug, Default)]
pub(super) struct FilterSet {
    filters: Box<[CompiledFilter]>,
    /// The filters as a tree, which is built only for more than a few.
    tree: Option<Box<FilterNode>>,
}

impl FilterSet {
    /// Every filter must be valid.
    pub(super) fn new<'a>(filters: impl IntoIterator<Item = &'a str>) -> Self {
        let filters: Box<[CompiledFilter]> = filters.into_iter().map(CompiledFilter::new).collect();
        let tree = (filters.len() > FEW).then(|| {
            let mut root = Box::<FilterNode>::default();
            filters.iter().for_each(|filter| root.insert(&filter.text));
            root
        });
        Self { filters, tree }
    }

    #[inline]
    pub(super) fn matches(&self, topic: &str) -> bool {
        match &self.tree {
            None => self.filters.iter().any(|filter| filter.matches(topic)),
            Some(root) => root.matches(Some(topic), !topic.starts_with('$')),
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &str> {
        self.filters.iter().map(|filter| &*filter.text)
    }
}

#[derive(Debug)]
pub(super) struct CompiledFilter {
    pub text: Box<str>,
    shape: Shape,
}

/// Each shape has a test of one length or one byte that turns most topics away.
#[derive(Clone, Copy, Debug)]
enum Shape {
    /// A filter with no wildcard, such as `a/b`.
    Topic,
    /// A filter such as `a/b/#`, with the length of `a/b`.
    Subtree(usize),
    /// A filter such as `a/+/c`, with its last byte.
    EndsWith(u8),
    Other,
}

impl CompiledFilter {
    pub(super) fn new(text: &str) -> Self {
        let shape = match text.as_bytes().split_at(topic::literal_prefix(text).len()) {
            (_, b"") => Shape::Topic,
            (parent, b"/#") => Shape::Subtree(parent.len()),
            (_, [.., b'+' | b'#']) => Shape::Other,
            (_, &[.., last]) => Shape::EndsWith(last),
        };
        let text = text.into();
        Self { text, shape }
    }

    #[inline]
    pub(super) fn matches(&self, topic: &str) -> bool {
        let (text, bytes) = (self.text.as_bytes(), topic.as_bytes());
        match self.shape {
            Shape::Topic => bytes == text,
            Shape::Subtree(len) => {
                matches!(bytes.get(len), None | Some(b'/')) && bytes.starts_with(&text[..len])
            }
            Shape::EndsWith(last) if bytes.last() != Some(&last) => false,
            Shape::EndsWith(_) | Shape::Other => topic::matches(&self.text, topic),
        }
    }
}

/// The filters that share some leading levels.
#[derive(Debug, Default)]
struct FilterNode {
    literal: HashMap<Box<str>, FilterNode>,
    plus: Option<Box<FilterNode>>,
    ends_here: bool,
    ends_with_hash: bool,
}

impl FilterNode {
    fn insert(&mut self, filter: &str) {
        let mut node = self;
        for level in filter.split('/') {
            node = match level {
                "#" => return node.ends_with_hash = true,
                "+" => node.plus.get_or_insert_default(),
                _ => node.literal.entry(level.into()).or_default(),
            };
        }
        node.ends_here = true;
    }

    /// `levels` is what remains of the topic, and `None` once all of it has been consumed.
    fn matches(&self, levels: Option<&str>, wildcards_apply: bool) -> bool {
        if self.ends_with_hash && wildcards_apply {
            return true;
        }
        let Some(levels) = levels else {
            return self.ends_here;
        };
        let (level, rest) = match levels.bytes().position(|byte| byte == b'/') {
            Some(slash) => (&levels[..slash], Some(&levels[slash + 1..])),
            None => (levels, None),
        };
        let below = |child: &FilterNode| child.matches(rest, true);
        self.literal.get(level).is_some_and(below)
            || (wildcards_apply && self.plus.as_deref().is_some_and(below))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn levels(choices: &'static [&'static str]) -> impl Strategy<Value = String> {
        prop::collection::vec(prop::sample::select(choices), 1..5).prop_map(|l| l.join("/"))
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn agrees_with_matching_each_filter(
            filters in prop::collection::vec(levels(&["a", "ab", "", "$a", "+", "#"]), 0..4 * FEW),
            topics in prop::collection::vec(levels(&["a", "ab", "", "$a"]), 40),
        ) {
            let valid = filters.iter().map(String::as_str);
            let set = FilterSet::new(valid.filter(|f| topic::validate_filter(f).is_ok()));
            for name in topics.iter().filter(|name| !name.is_empty()) {
                let expected = set.iter().any(|filter| topic::matches(filter, name));
                prop_assert_eq!(set.matches(name), expected, "{:?}", name);
            }
        }
    }
}
