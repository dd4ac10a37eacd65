//! Stored users and roles.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::fixtures::{PASSWORD, *};
use crate::support::outside::rules;
use crate::support::*;

/// An admin in the password file, and no ACL file.
pub const ONE_ADMIN: &str = "[auth]\npassword_file = 'passwd'\nadmins = ['admin']\n";

pub fn with_one_admin(more: &str) -> Setup {
    Setup::new(&format!("{ONE_ADMIN}{more}")).file("passwd", passwords(&["admin", "filed"]))
}

pub fn try_as_admin(broker: &Broker, op: &str, fields: Value) -> Value {
    broker.http().login("admin", PASSWORD).request(op, fields)
}

#[track_caller]
pub fn as_admin(broker: &Broker, op: &str, fields: Value) -> Value {
    let reply = try_as_admin(broker, op, fields);
    assert_eq!(reply["ok"], true, "{reply}");
    reply
}

/// Makes a user with these fields, and returns its generated password.
#[track_caller]
fn make(broker: &Broker, name: &str, mut fields: Value) -> String {
    (fields["name"], fields["generatePassword"]) = (name.into(), true.into());
    let reply = as_admin(broker, "user/set", fields);
    reply["password"].as_str().unwrap().into()
}

/// A durable session whose client id is its user's name.
pub fn device<'a>(user: &'a str, password: &'a str) -> Connect<'a> {
    Connect {
        password: Some(password.as_bytes()),
        ..durable_login(user, user)
    }
}

#[track_caller]
pub fn refusal(broker: &Broker, connect: &Connect) -> Reason {
    broker.dial().try_connect(connect).unwrap_err().reason
}

pub fn may_publish(client: &mut Client, topic: &str) -> bool {
    !(client.try_publish(message(topic, "x", 1)).reason).is_failure()
}

fn code(reply: &Value) -> &str {
    reply["error"]["code"].as_str().unwrap_or("ok")
}

#[test]
fn a_user_has_only_what_it_is_granted_and_changes_hold_at_once() {
    let broker = with_one_admin("").start();
    let password = make(&broker, "d1", json!({}));
    let mut client = broker.connect(&device("d1", &password));
    client.subscribe("d/#", 1);
    assert!(!may_publish(&mut client, "d/d1/x"));

    let own_tree = rules(&["allow all d/${username}/#"]);
    as_admin(
        &broker,
        "role/set",
        json!({"name": "device", "acl": own_tree}),
    );
    as_admin(
        &broker,
        "user/set",
        json!({"name": "d1", "roles": ["device"]}),
    );
    assert!(may_publish(&mut client, "d/d1/x") && !may_publish(&mut client, "d/d2/x"));
    client.expect(["x"]);

    let denial = rules(&["deny subscribe d/+/secret"]);
    let user = as_admin(&broker, "user/set", json!({"name": "d1", "acl": denial}))["user"].take();
    let expected = json!({"name": "d1", "hasPassword": true, "acl": denial, "roles": ["device"],
        "admin": false, "disabled": false});
    assert_eq!(user, expected);
    let mut admin = broker.connect(&login("admin", "admin"));
    for topic in ["d/d1/secret", "d/d2/x", "d/d1/open"] {
        admin.publish(topic, topic, 1);
    }
    client.expect(["d/d1/open"]);

    assert_eq!(
        as_admin(&broker, "role/delete", json!({"name": "device"}))["deleted"],
        true
    );
    assert!(!may_publish(&mut client, "d/d1/x"));
}

#[test]
fn users_and_what_they_are_owed_survive_kill_9() {
    let mut broker = with_one_admin("").start();
    let set_role = |broker: &Broker, rule| {
        as_admin(
            broker,
            "role/set",
            json!({"name": "r", "acl": rules(&[rule])}),
        );
    };
    set_role(&broker, "allow subscribe t/1");
    let password = make(&broker, "d1", json!({"roles": ["r"]}));
    let mut client = broker.connect(&device("d1", &password));
    client.subscribe("t/+", 1);
    client.disconnect();
    let mut admin = broker.connect(&login("admin", "admin"));
    admin.publish("t/1", "owed", 1);
    admin.publish("t/2", "before its right", 1);
    set_role(&broker, "allow subscribe t/+");
    admin.publish("t/2", "after", 1);
    let gone = make(&broker, "gone", json!({}));
    as_admin(&broker, "user/delete", json!({"name": "gone"}));

    broker.restart();
    broker
        .connect(&device("d1", &password))
        .expect(["owed", "after"]);
    assert_eq!(
        refusal(&broker, &device("gone", &gone)),
        Reason::BAD_USER_NAME_OR_PASSWORD
    );
}

