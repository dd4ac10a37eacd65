//! Data folders and the stream: seeding, snapshots, and what does not go together.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::thread;

use aws_lc_rs::digest::{SHA512, digest};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE, Engine};
use serde_json::{Value, json};

use crate::nats::JETSTREAM;
use crate::proxy::Proxy;
use crate::support::{Broker, Connect, Setup, V5, caddis, durable};
use crate::{Nats, await_health, config, config_for, eventually, history, ok};

fn files(node: &Broker) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(node.data_dir())
        .unwrap()
        .map(|it| it.unwrap().path());
    paths
        .map(|path| (path.clone(), fs::read(path).unwrap()))
        .collect()
}

fn read_chunk(nats: &Nats, id: &str) -> Option<Value> {
    let last = json!({"last_by_subj": format!("$O.caddis.C.{id}")}).to_string();
    let stored = nats.call("STREAM.MSG.GET.OBJ_caddis", &last);
    let stored = BASE64_STANDARD.decode(stored["message"]["data"].as_str()?);
    Some(serde_json::from_slice(&stored.unwrap()).unwrap())
}

/// An upload may be under way, or one that has lost a race be taking its parts back.
#[track_caller]
fn await_only_current_parts(nats: &Nats) {
    eventually("the store has only the snapshot's parts", || {
        let list = read_chunk(nats, "charter")?["snapshot"]["list"]["id"].take();
        let files = read_chunk(nats, list.as_str().unwrap())?;
        let store = nats.call("STREAM.INFO.OBJ_caddis", r#"{"subjects_filter":">"}"#);
        let subjects = store["state"]["subjects"].as_object().unwrap().keys();
        let parts = subjects.filter(|it| it.contains("caddis-part-"));
        (parts.count() == 1 + files.as_object().unwrap().len()).then_some(())
    });
}

/// Leaves a message, a retained message, a key, and a session that is owed something.
fn furnish(broker: &Broker) {
    let mut sleeper = broker.connect(&durable(V5, "sleeper"));
    sleeper.subscribe("mail", 1);
    sleeper.disconnect();
    let mut client = broker.client("furnisher");
    client.publish("mail", "owed", 1);
    client.retain("state", "on");
    ok(client.request("kv/set", json!({"key": "k", "value": 7})));
    client.disconnect();
}

fn expect_furniture(node: &Broker) {
    let mut client = node.connect(&durable(V5, "sleeper"));
    client.expect(["owed"]);
    client.subscribe("state", 1);
    client.expect(["on"]);
    assert_eq!(client.request("kv/get", json!({"key": "k"}))["value"], 7);
}

#[track_caller]
fn expect_refusal(node: &Broker, config: &str, cause: &str) {
    let before = files(node);
    node.set_config(config);
    let said = node.refusal();
    assert!(said.contains(cause), "{said}");
    assert!(files(node) == before, "the folder has changed");
}

#[test]
#[ignore = "needs nats-server"]
fn a_lone_brokers_folder_seeds_a_cluster_though_empty_nodes_start_with_it() {
    let mut seed = Broker::start();
    furnish(&seed);
    let before = history(&seed, "#");
    seed.kill();

    let nats = Nats::configured(JETSTREAM);
    let empty = ["a", "b"].map(|name| Setup::new(&config(name, &nats, "")).start());
    seed.set_config(&config("c", &nats, ""));
    seed.restart();
    let _nats = nats.started();
    for node in empty.iter().chain([&seed]) {
        await_health(node);
        assert_eq!(history(node, "#"), before);
    }
    expect_furniture(&empty[0]);
    empty[1].client("publisher").publish("new", "", 1);
    assert_eq!(history(&seed, "#"), history(&empty[0], "#"));
}

#[test]
#[ignore = "needs nats-server"]
fn a_seeds_backlogs_reach_a_node_that_does_not_know_their_owners_yet() {
    const AUTH: &str = "[auth]\npassword_file = 'passwd'\nallow_anonymous = true";
    let hash = BASE64_STANDARD.encode(digest(&SHA512, b"secrettwelve bytes"));
    let passwords = format!("ann:$6${}${hash}", BASE64_STANDARD.encode("twelve bytes"));
    let ann = Connect {
        user_name: Some("ann"),
        password: Some(b"secret"),
        ..durable(V5, "ann")
    };
    let mut seed = Setup::new(AUTH).file("passwd", &passwords).start();
    let mut sleeper = seed.connect(&ann);
    sleeper.subscribe("mail", 1);
    sleeper.disconnect();
    seed.client("sender").publish("mail", "owed", 1);
    seed.kill();

    let nats = Nats::single();
    seed.set_config(&config("a", &nats, AUTH));
    seed.restart();
    await_health(&seed);
    let other = Setup::new(&config("b", &nats, AUTH)).file("passwd", "");
    let other = other.start();
    await_health(&other);
    fs::write(other.path("passwd"), passwords).unwrap();
    other.reload();
    other.wait_for_log(&["reloaded"]);
    other.connect(&ann).expect(["owed"]);
}

#[test]
#[ignore = "needs nats-server"]
fn a_backup_of_the_seed_is_refused_while_the_cluster_is_being_founded() {
    let nats = Nats::single();
    let (mut seed, mut backup) = (Broker::start(), Broker::start());
    furnish(&seed);
    seed.stop();
    backup.stop();
    fs::remove_dir_all(backup.data_dir()).unwrap();
    let folders = [seed.data_dir(), backup.data_dir()];
    let copied = Command::new("cp").arg("-a").args(folders).status();
    assert!(copied.unwrap().success());
    seed.set_config(&config("a", &nats, ""));
    seed.restart();
    await_health(&seed);
    seed.kill();

    let mut charter = read_chunk(&nats, "charter").unwrap();
    charter["snapshot"].take();
    nats.publish("$O.caddis.C.charter", &charter.to_string());
    expect_refusal(&backup, &config("b", &nats, ""), "seed only a new cluster");
}

#[test]
#[ignore = "needs nats-server"]
fn every_other_mismatch_is_refused_with_both_untouched() {
    let nats = Nats::single();
    let in_stream = |stream: &str| config("a", &nats, &format!("stream = {stream:?}"));
    let mut brokers = [(); 5].map(|()| Broker::start());
    brokers.iter().for_each(furnish);
    for (broker, stream) in brokers.iter_mut().zip(["one", "two", "three", "four"]) {
        broker.set_config(&in_stream(stream));
        broker.restart();
        await_health(broker);
    }
    brokers.iter_mut().for_each(Broker::stop);
    nats.call("STREAM.DELETE.four", "");
    nats.call("STREAM.CREATE.four", r#"{"name":"four"}"#);
    let streams = || {
        ["one", "OBJ_one", "four", "none", "OBJ_none"].map(|it| nats.state(it)["last_seq"].take())
    };
    let before = streams();

    let [one, two, three, four, lone] = &brokers;
    one.set_config("");
    assert!(
        one.refusal()
            .contains("belongs to a cluster: put the [cluster] table back")
    );
    thread::scope(|scope| {
        for (node, stream, cause) in [
            (lone, "one", "can seed only a new cluster"),
            (two, "one", "belongs to another cluster"),
            (
                three,
                "none",
                "belongs to a cluster that NATS does not have",
            ),
            (four, "four", "has been deleted or replaced"),
        ] {
            scope.spawn(move || expect_refusal(node, &in_stream(stream), cause));
        }
    });
    assert_eq!(streams(), before);

    let [one, ..] = &mut brokers;
    one.set_config(&in_stream("one"));
    one.restart();
    await_health(one);
    expect_furniture(one);
}

/// Stores an object as another program would, and returns its subjects.
fn put_object(nats: &Nats) -> [String; 2] {
    let name = BASE64_URL_SAFE.encode("report.pdf");
    let subjects = [
        "$O.caddis.C.theirs".to_owned(),
        format!("$O.caddis.M.{name}"),
    ];
    let info = json!({"name": "report.pdf", "bucket": "caddis", "nuid": "theirs", "chunks": 1});
    nats.publish(&subjects[0], "contents");
    nats.publish(&subjects[1], &info.to_string());
    subjects
}

#[test]
#[ignore = "needs nats-server"]
fn someone_elses_bucket_is_refused_untouched() {
    let nats = Nats::single();
    let bucket = json!({"name": "OBJ_caddis", "subjects": ["$O.caddis.C.>", "$O.caddis.M.>"]});
    nats.call("STREAM.CREATE.OBJ_caddis", &bucket.to_string());
    put_object(&nats);
    let before = nats.state("OBJ_caddis");
    let said = Setup::new(&config("a", &nats, "")).refusal();
    assert!(said.contains("is someone else's"), "{said}");
    assert_eq!(nats.state("OBJ_caddis"), before);
    assert_eq!(nats.state("caddis"), Value::Null);
}

#[test]
#[ignore = "needs nats-server"]
fn objects_that_are_put_in_the_bucket_later_outlive_the_snapshots() {
    let nats = Nats::single();
    let more = "stream_size = '1MiB'\n[history]\nexclude = ['noise']";
    let node = Setup::new(&config("a", &nats, more)).start();
    await_health(&node);
    let theirs = put_object(&nats);
    let mut client = node.client("noisy");
    (0..30).for_each(|_| client.publish("noise", [0; 50_000], 1));
    eventually("the stream is trimmed", || {
        (nats.state("caddis")["first_seq"].as_u64()? > 1).then_some(())
    });
    let store = nats.call("STREAM.INFO.OBJ_caddis", r#"{"subjects_filter":">"}"#);
    let subjects = store["state"]["subjects"].as_object().unwrap();
    assert!(theirs.iter().all(|it| subjects.contains_key(it)), "{store}");
    await_only_current_parts(&nats);
}

#[test]
#[ignore = "needs nats-server"]
fn a_detached_backup_serves_alone_and_founds_a_new_cluster() {
    let lost = Nats::single();
    let mut node = Setup::new(&config("a", &lost, "")).start();
    await_health(&node);
    furnish(&node);
    let before = history(&node, "#");
    let data = |args: &[&str], folder: PathBuf| {
        let mut command = caddis();
        command.arg("data").args(args).arg("--data-dir").arg(folder);
        let output = command.output().unwrap();
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        (output.status.success(), said)
    };
    assert!(!data(&["detach"], node.data_dir()).0, "the node is running");
    assert!(!data(&["detach"], node.path("none")).0 && !node.path("none").exists());
    node.stop();
    drop(lost);

    let mut heir = Broker::start();
    heir.stop();
    fs::remove_dir_all(heir.data_dir()).unwrap();
    assert!(
        data(
            &["backup", heir.data_dir().to_str().unwrap()],
            node.data_dir()
        )
        .0
    );
    for expected in ["is now a lone broker's", "a lone broker's already"] {
        let (is_done, said) = data(&["detach"], heir.data_dir());
        assert!(is_done && said.contains(expected), "{said}");
    }
    heir.restart();
    assert_eq!(history(&heir, "#"), before);
    heir.client("publisher").publish("new", "", 1);
    assert!(history(&heir, "new")[0]["offset"].as_u64().unwrap() > 100_000_000);

    let nats = Nats::single();
    heir.set_config(&config("a", &nats, ""));
    heir.restart();
    await_health(&heir);
    let other = Setup::new(&config("b", &nats, "")).start();
    await_health(&other);
    assert_eq!(history(&other, "#"), history(&heir, "#"));
    expect_furniture(&other);
}

#[test]
#[ignore = "needs nats-server"]
fn the_stream_stays_bounded_and_nodes_that_fall_behind_it_restore_a_snapshot() {
    const MORE: &str = "stream_size = '1MiB'\n[history]\nexclude = ['noise']";
    let nats = Nats::single();
    let proxy = Proxy::to(nats.servers[0].address);
    let start = |name| Setup::new(&config(name, &nats, MORE)).start();
    let (a, mut stopped, mut damaged) = (start("a"), start("b"), start("c"));
    let cut_off = Setup::new(&config_for("d", std::slice::from_ref(&proxy.url), 1, MORE)).start();
    [&a, &stopped, &damaged, &cut_off]
        .into_iter()
        .for_each(await_health);
    let mut stranded = cut_off.client("stranded");
    stopped.kill();
    proxy.set_cut(true);
    cut_off.wait_for_log(&["the connection to NATS is lost"]);

    nats.publish("$O.caddis.C.caddis-part-abandoned", "");
    furnish(&a);
    let mut client = a.client("noisy");
    for round in 1..=3 {
        (0..40).for_each(|_| client.publish("noise", [0; 50_000], 0));
        client.publish("round", round.to_string(), 1);
        eventually("the stream is trimmed", || {
            (nats.state("caddis")["bytes"].as_u64()? <= 1 << 20).then_some(())
        });
    }
    await_only_current_parts(&nats);

    damaged.stop();
    let (path, mut bytes) = (files(&damaged).into_iter())
        .rfind(|(path, _)| path.extension().is_some_and(|it| it == "log"))
        .unwrap();
    let at = bytes.windows(4).position(|it| it == b"owed").unwrap();
    bytes[at] ^= 1;
    fs::write(path, bytes).unwrap();
    damaged.restart();
    stopped.restart();
    proxy.set_cut(false);
    stranded.expect_close();
    cut_off.wait_for_log(&["needs a snapshot"]);
    let new = start("e");
    for node in [&stopped, &damaged, &cut_off, &new] {
        await_health(node);
        node.wait_for_log(&["restoring a snapshot"]);
        assert_eq!(history(node, "#"), history(&a, "#"));
    }
    expect_furniture(&cut_off);
}
