//! A request's fields as the broker's log may show them.

use super::fields::{Fields, excerpt};

/// The fields whose values the log may show. It gets only the name of any other, so a new field is
/// secret until it is listed here.
const LOGGED_FIELDS: &str = "acl admin after clientId deleted disabled dryRun filter from \
    generatePassword group limit maxDeliveries name online orderBy qos roles search sha to";
const MAX_LOGGED_LEN: usize = 512;

/// The unread members as `name=value`.
pub(super) fn summary(fields: &Fields<'_>) -> Box<str> {
    let members = fields.members().map(|(name, json)| {
        let shown = &json[..json.floor_char_boundary(MAX_LOGGED_LEN)];
        match LOGGED_FIELDS.split(' ').any(|it| it == name) {
            true if shown.len() < json.len() => format!("{name}={shown}..."),
            true => format!("{name}={json}"),
            false => format!("{}=(not shown)", excerpt(name)),
        }
    });
    Vec::from_iter(members).join(" ").into()
}
