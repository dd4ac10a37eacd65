//! `GET /v1/history`.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::support::{Broker, PATIENCE, eventually};
use crate::{code, ok};

#[test]
fn an_export_has_every_message_of_its_range_once_across_pages() {
    let broker = Broker::start();
    let readings = (1..=10_050).map(|number| format!(r#"{{"t":-{number}.5,"note":"=A{number}"}}"#));
    broker.client("sensor").publish_all("s/1", readings, 1);
    let path = "/v1/history?filter=s/%2B&from=11&to=10041&field=t&field=note";
    let csv = broker.http().get(path);
    assert_eq!(csv.header("Content-Type"), Some("text/csv; charset=utf-8"));
    let lines = Vec::from_iter(csv.body.lines());
    assert_eq!(
        (lines[0], lines.len()),
        ("offset,time,topic,t,note", 10_031)
    );
    for (line, number) in lines[1..].iter().zip(11..) {
        assert!(line.starts_with(&format!("{number},20")), "{line}");
        assert!(
            line.ends_with(&format!("Z,s/1,-{number}.5,'=A{number}")),
            "{line}"
        );
    }

    let last = broker
        .http()
        .get("/v1/history?filter=%23&from=last-1&format=jsonl");
    let read = broker
        .http()
        .request("history/read", json!({"filter": "#", "from": "last-1"}));
    assert_eq!(last.json(), read["messages"][0]);
    let none = broker
        .http()
        .get("/v1/history?filter=other&from=&to=&format=&field=");
    assert_eq!(none.body, "offset,time,topic,payload\n");
}

#[test]
fn a_bad_query_is_refused_by_name() {
    let broker = Broker::start();
    for (query, cause) in [
        ("from=1h", "filter is required"),
        ("filter=a/%23/b", "filter is not valid"),
        ("filter=a/+/b", "%2B"),
        ("filter=a&filter=b", "filter is given twice"),
        ("filter=a&from=soon", "from is not valid"),
        ("filter=a&to=soon", "to is not valid"),
        ("filter=a&format=xml", "format must be"),
        ("filter=a&field=a..b", "field \\\"a..b\\\""),
        ("filter=a&limit=1", "unexpected field"),
    ] {
        let response = broker.http().get(&format!("/v1/history?{query}"));
        assert!(
            response.status == 400 && response.body.contains(cause),
            "{response:?}"
        );
    }
}

/// Control characters, which JSON makes six times as long as they are in the log.
fn bulky(count: usize) -> impl Iterator<Item = Vec<u8>> {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..count).map(move |_| (0..64 << 10).map(|_| rng.u8(14..32)).collect())
}

/// Starts an export, and reads no more than its status.
fn start_export(broker: &Broker, version: &str) -> (TcpStream, String) {
    let mut socket = TcpStream::connect(broker.address("http")).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let target = "/v1/history?filter=old&format=jsonl";
    write!(
        socket,
        "GET {target} {version}\r\nHost: localhost\r\nConnection: close\r\n\r\n"
    )
    .unwrap();
    let mut status = [0; 12];
    socket.read_exact(&mut status).unwrap();
    (socket, String::from_utf8_lossy(&status[9..]).into())
}

#[test]
fn an_export_that_retention_overtakes_says_so_and_does_not_end_well() {
    let broker = Broker::with_config("history.max_size = '8MiB'\nlimits.connect_timeout = '5m'");
    let mut writer = broker.client("writer");
    writer.publish_all("old", bulky(80), 1);
    let exports = ["HTTP/1.1", "HTTP/1.0"].map(|version| start_export(&broker, version));
    let mut noise = vec![0; 1 << 20];
    eventually("the old messages are gone", || {
        fastrand::fill(&mut noise);
        writer.publish("flood", &noise, 1);
        let info = ok(broker.http().request("history/info", json!({})));
        (info["earliest"].as_u64() > Some(80)).then_some(())
    });

    for (mut socket, status) in exports {
        let mut rest = String::new();
        socket.read_to_string(&mut rest).unwrap();
        // A chunked body that was whole would end with a line of "0".
        let last: Value = serde_json::from_str(rest.trim_end().lines().last().unwrap()).unwrap();
        assert_eq!((&*status, code(&last)), ("200", "conflict"));
        assert!(last.to_string().contains("retention overtook it"), "{last}");
    }
    let late = broker.http().get("/v1/history?filter=old&from=1h");
    assert!(
        late.status == 409 && late.body.contains("no longer has"),
        "{late:?}"
    );
}
