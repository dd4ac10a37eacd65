//! What HTTP callers are told once the disk has failed.

use std::{fs, thread};

use serde_json::json;

use crate::fixtures::*;
use crate::support::*;

/// Embedded, since the command exits at once, and a request could not be sure to come in time.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn waits_and_later_requests_are_answered_as_unavailable() {
    let config = "data_dir = 'data'\n[history]\nmax_size = '8MiB'\n";
    let setup = Setup::new(&format!("{config}{}", listener("http", "")));
    let config = caddis::Config::from_file(setup.path("caddis.toml")).unwrap();
    let server = caddis::Server::start(config).await.unwrap();
    let http = Http::new(server.address("http").unwrap());

    let waiter = http.clone();
    let waiting = thread::spawn(move || waiter.get("/v1/kv/keys/other?waitVersion=0"));
    eventually("the wait has begun", || {
        let metrics = http.get("/metrics").body;
        metrics.contains("caddis_waits 1").then_some(())
    });

    // The log finds out when it starts its next segment.
    fs::rename(setup.path("data"), setup.path("gone")).unwrap();
    let value = json!("x".repeat(300_000)).to_string();
    let mut writes = (0..30).map(|_| http.send("PUT", "/v1/kv/keys/k", &value));
    let failed_write = writes.find(|response| response.status != 200).unwrap();

    for response in [
        failed_write,
        waiting.join().unwrap(),
        http.get("/v1/kv/keys/k"),
        http.send("PUT", "/v1/kv/keys/k", "1"),
        http.get("/healthz"),
    ] {
        assert_eq!(response.status, 503);
        assert_eq!(response.json()["error"]["code"], "unavailable");
    }
    assert_says(&server.failed().await.to_string(), &["No such file"]);
    assert!(server.shutdown().await.is_err());
}
