//! `connection` blocks.

use super::import;

/// The lines of the one bridge that results, with `;` between them.
fn bridge(lines: &str) -> String {
    let imported = import(&format!("connection up;clientid c;{lines}"));
    assert_eq!(imported.config.bridges.len(), 1, "{:?}", imported.notes);
    let (_, table) = imported.toml.split_once("[[bridge]]\n").unwrap();
    table.replace('\n', ";").replace('"', "'")
}

#[test]
fn topics_keep_their_direction_and_prefixes() {
    for (topic, rules) in [
        ("#", "out = [;    { filter = '#' },;];"),
        ("# in 1 # all", "in = [;    { filter = '#', qos = 1 },;];"),
        (
            "\"a b/#\" IN",
            "in = [;    { filter = 'a b/#', qos = 0 },;];",
        ),
        (
            "+ both 2 \"\" far/",
            "out = [;    { filter = '+', remote_prefix = 'far/' },;];\
             in = [;    { filter = '+', remote_prefix = 'far/', qos = 1 },;];",
        ),
        (
            "\"\" out 1 here there",
            "out = [;    { filter = '', local_prefix = 'here', remote_prefix = 'there' },;];",
        ),
    ] {
        let found = bridge(&format!("address a;topic {topic}"));
        assert!(
            found.ends_with(&format!("keepalive = 60;{rules}")),
            "{found}"
        );
    }
}

#[test]
fn the_link_is_made_as_it_was() {
    for (lines, expected) in [
        (
            "address a",
            "url = 'mqtt://a:1883';client_id = 'c';keepalive = 60",
        ),
        (
            "addresses a:1 ::1:2 # spare",
            "url = ['mqtt://a:1', 'mqtt://[::1]:2']",
        ),
        (
            "address a;username u;remote_password p #1",
            "user = 'u';password = 'p #1'",
        ),
        (
            "address a;bridge_capath /etc/ssl/certs/",
            "'mqtts://a:1883';client_id = 'c';keepalive",
        ),
        (
            "address a;bridge_tls_use_os_certs true",
            "'mqtts://a:1883';client_id = 'c';keepalive",
        ),
        (
            "address a;bridge_certfile /c;bridge_keyfile /k",
            "'mqtt://a:1883';client_id = 'c';keepalive",
        ),
        (
            "address a;bridge_cafile /ca;bridge_certfile /c;bridge_keyfile /k;bridge_alpn x",
            "tls.ca = '/ca';tls.cert = '/c';tls.key = '/k';tls.alpn = 'x'",
        ),
        (
            "address a;bridge_protocol_version mqttv50;keepalive_interval 1;bridge_outgoing_retain false",
            "version = '5';keepalive = 5;retain = false",
        ),
    ] {
        let found = bridge(&format!("{lines};topic #"));
        assert!(found.contains(expected), "{found}");
    }
}

#[test]
fn a_bridge_that_would_be_less_safe_is_left_out() {
    for lines in [
        "topic #;bridge_psk 00",
        "topic #;bridge_require_ocsp true",
        "topic #;bridge_capath /own",
        "topic $share/g/#",
    ] {
        let imported = import(&format!(
            "connection up;address a;{lines};max_queued_messages 0"
        ));
        assert!(imported.config.bridges.is_empty(), "{lines}");
        assert_eq!(imported.dropped().len(), 2 + lines.split(';').count());
    }
}

#[test]
fn each_block_has_its_own_lines_and_name_and_no_note_shows_its_password() {
    let imported = import(
        "connection a/b;address one;topic x;username u;password hunter2;\
         connection a:b;address two;topic y",
    );
    let bridges = imported.config.bridges.iter();
    let found = bridges.map(|it| (&*it.name, it.user.as_deref(), &*it.out[0].source_filter));
    assert_eq!(
        Vec::from_iter(found),
        [("a-b", Some("u"), "x"), ("a-b-2", None, "y")]
    );
    assert!(!imported.notes.concat().contains("hunter2"));
}
