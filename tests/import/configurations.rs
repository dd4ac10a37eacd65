//! Mosquitto and Caddis, on one configuration, admit the same clients to the same topics.

use std::fs;
use std::io::Write;
use std::net::SocketAddr;
use std::process::Command;

use tempfile::TempDir;

use crate::support::*;
use crate::{MOSQUITTO_2_1, Verdict, imported, mosquitto, start_mosquitto};
use Verdict::{Both, Neither, OnlyCaddis, OnlyMosquitto};

const LOGINS: [Option<(&str, &str)>; 7] = [
    None,
    Some(("ann", "secret")),
    Some(("ann", "wrong")),
    Some(("bob", "secret")),
    Some(("eve", "x")),
    Some(("empty", "")),
    Some(("stray", "")),
];

/// Password files `ann` and `bob` of one user each, `odd` of both and more, and two ACLs.
fn files() -> TempDir {
    let folder = TempDir::new().unwrap();
    let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
    let [ann, bob] = ["ann", "bob"].map(|user| {
        let mut passwd = caddis();
        passwd
            .args(["passwd", user, user, "--iterations", "101"])
            .current_dir(&folder);
        write("input", "secret");
        let input = fs::File::open(folder.path().join("input")).unwrap();
        assert!(passwd.stdin(input).status().unwrap().success());
        fs::read_to_string(folder.path().join(user)).unwrap()
    });
    let mut passwd = Command::new("mosquitto_passwd");
    passwd
        .args(["-c", "-b", "theirs", "ann", "secret"])
        .current_dir(&folder);
    assert!(passwd.status().unwrap().success());
    write("odd", &format!("stray\n{ann}{}:Bob's laptop\n", bob.trim()));
    write("odder", &format!("empty:\n:nameless\n{ann}"));
    write("acl", "topic public\npattern %u/#\n");
    write("other-acl", "pattern other\n");
    fs::create_dir(folder.path().join("conf.d")).unwrap();
    write("conf.d/default.conf", "allow_anonymous true\n");
    write("conf.d/_local.conf", "allow_anonymous false\n");
    folder
}

/// Connects in the way that the configuration asks for.
fn dial(config: &str, address: SocketAddr) -> Client {
    Client::over(address, |mut socket| -> Box<dyn Stream> {
        if config.contains("enable_proxy_protocol 1") {
            socket
                .write_all(b"PROXY TCP4 192.0.2.1 127.0.0.1 7 9\r\n")
                .unwrap();
        }
        match config.contains("websockets") {
            true => Box::new(WebSocket::open(socket, Http::new(address), "/ws", "mqtt").unwrap()),
            false => Box::new(socket),
        }
    })
}

/// `None` if the login is refused, or else whether each topic takes its message.
fn access(mut client: Client, login: Option<(&str, &str)>) -> Option<[bool; 3]> {
    let connect = Connect {
        user_name: login.map(|(user, _)| user),
        password: login.map(|(_, password)| password.as_bytes()),
        ..Connect::new(V5, "")
    };
    client.try_connect(&connect).ok()?;
    let is_taken = |topic| !(client.try_publish(message(topic, &"", 1)).reason).is_failure();
    Some(["public", "ann/x", "other"].map(is_taken))
}

/// Each of `rules` follows a listener, unless it has one. `;` stands for a line end.
fn assert_same_access(program: &str, rules: &[&str]) {
    let folder = files();
    for rules in rules {
        println!("{program}: {rules}");
        let listener = if rules.contains("PORT") {
            ""
        } else {
            "listener PORT 127.0.0.1;"
        };
        let config = format!("{listener}{rules};").replace(';', "\n");
        let original = start_mosquitto(program, folder.path(), &config);
        let broker = imported(folder.path(), &original);
        let ours = [broker.addresses("mqtt"), broker.addresses("http")].concat()[0];
        let [theirs, ours] = [([127, 0, 0, 1], original.port).into(), ours]
            .map(|address| LOGINS.map(|login| access(dial(&config, address), login)));
        assert_eq!(ours, theirs);
    }
}

const ON_EVERY_VERSION: &[&str] = &[
    "",
    "allow_anonymous true",
    "password_file theirs",
    "password_file odd",
    "password_file ann;acl_file acl",
    "password_file ann;acl_file acl;allow_anonymous true",
    "password_file ann;allow_anonymous true;use_username_as_clientid true",
    "password_file ann;allow_anonymous true;use_identity_as_username true",
    "password_file ann;include_dir conf.d",
    "listener PORT;bind_interface lo;socket_domain ipv4;password_file ann",
    "per_listener_settings true;listener PORT 127.0.0.1;password_file ann;acl_file acl",
];

