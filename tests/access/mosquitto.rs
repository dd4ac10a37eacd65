//! The same files on a real Mosquitto.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader};
use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use crate::fixtures::*;
use crate::support::*;

struct Mosquitto {
    child: Child,
    address: SocketAddr,
}

impl Mosquitto {
    /// Uses the files `passwd` and `acl` in `folder`, and admits anonymous clients.
    fn start(folder: &Path) -> Self {
        // It cannot pick a port, and another test may take the one that is picked for it.
        let started = (0..10).find_map(|_| Self::try_start(folder));
        started.expect("mosquitto did not start")
    }

    fn try_start(folder: &Path) -> Option<Self> {
        let address = TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap();
        let config = format!(
            "listener {} 127.0.0.1\npassword_file passwd\nacl_file acl\nallow_anonymous true\n\
             user root\nconnection_messages false\nset_tcp_nodelay true\n",
            address.port()
        );
        fs::write(folder.join("mosquitto.conf"), config).unwrap();
        // Debian keeps it in a folder that only root has on its PATH.
        let path = format!("{}:/usr/sbin", std::env::var("PATH").unwrap());
        let mut command = Command::new("mosquitto");
        command.env("PATH", path).current_dir(folder);
        command
            .args(["-c", "mosquitto.conf"])
            .stderr(Stdio::piped());
        let child = command.spawn().expect("mosquitto");
        let mut mosquitto = Self { child, address };
        let log = BufReader::new(mosquitto.child.stderr.as_mut().unwrap());
        let is_running = log.lines().any(|line| line.unwrap().ends_with("running"));
        is_running.then_some(mosquitto)
    }
}

impl Drop for Mosquitto {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
#[ignore = "needs mosquitto and mosquitto_passwd"]
fn each_broker_accepts_the_passwords_of_either_tool() {
    let setup = guarded("", &[], "");
    let file = setup.path("passwd");
    let theirs = [
        ("default", "pä ss:$wörd", ""),
        ("pbkdf2", "seven", "-H sha512-pbkdf2 -I 5000"),
        ("sha 512", "six", "-H sha512"),
    ];
    for (user, password, options) in theirs {
        let mut command = Command::new("mosquitto_passwd");
        command.args(options.split_whitespace()).arg("-b");
        succeed(command.arg(&file).args([user, password]), "");
    }
    succeed(caddis().arg("passwd").arg(&file).arg("ours"), "own wörd\n");
    assert_says(&fs::read_to_string(&file).unwrap(), &["$6$", "$7$5000$"]);

    let mosquitto = Mosquitto::start(&folder_of(&setup));
    let broker = setup.start();
    for address in [mosquitto.address, broker.address("mqtt")] {
        for (user, password, _) in theirs.into_iter().chain([("ours", "own wörd", "")]) {
            assert_eq!(try_login(address, user, password), Ok(()), "{user}");
            assert!(try_login(address, user, &password[1..]).is_err(), "{user}");
        }
    }
}

/// A user name, or none, and a client id.
const CLIENTS: [(Option<&str>, &str); 7] = [
    (None, "guest"),
    (Some("ann"), "a"),
    (Some("ann"), "b"),
    (Some("bob"), "+"),
    (Some("mr bob"), "ann"),
    (Some("unlisted"), "u"),
    (Some("x#"), "hash"),
];

const TOPICS: [&str; 16] = [
    "a",
    "a/b",
    "a/b/c",
    "a//c",
    "/a",
    "b",
    "b/a",
    "a b/c d",
    "u/ann",
    "u/ann/a",
    "u/mr bob/a",
    "u/unlisted/b",
    "c/a",
    "c/guest/b",
    "$x/a",
    "$x/ann",
];

const HANDWRITTEN: &str = "
# Before the first user: for anonymous clients only.
topic read a/#
topic write b
pattern readwrite u/%u/#
pattern deny u/+/b
pattern read c/%c/#
pattern write $x/%u

user ann
topic #
topic deny a/b/#
topic read $x/+

user mr bob
topic read a b/c d
topic write +/a

user ann
topic deny b
user unlisted-too
topic deny #
";

fn random_acl(random: &mut fastrand::Rng) -> String {
    let filters = [
        "#", "+", "+/#", "a/#", "a/+", "a/+/c", "+/a", "a/b", "u/#", "$x/#", "c/+/#",
    ];
    let patterns = [
        "u/%u", "u/%u/#", "u/+/%c", "c/%c/#", "+/%c", "%c/#", "$x/%u", "a/#",
    ];
    let mut acl = String::new();
    for section in ["", "user ann\n", "user bob\n", "user mr bob\n"] {
        acl += section;
        for _ in 0..random.usize(..12) {
            let access = random
                .choice(["read", "write", "readwrite", "", "deny"])
                .unwrap();
            acl += &match random.u8(..4) {
                0 => format!("pattern {access} {}\n", random.choice(patterns).unwrap()),
                _ => format!("topic {access} {}\n", random.choice(filters).unwrap()),
            };
        }
    }
    acl
}

/// Every client, and one who may do anything, publishes to every topic. Who gets what from whom?
fn deliveries(address: SocketAddr) -> BTreeSet<(&'static str, String, String)> {
    let everyone = CLIENTS.into_iter().chain([(Some("all"), "all")]);
    let mut clients: Vec<_> = everyone
        .map(|(user, id)| {
            let mut client = Client::dial(address);
            client.connect(&user.map_or(Connect::new(V5, id), |user| login(user, id)));
            // Caddis refuses a subscription that could never deliver, and Mosquitto does not.
            for filter in ["#", "$x/#"] {
                client.try_subscribe(filter, 0);
            }
            (id, client)
        })
        .collect();
    for (id, client) in &mut clients {
        client.try_publish_all(TOPICS.map(|topic| message(topic, id, 1)));
    }
    let mut received = BTreeSet::new();
    for (id, client) in &mut clients {
        for message in client.drain() {
            received.insert((*id, message.topic.clone(), message.text().to_owned()));
        }
    }
    received
}

#[test]
#[ignore = "needs mosquitto"]
fn an_acl_lets_through_what_it_does_on_mosquitto() {
    let users = ["ann", "bob", "mr bob", "unlisted", "x#", "all"];
    let mut random = fastrand::Rng::with_seed(5);
    let generated = (0..12).map(|_| random_acl(&mut random));
    for rules in [HANDWRITTEN.to_owned()].into_iter().chain(generated) {
        let markers = users
            .map(|user| format!("user {user}\ntopic $marker/#\n"))
            .concat();
        let acl = format!("topic $marker/#\n{rules}\n{markers}user all\ntopic #\ntopic $x/#\n");
        let setup = guarded("allow_anonymous = true", &users, &acl);
        let mosquitto = Mosquitto::start(&folder_of(&setup));
        let broker = setup.start();
        let (theirs, ours) = (
            deliveries(mosquitto.address),
            deliveries(broker.address("mqtt")),
        );
        assert!(theirs.len() >= TOPICS.len());
        let (missing, extra) = (&theirs - &ours, &ours - &theirs);
        assert!(
            theirs == ours,
            "missing {missing:?}, extra {extra:?} under\n{rules}"
        );
    }
}
