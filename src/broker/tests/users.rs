//! Stored users, roles and expiring logins.

use std::sync::Arc;

use serde_json::{Value, json};

use super::client::{Got, clean, durable, message};
use super::rig::{Link, Rig};
use super::stream::{advance_all, cluster, settle_all};
use super::with_turn_work;
use crate::auth::{Identity, PasswordHash, Policy};
use crate::broker::CallId;
use crate::mqtt::{Connect, Publish, Reason, Will};

const SHUT_OUT: Got = Got::Disconnect(Reason::NOT_AUTHORIZED);

pub fn allow(topic: &str) -> Value {
    json!([{"permission": "allow", "action": "all", "topic": topic}])
}

/// Allows all of `t/#` but `t/secret`.
pub fn all_but_the_secret() -> Value {
    json!([
        {"permission": "deny", "action": "all", "topic": "t/secret"},
        allow("t/#")[0],
    ])
}

fn user(name: &str) -> Identity {
    Identity::Certificate(name.into())
}

fn started<const N: usize>() -> [Rig; N] {
    let mut rigs = if N == 1 {
        vec![Rig::stopped(0)]
    } else {
        cluster(N as u64, 0)
    };
    for rig in &mut rigs {
        (rig.policy, rig.identity) = (Arc::new(Policy::with_acl("", &["admin"])), user("admin"));
        rig.start().unwrap();
    }
    settle_all(&mut rigs);
    rigs.try_into().ok().unwrap()
}

impl Rig {
    /// Connects a durable session that subscribes to `t/#`.
    fn device(&mut self, identity: Identity, client_id: &str) -> Link {
        let (link, _) = self.connect_as(identity, &durable(client_id));
        self.subscribe(link, "t/#", 1);
        link
    }

    /// The error that an admin's request gets, as its code and its message.
    #[track_caller]
    pub fn refusal_of(&mut self, op: &str, mut fields: Value) -> String {
        let link = self.subscriber(&clean("asker"), "reply", 0);
        fields["replyTo"] = "reply".into();
        self.put_publish(
            link,
            message(&format!("$request/{op}"), &fields.to_string(), 0),
        );
        let reply: Value = serde_json::from_str(&self.payloads(link).concat()).unwrap();
        self.disconnect(link);
        let [code, why] = ["code", "message"].map(|it| reply["error"][it].as_str());
        format!("{}: {}", code.expect("it is refused"), why.unwrap())
    }

    /// The names in a reply to `user/list`.
    pub fn listed_users(&mut self, fields: Value) -> Vec<Value> {
        let mut reply = self.request("user/list", fields);
        let users = reply["users"].as_array_mut().unwrap();
        users.iter_mut().map(|it| it["name"].take()).collect()
    }

    /// Makes an admin's call, and gives nothing else a turn.
    pub fn call_as_admin(&mut self, op: &str, fields: &Value) {
        let payload = fields.to_string();
        (self.core()).call(CallId(0), &user("admin"), op, payload.as_bytes(), None);
    }
}

#[test]
fn a_change_to_one_user_or_a_small_role_reviews_no_other_session() {
    with_turn_work(16, || {
        let [mut rig] = started();
        let links =
            Vec::from_iter((0..20).map(|it| rig.device(user(&it.to_string()), &it.to_string())));
        for (op, fields) in [
            ("role/set", json!({"name": "r", "acl": []})),
            ("user/set", json!({"name": "7", "roles": ["r"]})),
            ("role/set", json!({"name": "r", "acl": allow("t/#")})),
            ("user/set", json!({"name": "8", "acl": allow("t/#")})),
            ("user/delete", json!({"name": "8"})),
        ] {
            rig.call_as_admin(op, &fields);
            assert!(rig.core().state.review().is_none(), "{op}");
        }
        rig.publish(message("t/1", "x", 1));
        assert_eq!(rig.payloads(links[7]), ["x"]);
        assert_eq!(
            [8, 9].map(|it| rig.packets(links[it])),
            [vec![SHUT_OUT], vec![]]
        );
    });
}

