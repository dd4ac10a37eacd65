//! A NATS that is full, damaged or out of reach.

use std::fs;

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_URL_SAFE, Engine as _};
use serde_json::{Value, json};

use crate::nats::{CHARTER, JETSTREAM};
use crate::support::{Broker, Setup, bulky};
use crate::{Nats, await_health, config, eventually, history, joined, metric, ok};

fn await_fault(node: &Broker, cause: &str, is_present: bool) {
    let series = format!("caddis_cluster_stream_fault{{cause=\"{cause}\"}}");
    eventually(&series, || {
        (metric(node, &series) == f64::from(is_present)).then_some(())
    });
}

#[test]
#[ignore = "needs nats-server"]
fn a_stream_at_its_limit_is_trimmed_and_no_client_notices() {
    let nats = Nats::single().claimed();
    let node = joined(Setup::new(&config(
        "a",
        &nats,
        "[history]\nexclude = ['noise']",
    )));
    let mut limited = nats.call("STREAM.INFO.caddis", "")["config"].take();
    limited["max_bytes"] = json!(1 << 20);
    assert!(nats.call("STREAM.UPDATE.caddis", &limited.to_string())["error"].is_null());

    let mut client = node.client("noisy");
    (0..30).for_each(|_| client.publish("noise", [0; 50_000], 1));
    await_fault(&node, "full", true);
    assert_eq!(node.log().matches("NATS is full").count(), 1);
}

#[test]
#[ignore = "needs nats-server"]
fn a_node_says_once_that_nats_is_full_or_away_and_goes_on_when_it_is_not() {
    let roomy = JETSTREAM.replace(" }", ", max_file_store: 1GB }");
    let mut nats = Nats::configured(&roomy.replace("1GB", "1MB")).started();
    let node = joined(Setup::new(&config("a", &nats, "")));
    let http = node.http();
    let filler = std::thread::spawn(move || {
        let set = |it| json!({"key": format!("k{it}"), "value": bulky(it, 20_000)});
        (0..100)
            .take_while(|&it| http.request("kv/set", set(it))["ok"] == true)
            .count()
    });
    await_fault(&node, "full", true);
    node.wait_for_log(&["ERROR", "NATS is full", "raise its limit"]);
    nats.servers[0].kill();
    await_fault(&node, "unreachable", true);
    let acknowledged = filler.join().unwrap();

    nats.servers[0].configure(&roomy);
    nats.servers[0].start();
    await_fault(&node, "unreachable", false);
    await_health(&node);
    let last = json!({"key": format!("k{}", acknowledged - 1)});
    assert_eq!(ok(node.http().request("kv/get", last))["exists"], true);
    for line in ["NATS is full", "the stream cannot be reached"] {
        assert_eq!(node.log().matches(line).count(), 1, "{line}");
    }
}

/// Flips a byte of the first place at which a stream's files have this text, during a restart.
fn damage(nats: &mut Nats, stream: &str, text: &str) {
    let server = &mut nats.servers[0];
    server.kill();
    let folder = server
        .store()
        .join(format!("jetstream/$G/streams/{stream}/msgs"));
    let mut blocks = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path());
    let is_damaged = blocks.any(|path| {
        let mut bytes = fs::read(&path).unwrap();
        let found = bytes
            .windows(text.len())
            .position(|it| it == text.as_bytes());
        found.is_some_and(|at| {
            bytes[at] ^= 1;
            fs::write(&path, bytes).is_ok()
        })
    });
    assert!(is_damaged);
    server.start();
}

#[test]
#[ignore = "needs nats-server"]
fn a_node_waits_quietly_at_a_hole_in_the_stream_and_passes_it_by_a_snapshot() {
    let mut nats = Nats::single().claimed();
    let mut sound = joined(Setup::new(&config("a", &nats, "")));
    let mut client = sound.client("publisher");
    client.publish("t", "the damaged one", 1);
    // These fill the block, so that its loss is not that of the stream's tail.
    (0..9).for_each(|it| client.publish("bulk", bulky(it, 1_000_000), 1));
    (0..20).for_each(|it| client.publish("t", it.to_string(), 1));
    let expected = history(&sound, "t");
    sound.stop();
    damage(&mut nats, "caddis", "the damaged one");

    let new = Setup::new(&config("b", &nats, "")).start();
    new.wait_for_log(&["ERROR", "the stream is damaged", "caddis data detach"]);
    await_fault(&new, "damaged", true);
    assert!(metric(&new, "caddis_cluster_catch_up_entries") > 20.0);
    assert!(nats.state("caddis")["consumer_count"].as_u64().unwrap() < 5);

    sound.restart();
    await_health(&new);
    await_fault(&new, "damaged", false);
    assert_eq!(history(&new, "t"), expected);
    assert_eq!(new.log().matches("the stream is damaged").count(), 1);
}

