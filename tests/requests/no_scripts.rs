//! A build without the `scripts` feature.

#![cfg(not(feature = "scripts"))]

use serde_json::json;

use crate::support::Broker;

#[test]
fn a_build_without_scripts_says_so() {
    let broker = Broker::start();
    for (op, fields) in [
        ("script/load", json!({ "source": "return 1" })),
        ("script/run", json!({ "sha": "0".repeat(40) })),
    ] {
        let error = broker.http().request(op, fields)["error"].take();
        assert_eq!(error["code"], "script-error", "{error}");
        assert!(error["message"].as_str().unwrap().contains("built without"));
    }
    assert_eq!(
        broker.http().request("script/list", json!({}))["scripts"],
        json!([])
    );
}
