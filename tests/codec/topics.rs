//! Topic matching against a naive matcher, over every short topic and filter.

use crate::mqtt::topic::{self, TopicError};

fn naive_matches(filter: &str, topic: &str) -> bool {
    fn levels_match(filter: &[&str], topic: &[&str]) -> bool {
        match (filter, topic) {
            (["#"], _) | ([], []) => true,
            ([wanted, filter @ ..], [found, topic @ ..]) => {
                (*wanted == "+" || wanted == found) && levels_match(filter, topic)
            }
            _ => false,
        }
    }
    let levels = |text| str::split(text, '/').collect::<Vec<_>>();
    let is_hidden = topic.starts_with('$') && filter.starts_with(['+', '#']);
    !is_hidden && levels_match(&levels(filter), &levels(topic))
}

/// Every non-empty text of up to `depth` of these levels.
fn spellings(levels: &[&str], depth: usize) -> Vec<String> {
    let mut longest: Vec<String> = levels.iter().map(ToString::to_string).collect();
    let mut all = longest.clone();
    for _ in 1..depth {
        let extend = |head| levels.iter().map(move |level| format!("{head}/{level}"));
        longest = longest.iter().flat_map(extend).collect();
        all.extend_from_slice(&longest);
    }
    all.retain(|text| !text.is_empty());
    all
}

fn filters() -> Vec<String> {
    let mut filters = spellings(&["", "a", "ab", "$a", "+", "#"], 3);
    filters.retain(|filter| !filter.contains("#/"));
    filters
}

/// One level deeper than any filter, and with a level that no filter names, so that any two
/// filters that differ at all differ on one of these.
fn topics() -> Vec<String> {
    spellings(&["", "a", "ab", "$a", "é"], 4)
}

#[test]
fn matching_agrees_with_the_naive_matcher() {
    let topics = topics();
    for filter in filters() {
        assert_eq!(topic::validate_filter(&filter), Ok(()), "{filter}");
        let prefix = topic::literal_prefix(&filter);
        for name in &topics {
            let expected = naive_matches(&filter, name);
            assert_eq!(topic::matches(&filter, name), expected, "{filter} {name}");
            assert!(!expected || name.starts_with(prefix), "{filter} {name}");
        }
    }
}

#[test]
fn covering_and_overlapping_agree_with_the_sets_of_topics_matched() {
    let topics = topics();
    let matched_by = |filter: String| {
        let each = topics.iter().map(|name| naive_matches(&filter, name));
        (each.collect::<Vec<bool>>(), filter)
    };
    let filters: Vec<_> = filters().into_iter().map(matched_by).collect();
    for (in_a, a) in &filters {
        for (in_b, b) in &filters {
            let covers = in_a.iter().zip(in_b).all(|(a, b)| a >= b);
            assert_eq!(topic::covers(a, b), covers, "{a} covers {b}");
            let overlaps = in_a.iter().zip(in_b).any(|(a, b)| a & b);
            assert_eq!(topic::overlaps(a, b), overlaps, "{a} overlaps {b}");
        }
    }
}

#[test]
fn ordinary_text_makes_a_name() {
    let longest = "x".repeat(topic::MAX_LEN);
    for name in ["/", "a b/c.d//", " ", "温度/é/𪛔", "\u{FEFF}a", &longest] {
        assert_eq!(topic::validate_name(name), Ok(()));
        assert_eq!(topic::validate_filter(name), Ok(()));
    }
}

#[test]
fn bad_names_and_filters_say_why() {
    let too_long = "x".repeat(topic::MAX_LEN + 1);
    let unclean = "\0\n\u{1F}\u{7F}\u{9F}\u{FDD0}\u{FDEF}\u{FFFE}\u{FFFF}\u{1FFFE}\u{10FFFF}";
    let unclean = unclean.chars().map(|c| format!("a/{c}"));
    let neither = unclean.map(|text| (text, TopicError::UncleanText)).chain([
        (String::new(), TopicError::Empty),
        (too_long, TopicError::TooLong),
    ]);
    for (text, error) in neither {
        assert_eq!(topic::validate_name(&text), Err(error), "{text:?}");
        assert_eq!(topic::validate_filter(&text), Err(error), "{text:?}");
    }
    for name in ["+", "a/#", "é+"] {
        assert_eq!(topic::validate_name(name), Err(TopicError::WildcardInName));
    }
    for (filter, error) in [
        ("a+", TopicError::MisplacedPlus),
        ("a/++", TopicError::MisplacedPlus),
        ("a#", TopicError::MisplacedHash),
        ("#/", TopicError::MisplacedHash),
        ("a/#/b", TopicError::MisplacedHash),
    ] {
        assert_eq!(topic::validate_filter(filter), Err(error), "{filter}");
    }
}
