mod bridges;
mod features;

use std::fs;

use super::{Directives, convert};
use crate::config::{Config, Protocol};

/// The result of an import, which has loaded as a configuration.
struct Imported {
    config: Config,
    toml: String,
    notes: Vec<String>,
}

/// Imports these files, of which the first is the main one.
fn try_import(files: &[(&str, &str)]) -> Result<Imported, String> {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let tidy = |text: String| text.replace(&format!("{}/", folder.path().display()), "");
    let directives = Directives::read(&folder.path().join(files[0].0));
    let directives = directives.map_err(|error| tidy(error.to_string()))?;
    let (toml, _) = convert(&directives).map_err(|error| tidy(error.to_string()))?;

    let output = folder.path().join("caddis.toml");
    fs::write(&output, &toml).unwrap();
    let config = Config::from_file(output).unwrap();
    config.validate().unwrap();
    assert!(config.auth.as_ref().unwrap().admins.is_empty());
    let notes = directives.notes().map(tidy).collect();
    Ok(Imported {
        config,
        toml: tidy(toml),
        notes,
    })
}

/// Imports one file, in which `;` stands for a line end.
fn import(lines: &str) -> Imported {
    try_import(&[("m.conf", &lines.replace(';', "\n"))]).unwrap()
}

impl Imported {
    /// Describes each listener, and then each way to log in without a certificate.
    fn access(&self) -> String {
        let listeners = self.config.listeners.iter().map(|listener| {
            let mutual = if listener.wants_client_certificate() {
                "+cert"
            } else {
                ""
            };
            format!("{}{mutual}://{}", listener.scheme(), listener.bind)
        });
        let auth = self.config.auth.as_ref().unwrap();
        let files = auth.password_file.iter().chain(&auth.acl_file);
        let words = listeners
            .chain(auth.allow_anonymous.then(|| "anonymous".to_owned()))
            .chain(files.map(|path| path.display().to_string()));
        words.collect::<Vec<_>>().join(" ")
    }

    fn dropped(&self) -> Vec<&str> {
        let notes = self.notes.iter();
        let names = notes.filter_map(|note| note.split_once(": dropped ")?.1.split(':').next());
        names.collect()
    }
}

const TLS: &str = "certfile /c;keyfile /k;cafile /ca";
const CLOSED: &str = "mqtt://localhost:1883 /dev/null";

#[test]
fn a_typical_configuration_carries_over() {
    let imported = import(&format!(
        "pid_file /run/m.pid;persistence true;persistence_location /var/lib/m/;\
         log_dest file /var/log/m.log;log_type error;log_type warning;max_queued_messages 500;\
         message_size_limit 4096;password_file /pass word;acl_file /acl;\
         listener 1883 127.0.0.1;max_connections 10;\
         listener 8883;{TLS};require_certificate true;use_identity_as_username true;\
         max_connections 20;listener 9001 ::1;protocol websockets;max_connections 5"
    ));
    let listeners = "mqtt://127.0.0.1:1883 mqtts+cert://0.0.0.0:8883 http://[::1]:9001";
    assert_eq!(imported.access(), format!("{listeners} /pass word /acl"));
    assert_eq!(imported.dropped(), ["pid_file", "log_dest"]);
    let config = imported.config;
    assert_eq!(config.data_dir.to_str(), Some("/var/lib/m/caddis-data"));
    assert_eq!(config.sessions.max_backlog, Some(500));
    assert_eq!(config.limits.max_payload_size, Some(4096));
    assert_eq!(config.limits.max_connections, 35);
    assert_eq!(config.log.level, tracing::Level::WARN);
}

#[test]
fn defaults_are_those_of_mosquitto_2() {
    for (lines, access) in [
        ("", "mqtt://localhost:1883 anonymous"),
        ("allow_anonymous false", CLOSED),
        ("password_file /p", "mqtt://localhost:1883 anonymous /p"),
        ("listener 1883", "mqtt://0.0.0.0:1883 /dev/null"),
        (
            "listener 1;allow_anonymous true",
            "mqtt://0.0.0.0:1 anonymous",
        ),
        ("allow_anonymous true;allow_anonymous false", CLOSED),
        (
            "listener 2 localhost;port 1",
            "mqtt://0.0.0.0:1 mqtt://localhost:2 /dev/null",
        ),
        (
            "bind_address 10.0.0.1;password_file /p",
            "mqtt://10.0.0.1:1883 /p",
        ),
        // Alone, `[::]` would take IPv4 as well.
        (
            "listener 1 ::",
            "mqtt://[::]:1 mqtt://127.0.0.1:1 /dev/null",
        ),
        (
            "listener 1 ::;listener 1 0.0.0.0",
            "mqtt://[::]:1 mqtt://0.0.0.0:1 /dev/null",
        ),
    ] {
        assert_eq!(import(lines).access(), access, "{lines}");
    }
    let unlimited = import("max_queued_messages 0;max_packet_size 0;max_connections -1");
    assert_eq!(unlimited.config.sessions.max_backlog, None);
    assert_eq!(unlimited.config.limits.max_packet_size, 256 << 20);
    assert_eq!(unlimited.config.listeners[0].protocol, Protocol::Mqtt);
    assert!(unlimited.notes.is_empty());
}

