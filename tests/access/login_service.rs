//! `[auth.http]`.

use serde_json::json;

use crate::fixtures::*;
use crate::support::outside::*;
use crate::support::*;
use crate::users::{as_admin, device, may_publish, refusal, with_one_admin};

fn allow() -> Behaviour {
    Behaviour::json(&json!({"result": "allow", "is_superuser": true}))
}

/// It lets anonymous clients in, so that a login that fell through would show.
fn start(service: &StandIn, timeout: &str) -> Broker {
    let setup = with_one_admin(&format!(
        "allow_anonymous = true\n[auth.jwt]\nsecret_file = 'secret'\n[auth.http]\nurl = '{}'\n\
         timeout = '{timeout}'\nheaders = {{ X-Api-Key = 'sesame' }}",
        service.url()
    ));
    setup.file("secret", TOKEN_SECRET).start()
}

#[test]
fn the_service_is_asked_once_and_only_about_what_nothing_else_judges() {
    let service = StandIn::always(allow());
    let broker = start(&service, "30s");
    let mut client = broker.connect(&Connect {
        client_id: "c",
        ..device("d1", "pä\"ss")
    });
    assert!(!may_publish(&mut client, "t"));
    let [question] = &service.questions()[..] else {
        panic!("{:?}", service.questions());
    };
    assert_says(
        &question.head,
        &["POST /path ", "x-api-key: sesame", "application/json"],
    );
    let expected =
        json!({"username": "d1", "password": "pä\"ss", "clientid": "c", "peerhost": "127.0.0.1"});
    assert_eq!(question.body, expected);

    as_admin(
        &broker,
        "user/set",
        json!({"name": "stored", "generatePassword": true}),
    );
    as_admin(&broker, "user/set", json!({"name": "root", "admin": true}));
    let forged = sign_with_hmac(&json!({"alg": "HS256"}), &json!({}), b"other");
    for (user, password) in [
        ("filed", "x"),
        ("stored", "x"),
        ("root", "x"),
        ("d2", &forged),
    ] {
        assert_eq!(
            refusal(&broker, &device(user, password)),
            Reason::BAD_USER_NAME_OR_PASSWORD
        );
    }
    assert_eq!(service.questions().len(), 1);

    // A token and the service do not share their users' sessions.
    let token = token_for("d1", &json!([]));
    assert_eq!(
        refusal(&broker, &device("c", &token)),
        Reason::CLIENT_IDENTIFIER_NOT_VALID
    );
}

#[test]
fn only_a_clear_refusal_is_a_bad_password_and_nothing_falls_through() {
    let service = StandIn::always(allow());
    let (broker, impatient) = (start(&service, "30s"), start(&service, "100ms"));
    let answer = |body| Behaviour::json(&body);
    let status = |status| Behaviour::Answer(status, json!({"result": "allow"}).to_string());
    let refusals = [
        answer(json!({"result": "deny"})),
        answer(json!({"result": "ignore"})),
        answer(json!({"result": "allow", "expire_at": in_seconds(-1.0)})),
        status(401),
        status(403),
    ];
    let faults = [
        status(500),
        status(404),
        status(302),
        Behaviour::Answer(204, String::new()),
        Behaviour::Answer(200, "allow".into()),
        Behaviour::Answer(200, " ".repeat(2 << 20)),
        answer(json!(["allow", null, null])),
        answer(json!({"result": "Allow"})),
        answer(json!({"result": "allow", "acl": [{"permission": "deny"}]})),
        answer(json!({"result": "allow", "expire_at": "soon"})),
        Behaviour::Garble("nonsense\r\n\r\n"),
        Behaviour::Garble(""),
    ];
    let refusals = refusals.map(|it| (it, Reason::BAD_USER_NAME_OR_PASSWORD, 401));
    let faults = faults.map(|it| (it, Reason::SERVER_UNAVAILABLE, 503));
    for (index, (behaviour, reason, status)) in refusals.into_iter().chain(faults).enumerate() {
        service.switch_to(behaviour);
        assert_eq!(refusal(&broker, &device("d1", "hush")), reason, "{index}");
        assert_eq!(
            broker.http().login("d1", "hush").get("/metrics").status,
            status,
            "{index}"
        );
    }
    broker.wait_for_log(&["the login service has failed", "500"]);
    assert!(!broker.log().contains("hush") && !broker.log().contains("sesame"));

    service.switch_to(Behaviour::Hang);
    let old_client = Connect {
        version: V311,
        ..device("d1", "hush")
    };
    assert_eq!(refusal(&impatient, &old_client), Reason::SERVER_UNAVAILABLE);
    service.switch_to(allow());
    broker.connect(&device("d1", "hush"));
}

#[test]
fn a_service_that_hangs_is_asked_only_so_much_and_holds_up_nobody_else() {
    let service = StandIn::always(Behaviour::Hang);
    let broker = start(&service, "60s");
    let _waiting = Vec::from_iter((0..80).map(|number| {
        let mut client = broker.dial();
        client.send_connect(&device(&format!("d{number}"), "x"));
        client
    }));
    eventually("the service is asked", || {
        (service.questions().len() >= 64).then_some(())
    });
    assert_round_trip(&mut broker.connect(&login("admin", "admin")), b"x");
    broker.connect(&device("t", &token_for("t", &json!([]))));
    assert_eq!(service.questions().len(), 64);
}

#[test]
fn the_services_expiry_ends_the_connection() {
    let service = StandIn::start(|_| {
        Behaviour::json(&json!({"result": "allow", "expire_at": in_seconds(1.0)}))
    });
    let broker = start(&service, "30s");
    let mut client = eventually("the answer lasts until it is read", || {
        let mut client = broker.dial();
        client.try_connect(&device("d1", "x")).ok().map(|()| client)
    });
    client.expect_disconnect(Reason::MAXIMUM_CONNECT_TIME);
}
