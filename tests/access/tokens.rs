//! `[auth.jwt]`.

use std::process::Command;

use serde_json::{Value, json};

use crate::fixtures::{PASSWORD, *};
use crate::support::outside::*;
use crate::support::*;
use crate::users::{as_admin, device, may_publish, refusal, with_one_admin};

const ALGORITHMS: [&str; 3] = ["RS256", "ES256", "EdDSA"];
const CHECKED: &str = "issuer = 'https://id.example.com'\naudience = 'caddis'";
const BAD: Reason = Reason::BAD_USER_NAME_OR_PASSWORD;

fn claims() -> Value {
    json!({"sub": "d1", "iss": "https://id.example.com", "aud": ["other", "caddis"],
        "exp": in_seconds(3600.0), "acl": rules(&["allow all d/${username}/#"])})
}

/// For each algorithm, a new key's `pem` and `jwk`, and a `token` with `claims()`.
fn issue() -> Value {
    let request = json!({"claims": claims(), "secret": TOKEN_SECRET}).to_string();
    let mut python = Command::new("/usr/bin/python3");
    python.args(["-c", include_str!("issuer.py")]);
    serde_json::from_str(&succeed(&mut python, &request)).unwrap()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn key_set(issued: &Value, algorithms: &[&str]) -> Behaviour {
    let keys = algorithms.iter().map(|&it| issued[it]["jwk"].clone());
    Behaviour::json(&json!({"keys": Value::from_iter(keys)}))
}

fn with_secret(more: &str) -> Broker {
    let setup = with_one_admin(&format!(
        "allow_anonymous = true\n[auth.jwt]\nsecret_file = 'secret'\n{more}"
    ));
    setup.file("secret", untidy(TOKEN_SECRET) + "\r\n").start()
}

fn with_key_server(server: &StandIn) -> Broker {
    with_one_admin(&format!(
        "[auth.jwt]\njwks_url = '{}'\n{CHECKED}",
        server.url()
    ))
    .start()
}

/// What CONNACK says to a token that comes with no user name.
fn verdict(broker: &Broker, token: &str) -> Reason {
    let connect = Connect {
        password: Some(token.as_bytes()),
        ..Connect::new(V5, "")
    };
    (broker.dial().try_connect(&connect)).map_or_else(|it| it.reason, |()| Reason::SUCCESS)
}

#[test]
#[ignore = "needs Python with PyJWT"]
fn tokens_from_pyjwt_pass_by_every_algorithm_and_every_source_of_keys() {
    let (issued, others) = (issue(), issue());
    let pem = |issued: &Value| untidy(&ALGORITHMS.map(|it| text(&issued[it]["pem"])).concat());
    let from_file = with_one_admin(&format!("[auth.jwt]\nkey_file = 'keys'\n{CHECKED}"));
    let from_file = from_file
        .file("keys", pem(&issue()) + "\n" + &pem(&issued))
        .start();
    let server = StandIn::always(key_set(&issued, &ALGORITHMS));
    for broker in [&from_file, &with_key_server(&server)] {
        for algorithm in ALGORITHMS {
            let login = Connect {
                version: V311,
                user_name: Some("unused"),
                ..device("c", text(&issued[algorithm]["token"]))
            };
            let mut client = broker.connect(&login);
            client.subscribe("d/#", 1);
            client.publish("d/unused", "refused", 1);
            client.publish("d/d1", algorithm, 1);
            client.expect([algorithm]);
            client.disconnect();
            assert_eq!(verdict(broker, text(&others[algorithm]["token"])), BAD);

            // The token does not choose its algorithm.
            let (header, key) = (
                json!({"alg": "HS256", "kid": algorithm}),
                text(&issued[algorithm]["pem"]),
            );
            assert_eq!(
                verdict(broker, &sign_with_hmac(&header, &claims(), key.as_bytes())),
                BAD
            );
        }
    }
    assert_eq!(
        verdict(&with_secret(CHECKED), text(&issued["HS256"]["token"])),
        Reason::SUCCESS
    );

    std::fs::write(from_file.path("keys"), pem(&others)).unwrap();
    from_file.wait_for_log(&["reloaded", "keys"]);
    let verdicts = [&issued, &others].map(|it| verdict(&from_file, text(&it["ES256"]["token"])));
    assert_eq!(verdicts, [BAD, Reason::SUCCESS]);
}

#[test]
#[ignore = "needs Python with PyJWT"]
fn keys_rotate_and_unknown_ones_are_not_each_asked_for() {
    let issued = issue();
    let [old, new, unknown] = ALGORITHMS.map(|it| text(&issued[it]["token"]));
    let server = StandIn::always(key_set(&issued, &["RS256"]));
    let broker = with_key_server(&server);
    broker.wait_for_log(&["fetched the keys"]);
    assert_eq!(verdict(&broker, old), Reason::SUCCESS);
    let renewed = issue();
    server.switch_to(key_set(&renewed, &["RS256"]));
    assert_eq!(
        verdict(&broker, text(&renewed["RS256"]["token"])),
        Reason::SUCCESS
    );
    server.switch_to(key_set(&issued, &["ES256"]));
    assert_eq!(
        [new, old].map(|it| verdict(&broker, it)),
        [Reason::SUCCESS, BAD]
    );

    let verdicts = Vec::from_iter((0..100).map(|_| verdict(&broker, unknown)));
    assert!(
        verdicts
            .iter()
            .all(|it| [BAD, Reason::SERVER_UNAVAILABLE].contains(it))
    );
    assert!(
        server.questions().len() < 20,
        "{}",
        server.questions().len()
    );
    assert_eq!(verdict(&broker, new), Reason::SUCCESS);
}

#[test]
#[ignore = "needs Python with PyJWT"]
fn a_key_server_that_fails_leaves_the_last_good_keys_and_never_means_a_bad_password() {
    let issued = issue();
    let [known, unknown] = ["RS256", "ES256"].map(|it| text(&issued[it]["token"]));
    let published_secret = json!({"keys": [{"kty": "oct", "k": "c2VjcmV0", "kid": "ES256"}]});
    let faults = [
        Behaviour::Answer(500, String::new()),
        Behaviour::Answer(200, "<html>".into()),
        Behaviour::json(&published_secret),
        Behaviour::Garble("HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{\"keys\""),
        Behaviour::Hang,
    ];
    for fault in faults {
        let server = StandIn::always(key_set(&issued, &["RS256"]));
        let broker = with_key_server(&server);
        broker.wait_for_log(&["fetched the keys"]);
        server.switch_to(fault.clone());
        let verdicts = [unknown, known].map(|it| verdict(&broker, it));
        assert_eq!(
            verdicts,
            [Reason::SERVER_UNAVAILABLE, Reason::SUCCESS],
            "{fault:?}"
        );
        broker.wait_for_log(&["cannot fetch the keys"]);
    }

    let server = StandIn::always(Behaviour::Answer(503, String::new()));
    let broker = with_key_server(&server);
    assert_eq!(verdict(&broker, known), Reason::SERVER_UNAVAILABLE);
    server.switch_to(key_set(&issued, &["RS256"]));
    assert_eq!(verdict(&broker, known), Reason::SUCCESS);
}

#[test]
#[ignore = "needs Python with PyJWT"]
fn a_key_server_must_have_a_certificate_that_the_system_trusts() {
    // Another broker serves the keys over TLS. Any answer at all shows that the handshake passed.
    let server = Setup::new(&listener("http", SERVER_TLS));
    make_certificates(&folder_of(&server));
    let server = server.start();
    let config = format!(
        "[auth.jwt]\njwks_url = '{}/healthz'\n{CHECKED}",
        server.url("https")
    );
    let token = issue()["RS256"]["token"].take();
    let wary = with_one_admin(&config).start();
    assert_eq!(verdict(&wary, text(&token)), Reason::SERVER_UNAVAILABLE);
    wary.wait_for_log(&["cannot fetch the keys", "UnknownIssuer"]);
    let trusting =
        with_one_admin(&config).env("SSL_CERT_FILE", server.path("ca.crt").to_str().unwrap());
    trusting
        .start()
        .wait_for_log(&["cannot fetch the keys", "not a JSON key set"]);
}

#[test]
fn a_token_that_is_wrong_in_any_way_is_refused_and_is_not_anonymous() {
    let broker = with_secret(CHECKED);
    assert_eq!(verdict(&broker, &token_with(&claims())), Reason::SUCCESS);
    let odd_rule = json!([{"permission": "deny", "action": "all", "topic": "t", "qos": [1]}]);
    for (claim, value) in [
        ("exp", Value::Null),
        ("exp", in_seconds(-1.0).into()),
        ("exp", "9999999999".into()),
        ("nbf", in_seconds(3000.0).into()),
        ("iss", Value::Null),
        ("iss", "https://id.example.com/other".into()),
        ("aud", Value::Null),
        ("aud", "other".into()),
        ("sub", Value::Null),
        ("sub", "".into()),
        ("sub", "a\0b".into()),
        ("acl", odd_rule),
        ("acl", json!({"pub": ["#"]})),
    ] {
        let mut claims = claims();
        claims[claim] = value;
        assert_eq!(verdict(&broker, &token_with(&claims)), BAD, "{claims}");
    }
    let signed = |header, secret: &str| sign_with_hmac(&header, &claims(), secret.as_bytes());
    let unsigned = signed(json!({"alg": "none"}), TOKEN_SECRET);
    for token in [
        signed(json!({"alg": "HS256"}), "another secret"),
        signed(json!({"alg": "HS256", "crit": ["b64"]}), TOKEN_SECRET),
        unsigned[..=unsigned.rfind('.').unwrap()].to_owned(),
        "no token at all".to_owned(),
    ] {
        assert_eq!(verdict(&broker, &token), BAD, "{token}");
        let response = broker
            .http()
            .header("Authorization", &format!("Bearer {token}"))
            .get("/metrics");
        assert_eq!(response.status, 401);
        assert_says(response.header("WWW-Authenticate").unwrap(), &["Bearer"]);
        assert!(!broker.log().contains(&token));
    }
}

#[test]
fn a_token_has_only_its_rules_and_its_records_and_takes_nothing_of_anothers() {
    let broker = with_secret("user_claim = 'device'\nacl_claim = 'mqtt'");
    let token = |name: Value, acl: Value| {
        token_with(&json!({"device": name, "mqtt": acl, "exp": in_seconds(3600.0)}))
    };
    let bare = token(7.into(), Value::Null);
    let mut client = broker.connect(&device("c", &bare));
    assert!(!may_publish(&mut client, "d/7"));
    as_admin(
        &broker,
        "user/set",
        json!({"name": 7, "acl": rules(&["deny all a", "allow all d/${username}"])}),
    );
    assert!(may_publish(&mut client, "d/7"));
    let mut client = broker.connect(&device("c", &token(7.into(), rules(&["allow all #"]))));
    assert!(may_publish(&mut client, "b") && !may_publish(&mut client, "a"));

    as_admin(&broker, "user/set", json!({"name": "root", "admin": true}));
    as_admin(
        &broker,
        "user/set",
        json!({"name": "stored", "generatePassword": true}),
    );
    for name in ["admin", "filed", "root", "stored"] {
        assert_eq!(
            verdict(&broker, &token(name.into(), Value::Null)),
            Reason::NOT_AUTHORIZED,
            "{name}"
        );
    }
    assert_eq!(refusal(&broker, &device("filed", &bare)), BAD);

    // Once the name has a password, its tokens are shut out and its session goes to that password.
    let reply = as_admin(
        &broker,
        "user/set",
        json!({"name": 7, "generatePassword": true}),
    );
    client.expect_disconnect(Reason::NOT_AUTHORIZED);
    let heir = Connect {
        client_id: "c",
        ..device("7", text(&reply["password"]))
    };
    assert!(broker.connect(&heir).accepted.session_present);
}

#[test]
fn expiry_ends_the_connection_and_publishes_the_will_and_the_session_outlasts_kill_9() {
    let mut broker = with_secret("");
    let acl = rules(&["allow subscribe orders", "allow publish wills"]);
    let lasting = token_for("d1", &acl);
    broker
        .connect(&device("d1", &lasting))
        .subscribe("orders", 1);
    let mut admin = broker.connect(&login("admin", "admin"));
    admin.subscribe("wills", 1);
    let mut client = eventually("a token lasts until its CONNECT is read", || {
        let brief = token_with(&json!({"sub": "d1", "acl": acl, "exp": in_seconds(1.0)}));
        let will = Will {
            topic: "wills",
            payload: b"expired",
            ..Will::default()
        };
        let mut client = broker.dial();
        let outcome = client.try_connect(&Connect {
            will: Some(will),
            ..device("d1", &brief)
        });
        outcome.ok().map(|()| client)
    });
    client.expect_disconnect(Reason::MAXIMUM_CONNECT_TIME);
    admin.expect(["expired"]);

    admin.publish("orders", "1", 1);
    broker.restart();
    broker
        .connect(&login("admin", "admin"))
        .publish("orders", "2", 1);
    broker.connect(&device("d1", &lasting)).expect(["1", "2"]);
}

#[test]
fn the_commands_and_a_foreign_page_log_in_with_a_token() {
    let broker = with_secret("");
    let token = token_for(
        "d1",
        &rules(&["allow all reply/${clientid}", "allow all $kv/k"]),
    );
    let url = broker.url("mqtt");
    succeed(
        caddis().args(["kv", "set", "k", "7", "--url", &url, "--token", &token]),
        "",
    );
    let mut get = caddis();
    get.args(["kv", "get", "k", "--url", &url])
        .env("CADDIS_TOKEN", format!("{token}\r\n"));
    assert_says(
        &succeed(
            get.env("CADDIS_USER", "admin")
                .env("CADDIS_PASSWORD", PASSWORD),
            "",
        ),
        &["7"],
    );
    assert_says(
        &fail(
            get.env("CADDIS_TOKEN", token_with(&json!({"sub": "d1", "exp": 1}))),
            "",
            1,
        ),
        &["expired"],
    );

    let page = broker.http().header("Origin", "https://app.example.com");
    websocket(broker.address("http"), page).connect(&device("c", &token));
}

#[test]
fn a_secret_under_32_bytes_is_refused_by_a_check_a_start_and_a_reload() {
    const TOO_SHORT: &str = "at least 32 bytes";
    let (short, enough) = (&TOKEN_SECRET[..31], &TOKEN_SECRET[..32]);
    // White space around it does not make up its length.
    let setup = with_one_admin("[auth.jwt]\nsecret_file = 'secret'");
    let setup = setup.file("secret", format!("{short}\r\n"));
    let mut check = caddis();
    check.args(["check", "-c"]).arg(setup.path("caddis.toml"));
    let (checked, started) = (fail(&mut check, "", 1), setup.refusal());

    let broker = with_secret("");
    let signed_with = |secret: &str| {
        let token = sign_with_hmac(&json!({"alg": "HS256"}), &claims(), secret.as_bytes());
        verdict(&broker, &token)
    };
    std::fs::write(broker.path("secret"), short).unwrap();
    broker.wait_for_log(&[TOO_SHORT]);
    assert_eq!(
        [short, TOKEN_SECRET].map(signed_with),
        [BAD, Reason::SUCCESS]
    );
    for output in [checked, started, broker.log()] {
        assert!(
            output.contains(TOO_SHORT) && !output.contains(short),
            "{output}"
        );
    }
    std::fs::write(broker.path("secret"), enough).unwrap();
    eventually("32 bytes are enough", || {
        (signed_with(enough) == Reason::SUCCESS).then_some(())
    });
}

#[test]
fn settings_that_cannot_work_stop_the_start() {
    for (settings, cause) in [
        ("[auth.jwt]\nissuer = 'a'", "exactly one of"),
        (
            "[auth.jwt]\nkey_file = 'passwd'\nsecret_file = 'passwd'",
            "exactly one of",
        ),
        (
            "[auth.jwt]\njwks_url = 'http://127.0.0.1:1'\nissuer = 'a'",
            "auth.jwt.audience",
        ),
        ("[auth.jwt]\nkey_file = 'passwd'", "no public key"),
        ("[auth.jwt]\nkey_file = 'server.key'", "only public keys"),
        ("[auth.jwt]\nsecret_file = 'server.crt'", "no secret"),
        ("[auth.http]\ntimeout = '1s'", "auth.http.url"),
        ("[auth.http]\nurl = 'ftp://127.0.0.1'", "https://"),
    ] {
        let setup = with_one_admin(settings);
        make_certificates(&folder_of(&setup));
        assert_says(&setup.refusal(), &[cause]);
    }
}