#[test]
fn limits_keep_their_meaning() {
    for (line, expected) in [
        ("max_inflight_messages 1", "max_inflight = 1"),
        ("max_inflight_messages 0", "max_inflight = 65535"),
        ("persistent_client_expiration 90s", "max_absence = \"90s\""),
        ("persistent_client_expiration 36h", "max_absence = \"36h\""),
        ("persistent_client_expiration 2w", "max_absence = \"14d\""),
        ("persistent_client_expiration 2m", "max_absence = \"60d\""),
        (
            "persistent_client_expiration 100y",
            "max_absence = \"36500d\"",
        ),
        ("persistent_client_expiration 999y", ""),
        ("persistent_client_expiration 0d", ""),
        ("max_queued_messages -1", ""),
        ("message_size_limit 10", "max_payload_size = 10"),
        ("message_size_limit 0", "max_packet_size = 268435456"),
        (
            "message_size_limit 20000000",
            "max_packet_size = 20131072;max_payload_size = 20000000",
        ),
        (
            "message_size_limit 0;max_packet_size 100",
            "max_packet_size = 100",
        ),
    ] {
        let imported = import(line);
        let limits = imported.toml.lines().filter(|it| it.starts_with("max_"));
        assert_eq!(limits.collect::<Vec<_>>().join(";"), expected, "{line}");
        assert!(imported.notes.is_empty(), "{line}");
    }
}

#[test]
fn a_listener_that_would_be_more_open_is_left_out() {
    let mutual = format!("{TLS};require_certificate true");
    for listener in [
        "2;mount_point tenant/",
        "2;bind_interface eth1",
        "2;psk_hint h",
        "2;certfile /c",
        "2;require_certificate true",
        "2;use_username_as_clientid true",
        "2;protocol http_api",
        "2 broker.internal",
        "2;enable_proxy_protocol 2;proxy_protocol_v2_require_tls true",
        &format!("2;{mutual}"),
        &format!("2;{mutual};use_subject_as_username true"),
        "2;certfile /c;keyfile /k;capath /cas;require_certificate true;use_identity_as_username true",
    ] {
        let imported = import(&format!(
            "password_file /p;acl_file /a;listener 1;listener {listener}"
        ));
        assert_eq!(imported.access(), "mqtt://0.0.0.0:1 /p /a", "{listener}");
        assert_eq!(
            imported.dropped().len(),
            listener.split(';').count(),
            "{listener}"
        );
    }
}

#[test]
fn a_guard_that_cannot_be_asked_lets_nobody_in() {
    let mutual = format!("{TLS};require_certificate true;use_identity_as_username true");
    for guard in [
        "plugin /p.so",
        "auth_plugin /p.so",
        "global_plugin /p.so",
        "clientid_prefixes a",
    ] {
        let open = format!("allow_anonymous true;password_file /p;{guard}");
        let imported = import(&format!("{open};listener 1;listener 2;{mutual}"));
        assert_eq!(imported.access(), "mqtt://0.0.0.0:1 /dev/null", "{guard}");
        assert_eq!(
            imported.dropped()[..2],
            ["allow_anonymous", "password_file"]
        );
        assert_eq!(
            import(&format!("{open};listener 2;{mutual}")).access(),
            CLOSED
        );
    }
}

#[test]
fn listeners_with_their_own_rules_get_the_strictest_or_go() {
    let (one, both) = ("mqtt://0.0.0.0:1", "mqtt://0.0.0.0:1 mqtt://0.0.0.0:2");
    for (first, second, listeners, rules) in [
        ("allow_anonymous true", "password_file /p", both, "/p"),
        (
            "password_file /p",
            "password_file /p;acl_file /a",
            both,
            "/p /a",
        ),
        ("password_file /p", "password_file /q", one, "/p"),
        ("password_file /p", "", one, "/p"),
        (
            "password_file /p",
            "password_file /p;plugin /p.so",
            one,
            "/p",
        ),
        (
            "allow_anonymous true;acl_file /a",
            "allow_anonymous true;acl_file /b",
            one,
            "anonymous /a",
        ),
    ] {
        let lines = format!("per_listener_settings true;listener 1;{first};listener 2;{second}");
        assert_eq!(
            import(&lines).access(),
            format!("{listeners} {rules}"),
            "{lines}"
        );
    }
    let early = import("per_listener_settings true;allow_anonymous true;listener 1");
    assert_eq!(early.access(), format!("{one} /dev/null"));
    assert_eq!(early.dropped(), ["allow_anonymous"]);
}

