//! Stored users on several nodes.

use std::path::Path;

use serde_json::json;

use crate::support::outside::rules;
use crate::support::{AUTH, Broker, Connect, PASSWORD, Reason, Setup, V5, durable};
use crate::{Nats, await_health, config, ok};

fn node(name: &str, nats: &Nats) -> Broker {
    Setup::new(&config(name, nats, AUTH)).users(&[], "").start()
}

fn holds(path: &Path, text: &str) -> bool {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flatten().any(|it| holds(&it.path(), text)),
        Err(_) => (std::fs::read(path).unwrap_or_default().windows(text.len()))
            .any(|it| it == text.as_bytes()),
    }
}

#[test]
#[ignore = "needs nats-server"]
fn a_user_made_on_one_node_is_at_once_on_all_and_its_password_is_on_none() {
    let mut nats = Nats::single().claimed();
    let [a, b] = ["a", "b"].map(|name| node(name, &nats));
    [&a, &b].into_iter().for_each(await_health);
    let (mut admin, mut secrets) = (a.log_in("ops"), vec!["a chosen password".to_owned()]);
    ok(admin.request("user/set", json!({"name": "ann", "password": secrets[0]})));
    let login = |password| Connect {
        user_name: Some("d1"),
        password: Some(str::as_bytes(password)),
        ..durable(V5, "d1")
    };
    for _ in 0..20 {
        let fields =
            json!({"name": "d1", "generatePassword": true, "acl": rules(&["allow all t"])});
        let reply = ok(admin.request("user/set", fields));
        secrets.push(reply["password"].as_str().unwrap().into());
        assert_eq!(
            b.http()
                .login("d1", secrets.last().unwrap())
                .get("/metrics")
                .status,
            200
        );
    }
    let [.., old, current] = &secrets[..] else {
        unreachable!()
    };
    assert_eq!(
        b.dial().try_connect(&login(old)).unwrap_err().reason,
        Reason::BAD_USER_NAME_OR_PASSWORD
    );
    let mut device = b.connect(&login(current));
    device.subscribe("t", 1);
    ok(admin.request("user/set", json!({"name": "d1", "disabled": true})));
    device.expect_disconnect(Reason::NOT_AUTHORIZED);
    admin.publish("t", "owed", 1);
    ok(b.http()
        .login("ops", PASSWORD)
        .request("user/set", json!({"name": "d1", "disabled": false})));

    let late = node("c", &nats);
    await_health(&late);
    late.connect(&login(current)).expect(["owed"]);
    let store = nats.servers[0].store();
    assert!(holds(&store, "$7$") && !secrets.iter().any(|it| holds(&store, it)));

    // A node that has never seen the cluster cannot know the user, and must not call it wrong.
    nats.servers[0].kill();
    let refusal = node("d", &nats)
        .dial()
        .try_connect(&login(current))
        .unwrap_err();
    assert_eq!(refusal.reason, Reason::SERVER_UNAVAILABLE);
}
