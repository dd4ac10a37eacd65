//! The how-to for a fleet, behind a real HAProxy.

use std::fs;

use crate::read;
use crate::support::manual::{Shell, blocks};
use crate::support::{Peer, Setup};

#[test]
#[ignore = "needs haproxy and mosquitto_pub"]
fn a_fleet_behind_a_load_balancer_keeps_each_device_to_its_topics() {
    let page = read("docs/how-to/fleet.md");
    let [setting_up, making_users, using] = Vec::from_iter(blocks(&page, "sh"))[..] else {
        panic!("the page has changed");
    };
    let config = String::from_iter(blocks(&page, "toml")).replace("10.0.0.2", "127.0.0.1");
    let any_port = |text: String, address| text.replace(address, "127.0.0.1:0");
    let config = ["10.0.0.5:8883", "127.0.0.1:1883"]
        .into_iter()
        .fold(config, any_port);
    let setup = Setup::new(&config);
    let shell =
        || Shell::within(&setup.path("")).replacing("caddis --config", "caddis check --config");
    shell().run(setting_up);
    let broker = setup.start();

    let proxy = Peer::start("haproxy", "as the polling mechanism", |command, port| {
        let config = String::from_iter(blocks(&page, "haproxy"))
            .replace("10.0.0.5:8883", &broker.address("mqtts").to_string())
            .replace("bind :8883", &format!("bind 127.0.0.1:{port}"));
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
        .replacing(
            "-h broker.example.com -p 8883",
            &format!("-h 127.0.0.1 -A 127.0.0.7 -p {}", proxy.port),
        );
    let printed = shell.run(&format!(
        "{making_users}{using}caddis history 'devices/#' --from earliest"
    ));
    let refusal = printed
        .lines()
        .find(|line| line.contains("refused"))
        .unwrap();
    assert!(
        refusal.contains("devices/sensor-2/up/temp") && refusal.contains("127.0.0.7:"),
        "{printed}"
    );
    assert!(
        printed.contains("disabled") && printed.contains("21.5") && !printed.contains(",99"),
        "{printed}"
    );

    let (making_users, _) = making_users.split_once('\n').unwrap();
    let page = read("docs/users.md");
    shell.run(&format!(
        "{making_users}\n{}",
        String::from_iter(blocks(&page, "sh"))
    ));
}