#[test]
fn disabling_closes_connections_whatever_proved_the_name_and_keeps_sessions() {
    let broker = with_one_admin("").start();
    let acl = rules(&["allow all t"]);
    let stored = make(&broker, "d1", json!({"acl": acl}));

    let mut admin = broker.connect(&login("admin", "admin"));
    for (name, password) in [("d1", &*stored), ("filed", PASSWORD)] {
        let mut client = broker.connect(&device(name, password));
        client.subscribe("t", 1);
        as_admin(&broker, "user/set", json!({"name": name, "disabled": true}));
        client.expect_disconnect(Reason::NOT_AUTHORIZED);
        assert_eq!(
            refusal(&broker, &device(name, password)),
            Reason::NOT_AUTHORIZED
        );
        assert_eq!(
            broker.http().login(name, password).get("/metrics").status,
            401
        );

        admin.publish("t", name, 1);
        as_admin(
            &broker,
            "user/set",
            json!({"name": name, "disabled": false}),
        );
        broker.connect(&device(name, password)).expect([name]);
    }
}

#[test]
fn deleting_a_user_ends_its_sessions_and_its_wait() {
    let broker = with_one_admin("").start();
    let password = make(&broker, "d1", json!({"acl": rules(&["allow all $kv/k"])}));
    broker
        .connect(&Connect {
            client_id: "away",
            ..device("d1", &password)
        })
        .disconnect();
    let mut client = broker.connect(&device("d1", &password));
    let http = broker.http().login("d1", &password);
    let waiter =
        std::thread::spawn(move || http.request("kv/get", json!({"key": "k", "waitVersion": 0})));
    eventually("it waits", || {
        let page = broker.http().login("admin", PASSWORD).get("/metrics");
        page.body.contains("\ncaddis_waits 1").then_some(())
    });
    as_admin(&broker, "user/delete", json!({"name": "d1"}));
    client.expect_disconnect(Reason::NOT_AUTHORIZED);
    assert_eq!(code(&waiter.join().unwrap()), "forbidden");
    assert_eq!(
        as_admin(&broker, "session/list", json!({}))["sessions"],
        json!([])
    );
    assert_eq!(
        as_admin(&broker, "user/delete", json!({"name": "d1"}))["deleted"],
        false
    );
}

#[test]
fn the_last_admin_cannot_lock_everyone_out() {
    // The second admin's name is in no password file, so it is of no help.
    let broker = Setup::new(&ONE_ADMIN.replace("'admin'", "'admin', 'ghost'"));
    let broker = broker.file("passwd", passwords(&["admin"])).start();
    let disable = json!({"name": "admin", "disabled": true});
    assert_eq!(
        code(&try_as_admin(&broker, "user/set", disable.clone())),
        "conflict"
    );

    let root = broker
        .http()
        .login("root", &make(&broker, "root", json!({"admin": true})));
    as_admin(&broker, "user/set", disable);
    for (op, fields) in [
        ("user/set", json!({"name": "root", "admin": false})),
        ("user/set", json!({"name": "root", "disabled": true})),
        ("user/delete", json!({"name": "root"})),
    ] {
        assert_eq!(code(&root.request(op, fields)), "conflict");
    }
    // Deleting the other admin's record does not bring it back.
    root.request("user/delete", json!({"name": "admin"}));
    let reply = root.request("user/delete", json!({"name": "root"}));
    assert_eq!(code(&reply), "conflict");
    root.request("user/set", json!({"name": "admin", "disabled": false}));
    assert_eq!(
        root.request("user/delete", json!({"name": "root"}))["deleted"],
        true
    );
}

