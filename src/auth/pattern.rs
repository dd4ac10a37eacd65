//! An ACL's filter with `%u` or `%c` in it. It is matched as it stands, so that clients share it.

use super::acl::PRESENCE;

/// What `%u` and `%c` stand for. Neither holds a wildcard.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Names<'a> {
    pub user: Option<&'a str>,
    pub client_id: Option<&'a str>,
}

#[derive(Debug)]
pub(super) struct Pattern {
    pub text: Box<str>,
    pieces: Box<[PatternPiece]>,
    /// Whether it grants. A denial applies whatever the names are.
    is_grant: bool,
}

#[derive(Debug)]
enum PatternPiece {
    Text(String),
    User,
    ClientId,
    /// A `+`.
    Level,
    /// A final `/#`.
    Subtree,
}

impl PatternPiece {
    /// Its text in a filter, or `None` if the client has no such name.
    #[inline]
    fn spell<'a>(&'a self, names: Names<'a>) -> Option<&'a str> {
        match self {
            Self::Text(text) => Some(text),
            Self::User => names.user,
            Self::ClientId => names.client_id,
            Self::Level => Some("+"),
            Self::Subtree => Some("/#"),
        }
    }

    fn is_name(&self) -> bool {
        matches!(self, Self::User | Self::ClientId)
    }
}

impl Pattern {
    /// Compiles a valid filter. Returns `None` if it has no name in it.
    pub(super) fn new(filter: &str, is_grant: bool) -> Option<Self> {
        let (mut pieces, mut rest) = (Vec::new(), filter.chars());
        while let Some(next) = rest.next() {
            let piece = match (next, rest.as_str().as_bytes(), pieces.last_mut()) {
                ('%', [b'u', ..], _) => PatternPiece::User,
                ('%', [b'c', ..], _) => PatternPiece::ClientId,
                ('/', [b'#'], _) => PatternPiece::Subtree,
                ('+', ..) => PatternPiece::Level,
                (_, _, Some(PatternPiece::Text(text))) => {
                    text.push(next);
                    continue;
                }
                _ => PatternPiece::Text(next.into()),
            };
            if matches!(
                piece,
                PatternPiece::User | PatternPiece::ClientId | PatternPiece::Subtree
            ) {
                rest.next();
            }
            pieces.push(piece);
        }
        pieces.iter().any(PatternPiece::is_name).then(|| Self {
            text: filter.into(),
            pieces: pieces.into(),
            is_grant,
        })
    }

    /// The filter that this is for one client, or `None` if it does not apply to that client.
    pub(super) fn expand(&self, names: Names<'_>) -> Option<String> {
        let spelled = self.pieces.iter().map(|piece| piece.spell(names));
        let filter = spelled.collect::<Option<String>>()?;
        // The client id `$kv` must not turn `%c/#` into a grant of every key.
        let has_gained = |start| filter.starts_with(start) && !self.text.starts_with(start);
        let is_widened = has_gained("$") || has_gained(PRESENCE) || self.has_odd_name(names);
        (!(self.is_grant && is_widened)).then_some(filter)
    }

    /// The user `ann/private` must not be granted a corner of the tree of the user `ann`.
    #[inline]
    fn has_odd_name(&self, names: Names<'_>) -> bool {
        let used = self.pieces.iter().filter(|piece| piece.is_name());
        (used.filter_map(|piece| piece.spell(names))).any(|it| it.is_empty() || it.contains('/'))
    }

    /// Whether what `expand` gives matches `topic`.
    #[inline]
    pub(super) fn matches(&self, topic: &str, names: Names<'_>) -> bool {
        if !self.fits(topic, names) {
            false
        } else if topic.starts_with('$') {
            !self.text.starts_with('+') && self.expand(names).is_some()
        } else {
            !(self.is_grant && self.has_odd_name(names))
        }
    }

    #[inline]
    fn fits(&self, topic: &str, names: Names<'_>) -> bool {
        let mut rest = topic;
        for piece in &self.pieces {
            rest = match piece {
                PatternPiece::Subtree => return rest.is_empty() || rest.starts_with('/'),
                PatternPiece::Level => &rest[rest.find('/').unwrap_or(rest.len())..],
                _ => match piece.spell(names).and_then(|it| rest.strip_prefix(it)) {
                    Some(rest) => rest,
                    None => return false,
                },
            };
        }
        rest.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mqtt::topic;

    #[test]
    fn matching_in_place_agrees_with_filling_in_the_names() {
        let mut rng = fastrand::Rng::with_seed(1);
        let path = |rng: &mut fastrand::Rng, levels: &[&str], most| {
            let chosen = (0..rng.usize(1..=most)).map(|_| levels[rng.usize(..levels.len())]);
            Vec::from_iter(chosen).join("/")
        };
        let levels = ["a", "", "%", "%u", "%c", "a%u", "%u%c", "$SYS", "+", "#"];
        let words = ["a", "a", "aa", "", "%", "$SYS", "clients"];
        let mut matched = 0;
        for _ in 0..20_000 {
            let filter = path(&mut rng, &levels, 3);
            let (user, client_id) = (path(&mut rng, &words, 2), path(&mut rng, &words, 1));
            let names = Names {
                user: Some(&user),
                client_id: rng.bool().then_some(&client_id),
            };
            let pattern = Pattern::new(&filter, rng.bool());
            let Some(pattern) = pattern.filter(|_| topic::validate_filter(&filter).is_ok()) else {
                continue;
            };
            let expanded = pattern.expand(names);
            for name in (0..10).map(|_| path(&mut rng, &words, 4)) {
                let expected = (expanded.as_ref()).is_some_and(|it| topic::matches(it, &name));
                assert_eq!(pattern.matches(&name, names), expected, "{filter} {name}");
                matched += usize::from(expected);
            }
        }
        assert!(matched > 100, "{matched}");
    }
}