#[test]
#[ignore = "needs mosquitto"]
fn the_same_clients_get_the_same_access() {
    assert_same_access("mosquitto", ON_EVERY_VERSION);
    assert_same_access("mosquitto", &["password_file odder"]);
}

#[test]
#[ignore = "needs mosquitto-2.1"]
fn the_same_clients_get_the_same_access_by_the_rules_of_2_1() {
    assert_same_access(MOSQUITTO_2_1, ON_EVERY_VERSION);
    let passwords = "mosquitto_password_file.so;plugin_opt_password_file";
    let acl = "mosquitto_acl_file.so;plugin_opt_acl_file";
    assert_same_access(
        MOSQUITTO_2_1,
        &[
            &format!("plugin {passwords} ann;plugin {acl} acl"),
            &format!("global_plugin {passwords} ann;allow_anonymous true"),
            &format!("password_file ann;plugin {passwords} bob"),
            &format!("password_file ann;acl_file acl;plugin {acl} other-acl"),
            &format!("plugin_load a {passwords} ann;plugin_use a"),
            &format!("plugin_load a {passwords} ann;plugin_use a;password_file bob"),
            &format!(
                "plugin_load a {passwords} ann;plugin_load b {acl} acl;plugin_use b;plugin_use a"
            ),
            &format!(
                "per_listener_settings true;listener PORT 127.0.0.1;password_file ann;global_plugin {passwords} bob"
            ),
            "allow_anonymous true;listener_allow_anonymous false;password_file ann",
            "listener_allow_anonymous true;password_file ann;acl_file acl",
            "password_file ann;acl_file acl;protocol websockets",
            "enable_proxy_protocol 1;password_file ann",
            "enable_proxy_protocol 1;password_file ann;protocol websockets",
        ],
    );
}

#[test]
#[ignore = "needs mosquitto-2.1"]
fn the_manual_lists_where_logins_differ() {
    let folder = files();
    for (rules, login, verdict) in [
        ("password_file ann", LOGINS[1], Both),
        ("password_file ann", LOGINS[2], Neither),
        (
            "allow_anonymous true\nacl_file acl",
            LOGINS[2],
            OnlyMosquitto("no password file"),
        ),
        (
            "password_file ann\naccept_protocol_versions 4",
            LOGINS[1],
            OnlyCaddis("accept_protocol_versions"),
        ),
        (
            "password_file ann\nallow_zero_length_clientid false",
            LOGINS[1],
            OnlyCaddis("allow_zero_length_clientid"),
        ),
    ] {
        let config = format!("listener PORT 127.0.0.1\n{rules}\n");
        let original = start_mosquitto(MOSQUITTO_2_1, folder.path(), &config);
        let broker = imported(folder.path(), &original);
        let found = [crate::dial(&original), broker.dial()]
            .map(|it| access(it, login).is_some_and(|it| it[1]));
        assert_eq!(found, verdict.expected(), "{rules}");
    }
}

#[test]
#[ignore = "needs mosquitto"]
fn an_imported_bridge_carries_the_same_topics_under_the_same_names() {
    let folder = TempDir::new().unwrap();
    let remote = mosquitto(
        folder.path(),
        "listener PORT 127.0.0.1\nallow_anonymous true\n",
    );
    let config = format!(
        "listener PORT 127.0.0.1\nallow_anonymous true\nconnection up\naddress 127.0.0.1:{}\n\
         topic # in 1 down/ cmd/\ntopic +/temp out 1 \"\" site/\ntopic \"\" out 0 here there\n",
        remote.port
    );
    let assert_bridged = |mut near: Client| {
        let mut far = crate::dial(&remote);
        far.connect(&Connect::new(V5, "far"));
        far.retain("cmd/a", "go");
        near.connect(&Connect::new(V5, "near"));
        near.subscribe("down/#", 1);
        assert_eq!(near.receive().topic, "down/a");
        far.subscribe("site/#", 1);
        far.subscribe("there", 1);
        for (topic, arrival) in [("a/temp", "site/a/temp"), ("here", "there")] {
            near.publish("a/other", "", 1);
            near.publish(topic, "", 1);
            assert_eq!(far.receive().topic, arrival);
        }
    };
    let original = mosquitto(folder.path(), &config);
    assert_bridged(crate::dial(&original));
    let toml = crate::convert(folder.path(), &original);
    original.stop();
    assert_bridged(Broker::with_config(&toml).dial());
}