#[test]
fn no_password_or_hash_leaves_a_trace() {
    let mut broker = with_one_admin("[log]\nlevel = 'trace'").start();
    let given = [
        "given over MQTT".to_owned(),
        "given over HTTP".into(),
        "given in a will".into(),
    ];
    let will = json!({"name": "w", "password": given[2]}).to_string();
    let will = Will {
        topic: "$request/user/set",
        payload: will.as_bytes(),
        ..Will::default()
    };
    let mut admin = broker.connect(&Connect {
        will: Some(will),
        ..durable_login("admin", "admin")
    });
    let mut replies = vec![
        admin.request("user/set", json!({"name": "a", "password": given[0]})),
        as_admin(
            &broker,
            "user/set",
            json!({"name": "b", "password": given[1]}),
        ),
        admin.request("user/set", json!({"name": "filed", "password": given[0]})),
        admin.request("user/set", json!({"name": "c", "pasword": given[0]})),
    ];
    assert_eq!(
        Vec::from_iter(replies.iter().map(code)),
        ["ok", "ok", "conflict", "bad-request"]
    );
    let generated = admin.request("user/set", json!({"name": "g", "generatePassword": true}));
    let generated = generated["password"].as_str().unwrap().to_owned();
    for (user, password) in [("a", &given[0]), ("b", &given[1]), ("g", &generated)] {
        broker.connect(&device(user, password));
    }
    replies.extend(["user/list", "history/info"].map(|op| admin.request(op, json!({}))));
    replies.push(admin.request("user/get", json!({"name": "g"})));
    admin.reset();
    broker.wait_for_log(&["a will cannot set a password"]);
    broker.stop();

    let seen = format!("{replies:?}{}", broker.log());
    let secrets = BTreeSet::from_iter(given.into_iter().chain([generated]));
    assert!(
        !seen.contains("$7$") && !secrets.iter().any(|it| seen.contains(it)),
        "{seen}"
    );
    let files = std::fs::read_dir(broker.data_dir()).unwrap();
    let stored = Vec::from_iter(files.flat_map(|it| std::fs::read(it.unwrap().path()).unwrap()));
    let holds = |text: &str| stored.windows(text.len()).any(|it| it == text.as_bytes());
    assert!(holds("$7$") && !secrets.iter().any(|it| holds(it)));
}

#[test]
fn a_bad_request_is_refused_with_its_cause_and_changes_nothing() {
    let broker = with_one_admin("").start();
    let rule = |more: Value| {
        let mut rule = rules(&["deny all t"])[0].take();
        rule.as_object_mut()
            .unwrap()
            .extend(more.as_object().unwrap().clone());
        json!({"acl": [rule]})
    };
    for (mut fields, cause) in [
        (rule(json!({"qos": [1]})), "acl[0]: unknown field `qos`"),
        (rule(json!({"action": "read"})), "unknown variant `read`"),
        (rule(json!({"topic": "a/#/b"})), "\"a/#/b\""),
        (
            rule(json!({"topic": "a/${cert_common_name}"})),
            "placeholders",
        ),
        (rule(json!({"topic": "a/%u"})), "placeholders"),
        (rule(json!({"topic": "eq a/#"})), "\"eq \""),
        (json!({"acl": {"pub": ["t"]}}), "acl must be a list"),
        (json!({"roles": ["typo"]}), "no role \"typo\""),
        (json!({"password": ""}), "1 to 4,096 bytes"),
        (json!({"password": 1234}), "password must be a string"),
        (
            json!({"password": "x", "generatePassword": true}),
            "cannot go with",
        ),
        (
            json!({"password": "x", "$note": {"hash": "$7$"}}),
            "unexpected field",
        ),
    ] {
        fields["name"] = "d1".into();
        let reply = try_as_admin(&broker, "user/set", fields);
        assert_says(reply["error"]["message"].as_str().unwrap(), &[cause]);
    }
    assert_eq!(
        code(&try_as_admin(&broker, "user/get", json!({"name": "d1"}))),
        "not-found"
    );
    let unheard = json!({"name": "d1", "generatePassword": true}).to_string();
    let answer = (broker.connect(&login("admin", "a"))).try_publish(message(
        "$request/user/set",
        &unheard,
        1,
    ));
    assert_says(&answer.why.unwrap(), &["needs a reply topic"]);

    let reply = Broker::start()
        .http()
        .request("user/set", json!({"name": "d1"}));
    assert_says(&reply.to_string(), &["bad-request", "[auth]"]);
}

