use super::*;
use crate::Config;

const OUT: &str = "out = [{ filter = 'a/#' }]";

fn load(text: &str) -> Result<Config, String> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("caddis.toml");
    std::fs::write(&path, text).unwrap();
    let config = Config::from_file(path).map_err(|error| error.to_string())?;
    config.validate().map_err(|error| error.to_string())?;
    Ok(config)
}

fn bridge(keys: &str) -> Result<BridgeConfig, String> {
    load(&format!("[[bridge]]\nname = 'b'\n{keys}")).map(|mut it| it.bridges.remove(0))
}

#[test]
fn the_scheme_chooses_the_target() {
    let target = |url| bridge(&format!("url = {url}\n{OUT}")).unwrap().target;
    let defaults = TargetConfig::Mqtt(MqttConfig {
        inward: Vec::new(),
        client_id: None,
        version: Version::V5,
        keepalive: 30,
        max_qos: QoS::AtLeastOnce,
        retain: true,
        max_inflight: None,
        max_rate: None,
    });
    assert_eq!(target("['mqtts://a', 'ws://b:1/mqtt']"), defaults);
    let table = "messages".to_owned();
    assert_eq!(target("'postgres://a/b'"), TargetConfig::Postgres { table });
    let headers = HeaderMap::new();
    assert_eq!(target("'https://a/b@c'"), TargetConfig::Http { headers });
}

#[test]
fn a_login_moves_out_of_the_url() {
    let bridge = bridge(&format!("url = 'postgres://ann:p%40ss@db/x'\n{OUT}")).unwrap();
    assert_eq!(bridge.user.as_deref(), Some("ann"));
    assert_eq!(bridge.read_password().unwrap().unwrap().expose(), "p@ss");
    assert_eq!(bridge.urls[0].expose().as_str(), "postgres://db/x");
}

#[test]
fn a_password_file_is_beside_the_configuration_and_may_be_untidy() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("caddis.toml");
    let text = format!("[[bridge]]\nname = 'b'\nurl = 'mqtt://a'\npassword_file = 's'\n{OUT}");
    std::fs::write(&path, text).unwrap();
    std::fs::write(folder.path().join("s"), "\u{FEFF}\r\n#a b \r\n\r\n").unwrap();
    let password = Config::from_file(path).unwrap().bridges[0].read_password();
    assert_eq!(password.unwrap().unwrap().expose(), "#a b");
}

#[test]
fn a_mistake_names_its_key() {
    for (keys, complaint) in [
        ("", "url of \"b\": is missing"),
        ("url = 'a:1883'", "bridge[0].url: is not a URL"),
        ("url = 'tcp://a'", "must start with mqtt"),
        ("url = 'mqtt://a/b'", "expected mqtt://HOST"),
        ("url = ['mqtt://a', 'http://b']", "different kinds"),
        ("url = 'mqtt://a'\ntable = 't'", "is for PostgreSQL only"),
        ("url = 'http://a'\nin = [{ filter = 'a' }]", "in of \"b\""),
        ("url = 'mqtt://a'\ntls.ca = 'c'", "starts with mqtts"),
        ("url = 'mqtts://a'\ntls.cert = 'c'", "go together"),
        ("url = 'mqtt://u@a'\nuser = 'v'", "differs"),
        ("url = 'mqtt://a'\nkeepalive = 0", "bridge[0].keepalive"),
        ("url = 'mqtt://a'\nversion = 4", "bridge[0].version"),
        ("url = 'mqtt://a'\nfrom = 'soon'", "bridge[0].from"),
        ("url = 'mqtt://a'\nmax_rte = 1", "unknown field `max_rte`"),
        (
            "url = 'mqtt://a'\nin = [{ filter = '#', remote_prefix = 'x' }]",
            "\"x#\": # must be",
        ),
        (
            "url = 'mqtt://a'\nin = [{ filter = 'a', qos = 2 }]",
            "QoS 0 or 1",
        ),
    ] {
        let error = bridge(&format!("{OUT}\n{keys}")).unwrap_err();
        assert!(error.contains(complaint), "{keys}: {error}");
    }
    let twice = format!("[[bridge]]\nname = 'b'\nurl = 'mqtt://a'\n{OUT}\n").repeat(2);
    assert!(load(&twice).unwrap_err().contains("two are named"));
    let single = load("[bridge]\nname = 'b'").unwrap_err();
    assert!(single.contains("under [[bridge]]"), "{single}");
}

#[test]
fn no_secret_is_printed_whether_it_is_written_well_or_badly() {
    for keys in [
        "url = 'mqtt://a'\npassword = '31337'",
        "url = 'mqtt://a'\npassword = 31337",
        "url = 'mqtt://a'\npassword = '31337",
        "url = 'mqtt://a'\npassword = x31337",
        "url = 'mqtt://a'\npassword = '31337'\npassword = '31337'",
        "url = 'mqtt://a'\npassword = ['31337']",
        "url = 'mqtt://u:31337@a'",
        "url = 'mqtt://u:31337@a:x'",
        "url = 'tcp://u:31337@a'",
        "url = 31337",
        "url = { a = 'mqtt://u:31337@a' }",
        "url = ['mqtt://u:31337@a', 'https://b/31337']",
        "url = 'postgres://u:31337/x@a/b'",
        "url = 'postgres://u:x@31337#x@a/b'",
        "url = 'postgres://a/b?password=31337'",
        "url = 'https://a/hooks/31337?token=31337'",
        "url = 'https://a'\nheaders = { authorization = 'Bearer 31337' }",
        "url = 'https://a'\nheaders = { authorization = \"31337\\n1\" }",
        "url = 'https://a'\nheaders = { 'authorization: 31337' = '' }",
        "url = 'https://a'\nheaders = 'authorization: 31337'",
    ] {
        let printed = format!("{:?}", bridge(&format!("{OUT}\n{keys}")));
        assert!(!printed.contains("31337"), "{keys}: {printed}");
    }
}

#[test]
fn prefixes_are_joined_as_they_stand() {
    for (filter, source, destination, topic, mapped) in [
        ("s/#", "", "site/", "s/1", Some("site/s/1")),
        ("s/#", "", "site/", "t/1", None),
        ("#", "a/", "", "a/b", Some("b")),
        ("#", "", "x-", "b", Some("x-b")),
        ("", "here", "there", "here", Some("there")),
        ("#", "a/", "b/", "a", Some("b")),
        ("#", "a/", "", "a", None),
        ("#", "a/", "", "a/", None),
        ("#", "a/", "", "a/$kv/k", None),
        ("#", "a/", "b/", "a/$x", Some("b/$x")),
        ("$aws/#", "a/", "", "a/$aws/x", Some("$aws/x")),
    ] {
        let rule = BridgeRule::new(filter, source, destination, QoS::AtLeastOnce).unwrap();
        assert_eq!(rule.map(topic).as_deref(), mapped, "{rule:?} {topic}");
    }
}
