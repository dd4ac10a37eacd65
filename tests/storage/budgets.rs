//! Budgets and compression in a running broker.

use serde_json::json;

use super::*;

const CAMERA: &str = "[[history.rule]]\ntopics = ['camera/#']\nmax_size = '1MiB'\n";

#[test]
fn finished_segments_are_compressed_and_then_verified_backed_up_and_replayed() {
    let mut broker = Broker::with_config("[history]\nmax_size = '8MiB'");
    let reading = |it| format!(r#"{{"n":{it},"readings":"{}"}}"#, "21.5,".repeat(2000));
    let readings = Vec::from_iter((0..250).map(reading));
    broker.client("sensor").publish_all("t", &readings, 1);
    eventually("two segments are compressed", || {
        (broker.disk_usage() < 1_200_000).then_some(())
    });
    broker.kill();
    let backup = broker.path("backup");
    assert_eq!(data("backup", &broker.data_dir(), &[&backup]).0, 0);
    let copy = setup_on(&backup, "").start();
    let mut reader = copy.client("reader");
    reader.subscribe("$replay/earliest/t", 1);
    reader.expect(&readings);
}

#[test]
fn sighup_puts_a_rule_in_force_and_names_a_bad_one() {
    let broker = Broker::with_config("[history]\nmax_size = '8MiB'\n");
    let mut client = broker.client("camera");
    client.publish("sensor", "20", 1);
    let mut frame = vec![0; 100_000];
    for _ in 0..40 {
        fastrand::fill(&mut frame);
        client.publish("camera/door", &frame, 1);
    }
    let config = fs::read_to_string(broker.path("caddis.toml")).unwrap();
    let reload = |rules: &str| {
        broker.set_config(&format!("{config}\n{rules}"));
        broker.reload();
    };
    reload(&CAMERA.replace('#', "#/x"));
    broker.wait_for_log(&["history.rule[0].topics"]);
    reload(&format!("{CAMERA}{}", CAMERA.replace('#', "door")));
    broker.wait_for_log(&["is shadowed by history.rule[0]"]);
    eventually("the camera keeps to its budget", || {
        (broker.disk_usage() < 2_000_000).then_some(())
    });
    for (filter, gap) in [("sensor", false), ("camera/#", true)] {
        let page = client.request(
            "history/read",
            json!({"filter": filter, "from": 1, "limit": 1}),
        );
        assert_eq!(
            (&page["gap"], page["messages"][0].is_object()),
            (&json!(gap), true)
        );
    }
}
