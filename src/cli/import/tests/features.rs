//! Sockets, proxies, revocation and plugins.

use super::{TLS, import};

const PASSWORDS: &str = "/lib/mosquitto_password_file.so;plugin_opt_password_file";
const ACL: &str = "mosquitto_acl_file.so;auth_opt_acl_file";

#[test]
fn a_listener_is_bound_where_it_was() {
    for (lines, bind) in [
        ("0 /run/m.sock", "unix:/run/m.sock"),
        ("1 lo", "localhost:1"),
        ("1;bind_interface lo", "localhost:1"),
        (
            "1 0.0.0.0;bind_interface lo;socket_domain ipv4",
            "127.0.0.1:1",
        ),
        ("1 10.0.0.1;bind_interface eth0", "10.0.0.1:1"),
        ("1 localhost;socket_domain ipv6", "[::1]:1"),
    ] {
        let imported = import(&format!("password_file /p;listener {lines}"));
        assert_eq!(imported.access(), format!("mqtt://{bind} /p"), "{lines}");
        assert!(imported.notes.is_empty(), "{:?}", imported.notes);
    }
}

#[test]
fn proxies_chains_and_revocation_lists_carry_over() {
    let imported = import(&format!(
        "password_file /p;global_max_clients 7;listener 1;enable_proxy_protocol 1;{TLS};\
         listener 2;{TLS};require_certificate true;use_identity_as_username true;crlfile /crl"
    ));
    assert!(imported.dropped().is_empty(), "{:?}", imported.notes);
    let [proxied, mutual] = &imported.config.listeners[..] else {
        panic!("{}", imported.toml);
    };
    assert!(proxied.proxy_protocol && proxied.trusted_proxies.contains([192, 0, 2, 1].into()));
    assert!(!mutual.proxy_protocol && !proxied.wants_client_certificate());
    assert_eq!(proxied.tls.as_ref().unwrap().chain, Some("/ca".into()));
    assert_eq!(mutual.tls.as_ref().unwrap().crl, Some("/crl".into()));
    let limits = imported.config.limits;
    assert_eq!((limits.max_connections, limits.max_sessions), (7, 7));
}

#[test]
fn mosquittos_own_plugins_are_its_files_and_the_first_decides() {
    let (one, both) = ("mqtt://0.0.0.0:1", "mqtt://0.0.0.0:1 mqtt://0.0.0.0:2");
    let loaded = format!("plugin_load a {PASSWORDS} /a;plugin_load b {PASSWORDS} /b");
    for (lines, listeners, rules, dropped) in [
        (
            format!("plugin {PASSWORDS} /p;global_plugin {ACL} /a;listener 1"),
            one,
            "/p /a",
            0,
        ),
        (
            format!("listener 1;password_file /q;plugin {PASSWORDS} /p"),
            one,
            "/p",
            1,
        ),
        (
            format!("{loaded};listener 1;plugin_use b;listener 2;plugin_use b"),
            both,
            "/b",
            2,
        ),
        (
            format!("{loaded};listener 1;plugin_use b;plugin_use a"),
            one,
            "/a",
            3,
        ),
        (
            format!("{loaded};listener 1;plugin_use a;listener 2;plugin_use b"),
            one,
            "/a",
            4,
        ),
        (
            format!("{loaded};password_file /p;listener 1;plugin_use a"),
            one,
            "/p",
            5,
        ),
        (
            format!("per_listener_settings true;listener 1;plugin {PASSWORDS} /p;listener 2"),
            one,
            "/p",
            1,
        ),
        (
            "plugin mosquitto_persist_sqlite.so;password_file /p;listener 1".into(),
            one,
            "/p",
            1,
        ),
        // None of these may be taken for no guard at all.
        (
            "plugin mosquitto_acl_file.so;allow_anonymous true;listener 1".into(),
            one,
            "/dev/null",
            2,
        ),
        (
            "allow_anonymous true;listener 1;plugin_use unknown".into(),
            one,
            "/dev/null",
            2,
        ),
        (
            format!("plugin {PASSWORDS} /p;plugin other.so;listener 1"),
            one,
            "/dev/null",
            3,
        ),
    ] {
        let imported = import(&lines);
        assert_eq!(imported.access(), format!("{listeners} {rules}"), "{lines}");
        assert_eq!(imported.dropped().len(), dropped, "{:#?}", imported.notes);
    }
}

#[test]
fn the_last_word_on_a_listeners_anonymous_clients_counts() {
    let lines =
        "per_listener_settings true;listener 1;listener_allow_anonymous true;allow_anonymous false";
    assert_eq!(import(lines).access(), "mqtt://0.0.0.0:1 /dev/null");
}