#[test]
fn a_change_to_many_sessions_holds_at_once_and_is_worked_off_in_turns() {
    with_turn_work(16, || {
        let [mut rig] = started();
        rig.request("role/set", json!({"name": "r", "acl": allow("t/#")}));
        rig.request("user/set", json!({"name": "fleet", "roles": ["r"]}));
        let links = Vec::from_iter((0..20).map(|it| rig.device(user("fleet"), &it.to_string())));
        links[10..].iter().for_each(|&link| rig.disconnect(link));

        rig.call_as_admin("role/set", &json!({"name": "r", "acl": allow("t/new")}));
        assert!(rig.core().state.review().is_some());
        for topic in ["t/old", "t/new"] {
            rig.call_as_admin("publish", &json!({"topic": topic, "payload": topic}));
        }
        rig.request("role/set", json!({"name": "r", "acl": allow("t/#")}));
        assert_eq!(rig.payloads(links[9]), ["t/new"]);
        rig.crash_for(0);
        let (link, _) = rig.connect_as(user("fleet"), &durable("19"));
        assert_eq!(rig.payloads(link), ["t/new"]);

        rig.call_as_admin("user/delete", &json!({"name": "fleet"}));
        assert!(rig.core().state.sessions().len() > 10);
        rig.advance(100);
        assert_eq!(rig.packets(link), [SHUT_OUT]);
        assert_eq!(rig.core().state.users().sessions_of("fleet"), []);
    });
}

#[test]
fn the_certificate_of_a_deleted_user_stays_out_on_every_node() {
    let mut rigs = started::<2>();
    rigs[0].request("user/set", json!({"name": "ann", "acl": allow("t/#")}));
    rigs[0].request("user/delete", json!({"name": "ann"}));
    settle_all(&mut rigs);
    rigs[1].checkpoint();
    rigs[1].crash_for(0);
    advance_all(&mut rigs, 1000);
    for node in 0..2 {
        let link = rigs[node].dial(&clean("ann"), user("ann"));
        settle_all(&mut rigs);
        assert_eq!(
            rigs[node].packets(link),
            [Got::Refused(Reason::NOT_AUTHORIZED)]
        );
        assert!(!rigs[node].core().has_stored_users());
    }
}

/// Has the last node read its state back from a checkpoint and the log.
fn restart_last(rigs: &mut [Rig]) -> &mut Rig {
    settle_all(rigs);
    rigs.last_mut().unwrap().crash_for(0);
    advance_all(rigs, 1000);
    rigs.last_mut().unwrap()
}

fn check_that_a_role_that_denies_stays(rigs: &mut [Rig]) {
    let role = json!({"name": "guard"});
    rigs[0].request(
        "role/set",
        json!({"name": "guard", "acl": all_but_the_secret()}),
    );
    for name in ["ann", "bob", "cy", "ann"] {
        rigs[0].request(
            "user/set",
            json!({"name": name, "roles": ["guard", "guard"]}),
        );
        settle_all(rigs);
        if name == "bob" {
            rigs.last_mut().unwrap().checkpoint();
        }
    }
    let rig = restart_last(rigs);
    let misspelt = rig.refusal_of("user/set", json!({"name": "ann", "roles": ["gaurd"]}));
    assert!(misspelt.starts_with("not-found"), "{misspelt}");
    let ann = rig.device(user("ann"), "ann");
    for (op, fields, holders) in [
        (
            "user/set",
            json!({"name": "cy", "disabled": true}),
            "3 users have",
        ),
        ("user/delete", json!({"name": "cy"}), "2 users have"),
        (
            "user/set",
            json!({"name": "bob", "roles": []}),
            "1 user has",
        ),
    ] {
        rig.request(op, fields);
        let refusal = rig.refusal_of("role/delete", role.clone());
        assert!(
            refusal.starts_with(&format!("conflict: {holders}")),
            "{refusal}"
        );
    }
    rig.publish_all(["t/secret", "t/open"].map(|it| message(it, it, 1)));
    assert_eq!(rig.payloads(ann), ["t/open"]);

    // It goes once it denies nothing, or once nobody has it.
    rig.request("role/set", json!({"name": "guard", "acl": allow("t/#")}));
    assert_eq!(rig.request("role/delete", role.clone())["deleted"], true);
    assert_eq!(rig.request("role/delete", role.clone())["deleted"], false);
    rig.request(
        "role/set",
        json!({"name": "guard", "acl": all_but_the_secret()}),
    );
    assert!(
        rig.refusal_of("role/delete", role.clone())
            .contains("1 user")
    );
    rig.request("user/set", json!({"name": "ann", "roles": []}));
    assert_eq!(rig.request("role/delete", role)["deleted"], true);
    settle_all(rigs);
    assert_eq!(rigs[0].request("role/list", json!({}))["roles"], json!([]));
}

