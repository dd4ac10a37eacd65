//! Rows, and the requests that an export makes.

use serde_json::{Value, json};

use super::*;
use crate::log::Message;

/// An export of these topics and payloads, with `T` for each time.
fn written(format: ExportFormat, fields: &[&str], messages: &[(&str, &[u8])]) -> String {
    let layout = RowLayout::new(format, fields.iter().map(|&it| it.into()).collect()).unwrap();
    let mut writer = RowWriter::new(&layout);
    for (&(topic, payload), offset) in messages.iter().zip(1..) {
        writer.write(
            &Message {
                offset,
                topic,
                payload,
                ..Message::default()
            },
            1000,
        );
    }
    writer.flush();
    let text = String::from_utf8([&layout.header(), writer.bytes()].concat()).unwrap();
    text.replace("1970-01-01T00:00:01.000Z", "T")
}

#[test]
fn numbers_stay_numbers_and_no_text_becomes_a_formula() {
    for (payload, cell) in [
        ("-21.5", "-21.5"),
        ("+1e3", "+1e3"),
        ("9007199254740993", "9007199254740993"),
        ("=1+1", "'=1+1"),
        ("-1+cmd|' /C calc'!A0", "'-1+cmd|' /C calc'!A0"),
        ("-inf", "'-inf"),
        ("@SUM(A1)", "'@SUM(A1)"),
        (" \t\0=1", " \t'\0=1"),
        ("＝1", "'＝1"),
        ("a;=1", "\"a;'=1\""),
        ("-1;-2\t=3", "\"-1;-2\t'=3\""),
        ("a,\"b\"\n=1", "\"a,\"\"b\"\"\n'=1\""),
    ] {
        let csv = written(ExportFormat::Csv, &[], &[("t", payload.as_bytes())]);
        assert_eq!(csv, format!("offset,time,topic,payload\n1,T,t,{cell}\n"));
    }
}

#[test]
fn fields_are_columns_or_members() {
    let payload = b"{\"a\":{\n\"b\":-1.50},\"time\":\"=x\",\"none\":null}";
    let export = |format, fields| written(format, fields, &[("t", payload), ("=t", b"\xFB")]);
    assert_eq!(
        export(ExportFormat::Csv, &["a.b", "time", "none", "=1"]),
        "offset,time,topic,a.b,payload.time,none,'=1\n1,T,t,-1.50,'=x,,\n2,T,'=t,,,,\n"
    );
    assert!(export(ExportFormat::Csv, &[]).ends_with("2,T,'=t,base64:+w==\n"));
    assert_eq!(
        Vec::from_iter(export(ExportFormat::Jsonl, &["a", "time"]).lines()),
        [
            r#"{"offset":1,"time":"T","topic":"t","a":{"b":-1.50},"payload.time":"=x"}"#,
            r#"{"offset":2,"time":"T","topic":"=t","a":null,"payload.time":null}"#,
        ]
    );
}

#[test]
fn both_ends_stay_where_they_were_at_the_start() {
    let answer = |export: &mut Export, next: u64, end: Option<u64>| -> Option<Value> {
        let reply = json!({"rowsBase64": "", "next": next, "more": true, "gap": false, "end": end});
        export.take_reply(reply.to_string().as_bytes()).unwrap();
        Some(serde_json::from_slice(&export.next_request()?).unwrap())
    };
    let between = |from: &str, to: &str| {
        let (from, to) = (Some(from.into()), Some(to.into()));
        let mut export = Export::new(ExportOptions {
            from,
            to,
            ..ExportOptions::default()
        })
        .unwrap();
        answer(&mut export, 50, None);
        export
    };
    let request = answer(&mut between("2h", "1h"), 11, Some(30)).unwrap();
    assert_eq!(
        (&request["from"], &request["to"]),
        (&json!("11"), &json!("30"))
    );

    let from = Some("last-5".into());
    let mut export = Export::new(ExportOptions {
        from,
        ..ExportOptions::default()
    })
    .unwrap();
    let request: Value = serde_json::from_slice(&export.next_request().unwrap()).unwrap();
    assert_eq!(request["to"], "last-5");
    let request = answer(&mut export, 50, Some(45)).unwrap();
    assert_eq!(
        (&request["from"], &request["to"]),
        (&json!("45"), &json!("50"))
    );

    let mut export = between("1970-01-02", "2999-01-01");
    let request = answer(&mut export, 11, None).unwrap();
    assert_eq!(
        (&request["notBefore"], &request["to"]),
        (&json!(86_400_000), &json!("2999-01-01"))
    );
    assert_eq!(answer(&mut export, 51, None), None);
}