#[test]
fn every_dropped_line_is_named_and_no_secret_is_shown() {
    let imported = import(
        "connection up;bridge_psk hunter2;remote_password hunter2;topic # both;topic a in;\
         auth_opt_db_password hunter2;no_such_thing hunter2;acl_file /a;acl_file /b",
    );
    let names = "connection bridge_psk remote_password topic topic auth_opt_db_password no_such_thing acl_file";
    assert_eq!(imported.dropped().join(" "), names);
    assert!(imported.notes[2].starts_with("m.conf:3: dropped remote_password: "));
    assert!(!(imported.notes.concat() + &imported.toml).contains("hunter2"));
}

#[test]
fn what_would_stop_working_without_a_word_is_remarked_on() {
    let is_remarked = |notes: &[String], name: &str| {
        let start = format!(": kept {name}: ");
        notes.iter().any(|note| note.contains(&start))
    };
    let open = "allow_anonymous true;acl_file /a";
    let mutual = format!("{TLS};require_certificate true;use_identity_as_username true");
    for (lines, name, expected) in [
        (TLS, "certfile", false),
        ("certfile /c;keyfile /k;capath /cas", "certfile", true),
        ("certfile /c;keyfile /k", "certfile", false),
        (open, "acl_file", true),
        (&format!("{open};password_file /p"), "acl_file", false),
        (&format!("{open};{mutual}"), "acl_file", false),
    ] {
        let notes = import(&format!("listener 1;{lines}")).notes;
        assert_eq!(is_remarked(&notes, name), expected, "{lines}");
    }
}

#[test]
fn included_files_are_read_in_order_and_keep_to_their_own_listeners() {
    let imported = try_import(&[
        ("m.conf", "listener 1\ninclude_dir d\nprotocol websockets"),
        ("d/B.conf", "listener 3\nacl_file /last"),
        (
            "d/a.conf",
            "certfile /c\nlistener 2\nacl_file /first\ninclude_dir d",
        ),
        ("d/c.conf.disabled", "allow_anonymous true"),
    ]);
    let imported = imported.unwrap();
    let listeners = "http://0.0.0.0:1 mqtt://0.0.0.0:2 mqtt://0.0.0.0:3";
    assert_eq!(imported.access(), format!("{listeners} /dev/null /last"));
    assert_eq!(imported.dropped(), ["certfile", "acl_file", "include_dir"]);
}

#[test]
fn files_as_people_save_them_read_like_clean_ones() {
    let clean = import("listener 1;password_file p#1\"é;allow_anonymous true");
    let text = "\u{feff}listener\t1 # plain\r\n  \r\n  # note\r\
                password_file  ./p#1\"é  # users\r\nallow_anonymous true ";
    assert_eq!(try_import(&[("m.conf", text)]).unwrap().toml, clean.toml);
}

#[test]
fn what_cannot_be_understood_stops_the_import() {
    for (text, message) in [
        (
            "\nallow_anonymous no",
            "m.conf: line 2: allow_anonymous needs true or false",
        ),
        (
            "persistent_client_expiration 14",
            "m.conf: line 1: persistent_client_expiration needs a whole number and",
        ),
        (
            "max_inflight_messages 65536",
            "m.conf: line 1: max_inflight_messages needs at most 65535",
        ),
        ("listener 70000", "m.conf: line 1: listener needs a port"),
        (
            "connection a\ntopic #",
            "m.conf: line 1: connection needs an address",
        ),
        (
            "connection a\naddress b:c\ntopic #",
            "m.conf: line 2: address needs HOST",
        ),
        (
            "connection a\ntopic # up",
            "m.conf: line 2: topic needs out, in or both",
        ),
        (
            "connection a\ntopic # in 3",
            "m.conf: line 2: topic needs a QoS",
        ),
        ("listener 0", "m.conf: line 1: listener needs a path"),
        ("acl_file", "m.conf: line 1: acl_file needs a path"),
        ("include_dir gone", "m.conf: line 1: include_dir gone: "),
        ("a\0c\0l\0", "m.conf: line 1: expected a directive"),
        ("acl_file=/a", "m.conf: line 1: expected a directive"),
    ] {
        let error = try_import(&[("m.conf", text)]).err().unwrap();
        assert!(error.starts_with(message), "{error}");
    }
}
