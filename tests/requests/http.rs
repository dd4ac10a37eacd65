//! The HTTP routes.

use serde_json::json;

use crate::support::Broker;
use crate::{code, set};

#[test]
fn a_key_is_a_resource() {
    let broker = Broker::start();
    let http = broker.http();
    let path = "/v1/kv/keys/k1:k2/caf%C3%A9%20%3F";
    let absent = http.get(path);
    assert_eq!(absent.status, 404);
    assert_eq!(
        absent.json(),
        json!({"ok": true, "key": "k1:k2/café ?", "exists": false, "version": 0})
    );
    assert_eq!(absent.header("Content-Type"), Some("application/json"));
    assert_eq!(absent.header("Cache-Control"), Some("no-store"));

    let put = http.send(
        "PUT",
        &format!("{path}?ifVersion=0&expire=60&ephemeral=false"),
        "{ \"b\": 1.0, \"a\": 2 }\r\n",
    );
    assert!(
        put.status == 200 && put.body.contains(r#""value":{"b":1.0,"a":2},"expiresAt""#),
        "{put:?}"
    );
    assert_eq!(http.get(path).body, put.body);
    assert_eq!(
        http.send("DELETE", &format!("{path}?ifVersion=7"), "")
            .status,
        409
    );
    let deleted = http.send("DELETE", path, "");
    assert_eq!(
        (deleted.status, &deleted.json()["version"]),
        (200, &json!(2))
    );
}

#[test]
fn post_takes_the_same_json_as_mqtt_whatever_the_content_type() {
    let broker = Broker::start();
    let mut client = broker.client("client");
    set(&mut client, "k", json!([1]));
    let http = broker
        .http()
        .header("Content-Type", "application/x-www-form-urlencoded");
    for (op, request) in [
        ("kv/get", json!({"key": "k", "requestId": 1})),
        ("kv/list", json!({})),
        ("kv/add", json!({"key": "k", "by": 1})),
        ("room/get", json!({"id": 1})),
    ] {
        assert_eq!(
            http.request(op, request.clone()),
            client.request(op, request)
        );
    }
    assert_eq!(
        http.send("POST", "/v1/kv/get", r#"{"key":"absent"}"#)
            .status,
        200
    );
}

#[test]
fn failures_are_json_with_their_status() {
    let broker = Broker::with_config("[limits]\nmax_keys = 1\nmax_packet_size = \"4KiB\"");
    let http = broker.http();
    http.send("PUT", "/v1/kv/keys/k", "1");
    let oversized = "1".repeat(5000);
    let cases = [
        ("PUT", "/v1/kv/keys/k", "text", 400, "bad-request", "quotes"),
        ("PUT", "/v1/kv/keys/k", "", 400, "bad-request", "value"),
        (
            "PUT",
            "/v1/kv/keys/k?value=2",
            "1",
            400,
            "bad-request",
            "value is given twice",
        ),
        (
            "PUT",
            "/v1/kv/keys/k?ephemeral=true",
            "1",
            400,
            "bad-request",
            "ephemeral",
        ),
        (
            "GET",
            "/v1/kv/keys/k?wait=1",
            "",
            400,
            "bad-request",
            "wait",
        ),
        ("GET", "/v1/kv/keys/%FF", "", 400, "bad-request", "UTF-8"),
        ("GET", "/v1/kv/keys/", "", 400, "bad-request", "key"),
        ("GET", "/v1/kv/list", "", 400, "bad-request", "POST"),
        (
            "POST",
            "/v1/kv/list?prefix=a",
            "",
            400,
            "bad-request",
            "query",
        ),
        (
            "DELETE",
            "/v1/kv/keys/k",
            r#"{"ifVersion":9}"#,
            400,
            "bad-request",
            "body",
        ),
        (
            "POST",
            "/v1/kv/list",
            r#"{"replyTo":"me"}"#,
            400,
            "bad-request",
            "replyTo",
        ),
        (
            "POST",
            "/v1/publish",
            r#"{"topic":"$SYS/x","payload":""}"#,
            403,
            "forbidden",
            "$SYS/x",
        ),
        ("POST", "/v1/kv/nope", "", 404, "not-found", "kv/nope"),
        (
            "PUT",
            "/v1/kv/keys/k?ifVersion=0",
            "1",
            409,
            "conflict",
            "version 1",
        ),
        (
            "PUT",
            "/v1/kv/keys/k",
            &oversized,
            413,
            "too-large",
            "max_packet_size",
        ),
        ("PUT", "/v1/kv/keys/second", "1", 429, "limit", "max_keys"),
    ];
    for (method, path, body, status, expected, naming) in cases {
        let response = http.send(method, path, body);
        let reply = response.json();
        assert_eq!(
            (response.status, code(&reply)),
            (status, expected),
            "{method} {path}"
        );
        assert!(
            reply["error"]["message"].as_str().unwrap().contains(naming),
            "{reply}"
        );
    }
    assert_eq!(http.get("/v1/kv/keys/k").json()["version"], 1);
}

#[test]
fn a_write_over_http_is_on_disk_when_it_is_answered() {
    let mut broker = Broker::start();
    for count in 1..=3 {
        assert_eq!(
            broker
                .http()
                .request("kv/add", json!({"key": "n", "by": 1}))["value"],
            count
        );
        broker.restart();
    }
}
