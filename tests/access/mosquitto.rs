//! The same files on a real Mosquitto.

use std::collections::BTreeSet;
use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use crate::fixtures::*;
use crate::support::*;

/// Uses the files `passwd` and `acl` in `folder`, and admits anonymous clients.
fn start_mosquitto(folder: &Path) -> (Peer, SocketAddr) {
    let peer = Peer::start("mosquitto", " running", |command, port| {
        let config = format!(
            "listener {port} 127.0.0.1\npassword_file passwd\nacl_file acl\nallow_anonymous true\n\
             user root\nset_tcp_nodelay true\n"
        );
        fs::write(folder.join("mosquitto.conf"), config).unwrap();
        command.args(["-c", "mosquitto.conf"]).current_dir(folder);
    });
    let address = ([127, 0, 0, 1], peer.port).into();
    (peer, address)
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

    let (_peer, mosquitto) = start_mosquitto(&folder_of(&setup));
    let broker = setup.start();
    for address in [mosquitto, broker.address("mqtt")] {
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
        let (_peer, mosquitto) = start_mosquitto(&folder_of(&setup));
        let broker = setup.start();
        let (theirs, ours) = (deliveries(mosquitto), deliveries(broker.address("mqtt")));
        assert!(theirs.len() >= TOPICS.len());
        let (missing, extra) = (&theirs - &ours, &ours - &theirs);
        assert!(
            theirs == ours,
            "missing {missing:?}, extra {extra:?} under\n{rules}"
        );
    }
}