#[test]
fn a_role_that_denies_is_not_deleted_while_a_user_has_it() {
    check_that_a_role_that_denies_stays(&mut started::<1>());
    check_that_a_role_that_denies_stays(&mut started::<2>());
}

fn check_that_tombstones_are_shown(rigs: &mut [Rig]) {
    for name in ["ann", "bob", "cy", "dan"] {
        rigs[0].request("user/set", json!({"name": name, "acl": allow("t/#")}));
        if name != "bob" {
            rigs[0].request("user/delete", json!({"name": name}));
        }
    }
    let rig = restart_last(rigs);
    for (fields, names) in [
        (json!({}), &["bob"][..]),
        (json!({"deleted": false}), &["bob"]),
        (json!({"deleted": true}), &["ann", "cy", "dan"]),
        (json!({"deleted": true, "search": "AN"}), &["ann", "dan"]),
        (
            json!({"deleted": true, "after": "ann", "limit": 1}),
            &["cy"],
        ),
    ] {
        assert_eq!(rig.listed_users(fields), names);
    }
    let [deleted, unknown] =
        ["ann", "eve"].map(|it| rig.refusal_of("user/get", json!({"name": it})));
    assert!(deleted.starts_with("not-found") && deleted.contains("tombstone"));
    assert!(unknown.starts_with("not-found") && !unknown.contains("tombstone"));
    rig.request("user/set", json!({"name": "ann"}));
    assert_eq!(rig.listed_users(json!({"deleted": true})), ["cy", "dan"]);
}

#[test]
fn tombstones_are_listed_only_when_they_are_asked_for() {
    check_that_tombstones_are_shown(&mut started::<1>());
    check_that_tombstones_are_shown(&mut started::<2>());
}

#[test]
fn a_full_disk_refuses_new_users_but_never_shutting_one_out() {
    let [mut rig] = started();
    rig.request("role/set", json!({"name": "r", "acl": allow("t/#")}));
    rig.request(
        "user/set",
        json!({"name": "ann", "acl": allow("t/#"), "admin": true}),
    );
    for (op, fields, succeeds) in [
        ("user/set", json!({"name": "bob"}), false),
        ("role/set", json!({"name": "s", "acl": []}), false),
        ("user/set", json!({"name": "bob", "disabled": true}), true),
        (
            "user/set",
            json!({"name": "ann", "admin": false, "acl": []}),
            true,
        ),
        ("user/delete", json!({"name": "ann"}), true),
        ("role/delete", json!({"name": "r"}), true),
    ] {
        rig.core().set_space(crate::log::Space::Full);
        rig.call_as_admin(op, &fields);
        rig.settle();
        let (_, reply, _) = rig.core().next_answered_call().unwrap();
        assert_eq!(reply.error().is_none(), succeeds, "{op} {fields}");
    }
}

#[test]
fn a_login_ends_on_time_whatever_the_wall_clock_does() {
    let [mut rig] = started();
    let watcher = rig.subscriber(&clean("watcher"), "t/will", 0);
    let rules = allow("t/#").to_string();
    let token = Identity::with_token("d1", rules.as_bytes(), Some(rig.wall + 60_000)).unwrap();
    let will = Will {
        topic: "t/will",
        payload: b"gone",
        ..Will::default()
    };
    let connect = Connect {
        will: Some(will),
        keep_alive: 0,
        ..clean("d1")
    };
    let (link, _) = rig.connect_as(token.clone(), &connect);
    rig.jump_wall(3_600_000);
    rig.advance(59_999);
    assert_eq!(rig.packets(link), []);
    rig.advance(1);
    assert_eq!(
        rig.packets(link),
        [Got::Disconnect(Reason::MAXIMUM_CONNECT_TIME)]
    );
    assert_eq!(rig.payloads(watcher), ["gone"]);
    let link = rig.dial(&connect, token);
    assert_eq!(rig.packets(link), [Got::Refused(Reason::NOT_AUTHORIZED)]);
}

