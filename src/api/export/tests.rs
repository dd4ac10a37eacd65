//! Exports of replies that are written out here.

use serde_json::{Value, json};

use super::*;

const TIME: &str = "2027-01-01T00:00:00.000Z";

/// An export that has learnt that the log ends at `head`.
fn begun(head: u64, options: ExportOptions) -> Export {
    let mut export = Export::new(options).unwrap();
    assert_eq!(take(&mut export, page(&[], head, false)).unwrap(), "");
    export
}

fn message(offset: usize, payload: &str) -> Value {
    json!({"offset": offset, "time": TIME, "topic": "t", "qos": 1, "payload": payload})
}

fn page(messages: &[Value], next: u64, more: bool) -> Value {
    json!({"ok": true, "messages": messages, "next": next, "more": more, "gap": false})
}

fn take(export: &mut Export, reply: Value) -> Result<String> {
    let output = export.take_reply(reply.to_string().as_bytes())?;
    Ok(String::from_utf8(output).unwrap())
}

fn asked(export: &Export) -> Value {
    serde_json::from_slice(&export.next_request().unwrap()).unwrap()
}

fn with_fields(format: ExportFormat, fields: &[&str]) -> ExportOptions {
    ExportOptions {
        format,
        fields: fields.iter().map(|&it| it.to_owned()).collect(),
        ..ExportOptions::default()
    }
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
        (" \t\0=1", "' \t\0=1"),
        ("＝1", "'＝1"),
        ("a;=1", "\"a;=1\""),
        ("a,\"b\"\n=1", "\"a,\"\"b\"\"\n=1\""),
    ] {
        let mut export = begun(9, ExportOptions::default());
        let csv = take(&mut export, page(&[message(1, payload)], 9, false)).unwrap();
        assert_eq!(
            csv,
            format!("offset,time,topic,payload\n1,{TIME},t,{cell}\n")
        );
        assert!(export.next_request().is_none());
    }
}

#[test]
fn fields_are_columns_or_members() {
    let payload = "{\"a\":{\n\"b\":-1.50},\"time\":\"=x\",\"none\":null}";
    let binary = json!({"offset": 2, "time": TIME, "topic": "=t", "payloadBase64": "+w=="});
    let export = |format, fields| {
        let reply = page(&[message(1, payload), binary.clone()], 3, false);
        let output = take(&mut begun(3, with_fields(format, fields)), reply).unwrap();
        output.replace(TIME, "T")
    };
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
    let between = |from: &str, to: &str| ExportOptions {
        from: Some(from.into()),
        to: Some(to.into()),
        ..with_fields(ExportFormat::Jsonl, &[])
    };
    let mut export = begun(50, between("2h", "1h"));
    let mut first = page(&[message(10, "a")], 11, true);
    first["end"] = 30.into();
    take(&mut export, first).unwrap();
    let request = asked(&export);
    assert_eq!(
        (&request["from"], &request["to"]),
        (&json!("11"), &json!(30))
    );
    assert_eq!(export.progress(), Some((1, 20)));

    let mut export = begun(4, between("2027-01-01", "2999-01-01"));
    let mut stepped_back = message(2, "b");
    stepped_back["time"] = "2026-12-31T23:59:59.999Z".into();
    let messages = [
        stepped_back,
        message(3, "c"),
        message(4, "published meanwhile"),
    ];
    let lines = take(&mut export, page(&messages, 5, true)).unwrap();
    assert_eq!(lines, format!("{}\n", messages[1]));
    assert!(export.next_request().is_none());
}

#[test]
fn a_page_that_fields_make_too_large_is_continued() {
    let name = "n".repeat(MAX_CHUNK_BYTES / 2);
    let mut export = begun(4, with_fields(ExportFormat::Jsonl, &[&name]));
    let messages = [1, 2, 3].map(|offset| message(offset, "{}"));
    let lines = take(&mut export, page(&messages, 4, false)).unwrap();
    assert_eq!(
        (lines.lines().count(), &asked(&export)["from"]),
        (2, &json!("3"))
    );
}
