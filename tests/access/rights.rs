//! Every operation against every right, over MQTT and HTTP, for each source of users.

use serde_json::{Value, json};

use crate::sites::{Site, Source, USERS};
use crate::support::*;
use Need::{Admin, Both, Read, Write};

#[derive(Clone, Copy, Debug)]
enum Need {
    Read,
    Write,
    Both,
    Admin,
}

impl Need {
    fn is_met_by(self, user: &str) -> bool {
        matches!(
            (self, user),
            (_, "admin") | (Read | Write | Both, "both") | (Read, "reader") | (Write, "writer")
        )
    }
}

/// One user at one operation, with topics that no other trial uses.
struct Trial<'a> {
    broker: &'a Site,
    user: &'a str,
    id: String,
    admin: Client,
}

impl Trial<'_> {
    fn topic(&self, last_level: &str) -> String {
        format!("t/{}/{last_level}", self.id)
    }

    fn connect(&self) -> Client {
        self.broker
            .connect(&self.broker.durable_login(self.user, &self.id))
    }

    fn subscriber(&self, prefix: &str) -> Client {
        let mut client = self.connect();
        client.subscribe(&format!("{prefix}{}", self.topic("#")), 1);
        client
    }

    fn publish(&mut self, last_level: &str) {
        self.admin.publish(&self.topic(last_level), last_level, 1);
    }

    /// Whether the secret reaches `client` ahead of a message that everyone may read.
    fn shows(&mut self, client: &mut Client) -> bool {
        self.publish("end");
        client.receive().topic == self.topic("secret")
    }

    fn live(&mut self, prefix: &str) -> bool {
        let mut client = self.subscriber(prefix);
        self.publish("secret");
        self.shows(&mut client)
    }

    fn queued(&mut self, prefix: &str) -> bool {
        self.subscriber(prefix).disconnect();
        self.publish("secret");
        self.shows(&mut self.connect())
    }

    fn replayed(&mut self, prefix: &str) -> bool {
        self.publish("secret");
        self.shows(&mut self.subscriber(prefix))
    }

    /// Whether what `act` does puts a message on the secret topic.
    fn writes(&mut self, act: impl FnOnce(&Self, &str)) -> bool {
        self.admin.subscribe(&self.topic("secret"), 1);
        act(self, &self.topic("secret"));
        !self.admin.drain().is_empty()
    }

    fn leave_with_will(&self, topic: &str, payload: &str) {
        let mut client = self.broker.dial();
        let connect = Connect {
            will: Some(Will {
                topic,
                payload: payload.as_bytes(),
                qos: qos(1),
                ..Will::default()
            }),
            ..self.broker.login(self.user, &self.id)
        };
        match client.try_connect(&connect) {
            Ok(()) => client.disconnect_with(mqtt::Disconnect {
                reason: Reason(0x04),
                session_expiry: None,
            }),
            Err(refusal) => assert_eq!(refusal.reason, Reason::NOT_AUTHORIZED),
        }
    }
}

