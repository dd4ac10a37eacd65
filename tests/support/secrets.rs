//! Random secrets, written by every path and then looked for through every door and in every file.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use fastrand::Rng;
use serde_json::{Value, json};

use super::plain::{SECRET_LEN, secrets_in};
use super::*;

/// Segments are small, and one topic of the device is outside history.
pub const CONFIG: &str = "[history]\nmax_size = '8MiB'\nexclude = ['dev/+/raw']\n";

/// Each is a durable session's client id, filter and QoS. They are away until the secrets are erased.
const ABSENT: [(&str, &str, u8); 6] = [
    ("backlog", "dev/#", 1),
    ("exactly-once", "dev/#", 2),
    ("replay", "$replay/earliest/dev/#", 1),
    ("queue", "$share/queue/dev/#", 1),
    ("group", "$share/group/$replay/earliest/dev/#", 1),
    ("keys", "$kv/#", 1),
];

pub struct Secrets {
    pub rng: Rng,
    pub all: BTreeSet<String>,
    /// What another device has published meanwhile, all of which must stay.
    others: Vec<String>,
    /// A topic level that is itself a secret.
    name: String,
}

#[track_caller]
fn ok(reply: Value) -> Value {
    assert_eq!(reply["ok"], true, "{reply}");
    reply
}

impl Secrets {
    /// Writes secrets through all of the brokers, which are one or the nodes of a cluster.
    pub fn plant(brokers: &[Broker], seed: u64) -> Self {
        println!("seed {seed}");
        let mut secrets = Self {
            rng: Rng::with_seed(seed),
            all: BTreeSet::new(),
            others: Vec::new(),
            name: String::new(),
        };
        secrets.name = secrets.secret();
        for (client_id, filter, level) in ABSENT {
            let mut client = brokers[0].connect(&durable(V5, client_id));
            client.subscribe(filter, level);
            client.disconnect();
        }
        for broker in brokers.iter().cycle().take(3) {
            secrets.publish(broker);
            secrets.leave_wills(broker);
            secrets.request(broker);
        }
        secrets.leave_in_windows(&brokers[0]);
        secrets
    }

    pub fn secret(&mut self) -> String {
        let secret = String::from_iter((0..SECRET_LEN).map(|_| self.rng.digit(16)));
        self.all.insert(secret.clone());
        secret
    }

    fn publish(&mut self, broker: &Broker) {
        let mut device = broker.client("device");
        for (topic, level) in [
            ("dev/x/a", 0),
            ("dev/x/a", 1),
            ("dev/x/a", 2),
            ("dev/x/raw", 1),
        ] {
            device.publish(topic, self.secret(), level);
            device.retain(topic, self.secret());
            // It compresses well, and the segments roll.
            device.publish(topic, self.secret() + &" reading".repeat(8000), level);
            let other = format!("other {}", self.others.len());
            device.publish("dev/y/a", &other, 1);
            self.others.push(other);
        }
        device.retain(&format!("named/{}/state", self.name), "on");
        let mut properties = Vec::new();
        mqtt::properties::put_user_property(&mut properties, "token", &self.secret());
        device.publish_with(Publish {
            properties: properties.into(),
            ..message("dev/x/a", "with a property", 1)
        });
        device.disconnect();
    }

    fn leave_wills(&mut self, broker: &Broker) {
        let mut watcher = broker.client("watcher");
        watcher.subscribe("dev/x/will", 1);
        watcher.subscribe("$kv/x/will", 1);
        watcher.drain();
        let set = json!({"key": "x/will", "value": self.secret()}).to_string();
        for (topic, payload) in [("dev/x/will", self.secret()), ("$request/kv/set", set)] {
            let will = Will {
                topic,
                payload: payload.as_bytes(),
                qos: qos(1),
                retain: true,
                ..Will::default()
            };
            let connect = Connect {
                will: Some(will),
                ..Connect::new(V5, "testator")
            };
            broker.connect(&connect).reset();
            watcher.receive();
        }
        ok(watcher.request("kv/set", json!({"key": "x/will", "value": "present"})));
        watcher.disconnect();
    }

    fn request(&mut self, broker: &Broker) {
        let (mut client, http) = (broker.client("clerk"), broker.http());
        let publish = json!({"topic": "dev/x/http", "payload": self.secret(), "retain": true});
        ok(http.request("publish", publish));
        ok(http.request(
            "kv/set",
            json!({"key": "x/a", "value": {"old": self.secret()}}),
        ));
        ok(client.request(
            "kv/merge",
            json!({"key": "x/a", "value": {"new": self.secret()}}),
        ));
        let steps = json!([
            {"op": "kv/set", "key": "x/deleted", "value": self.secret()},
            {"op": "publish", "topic": "dev/x/txn", "payload": self.secret()},
        ]);
        ok(client.request("txn", json!({"then": steps})));
        for meta in [self.secret(), "present".into()] {
            let instance = json!({"service": "x", "instance": 1, "meta": meta, "expire": 3600});
            ok(client.request("service/register", instance));
        }
        if cfg!(feature = "scripts") {
            let source =
                "redis.call('SET', 'x/a', ARGV[1]) redis.call('PUBLISH', 'dev/x/lua', ARGV[2])
                          redis.call('SADD', 'x/set', ARGV[3])";
            let sha = ok(client.request("script/load", json!({"source": source})))["sha"].take();
            let args = [(); 3].map(|()| self.secret());
            ok(client.request(
                "script/run",
                json!({"sha": sha, "keys": ["x/a", "x/set"], "args": args}),
            ));
        }
        for key in ["x/deleted", "x/set"] {
            ok(client.request("kv/delete", json!({"key": key})));
        }
        ok(client.request("kv/set", json!({"key": "x/a", "value": "present"})));
        client.disconnect();
    }