#[test]
fn users_are_listed_in_pages_and_searched_in_any_case() {
    let broker = with_one_admin("").start();
    for name in ["Sensor-1", "pump-1", "sensor-2", "sensor-3"] {
        as_admin(&broker, "user/set", json!({"name": name}));
    }
    let list = |fields| {
        let page = as_admin(&broker, "user/list", fields);
        let names = page["users"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["name"].clone());
        (Value::from_iter(names), page["more"] == true)
    };
    assert_eq!(
        list(json!({"search": "SOR", "limit": 2})),
        (json!(["Sensor-1", "sensor-2"]), true)
    );
    assert_eq!(
        list(json!({"search": "SOR", "after": "sensor-2"})),
        (json!(["sensor-3"]), false)
    );
}

#[test]
fn without_an_acl_file_only_an_admin_or_a_rule_reads_who_is_connected() {
    let broker = with_one_admin("").start();
    let grant = |rule| json!({"acl": rules(&[rule, "allow all $marker/#"])});
    let wide = make(&broker, "wide", grant("allow subscribe $SYS/#"));
    let exact = make(&broker, "exact", grant("allow subscribe $SYS/clients/#"));
    let users = [
        ("filed", PASSWORD),
        ("wide", &*wide),
        ("exact", &*exact),
        ("admin", PASSWORD),
    ];
    let sees = users.map(|(user, password)| {
        let mut client = broker.connect(&device(user, password));
        client.subscribe("$SYS/clients/#", 1);
        !client.drain().is_empty()
    });
    assert_eq!(sees, [false, false, true, true]);
}

#[test]
fn the_commands_make_change_and_delete_users_and_roles() {
    let broker = with_one_admin("").start();
    let command = |arguments: &[&str]| {
        let mut command = caddis();
        command
            .args(arguments)
            .args(["--url", &broker.url("mqtt"), "-u", "admin", "-P", PASSWORD]);
        command
    };
    let run = |arguments: &[&str], input| succeed(&mut command(arguments), input);
    run(
        &[
            "role",
            "set",
            "device",
            "--rule",
            "allow all d/${username}/#",
        ],
        "",
    );
    let password = run(&["user", "set", "d1", "--generate", "--role", "device"], "");
    assert!(may_publish(
        &mut broker.connect(&device("d1", password.trim_end())),
        "d/d1"
    ));
    run(
        &["user", "set", "d1", "--new-password", "--no-roles"],
        "chosen\r\n",
    );
    let acl = format!("\u{FEFF}{:#}\r\n", rules(&["allow publish a b"]));
    run(&["user", "set", "d1", "--acl", "-"], &acl);
    let mut client = broker.connect(&device("d1", "chosen"));
    assert!(may_publish(&mut client, "a b") && !may_publish(&mut client, "d/d1"));

    run(&["user", "set", "d1", "--disabled"], "");
    assert_says(
        &run(&["user", "get", "d1"], ""),
        &["disabled", "allow       publish  a b"],
    );
    assert_says(
        &run(&["user", "list", "--search", "D"], ""),
        &["USER", "d1"],
    );
    assert_says(
        &run(&["role", "list"], ""),
        &["device  allow all d/${username}/#"],
    );
    for (kind, name) in [("user", "d1"), ("role", "device")] {
        run(&[kind, "delete", name], "");
        assert_says(
            &fail(&mut command(&[kind, "delete", name]), "", 1),
            &["there is no"],
        );
    }
}

#[test]
fn passwd_generates_a_password_for_the_file() {
    let setup = with_one_admin("");
    let mut command = caddis();
    command
        .arg("passwd")
        .arg(setup.path("passwd"))
        .args(["d1", "--generate"]);
    let password = succeed(&mut command, "");
    assert_says(
        &std::fs::read_to_string(setup.path("passwd")).unwrap(),
        &["d1:$7$1$"],
    );
    setup.start().connect(&device("d1", password.trim_end()));
}
