//! A link on loopback that can be cut, or left half-open. It carries any protocol over TCP.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::support::eventually;

/// Up is from the one that connects to the one that listens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
    Up,
    Down,
}

pub struct Proxy {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// Where new connections go. With none, they are closed at once.
    server: Option<SocketAddr>,
    /// Both sockets of every connection so far.
    sockets: Vec<TcpStream>,
    /// For each direction, how many of the first sockets lose what is read from them.
    deaf: [usize; 2],
    lost_bytes: usize,
    /// Whether each of the next connections is closed at once. They go round.
    rota: VecDeque<bool>,
    is_dropped: bool,
}

impl Proxy {
    pub fn to(server: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self {
            address: listener.local_addr().unwrap(),
            state: Arc::default(),
        };
        proxy.lead_to(server);
        let state = Arc::clone(&proxy.state);
        thread::spawn(move || {
            let callers = listener.incoming().flatten();
            for near in callers.take_while(|_| !state.lock().unwrap().is_dropped) {
                join(near, &state);
            }
        });
        proxy
    }

    pub fn url(&self, scheme: &str) -> String {
        format!("{scheme}://{}", self.address)
    }

    /// Lets new connections through to a server, as after a cut or a restart.
    pub fn lead_to(&self, server: SocketAddr) {
        let mut state = self.state.lock().unwrap();
        (state.server, state.rota) = (Some(server), VecDeque::new());
    }

    /// Closes new connections by turns, as a load balancer does while some of its servers are dead.
    pub fn balance(&self, are_dead: &[bool]) {
        self.state.lock().unwrap().rota = are_dead.iter().copied().collect();
    }

    /// Closes new connections. Call it before stopping the server, whose port may go to another test.
    pub fn turn_away(&self) {
        self.state.lock().unwrap().server = None;
    }

    /// Closes every connection, and new ones too until [`Self::lead_to`].
    pub fn cut(&self) {
        self.turn_away();
        self.cut_and_mend();
    }

    /// Closes every connection, and lets the next one through.
    pub fn cut_and_mend(&self) {
        for socket in &self.state.lock().unwrap().sockets {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    /// From now on, the open connections lose all that goes this way, their closing included.
    /// New connections are sound.
    pub fn lose(&self, direction: Direction) {
        let mut state = self.state.lock().unwrap();
        state.deaf[direction as usize] = state.sockets.len();
        state.lost_bytes = 0;
    }

    /// Waits until something has been lost since [`Self::lose`], or a new connection has been made.
    #[track_caller]
    pub fn await_loss(&self) {
        eventually("the link loses something", || {
            let state = self.state.lock().unwrap();
            let is_replaced = state.deaf.iter().all(|&deaf| deaf < state.sockets.len());
            (state.lost_bytes > 0 || is_replaced).then_some(())
        });
    }

    /// How many connections have been let through.
    pub fn connections(&self) -> usize {
        self.state.lock().unwrap().sockets.len() / 2
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.cut();
        self.state.lock().unwrap().is_dropped = true;
        // This wakes the thread that accepts.
        let _ = TcpStream::connect(self.address);
    }
}

fn join(near: TcpStream, shared: &Arc<Mutex<State>>) {
    let mut state = shared.lock().unwrap();
    let is_dead = state.rota.pop_front();
    state.rota.extend(is_dead);
    let server = state.server.filter(|_| is_dead != Some(true));
    let Some(Ok(far)) = server.map(TcpStream::connect) else {
        return;
    };
    for (direction, from, to) in [(Direction::Up, &near, &far), (Direction::Down, &far, &near)] {
        let (number, shared) = (state.sockets.len(), Arc::clone(shared));
        state.sockets.push(from.try_clone().unwrap());
        let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
        let _ = to.set_nodelay(true);
        thread::spawn(move || {
            let mut buffer = [0; 16 << 10];
            loop {
                let len = from.read(&mut buffer).unwrap_or(0);
                let mut state = shared.lock().unwrap();
                let is_lost = number < state.deaf[direction as usize];
                state.lost_bytes += if is_lost { len } else { 0 };
                drop(state);
                if !is_lost && (len == 0 || to.write_all(&buffer[..len]).is_err()) {
                    let _ = to.shutdown(Shutdown::Write);
                    return;
                } else if len == 0 {
                    return;
                }
            }
        });
    }
}
