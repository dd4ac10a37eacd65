//! What is outside a broker at a login: an issuer of tokens, and an HTTP server on loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::SystemTime;

use aws_lc_rs::hmac;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};

use super::PATIENCE;

/// What the file that `auth.jwt.secret_file` names should hold.
pub const TOKEN_SECRET: &str = "a secret of well over thirty-two bytes";

/// Rules from their short form, such as `allow publish a/#`.
pub fn rules(lines: &[&str]) -> Value {
    let rule = |line: &&str| {
        let [permission, action, topic] = Vec::from_iter(line.splitn(3, ' '))[..] else {
            panic!("{line:?} is no rule");
        };
        json!({"permission": permission, "action": action, "topic": topic})
    };
    lines.iter().map(rule).collect()
}

/// Unix time, this many seconds from now.
pub fn in_seconds(seconds: f64) -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64() + seconds
}

/// A token that is good for an hour.
pub fn token_for(user: &str, acl: &Value) -> String {
    token_with(&json!({"sub": user, "acl": acl, "exp": in_seconds(3600.0)}))
}

pub fn token_with(claims: &Value) -> String {
    sign_with_hmac(&json!({"alg": "HS256"}), claims, TOKEN_SECRET.as_bytes())
}

pub fn sign_with_hmac(header: &Value, claims: &Value, secret: &[u8]) -> String {
    let parts = [header, claims].map(|it| BASE64_URL_SAFE_NO_PAD.encode(it.to_string()));
    let (signed, key) = (parts.join("."), hmac::Key::new(hmac::HMAC_SHA256, secret));
    let signature = BASE64_URL_SAFE_NO_PAD.encode(hmac::sign(&key, signed.as_bytes()));
    format!("{signed}.{signature}")
}

/// What the server does with a request.
#[derive(Clone, Debug)]
pub enum Behaviour {
    Answer(u16, String),
    /// Sends these bytes in place of HTTP, and closes.
    Garble(&'static str),
    /// Says nothing until the broker gives up.
    Hang,
}

impl Behaviour {
    pub fn json(body: &Value) -> Self {
        Self::Answer(200, body.to_string())
    }
}

/// A request that the server has had.
#[derive(Clone, Debug)]
pub struct Question {
    /// The request line and the headers.
    pub head: String,
    pub body: Value,
}

type Decide = Box<dyn Fn(&Value) -> Behaviour + Send>;

struct Served {
    decide: Mutex<Decide>,
    questions: Mutex<Vec<Question>>,
    is_stopped: AtomicBool,
}

/// It stands in for a key server or a login service, until it is dropped.
pub struct StandIn {
    address: SocketAddr,
    served: Arc<Served>,
}

impl StandIn {
    /// `decide` is given each request's JSON.
    pub fn start(decide: impl Fn(&Value) -> Behaviour + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let served = Arc::new(Served {
            decide: Mutex::new(Box::new(decide)),
            questions: Mutex::default(),
            is_stopped: AtomicBool::new(false),
        });
        let (address, shared) = (listener.local_addr().unwrap(), served.clone());
        thread::spawn(move || {
            let sockets = listener.incoming().flatten();
            for socket in sockets.take_while(|_| !shared.is_stopped.load(Ordering::Relaxed)) {
                let shared = shared.clone();
                thread::spawn(move || while shared.serve(&socket).is_some() {});
            }
        });
        Self { address, served }
    }

    pub fn always(behaviour: Behaviour) -> Self {
        Self::start(move |_| behaviour.clone())
    }

    pub fn switch_to(&self, behaviour: Behaviour) {
        *self.served.decide.lock().unwrap() = Box::new(move |_| behaviour.clone());
    }

    pub fn url(&self) -> String {
        format!("http://{}/path", self.address)
    }

    pub fn questions(&self) -> Vec<Question> {
        self.served.questions.lock().unwrap().clone()
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        self.served.is_stopped.store(true, Ordering::Relaxed);
        let _wakes_the_listener = TcpStream::connect(self.address);
    }
}

impl Served {
    /// Returns `None` once the connection is done with.
    fn serve(&self, mut socket: &TcpStream) -> Option<()> {
        socket.set_read_timeout(Some(4 * PATIENCE)).ok()?;
        let (mut input, mut head) = (BufReader::new(socket), String::new());
        while !head.ends_with("\r\n\r\n") {
            input.read_line(&mut head).ok().filter(|&len| len > 0)?;
        }
        let len = head
            .lines()
            .find_map(|it| it.strip_prefix("content-length: "));
        let mut body = vec![0; len.map_or(0, |it| it.parse().unwrap())];
        input.read_exact(&mut body).ok()?;
        let body = serde_json::from_slice(&body).unwrap_or_default();
        let behaviour = self.decide.lock().unwrap()(&body);
        self.questions.lock().unwrap().push(Question { head, body });
        match behaviour {
            Behaviour::Answer(status, body) => {
                let head = format!("HTTP/1.1 {status} -\r\nContent-Length: {}", body.len());
                socket
                    .write_all(format!("{head}\r\n\r\n{body}").as_bytes())
                    .ok()
            }
            Behaviour::Garble(bytes) => socket.write_all(bytes.as_bytes()).ok().and(None),
            Behaviour::Hang => input.read(&mut [0]).ok().and(None),
        }
    }
}
