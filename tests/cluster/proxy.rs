//! A loopback proxy that can hold everything back, as a broken network does, or misdate answers.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

pub struct Proxy {
    pub url: String,
    gate: Arc<Gate>,
}

#[derive(Default)]
struct Gate {
    is_cut: Mutex<bool>,
    changed: Condvar,
    is_clock_slow: AtomicBool,
    cuts_at: Mutex<Option<&'static str>>,
}

impl Proxy {
    pub fn to(target: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("nats://{}", listener.local_addr().unwrap());
        let gate = Arc::new(Gate::default());
        let shared = gate.clone();
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Ok(far) = TcpStream::connect(target) else {
                    continue;
                };
                for (from, to) in [(&near, &far), (&far, &near)] {
                    let (from, to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    let gate = shared.clone();
                    thread::spawn(move || gate.forward(from, to));
                }
            }
        });
        Self { url, gate }
    }

    /// What was held back arrives, late, when the cut is mended.
    pub fn set_cut(&self, is_cut: bool) {
        *self.gate.is_cut.lock().unwrap() = is_cut;
        self.gate.changed.notify_all();
    }

    /// Cuts once, just before this text would pass.
    pub fn cut_at(&self, text: &'static str) {
        *self.gate.cuts_at.lock().unwrap() = Some(text);
    }

    pub fn is_cut(&self) -> bool {
        *self.gate.is_cut.lock().unwrap()
    }

    /// Makes JetStream's answers come from the year 2000.
    pub fn set_clock_slow(&self, is_slow: bool) {
        self.gate.is_clock_slow.store(is_slow, Ordering::Relaxed);
    }
}

impl Gate {
    fn forward(&self, mut from: TcpStream, mut to: TcpStream) {
        let _ = to.set_nodelay(true);
        let mut buffer = [0; 16 << 10];
        loop {
            let len = from.read(&mut buffer).unwrap_or(0);
            let has_come = |text: &mut &str| {
                (buffer[..len].windows(text.len())).any(|it| it == text.as_bytes())
            };
            if self.cuts_at.lock().unwrap().take_if(has_come).is_some() {
                *self.is_cut.lock().unwrap() = true;
            }
            drop((self.changed).wait_while(self.is_cut.lock().unwrap(), |is_cut| *is_cut));
            let field = br#""ts":""#;
            if self.is_clock_slow.load(Ordering::Relaxed)
                && let Some(at) = buffer[..len]
                    .windows(field.len())
                    .position(|it| it == field)
            {
                buffer[at + field.len()..][..4].copy_from_slice(b"2000");
            }
            if len == 0 || to.write_all(&buffer[..len]).is_err() {
                let _ = to.shutdown(Shutdown::Write);
                return;
            }
        }
    }
}
