//! A network namespace of the test's own, whose loopback can be partitioned.
//!
//! Servers on one loopback dial from the same address, so each runs as a user of its own, and routing
//! rules tell them apart by that.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::process::{Command, Stdio};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::eventually;
use crate::nats::Server;

/// The priority of the rules that make up a partition.
const CUT: &str = "pref 10";
const RULES_OF_A_CUT: usize = 3;

/// Only a thread that is inside the namespace can have one, so no rule reaches the machine's network.
pub struct Network(std::marker::PhantomData<*const ()>);

impl Network {
    /// Moves this thread into a new namespace, with all threads and processes that it then starts.
    pub fn enter() -> Self {
        let mut holder = Command::new("unshare");
        holder.args(["--net", "cat"]).stdin(Stdio::piped());
        let mut holder = holder.spawn().unwrap();
        let path = format!("/proc/{}/ns/net", holder.id());
        let own = || fs::read_link("/proc/thread-self/ns/net").unwrap();
        let outside = own();
        eventually("the namespace exists", || {
            fs::read_link(&path).ok().filter(|it| *it != outside)
        });
        let namespace = File::open(&path).unwrap();
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        assert_ne!(own(), outside);
        // Waiting closes its input, which ends it.
        holder.wait().unwrap();

        let network = Self(std::marker::PhantomData);
        network.ip("link set lo up");
        // The rule for local addresses comes before all others at first.
        network.ip("rule add pref 100 lookup local");
        network.ip("rule del pref 0");
        network
    }

    /// Drops all packets between a server and its peers. Its clients still reach it.
    pub fn isolate(&self, server: &Server) {
        let (user, route) = (server.user.unwrap(), server.route.unwrap().port());
        let (from_it, clients) = (format!("uidrange {user}-{user}"), server.address.port());
        self.ip(&format!(
            "rule add {CUT} {from_it} ipproto tcp sport {clients} lookup local"
        ));
        self.ip(&format!("rule add {CUT} {from_it} blackhole"));
        self.ip(&format!(
            "rule add {CUT} ipproto tcp dport {route} blackhole"
        ));
    }

    pub fn heal(&self) {
        (0..RULES_OF_A_CUT).for_each(|_| self.ip(&format!("rule del {CUT}")));
    }

    fn ip(&self, arguments: &str) {
        let status = Command::new("ip").args(arguments.split(' ')).status();
        assert!(status.unwrap().success(), "ip {arguments}");
    }
}
