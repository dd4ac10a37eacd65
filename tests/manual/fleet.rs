//! The how-to for a fleet, behind a real HAProxy.

use std::fs;

use crate::read;
use crate::support::manual::{Shell, blocks};
use crate::support::{Peer, Setup, eventually};

#[test]
#[ignore = "needs curl, haproxy and mosquitto_pub"]
fn a_fleet_behind_a_load_balancer_keeps_each_device_to_its_topics() {
    let page = read("docs/how-to/fleet.md");
    let steps = Vec::from_iter(blocks(&page, "sh"));
    let [setting_up, making_users, using, working, revoking, scraping] = steps[..] else {
        panic!("the page has changed");
    };
    let config = String::from_iter(blocks(&page, "toml")).replace("10.0.0.2", "127.0.0.1");
    let any_port = |text: String, address| text.replace(address, "127.0.0.1:0");
    let config = ["10.0.0.5:8883", "127.0.0.1:1883", "127.0.0.1:8083"]
        .into_iter()
        .fold(config, any_port);
    let setup = Setup::new(&config);
    Shell::within(&setup.path(""))
        .replacing("caddis --config", "caddis check --config")
        .run(setting_up);
    let broker = setup.start();

    let proxy = Peer::start("haproxy", "as the polling mechanism", |command, port| {
        let config = String::from_iter(blocks(&page, "haproxy"))
            .replace("10.0.0.5:8883", &broker.address("mqtts").to_string())
            .replace("bind :8883", &format!("bind 127.0.0.1:{port}"));
        // The page adds to a file, and Debian's makes HTTP the default.
        let config = format!("defaults\n    mode http\n{config}");
        fs::write(broker.path("haproxy.cfg"), config).unwrap();
        command
            .args(["-d", "-n", "64", "-f", "haproxy.cfg"])
            .current_dir(broker.path(""));
    });
    let shell = Shell::within(&broker.path(""))
        .replacing(
            "export ",
            &format!("export CADDIS_URL={} ", broker.url("mqtt")),
        )
        .replacing("localhost:8083", &broker.address("http").to_string())
        .replacing(
            "-h broker.example.com -p 8883",
            &format!("-h 127.0.0.1 -A 127.0.0.7 -p {}", proxy.port),
        );
    let (log_in, _) = making_users.split_once('\n').unwrap();
    let as_admin = |commands: &str| shell.run(&format!("{log_in}\n{commands}"));

    shell.run(making_users);
    let events = as_admin(using);
    let refusal = events.lines().find(|it| it.contains("refused")).unwrap();
    assert!(
        refusal.contains("devices/sensor-2/up/temp") && refusal.contains("127.0.0.7:"),
        "{events}"
    );
    let history = as_admin("caddis history 'devices/#'");
    assert!(!history.contains("sensor-2"), "{history}");
    assert!(as_admin(working).ends_with("\ndevices/sensor-1/up/temp 21.5\n"));

    let has_session = || as_admin("caddis session list").contains("sensor-1");
    let (disabling, deleting) = revoking.split_once('\n').unwrap();
    assert!(as_admin(disabling).contains("disabled") && has_session());
    as_admin(deleting);
    assert!(!has_session());
    eventually("the lag has been measured, as it is once a second", || {
        let printed = as_admin(&format!("{} || true", scraping.trim_end()));
        printed.contains("group=\"ingest\"").then_some(())
    });

    as_admin(&String::from_iter(blocks(&read("docs/users.md"), "sh")));
}
