use serde_json::{Value, json};

use super::{Rig, column};

fn with_chat_servers() -> Rig {
    let mut rig = Rig::new();
    for server in ["1", "2"] {
        rig.client_id = Some(server);
        rig.ok("service/register", json!({"service": "chat"}));
    }
    rig.messages();
    rig
}

fn place(rig: &mut Rig, id: u32) -> Value {
    rig.ok(
        "room/create",
        json!({"id": id, "serial": "s", "service": "chat"}),
    )["room"]["server"]
        .clone()
}

#[test]
fn instances_are_listed_by_service_then_instance() {
    let mut rig = Rig::new();
    for (service, instance) in [("a-b", "1"), ("a", "2"), ("a", "1"), ("b", "1")] {
        rig.ok(
            "service/register",
            json!({"service": service, "instance": instance}),
        );
    }
    let mut list = |request| {
        let reply = rig.ok("service/list", request);
        (
            column(&reply["instances"], "service"),
            column(&reply["instances"], "instance"),
            reply["more"] == true,
        )
    };
    assert_eq!(
        list(json!({})),
        (
            json!(["a", "a", "a-b", "b"]),
            json!(["1", "2", "1", "1"]),
            false
        )
    );
    assert_eq!(
        list(json!({"service": "a"})),
        (json!(["a", "a"]), json!(["1", "2"]), false)
    );
    assert_eq!(
        list(json!({"after": "a/1", "limit": 2})),
        (json!(["a", "a-b"]), json!(["2", "1"]), true)
    );
}

#[test]
fn a_heartbeat_keeps_a_registration_and_tells_nobody() {
    let mut rig = Rig::new();
    let register = |port: u16| json!({"service": "db", "meta": {"port": port}, "expire": 10});
    assert_eq!(
        rig.ok("service/register", register(1)),
        json!({"ok": true, "service": "db", "instance": "me"})
    );
    let payload = r#"{"service":"db","instance":"me","meta":{"port":1}}"#;
    assert_eq!(
        rig.messages(),
        [("$services/db/me".to_owned(), payload.to_owned())]
    );

    let wait = json!({"service": "db", "waitRevision": rig.store.revision()});
    rig.pass(9000);
    rig.ok("service/register", register(1));
    rig.disconnect("me");
    rig.restart(0);
    rig.pass(9999);
    assert!(rig.messages().is_empty() && !rig.is_ready("service/list", wait.clone()));
    rig.ok("service/register", register(2));
    assert!(rig.is_ready("service/list", wait));
    rig.pass(10_000);
    assert_eq!(
        rig.ok("service/deregister", json!({"service": "db"}))["deleted"],
        false
    );
}

#[test]
fn the_first_creation_wins_and_only_its_serial_activates_or_deletes() {
    let mut rig = Rig::new();
    let mut room = json!({
        "id": "1004", "serial": "first", "server": "2", "state": "creating",
        "createdAt": "2026-12-25T10:00:00.000Z", "accessedAt": "2026-12-25T10:00:00.000Z",
    });
    let created = rig.ok(
        "room/create",
        json!({"id": 1004, "serial": "first", "server": 2}),
    );
    assert_eq!(
        created.to_string(),
        json!({"ok": true, "created": true, "room": room}).to_string()
    );
    rig.pass(1000);
    room["accessedAt"] = json!("2026-12-25T10:00:01.000Z");
    let lost = rig.ok(
        "room/create",
        json!({"id": 1004, "serial": "second", "service": "none", "meta": 1}),
    );
    assert_eq!(lost, json!({"ok": true, "created": false, "room": room}));

    let wait = json!({"id": 1004, "waitActive": true});
    rig.fails(
        "conflict",
        "room/activate",
        json!({"id": 1004, "serial": "second"}),
    );
    rig.fails(
        "not-found",
        "room/activate",
        json!({"id": 1005, "serial": "first"}),
    );
    assert!(!rig.is_ready("room/get", wait.clone()));
    room["state"] = json!("active");
    for _ in 0..2 {
        assert_eq!(
            rig.ok("room/activate", json!({"id": 1004, "serial": "first"}))["room"],
            room
        );
    }
    assert!(rig.is_ready("room/get", wait));
    assert_eq!(rig.topics(), ["$rooms/1004"; 3]);

    rig.pass(60_000);
    let is_mine = json!({"if": [{"key": "$rooms/1004", "field": "serial", "equals": "first"}]});
    assert_eq!(rig.ok("txn", is_mine)["succeeded"], true);
    rig.fails(
        "conflict",
        "room/delete",
        json!({"id": 1004, "serial": "second"}),
    );
    rig.fails(
        "conflict",
        "room/delete",
        json!({"id": 1004, "serial": "first", "state": "creating"}),
    );
    for deleted in [true, false] {
        assert_eq!(
            rig.ok(
                "room/delete",
                json!({"id": 1004, "serial": "first", "state": "active"})
            )["deleted"],
            deleted
        );
    }
    rig.fails("not-found", "room/get", json!({"id": 1004}));
}

#[test]
fn a_room_that_is_not_activated_goes_however_often_it_is_asked_for() {
    let mut rig = Rig::new();
    let create = json!({"id": "r", "serial": "s", "server": "x"});
    rig.ok("room/create", create.clone());
    rig.pass(29_999);
    assert_eq!(rig.ok("room/create", create)["created"], false);
    rig.pass(1);
    rig.fails("not-found", "room/get", json!({"id": "r"}));
}

#[test]
fn rooms_go_to_the_least_loaded_live_instance() {
    let mut rig = with_chat_servers();
    for id in [1, 2] {
        rig.ok(
            "room/create",
            json!({"id": id, "serial": "s", "service": "chat", "server": 1}),
        );
    }
    assert_eq!([3, 4, 5].map(|id| place(&mut rig, id)), ["2", "2", "1"]);
    for id in [1, 2] {
        rig.ok("room/delete", json!({"id": id, "serial": "s"}));
    }
    assert_eq!(place(&mut rig, 6), "1");
    rig.fails(
        "not-found",
        "room/create",
        json!({"id": 7, "serial": "s", "service": "chat", "server": 3}),
    );
    rig.fails(
        "not-found",
        "room/create",
        json!({"id": 7, "serial": "s", "service": "cha"}),
    );
    assert_eq!(
        column(
            &rig.ok("room/list", json!({"after": 3, "limit": 2}))["rooms"],
            "id"
        ),
        json!(["4", "5"])
    );
}

#[test]
fn rooms_go_with_their_instance_in_one_step() {
    let mut rig = with_chat_servers();
    assert_eq!([1, 2, 3].map(|id| place(&mut rig, id)), ["1", "2", "1"]);
    rig.ok("room/activate", json!({"id": 1, "serial": "s"}));
    rig.ok(
        "service/register",
        json!({"service": "chat", "instance": 2, "meta": "changed"}),
    );
    rig.restart(30_000);
    rig.reconnect("1");
    rig.messages();

    let revision = rig.store.revision();
    rig.disconnect("1");
    assert_eq!(rig.topics(), ["$services/chat/1", "$rooms/1", "$rooms/3"]);
    assert_eq!(rig.store.revision(), revision + 1);
    assert_eq!(place(&mut rig, 1), "2");
}
