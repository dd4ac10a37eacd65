//! Bridges to an HTTP server.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use super::ledger::Ledger;
use super::proxy::{Direction, Proxy};
use super::*;

const OUT: &str = "out = [{ filter = 't/#' }]";

/// A request's head in lower case, and its body.
type Post = (String, Value);

/// A server that keeps the requests which it has accepted.
struct Webhook {
    address: SocketAddr,
    accepted: Arc<Mutex<Vec<Post>>>,
}

fn read_post(input: &mut BufReader<TcpStream>) -> io::Result<Post> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if input.read_line(&mut head)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    let head = head.to_lowercase();
    let len = head
        .lines()
        .find_map(|it| it.strip_prefix("content-length: "));
    let mut body = vec![0; len.unwrap().parse().unwrap()];
    input.read_exact(&mut body)?;
    Ok((head, serde_json::from_slice(&body)?))
}

impl Webhook {
    /// `judge` gives the status for a request's messages. At 0 the server hangs up.
    fn start(judge: impl Fn(&[Value]) -> u16 + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, accepted) = (
            listener.local_addr().unwrap(),
            Arc::<Mutex<Vec<Post>>>::default(),
        );
        let shared = Arc::new((judge, accepted.clone()));
        thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let (shared, mut input) = (shared.clone(), BufReader::new(socket));
                thread::spawn(move || {
                    while let Ok(post) = read_post(&mut input)
                        && let status @ 1.. = shared.0(post.1["messages"].as_array().unwrap())
                    {
                        shared
                            .1
                            .lock()
                            .unwrap()
                            .extend((status < 300).then_some(post));
                        let answer = format!(
                            "HTTP/1.1 {status} X\r\nlocation: /elsewhere\r\ncontent-length: 0\r\n\r\n"
                        );
                        let _ = input.get_mut().write_all(answer.as_bytes());
                    }
                });
            }
        });
        Self { address, accepted }
    }

    fn messages(&self) -> Vec<Value> {
        let posts = self.accepted.lock().unwrap();
        posts
            .iter()
            .flat_map(|(_, body)| body["messages"].as_array().unwrap().clone())
            .collect()
    }

    fn payloads(&self) -> Vec<String> {
        self.messages()
            .iter()
            .map(|it| it["payload"].as_str().unwrap().to_owned())
            .collect()
    }
}

#[test]
fn each_message_is_posted_in_order_through_cut_and_half_open_links_and_kills() {
    let webhook = Webhook::start(|_| 204);
    let proxy = Proxy::to(webhook.address);
    let mut edge = Broker::with_config(&bridge_to(&proxy.url("http"), OUT));
    let mut ledger = Ledger::on("t/1");
    for fault in 0..3 {
        ledger.write(&mut edge.client("device"), 100);
        await_status(&edge, "pending", 0);
        // To the bridge, a server that dies before it has answered is the same as this.
        proxy.lose(Direction::Down);
        ledger.write(&mut edge.client("device"), 2000);
        proxy.await_loss();
        match fault {
            0 => proxy.cut_and_mend(),
            1 => {
                edge.kill();
                edge.restart();
            }
            _ => _ = edge.wait_for_log(&["no answer within"]),
        }
    }
    await_status(&edge, "pending", 0);
    let numbers = Vec::from_iter(webhook.payloads().iter().map(|it| it.parse().unwrap()));
    ledger.assert_at_least_once(&numbers);
    assert!(numbers.len() > ledger.written);
}

