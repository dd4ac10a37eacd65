//! A filter with a user's name or a client id in it. It is matched as it stands, so that clients
//! share it.

use super::acl::PRESENCE;

/// What `%u` and `%c` stand for.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Names<'a> {
    pub user: Option<&'a str>,
    pub client_id: Option<&'a str>,
    /// The names by which nothing is granted, because they could widen a pattern.
    pub odd: NameSet,
}

/// Some of a client's two names.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct NameSet {
    user: bool,
    client_id: bool,
}

impl<'a> Names<'a> {
    pub(super) fn new(user: Option<&'a str>, client_id: Option<&'a str>) -> Self {
        let mut names = Self {
            user,
            client_id,
            odd: NameSet::default(),
        };
        // The user `ann/private` must not be granted a corner of the tree of the user `ann`.
        let is_odd = |name: Option<&str>| {
            names.has_wildcard() || name.is_some_and(|it| it.is_empty() || it.contains('/'))
        };
        names.odd = NameSet {
            user: is_odd(user),
            client_id: is_odd(client_id),
        };
        names
    }

    pub(super) fn has_wildcard(self) -> bool {
        (self.user.iter().chain(&self.client_id)).any(|name| name.contains(['+', '#']))
    }
}

#[derive(Debug)]
pub(super) struct Pattern {
    pub text: Box<str>,
    pieces: Box<[PatternPiece]>,
    uses: NameSet,
    /// The last byte of every topic that it matches, if that is known. It turns most others away.
    last_byte: Option<u8>,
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
}

impl Pattern {
    /// Compiles a valid filter of the ACL file. Returns `None` if it has no name in it.
    pub(super) fn new(filter: &str, is_grant: bool) -> Option<Self> {
        Self::with_placeholders(filter, is_grant, ["%u", "%c"])
    }

    /// Does the same for a filter that spells the user and the client id in another way.
    pub(super) fn with_placeholders(
        filter: &str,
        is_grant: bool,
        [user, client_id]: [&str; 2],
    ) -> Option<Self> {
        let (mut pieces, mut rest) = (Vec::new(), filter);
        while let Some(next) = rest.chars().next() {
            let (piece, len) = match (next, pieces.last_mut()) {
                _ if rest.starts_with(user) => (Some(PatternPiece::User), user.len()),
                _ if rest.starts_with(client_id) => (Some(PatternPiece::ClientId), client_id.len()),
                _ if rest == "/#" => (Some(PatternPiece::Subtree), rest.len()),
                ('+', _) => (Some(PatternPiece::Level), 1),
                (_, Some(PatternPiece::Text(text))) => {
                    text.push(next);
                    (None, next.len_utf8())
                }
                _ => (Some(PatternPiece::Text(next.into())), next.len_utf8()),
            };
            pieces.extend(piece);
            rest = &rest[len..];
        }
        let uses = NameSet {
            user: pieces.iter().any(|it| matches!(it, PatternPiece::User)),
            client_id: pieces.iter().any(|it| matches!(it, PatternPiece::ClientId)),
        };
        let ends_in_text = matches!(pieces.last(), Some(PatternPiece::Text(_)));
        (uses.user || uses.client_id).then(|| Self {
            text: filter.into(),
            uses,
            last_byte: filter.bytes().last().filter(|_| ends_in_text),
            pieces: pieces.into(),
            is_grant,
        })
    }

    /// The filter that this is for one client, or `None` if it does not apply to that client.
    pub(super) fn expand(&self, names: Names<'_>) -> Option<String> {
        let spelled = self.pieces.iter().map(|piece| piece.spell(names));
        let filter = spelled.collect::<Option<String>>()?;
        // The client id `$kv` must not turn `%c/#` into a grant of every key.
        let has_gained = |start| {
            filter.starts_with(start)
                && !matches!(&self.pieces[0], PatternPiece::Text(it) if it.starts_with(start))
        };
        let is_void = match self.is_grant {
            true => has_gained("$") || has_gained(PRESENCE) || self.has_odd_name(names),
            // A name has brought a wildcard, which no topic holds, so there is nothing to deny.
            false => filter.matches(['+', '#']).count() > self.text.matches(['+', '#']).count(),
        };
        (!is_void).then_some(filter)
    }

    #[inline]
    fn has_odd_name(&self, names: Names<'_>) -> bool {
        self.uses.user && names.odd.user || self.uses.client_id && names.odd.client_id
    }

    /// Whether what `expand` gives matches `topic`.
    #[inline]
    pub(super) fn matches(&self, topic: &str, names: Names<'_>) -> bool {
        let ends_otherwise = |byte| topic.as_bytes().last() != Some(&byte);
        if self.last_byte.is_some_and(ends_otherwise) || !self.fits(topic, names) {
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
            let names = Names::new(Some(&user), rng.bool().then_some(&client_id));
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