#[test]
#[ignore = "needs nats-server"]
fn a_part_that_the_snapshot_has_lost_is_sent_again() {
    let nats = Nats::single();
    let mut seed = Broker::start();
    seed.client("publisher").publish("t", "kept", 1);
    seed.set_config(&config("a", &nats, ""));
    seed.restart();
    await_health(&seed);
    let first = json!({"seq": 1, "next_by_subj": "$O.caddis.C.*"});
    let chunk = nats.call("STREAM.MSG.GET.OBJ_caddis", &first.to_string())["message"].take();
    assert!(
        chunk["subject"].as_str().unwrap().contains("part"),
        "{chunk}"
    );
    let purge = json!({"filter": chunk["subject"]}).to_string();
    assert_eq!(nats.call("STREAM.PURGE.OBJ_caddis", &purge)["purged"], 1);

    seed.stop();
    let new = Setup::new(&config("b", &nats, "")).start();
    new.wait_for_log(&["ERROR", "the snapshot is damaged"]);
    assert!(metric(&new, "caddis_cluster_restore_bytes") > 0.0);

    seed.restart();
    await_health(&seed);
    await_health(&new);
    assert_eq!(metric(&new, "caddis_cluster_restore_bytes"), 0.0);
    assert_eq!(history(&new, "t"), history(&seed, "t"));
}

#[test]
#[ignore = "needs nats-server"]
fn a_damaged_snapshot_is_tried_again_though_no_node_runs() {
    let nats = Nats::single();
    let mut seed = joined(Setup::new(&config("a", &nats, "")));
    seed.client("publisher").publish("t", "kept", 1);
    seed.stop();
    let charter: Value = serde_json::from_str(&nats.stored(CHARTER)).unwrap();
    let id = charter["snapshot"]["list"]["id"].as_str().unwrap();
    let subject = format!("$O.caddis.C.{id}");
    let (list, purge) = (nats.stored(&subject), json!({"filter": subject}));
    nats.call("STREAM.PURGE.OBJ_caddis", &purge.to_string());

    let new = Setup::new(&config("b", &nats, "")).start();
    await_fault(&new, "damaged", true);
    new.wait_for_nth_log(2, &["restoring a snapshot"]);
    nats.publish(&subject, &list);
    await_health(&new);
    await_fault(&new, "damaged", false);
    assert_eq!(history(&new, "t").len(), 1);
    assert_eq!(new.log().matches("ERROR").count(), 1);
}

#[test]
#[ignore = "needs nats-server"]
fn a_damaged_snapshot_of_format_1_is_replaced() {
    const NAME: &str = "snapshot-0-0123456789abcdef";
    let nats = Nats::single().claimed();
    let mut sound = joined(Setup::new(&config("a", &nats, "")));
    sound.client("publisher").publish("t", "kept", 1);
    sound.stop();
    let sum = BASE64_URL_SAFE.encode(digest(&SHA256, b"sound"));
    let info = json!({
        "name": NAME, "bucket": "caddis", "nuid": "old", "size": 5, "chunks": 1,
        "digest": format!("SHA-256={sum}"),
    });
    nats.publish("$O.caddis.C.old", "sOund");
    let subject = format!("$O.caddis.M.{}", BASE64_URL_SAFE.encode(NAME));
    nats.publish(&subject, &info.to_string());
    let mut charter: Value = serde_json::from_str(&nats.stored(CHARTER)).unwrap();
    charter["format"] = 1.into();
    charter["snapshot"] = json!({"object": NAME, "sequence": 0, "bytes": 5, "starts_at": 1});
    nats.publish(CHARTER, &charter.to_string());

    let new = Setup::new(&config("b", &nats, "")).start();
    await_fault(&new, "damaged", true);
    sound.restart();
    await_health(&new);
    assert_eq!(history(&new, "t").len(), 1);
}

#[test]
#[ignore = "needs nats-server"]
fn a_node_follows_a_max_payload_that_falls_while_it_runs() {
    let mut nats = Nats::single().claimed();
    let node = joined(Setup::new(&config("a", &nats, "")));
    let mut client = node.client("publisher");
    nats.servers[0].kill();
    nats.servers[0].configure(&format!("{JETSTREAM}max_payload: 16KB"));
    nats.servers[0].start();
    client.publish("t", "small", 1);
    client.publish("t", bulky(1, 100_000), 1);
    assert_eq!(history(&node, "t").len(), 2);
}
