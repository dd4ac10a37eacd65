//! Going through topics in order, and leaping over those that a filter cannot match.

use std::cmp::Ordering;

use crate::mqtt::topic;

/// It is in no topic, and sorts after every character that can be.
const LAST: char = char::MAX;

/// A search of topics in byte order. It can be stopped and taken up again from `after`.
pub struct TopicSearch<'a> {
    pub filter: &'a str,
    /// Everything up to and including this has been dealt with. It need not be a topic.
    pub after: &'a mut String,
    /// How many more topics it may look at.
    pub effort: &'a mut usize,
}

/// How a search stopped.
pub enum SearchStep<T> {
    /// This is the next match, until the search is told to pass it.
    Found(T),
    /// The search has used up its effort, and there may be more.
    Pause,
    End,
}

impl TopicSearch<'_> {
    /// Looks at the first topic past `after`. Returns how the search stops, if it does so here.
    pub fn visit(&mut self, name: &str, is_wanted: impl Fn() -> bool) -> Option<SearchStep<()>> {
        let is_match = topic::matches(self.filter, name);
        if is_match && is_wanted() {
            return Some(SearchStep::Found(()));
        } else if *self.effort == 0 {
            return Some(SearchStep::Pause);
        }
        *self.effort -= 1;
        name.clone_into(self.after);
        if !is_match {
            leap(self.filter, self.after);
        }
        self.after.starts_with(LAST).then_some(SearchStep::End)
    }
}

impl<T> SearchStep<T> {
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> SearchStep<U> {
        match self {
            Self::Found(found) => SearchStep::Found(convert(found)),
            Self::Pause => SearchStep::Pause,
            Self::End => SearchStep::End,
        }
    }
}

/// Changes a topic that `filter` does not match into a place as far on as no match is passed.
///
/// The filter is runs of text with a `+` between them. Topics that agree up to the end of one `+`
/// level and go on with a `/` are neighbours, and are in the order of the text that follows.
fn leap(filter: &str, place: &mut String) {
    if place.starts_with('$') && filter.starts_with(['+', '#']) {
        return put_after(place, 0, "$");
    }
    let (mut runs, mut at) = (filter.split('+').peekable(), 0);
    let mut group = "";
    while let Some(run) = runs.next() {
        let (rest, text) = (&place[at..], run.trim_end_matches('#'));
        let has_level = runs.peek().is_some();
        if has_level && rest.starts_with(text) {
            at += text.len();
            at += place[at..].find('/').unwrap_or(place.len() - at);
            group = "/";
            continue;
        } else if rest.is_empty() {
            // `a-b/c` lies between `a` and `a/c`.
            return;
        }
        // `a/#` matches `a` too.
        let parent = run.strip_suffix("/#").filter(|parent| rest < *parent);
        return match rest.cmp(parent.unwrap_or(text)) {
            Ordering::Less => put_before(place, at, parent.unwrap_or(text)),
            _ => put_after(place, at, group),
        };
    }
}

/// Goes past all topics that have `text` after the first `len` bytes of `place`.
fn put_after(place: &mut String, len: usize, text: &str) {
    place.truncate(len);
    place.push_str(text);
    place.push(LAST);
}

/// Goes to just before the first of those.
fn put_before(place: &mut String, len: usize, text: &str) {
    let mut start = text.chars();
    let last = start.next_back().expect("a topic sorts before it");
    place.truncate(len);
    place.push_str(start.as_str());
    place.extend(('\0'..last).next_back());
    place.push(LAST);
}
