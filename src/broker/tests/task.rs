//! A `Rig`'s connections: each is a socket in memory, and a task that does what the pump does.

use std::net::{Ipv4Addr, SocketAddr};

use super::rig::{Process, Rig};
use crate::auth::Identity;
use crate::broker::{BufferSlot, ConnectionKey, Core, Flow, Input};
use crate::mqtt::{Connect, Version};

const READ_BYTES: usize = 64 << 10;

/// One connection, as its client names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Link(pub usize);

pub struct Task {
    pub link: Link,
    flow: Flow,
    is_woken: bool,
    input: Input,
    output: BufferSlot,
}

pub struct Socket {
    pub version: Version,
    pub to_broker: Vec<u8>,
    pub to_client: Vec<u8>,
    /// The broker's writes block once `to_client` is this long.
    pub capacity: usize,
    pub is_shut_by_client: bool,
    pub is_shut_by_broker: bool,
    pub last_packet_id: u16,
}

impl Task {
    fn is_ready(&self, socket: &Socket) -> bool {
        let can_read =
            !socket.to_broker.is_empty() || (socket.is_shut_by_client && self.flow == Flow::Open);
        let can_write = socket.to_client.len() < socket.capacity || socket.is_shut_by_client;
        self.is_woken
            || self.flow == Flow::Yielding
            || (can_read && !self.flow.is_paused())
            || (can_write && self.unsent() > 0)
    }

    fn unsent(&self) -> usize {
        self.output.as_ref().map_or(0, |it| it.len())
    }

    fn run(&mut self, core: &mut Core, key: ConnectionKey, socket: &mut Socket) {
        let was_reading = !self.flow.is_paused();
        self.exchange(core, key, socket);
        if let Some(job) = core.take_password_job(key) {
            job.run();
            core.resume(key);
        }
        let is_drained = was_reading && socket.to_broker.is_empty();
        core.continue_probe(key, is_drained, socket.to_client.len() >= socket.capacity);
    }

    fn exchange(&mut self, core: &mut Core, key: ConnectionKey, socket: &mut Socket) {
        self.is_woken = false;
        if self.flow.is_paused() {
            self.input.offer(&[], |it| core.receive(key, it));
        } else if !socket.to_broker.is_empty() {
            let len = self
                .input
                .read_limit(READ_BYTES)
                .min(socket.to_broker.len());
            (self.input).offer(&socket.to_broker[..len], |it| core.receive(key, it));
            socket.to_broker.drain(..len);
        }
        let has_read_all = socket.is_shut_by_client && socket.to_broker.is_empty();
        if has_read_all && core.flow(key) == Flow::Open {
            core.connection_lost(key);
        }
        let was_blocked = self.unsent() > 0;
        self.flow = match was_blocked {
            true => core.flow(key),
            false => core.take_output(key, &mut self.output),
        };
        let Some(output) = self.output.as_mut().filter(|_| self.flow != Flow::Dead) else {
            return;
        };
        if socket.is_shut_by_client {
            output.clear();
        }
        let before = socket.to_client.len();
        for piece in output.pieces() {
            let room = socket.capacity.saturating_sub(socket.to_client.len());
            socket
                .to_client
                .extend_from_slice(&piece[..room.min(piece.len())]);
        }
        output.advance(socket.to_client.len() - before);
        if !output.is_empty() {
            return core.note_unsent(key, output.len());
        }
        core.recycle(self.output.take());
        // Having written all, it comes back if there may be more.
        self.is_woken = was_blocked || core.may_have_more(key);
    }
}

impl Rig {
    pub fn dial(&mut self, connect: &Connect<'_>, identity: Identity) -> Link {
        let link = Link(self.sockets.len());
        self.sockets.push(Socket {
            version: connect.version,
            to_broker: Vec::new(),
            to_client: Vec::new(),
            capacity: usize::MAX,
            is_shut_by_client: false,
            is_shut_by_broker: false,
            last_packet_id: 0,
        });
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        let key = self.core().connect(connect, identity, address);
        let task = Task {
            link,
            flow: Flow::Paused,
            is_woken: true,
            input: self.core().input(connect.version),
            output: None,
        };
        self.process().tasks.insert(key, task);
        link
    }

    /// Gives a turn to the connection that `choose` picks from those that are ready, if any are.
    pub fn step_connection(&mut self, choose: impl FnOnce(usize) -> usize) -> bool {
        let Process { core, tasks, .. } = self.process.as_mut().expect("the broker is running");
        while let Some(key) = core.next_woken() {
            tasks.entry(key).and_modify(|task| task.is_woken = true);
        }
        let mut ready: Vec<_> = (tasks.iter_mut())
            .filter(|(_, task)| task.is_ready(&self.sockets[task.link.0]))
            .collect();
        if ready.is_empty() {
            return false;
        }
        let (&key, task) = ready.swap_remove(choose(ready.len()));
        let socket = &mut self.sockets[task.link.0];
        task.run(core, key, socket);
        if task.flow == Flow::Dead || (task.flow == Flow::Finished && task.unsent() == 0) {
            socket.is_shut_by_broker = true;
            tasks.remove(&key);
            core.release(key);
        }
        true
    }
}