#[test]
fn a_post_is_as_history_shows_it_and_waits_out_any_status_that_is_not_about_its_messages() {
    let answer = Arc::new(AtomicU16::new(200));
    let webhook = Webhook::start({
        let answer = answer.clone();
        move |_| answer.load(Ordering::Relaxed)
    });
    let url = format!("http://site:5ec4e7@{}/in?key=5ec4e7", webhook.address);
    let edge = Broker::with_config(&bridge_to(
        &url,
        &format!("{OUT}\nheaders = {{ x-key = '5ec4e7' }}"),
    ));
    let mut device = edge.client("device");
    for (status, cause) in [
        (307, "follows no redirect"),
        (401, "401"),
        (429, "429"),
        (503, "503"),
    ] {
        answer.store(status, Ordering::Relaxed);
        device.publish_all("t/\"1\"", [&b"\"text\"\n"[..], b"\xFF"], 1);
        assert!(!await_error(&edge, cause).contains("5ec4e7"));
        answer.store(200, Ordering::Relaxed);
        await_status(&edge, "pending", 0);
    }
    let history = edge
        .http()
        .request("history/read", json!({"filter": "t/#"}));
    assert_eq!(Value::from(webhook.messages()), history["messages"]);
    for (head, body) in &*webhook.accepted.lock().unwrap() {
        let lines = [
            "post /in?key=5ec4e7 ",
            "x-key: 5ec4e7",
            "authorization: basic c2l0zto1zwm0ztc=",
            "content-type: application/json",
        ];
        assert!(lines.iter().all(|it| head.contains(it)), "{head}");
        assert_eq!(body["bridge"], "link");
    }
    assert!(!edge.log().contains("5ec4e7"));
}

#[test]
fn only_the_messages_that_a_server_will_not_take_are_dead_letters() {
    let webhook = Webhook::start(|messages| {
        let mut statuses = messages
            .iter()
            .filter_map(|it| it["payload"].as_str()?.parse().ok());
        statuses
            .next()
            .unwrap_or(if messages.len() > 7 { 413 } else { 200 })
    });
    let down = Proxy::to(webhook.address);
    down.turn_away();
    let urls = [down.url("http"), format!("http://{}", webhook.address)];
    let edge = Broker::with_config(&format!("[[bridge]]\nname = 'link'\nurl = {urls:?}\n{OUT}"));
    let (mut device, mut good) = (edge.client("device"), Vec::new());
    let bad = ["400", "413", "422", "403", "0"];
    for status in bad {
        device.publish(&format!("t/{status}"), status, 1);
        let batch = Vec::from_iter((0..20).map(|it| format!("{it} after {status}")));
        device.publish_all("t/good", &batch, 1);
        good.extend(batch);
    }
    await_status(&edge, "pending", 0);
    assert_eq!(webhook.payloads(), good);
    let dead = edge
        .http()
        .request("history/read", json!({"filter": "$dead/bridge/link/#"}));
    assert!(
        (dead["messages"].as_array().unwrap().iter())
            .map(|it| &it["payload"])
            .eq(&bad.map(Value::from))
    );
}

#[test]
fn a_2xx_is_success_whatever_becomes_of_its_body() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let edge = Broker::with_config(&bridge_to(&url, OUT));
    // The body is too large, is held open, or is cut short.
    for (sent, stays_open) in [(2_000_000, true), (1, true), (1, false)] {
        edge.client("device").publish("t/1", "x", 1);
        let mut callers = listener.incoming().flatten().map(BufReader::new);
        let mut socket = (callers.find_map(|mut it| read_post(&mut it).ok().map(|_| it))).unwrap();
        let answer = format!(
            "HTTP/1.1 200 X\r\ncontent-length: 2000001\r\n\r\n{}",
            "x".repeat(sent)
        );
        let _ = socket.get_mut().write_all(answer.as_bytes());
        let _socket = stays_open.then_some(socket);
        await_status(&edge, "pending", 0);
    }
    assert!(!edge.log().contains("WARN"), "{}", edge.log());
}

#[test]
fn a_failed_handshake_is_not_held_against_a_message() {
    let server = Proxy::to(Webhook::start(|_| 200).address);
    server.turn_away();
    let edge = Broker::with_config(&bridge_to(&server.url("https"), OUT));
    edge.client("device").publish("t/1", "x", 1);
    edge.wait_for_nth_log(2, &["is not connected"]);
    assert!(
        !edge.log().contains("does not take a message"),
        "{}",
        edge.log()
    );
}
