//! A line in the broker's log for each op that takes an admin, with who asked for it.

use std::hash::BuildHasher;

use foldhash::HashSet;

use crate::broker::delivery::Delivery;
use crate::broker::state::{Caller, Origin, View};

/// The dashboard asks the same every few seconds, so a read that repeats is logged once in this time.
const QUIET_MS: u64 = 600_000;
const MAX_REMEMBERED: usize = 1024;

#[derive(Default)]
pub(super) struct LoggedReads {
    /// The hashes of the user, the op and the fields.
    seen: HashSet<u64>,
    until: u64,
}

impl LoggedReads {
    fn is_repeat(&mut self, read: (Option<&str>, &str, &str), clock: u64) -> bool {
        if clock >= self.until || self.seen.len() >= MAX_REMEMBERED {
            self.seen.clear();
            self.until = clock + QUIET_MS;
        }
        let hash = self.seen.hasher().hash_one(read);
        !self.seen.insert(hash)
    }
}

impl Delivery {
    pub(in crate::broker::delivery) fn admin_op_authorized(
        &mut self,
        view: &View<'_>,
        caller: &Caller,
        only_reads: bool,
    ) {
        // Every node runs a will.
        let is_to_log = match caller.origin {
            Origin::Will(_) => self.role.is_first,
            _ => self.is_own(view),
        };
        if is_to_log {
            self.log_admin_op(view, caller, only_reads);
        }
    }

    pub(super) fn log_admin_op(&mut self, view: &View<'_>, caller: &Caller, only_reads: bool) {
        let (user, op) = (caller.rights.user(), caller.spec.map_or("", |it| it.name));
        let fields = caller.summary.as_deref().unwrap_or_default();
        let reads = &mut self.requests.logged_reads;
        if !(only_reads && reads.is_repeat((user, op, fields), view.now.clock)) {
            tracing::info!(
                op,
                user = ?user.unwrap_or_default(),
                client = caller.client_id().map(tracing::field::debug),
                ?fields,
                "admin op"
            );
        }
    }
}