type MessageOperation = (&'static str, Need, fn(&mut Trial) -> bool);

const MESSAGE_OPERATIONS: [MessageOperation; 16] = [
    ("live", Read, |trial| trial.live("")),
    ("queued", Read, |trial| trial.queued("")),
    ("group", Read, |trial| trial.live("$share/g/")),
    ("group, queued", Read, |trial| trial.queued("$share/g/")),
    ("replay, live", Read, |trial| trial.live("$replay/latest/")),
    ("replay", Read, |trial| trial.replayed("$replay/earliest/")),
    ("replay by a group", Read, |trial| {
        trial.replayed("$share/g/$replay/earliest/")
    }),
    ("seek", Read, |trial| {
        trial.publish("secret");
        let mut client = trial.connect();
        client.request(
            "session/seek",
            json!({"filter": trial.topic("#"), "from": "earliest"}),
        );
        trial.shows(&mut client)
    }),
    ("retained", Read, |trial| {
        trial.admin.retain(&trial.topic("secret"), "x");
        trial.shows(&mut trial.subscriber(""))
    }),
    ("a key's topic", Read, |trial| {
        trial
            .admin
            .request("kv/set", json!({"key": trial.id, "value": 1}));
        let mut client = trial.subscriber("");
        client.try_subscribe(&format!("$kv/{}", trial.id), 1);
        trial.publish("end");
        client.receive().topic.starts_with("$kv/")
    }),
    ("publish, QoS 0", Write, |trial| {
        trial.writes(|trial, topic| trial.connect().publish(topic, "x", 0))
    }),
    ("publish, QoS 2", Write, |trial| {
        trial.writes(|trial, topic| drop(trial.connect().try_publish(message(topic, "x", 2))))
    }),
    ("clearing a retained message", Write, |trial| {
        let topic = trial.topic("secret");
        trial.admin.retain(&topic, "x");
        trial.connect().try_publish(Publish {
            retain: true,
            ..message(&topic, "", 1)
        });
        !trial.writes(|_, _| {})
    }),
    ("will", Write, |trial| {
        trial.writes(|trial, topic| trial.leave_with_will(topic, "x"))
    }),
    ("will that is a request", Write, |trial| {
        trial.writes(|trial, topic| {
            let request = json!({"topic": topic, "payload": "x"});
            trial.leave_with_will("$request/publish", &request.to_string());
        })
    }),
    ("reply topic", Write, |trial| {
        let (end, secret) = (trial.topic("end"), trial.topic("secret"));
        let request = json!({"topic": end, "payload": "ran", "replyTo": secret}).to_string();
        trial.admin.subscribe(&end, 1);
        trial
            .connect()
            .try_publish(message("$request/publish", &request, 1));
        !trial.admin.drain().is_empty()
    }),
];

fn try_every_message(broker: &Site) {
    for (number, (operation, need, passes)) in MESSAGE_OPERATIONS.into_iter().enumerate() {
        for user in USERS {
            let mut trial = Trial {
                broker,
                user,
                id: format!("{user}{number}"),
                admin: broker.connect(&broker.login("admin", "judge")),
            };
            assert_eq!(
                passes(&mut trial),
                need.is_met_by(user),
                "{operation}: {user}"
            );
        }
    }
    broker.wait_for_log(&["\"reader\"", "t/reader11/secret"]);
}

const ANY_COMMAND: &str = "return redis.call(unpack(ARGV))";

fn script(command: &[&str]) -> Value {
    let sha = "3c44b7a40779a5c68a6e3920550ff76660a813aa";
    json!({"sha": sha, "keys": ["ID"], "args": command})
}

/// Requests about the key, service, room, topic and session called `ID`, which all exist.
fn request_operations() -> Vec<(&'static str, Need, Value)> {
    let condition = |key: &str| json!({"if": [{"key": key, "exists": true}]});
    let step = |step: Value| json!({"then": [{"op": "publish", "topic": "t/ID/end", "payload": ""}, step]});
    vec![
        (
            "publish",
            Write,
            json!({"topic": "t/ID/secret", "payload": "x"}),
        ),
        ("history/read", Read, json!({"filter": "t/ID/#"})),
        ("history/read", Read, json!({"filter": "$kv/ID"})),
        ("history/state", Read, json!({"filter": "t/ID/#"})),
        (
            "history/series",
            Read,
            json!({"filter": "$kv/ID", "from": "1h", "field": "value"}),
        ),
        ("history/export", Read, json!({"filter": "t/ID/#"})),
        ("retained/list", Read, json!({"filter": "$kv/ID"})),
        ("retained/delete", Admin, json!({"filter": "t/ID/#"})),
        ("kv/get", Read, json!({"key": "ID"})),
        (
            "kv/get",
            Read,
            json!({"key": "ID", "waitVersion": 9, "waitTimeout": 0.001}),
        ),
        ("kv/get", Read, json!({"key": "$rooms/ID"})),
        ("kv/list", Read, json!({"prefix": "ID"})),
        (
            "kv/list",
            Read,
            json!({"prefix": "ID", "waitRevision": 0, "waitTimeout": 0.001}),
        ),
        ("kv/set", Write, json!({"key": "ID", "value": 2})),
        ("kv/delete", Write, json!({"key": "ID"})),
        ("kv/merge", Both, json!({"key": "ID", "value": {}})),
        ("kv/add", Both, json!({"key": "ID", "by": 1})),
        ("txn", Read, condition("ID")),
        ("txn", Read, condition("$services/ID/1")),
        ("txn", Read, step(json!({"op": "kv/get", "key": "ID"}))),
        (
            "txn",
            Write,
            step(json!({"op": "kv/set", "key": "ID", "value": 2})),
        ),
        (
            "txn",
            Write,
            step(json!({"op": "publish", "topic": "t/ID/secret", "payload": ""})),
        ),
        (
            "service/register",
            Write,
            json!({"service": "ID", "instance": 2, "expire": 3600}),
        ),
        (
            "service/deregister",
            Write,
            json!({"service": "ID", "instance": 1}),
        ),
        ("service/list", Read, json!({"service": "ID"})),
        (
            "room/create",
            Both,
            json!({"id": "ID-2", "serial": "s", "service": "ID", "activateWithin": 3600}),
        ),
        ("room/activate", Both, json!({"id": "ID", "serial": "s"})),
        ("room/get", Read, json!({"id": "ID"})),
        (
            "room/get",
            Read,
            json!({"id": "ID", "waitActive": true, "waitTimeout": 0.001}),
        ),
        ("room/list", Read, json!({})),
        ("room/delete", Write, json!({"id": "ID", "serial": "s"})),
        ("session/get", Admin, json!({"clientId": "ID"})),
        (
            "session/seek",
            Admin,
            json!({"clientId": "ID", "filter": "x", "from": "latest"}),
        ),
        ("session/list", Admin, json!({})),
        ("group/set", Admin, json!({"group": "ID", "filter": "x"})),
        ("group/list", Admin, json!({})),
        ("group/delete", Admin, json!({"group": "ID", "filter": "x"})),
        ("cluster/status", Admin, json!({})),
        ("history/erase", Admin, json!({"filter": "t/ID/#"})),
        ("client/events", Admin, json!({"clientId": "ID"})),
        ("session/disconnect", Admin, json!({"clientId": "ID"})),
        ("session/delete", Admin, json!({"clientId": "ID"})),
        ("bridge/list", Admin, json!({})),
        (
            "bridge/seek",
            Admin,
            json!({"name": "ID", "from": "latest"}),
        ),
        ("bridge/delete", Admin, json!({"name": "ID"})),
        ("script/load", Admin, json!({"source": "return 1"})),
        ("script/list", Admin, json!({})),
        (
            "user/set",
            Admin,
            json!({"name": "ID", "generatePassword": true}),
        ),
        ("user/get", Admin, json!({"name": "known"})),
        ("user/list", Admin, json!({})),
        ("user/delete", Admin, json!({"name": "ID"})),
        ("role/set", Admin, json!({"name": "ID", "acl": []})),
        ("role/list", Admin, json!({})),
        ("role/delete", Admin, json!({"name": "ID"})),
        ("script/delete", Admin, json!({"sha": "0".repeat(40)})),
        ("script/run", Read, script(&["EXISTS", "ID"])),
        ("script/run", Write, script(&["SET", "ID", "2"])),
        (
            "script/run",
            Write,
            script(&["PUBLISH", "t/ID/secret", "x"]),
        ),
    ]
}

fn furnish(broker: &Site, admin: &mut Client, id: &str) {
    for (op, fields) in [
        (
            "publish",
            json!({"topic": format!("t/{id}/secret"), "payload": "x"}),
        ),
        ("kv/set", json!({"key": id, "value": 1})),
        (
            "service/register",
            json!({"service": id, "instance": 1, "expire": 3600}),
        ),
        (
            "room/create",
            json!({"id": id, "serial": "s", "server": "1", "activateWithin": 3600}),
        ),
    ] {
        assert_eq!(admin.request(op, fields)["ok"], true);
    }
    broker
        .connect(&broker.durable_login("both", id))
        .disconnect();
}

/// A list that leaves everything out is a refusal too.
fn is_granted(reply: &Value) -> bool {
    // The broker has no bridge, which only an admin is told.
    if reply["error"]["message"]
        .as_str()
        .is_some_and(|it| it.starts_with("there is no bridge"))
    {
        return true;
    } else if reply["ok"] == false {
        assert_eq!(reply["error"]["code"], "forbidden", "{reply}");
        return false;
    }
    let lists = ["messages", "series", "entries", "instances", "rooms"];
    lists.iter().all(|&list| reply[list] != json!([])) && reply["rowsBase64"] != ""
}

/// `door` keeps the names of one pass apart from the other's.
fn try_every_request(broker: &Site, door: &str, ask: impl Fn(&str, &str, Value) -> Value) {
    let mut admin = broker.connect(&broker.login("admin", "judge"));
    admin.request("script/load", json!({"source": ANY_COMMAND}));
    admin.request("user/set", json!({"name": "known"}));
    for (number, (op, need, fields)) in request_operations().into_iter().enumerate() {
        if op.starts_with("script/") && !cfg!(feature = "scripts") {
            continue;
        }
        // Users share what is furnished, until one of them has been allowed to change it.
        let mut furnished = None;
        for user in USERS {
            let id = furnished.take().unwrap_or_else(|| {
                let id = format!("{number}{door}{user}");
                furnish(broker, &mut admin, &id);
                id
            });
            furnished = (matches!(need, Read) || !need.is_met_by(user)).then(|| id.clone());
            let fields = serde_json::from_str(&fields.to_string().replace("ID", &id)).unwrap();
            let mut next_offset = || admin.request("history/info", json!({}))["next"].clone();
            let before = (!need.is_met_by(user)).then(&mut next_offset);
            let reply = ask(user, op, fields);
            assert_eq!(
                is_granted(&reply),
                need.is_met_by(user),
                "{op} {id} for {user}: {reply}"
            );
            // Whatever changes a key, a service or a room adds to history.
            assert!(
                before.is_none_or(|it| it == next_offset()),
                "{op} {id} wrote for {user}"
            );
        }
    }
    broker.wait_for_log(&["\"nobody\"", "$request/kv/get", "$kv/"]);
}

fn try_everything(site: &Site) {
    try_every_message(site);
    try_every_request(site, "mqtt", |user, op, fields| {
        site.connect(&site.login(user, user)).request(op, fields)
    });
    try_every_request(site, "http", |user, op, fields| {
        site.http_as(user).request(op, fields)
    });
}

#[test]
fn users_of_the_files_pass_only_with_the_right() {
    try_everything(&Site::lone(Source::Files));
}

#[test]
fn stored_users_pass_only_with_the_right() {
    try_everything(&Site::lone(Source::Stored));
}

#[test]
fn holders_of_tokens_pass_only_with_the_right() {
    try_everything(&Site::lone(Source::Token));
}

#[test]
fn users_of_a_login_service_pass_only_with_the_right() {
    try_everything(&Site::lone(Source::Service));
}

#[test]
#[ignore = "needs nats-server"]
fn stored_users_pass_only_with_the_right_in_a_cluster() {
    try_everything(&Site::cluster(Source::Stored));
}

#[test]
#[ignore = "needs nats-server"]
fn holders_of_tokens_pass_only_with_the_right_in_a_cluster() {
    try_everything(&Site::cluster(Source::Token));
}

#[test]
#[ignore = "needs nats-server"]
fn users_of_a_login_service_pass_only_with_the_right_in_a_cluster() {
    try_everything(&Site::cluster(Source::Service));
}