#[test]
fn no_password_is_ordered_however_it_is_sent() {
    const SECRET: &str = "open sesame";
    let mut rigs = started::<2>();
    let elsewhere = rigs[1].subscriber(&clean("elsewhere"), "reply", 0);
    let given = json!({"name": "ann", "password": SECRET}).to_string();
    let will = Will {
        topic: "$request/user/set",
        payload: given.as_bytes(),
        ..Will::default()
    };
    let (stranger, _) = rigs[0].connect_as(
        user("bob"),
        &Connect {
            will: Some(will),
            ..clean("bob")
        },
    );
    let link = rigs[0].subscriber(&clean("admin"), "reply", 0);
    for (sender, topic, payload) in [
        (stranger, "$request/user/set", given.clone()),
        (link, "$request/users/create", given.clone()),
        (
            link,
            "$request/user/set",
            given.replace("password", "passwd"),
        ),
        (
            link,
            "$request/user/set",
            given.replace("password", "generatePassword"),
        ),
        (link, "$request/user/set", given.replace('}', ",")),
        // The topic is the alias's.
        (link, "", given.clone()),
    ] {
        rigs[0].put_publish(
            sender,
            Publish {
                alias: Some(1),
                ..message(topic, &payload, 0)
            },
        );
    }
    // These are on their way together, and some fail after their passwords have been made.
    for number in 0..6 {
        let roles = &["missing"][..number % 2];
        let fields =
            json!({"name": number, "generatePassword": true, "roles": roles, "replyTo": "reply"});
        rigs[0].put_publish(link, message("$request/user/set", &fields.to_string(), 0));
    }
    settle_all(&mut rigs);

    let mut passwords = vec![("ann".to_owned(), SECRET.to_owned())];
    for reply in rigs[0].payloads(link) {
        let reply: Value = serde_json::from_str(&reply).unwrap();
        let text = |value: &Value| value.as_str().map(str::to_owned);
        passwords.extend(text(&reply["user"]["name"]).zip(text(&reply["password"])));
    }
    assert_eq!((passwords.len(), rigs[1].payloads(elsewhere).len()), (4, 6));
    let stream = rigs[0].stream().unwrap().borrow().entries.concat();
    for (name, password) in passwords {
        let stored = rigs[1].core().stored_user(&name).unwrap();
        let hash: PasswordHash = stored.password.as_ref().unwrap().parse().unwrap();
        assert!(hash.verify(password.as_bytes()), "{name}");
        assert!(
            !stream
                .windows(password.len())
                .any(|it| it == password.as_bytes()),
            "{name}"
        );
    }
}

#[test]
fn two_admins_who_disable_each_other_at_once_leave_one() {
    let mut rigs = started::<2>();
    let names = ["ann", "bob"];
    for name in names {
        rigs[0].request("user/set", json!({"name": name, "admin": true}));
    }
    settle_all(&mut rigs);
    let links = [0, 1].map(|node| {
        rigs[node]
            .connect_as(user(names[node]), &clean(names[node]))
            .0
    });
    settle_all(&mut rigs);
    for (node, rig) in rigs.iter_mut().enumerate() {
        let fields = json!({"name": names[1 - node], "disabled": true}).to_string();
        rig.put_publish(links[node], message("$request/user/set", &fields, 0));
        assert!(rig.step_connection(|_| 0) && rig.send_entry());
    }
    advance_all(&mut rigs, 1000);
    let disabled = names.map(|name| rigs[0].core().stored_user(name).unwrap().is_disabled);
    assert_eq!(disabled, [false, true]);
}
