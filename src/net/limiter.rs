//! The limits on connections, in all and for each address.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::config::Limits;

/// Descriptors that connections may not have, so that the log can always open its files.
const RESERVED_DESCRIPTORS: usize = 256;

pub(super) struct ConnectionLimiter {
    max_connections: usize,
    /// The cause to give when `max_connections` is reached, which names the limit that set it.
    full: &'static str,
    max_per_address: usize,
    max_refusing: usize,
    counts: Mutex<ConnectionCounts>,
}

#[derive(Default)]
struct ConnectionCounts {
    admitted: usize,
    by_address: HashMap<IpAddr, usize>,
    refusing: usize,
}

/// The right to hold a socket open. Dropping it makes room for another connection.
pub(super) struct Permit {
    limiter: Arc<ConnectionLimiter>,
    purpose: PermitPurpose,
}

#[derive(Clone, Copy)]
enum PermitPurpose {
    /// The connection counts against this address, or against none while it is just a proxy's.
    Serve(Option<IpAddr>),
    Refuse,
}

/// The refusal of a connection that exceeds a limit.
pub(super) struct OverLimit {
    /// A message that names the limit.
    pub cause: &'static str,
    /// A permit to send the refusal, or `None` if too many connections are being refused already.
    pub permit: Option<Permit>,
}

impl ConnectionLimiter {
    pub(super) fn new(limits: &Limits, max_open_files: usize) -> Self {
        let reserved = RESERVED_DESCRIPTORS.min(max_open_files / 2);
        let (max_connections, full) = match max_open_files - reserved {
            room if room < limits.max_connections => {
                (room, "too many connections (the open-file limit)")
            }
            _ => (
                limits.max_connections,
                "too many connections (limits.max_connections)",
            ),
        };
        Self {
            max_connections,
            full,
            max_per_address: limits.max_connections_per_address,
            max_refusing: reserved / 4,
            counts: Mutex::default(),
        }
    }

    /// Counts a connection, and against `address` unless its proxy has yet to say whose it is.
    pub(super) fn admit(self: &Arc<Self>, address: Option<IpAddr>) -> Result<Permit, OverLimit> {
        let permit = |purpose| Permit {
            limiter: Arc::clone(self),
            purpose,
        };
        let address = address.map(source);
        let counts = &mut *self.counts.lock();
        let from_there = address.and_then(|address| counts.by_address.get(&address));
        let cause = if counts.admitted >= self.max_connections {
            self.full
        } else if from_there.is_some_and(|&count| count >= self.max_per_address) {
            "too many connections from this address (limits.max_connections_per_address)"
        } else {
            if let Some(address) = address {
                *counts.by_address.entry(address).or_default() += 1;
            }
            counts.admitted += 1;
            return Ok(permit(PermitPurpose::Serve(address)));
        };
        let permit = (counts.refusing < self.max_refusing).then(|| {
            counts.refusing += 1;
            permit(PermitPurpose::Refuse)
        });
        Err(OverLimit { cause, permit })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let counts = &mut *self.limiter.counts.lock();
        let PermitPurpose::Serve(address) = self.purpose else {
            counts.refusing -= 1;
            return;
        };
        counts.admitted -= 1;
        if let Some(address) = address
            && let Entry::Occupied(mut from_there) = counts.by_address.entry(address)
        {
            *from_there.get_mut() -= 1;
            if *from_there.get() == 0 {
                from_there.remove();
            }
        }
    }
}

/// The address that limits count a client under. For IPv6 it is the /64, which one host may own.
pub(super) fn source(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(v6) => Ipv6Addr::from_bits(v6.to_bits() >> 64 << 64).into(),
        v4 => v4,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admit(limiter: &Arc<ConnectionLimiter>, address: &str) -> Result<Permit, OverLimit> {
        limiter.admit(Some(address.parse().unwrap()))
    }

    #[test]
    fn one_host_counts_once_however_it_spells_its_address() {
        let limits = Limits {
            max_connections_per_address: 1,
            ..Limits::default()
        };
        let limiter = Arc::new(ConnectionLimiter::new(&limits, 1024));
        let held = ["2001:db8::1", "2001:db8:0:1::1", "192.0.2.1"].map(|a| admit(&limiter, a));
        assert!(held.iter().all(Result::is_ok));
        assert!(admit(&limiter, "2001:db8::2").is_err());
        assert!(admit(&limiter, "::ffff:192.0.2.1").is_err());
        drop(held);
        assert!(limiter.counts.lock().by_address.is_empty());
    }

    #[test]
    fn refusals_cannot_use_up_the_reserved_descriptors() {
        let limiter = Arc::new(ConnectionLimiter::new(&Limits::default(), 1024));
        let tried: Vec<_> = (0..2000).map(|_| admit(&limiter, "192.0.2.1")).collect();
        let refused = tried.iter().filter_map(|outcome| outcome.as_ref().err());
        assert_eq!(refused.clone().count(), 2000 - 768);
        assert_eq!(refused.filter(|over| over.permit.is_some()).count(), 64);
    }
}