    /// A retained message and a live one are sent, and never acknowledged.
    fn leave_in_windows(&mut self, broker: &Broker) {
        let mut client = broker.connect(&durable(V5, "window"));
        client.subscribe("dev/x/http", 1);
        client.receive_unacked();
        broker
            .client("device")
            .publish("dev/x/http", self.secret(), 1);
        client.receive_unacked();
        client.disconnect();
    }

    /// The fields of the requests that erase them all.
    pub fn requests(&self) -> [Value; 4] {
        let named = format!("named/{}/#", self.name);
        ["dev/x/#", "$kv/x/#", "$services/x/#", &named].map(|filter| json!({"filter": filter}))
    }

    /// Checks that no door gives a secret, and that everything else is still there.
    #[track_caller]
    pub fn assert_unreachable(&self, broker: &Broker) {
        let (http, mut seen) = (broker.http(), String::new());
        for filter in ["#", "$kv/#", "$services/#"] {
            let page = ok(http.request("history/read", json!({"filter": filter, "limit": 1000})));
            assert_eq!(
                (&page["gap"], &page["more"]),
                (&json!(false), &json!(false))
            );
            let mut client = broker.client("onlooker");
            client.subscribe(filter, 1);
            let retained = Vec::from_iter(client.drain().iter().map(|it| it.text().to_owned()));
            assert_eq!(retained.is_empty(), filter == "#", "{retained:?}");
            seen += &format!("{page} {retained:?}");
            let payloads = page["messages"].as_array().unwrap().iter();
            let payloads = Vec::from_iter(payloads.map(|it| it["payload"].as_str().unwrap()));
            let others = payloads.iter().filter(|it| it.starts_with("other"));
            assert!(filter != "#" || others.eq(&self.others), "{payloads:?}");
        }
        assert_eq!(
            ok(http.request("kv/get", json!({"key": "x/a"})))["value"],
            "present"
        );
        assert_eq!(secrets_in(seen.as_bytes(), &self.all), BTreeSet::new());
    }

    /// Has the absent sessions return. They get all that they were owed but the secrets.
    #[track_caller]
    pub fn assert_undelivered(&self, broker: &Broker) {
        broker.client("device").publish("dev/y/a", "end", 1);
        for (client_id, filter, _) in ABSENT {
            let mut client = broker.connect(&durable(V5, client_id));
            if filter == "$kv/#" {
                let messages = client.drain();
                let last = messages.iter().rfind(|it| it.topic == "$kv/x/a");
                assert_eq!(last.unwrap().json()["value"], "present");
                let texts = String::from_iter(messages.iter().map(Message::text));
                assert_eq!(secrets_in(texts.as_bytes(), &self.all), BTreeSet::new());
            } else {
                let messages = client.expect(self.others.iter().map(String::as_str).chain(["end"]));
                assert!(!messages.iter().any(Message::follows_gap), "{client_id}");
            }
        }
        broker.connect(&durable(V5, "window")).expect_silence();
        assert!(!broker.log().contains("dropped messages"));
    }

    /// The files under a folder that hold a secret, each with how many.
    pub fn files_under(&self, folder: &Path) -> Vec<(PathBuf, usize)> {
        let found = self.search(folder).into_iter();
        found.map(|(path, found)| (path, found.len())).collect()
    }

    #[track_caller]
    pub fn await_gone_from(&self, folder: &Path, patience: Duration) {
        let deadline = Instant::now() + patience;
        while let holders = self.files_under(folder)
            && !holders.is_empty()
        {
            assert!(Instant::now() < deadline, "secrets are left in {holders:?}");
            thread::sleep(Duration::from_millis(500));
        }
    }

    /// The secrets that no file under a folder holds.
    pub fn missing_under(&self, folder: &Path) -> Vec<&str> {
        let found = BTreeSet::from_iter(self.search(folder).into_iter().flat_map(|it| it.1));
        let all = self.all.iter().map(String::as_str);
        all.filter(|it| !found.contains(it)).collect()
    }

    /// A file that goes while it is searched has been renamed or merged, so the search starts again.
    fn search(&self, folder: &Path) -> Vec<(PathBuf, BTreeSet<&str>)> {
        eventually("a folder holds still", || self.try_search(folder).ok())
    }

    fn try_search(&self, path: &Path) -> std::io::Result<Vec<(PathBuf, BTreeSet<&str>)>> {
        if !path.is_dir() {
            let found = secrets_in(&fs::read(path)?, &self.all);
            return Ok(Vec::from_iter(
                (!found.is_empty()).then(|| (path.into(), found)),
            ));
        }
        let entries = Vec::from_iter(path.read_dir()?);
        let found = entries.into_iter().map(|it| self.try_search(&it?.path()));
        Ok(found.collect::<Result<Vec<_>, _>>()?.concat())
    }
}
