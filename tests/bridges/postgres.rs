//! Bridges to PostgreSQL.

use std::fs;

use super::database::{DATABASE_PASSWORD, Database};
use super::ledger::Ledger;
use super::proxy::{Direction, Proxy};
use super::*;

const OUT: &str = "out = [{ filter = 't/#' }]";

fn bridge_at(address: impl std::fmt::Display, keys: &str) -> String {
    let url = format!("postgres://caddis:{DATABASE_PASSWORD}@{address}/postgres?connect_timeout=2");
    bridge_to(&url, &format!("{OUT}\n{keys}"))
}

/// The payloads in the order in which they were inserted. A row's transaction is in `xmin`.
fn numbers(database: &Database) -> Vec<usize> {
    let rows =
        database.query("SELECT json FROM messages ORDER BY xmin::text::bigint, message_offset");
    rows.iter().map(|it| it.parse().unwrap()).collect()
}

#[test]
#[ignore = "needs PostgreSQL"]
fn each_message_is_one_row_through_cut_and_half_open_links_and_kills_of_either_end() {
    let mut database = Database::start();
    let proxy = Proxy::to(database.address);
    let mut edge = Broker::with_config(&bridge_at(proxy.address, ""));
    let mut ledger = Ledger::on("t/1");
    for fault in 0..6 {
        await_status(&edge, "pending", 0);
        await_status(&edge, "connected", true);
        let mut device = edge.client("device");
        ledger.write(&mut device, 2000);
        match fault {
            0 => proxy.cut(),
            1 => proxy.lose(Direction::Up),
            2 => proxy.lose(Direction::Down),
            3 => database.kill(),
            _ => {}
        }
        ledger.write(&mut device, 2000);
        match fault {
            0 => proxy.lead_to(database.address),
            3 => database.restart(),
            4 | 5 => {
                edge.kill();
                edge.restart();
            }
            _ => {}
        }
    }
    await_status(&edge, "pending", 0);
    ledger.assert_exactly_once(&numbers(&database));
    assert_eq!(status(&edge)["dead"], 0);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_row_has_the_time_at_which_the_first_broker_took_its_message() {
    let database = Database::start();
    let proxy = Proxy::to(database.address);
    proxy.cut();
    let edge = Broker::with_config(&bridge_to(&format!("mqtt://{}", proxy.address), OUT));
    edge.client("device").publish("t/1", "1", 1);
    let hub = Broker::with_config(&bridge_at(database.address, ""));
    proxy.lead_to(hub.address("mqtt"));
    for sender in [&edge, &hub] {
        await_status(sender, "pending", 0);
    }

    let history = edge
        .http()
        .request("history/read", json!({"filter": "t/1"}));
    let time = history["messages"][0]["time"].as_str().unwrap();
    let query = format!("SELECT topic FROM messages WHERE time = '{time}'");
    assert_eq!(database.query(&query), ["t/1"]);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_commit_whose_answer_is_lost_and_a_second_sender_repeat_nothing() {
    let database = Database::start();
    let proxy = Proxy::to(database.address);
    let config = bridge_at(proxy.address, "");
    let mut edge = Broker::with_config(&config);
    await_status(&edge, "connected", true);
    // This holds each commit up for longer than the bridge waits, and then lets it succeed.
    database.query(
        "CREATE FUNCTION slowly() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(3); RETURN NULL; END';
         CREATE CONSTRAINT TRIGGER slowly AFTER INSERT ON messages INITIALLY DEFERRED FOR EACH ROW
         WHEN (NEW.payload = '0') EXECUTE FUNCTION slowly()",
    );
    let mut ledger = Ledger::on("t/1");
    ledger.write(&mut edge.client("device"), 10);
    await_status(&edge, "pending", 0);
    edge.wait_for_log(&["no answer within"]);

    // A copy of the data folder has the same id and is owed the same, as a node that takes over is.
    proxy.cut();
    ledger.write(&mut edge.client("device"), 20_000);
    edge.stop();
    let mut twin = Broker::with_config(&config);
    twin.stop();
    copy_folder(&edge.data_dir(), &twin.data_dir());
    database.query("ALTER TABLE messages ADD CHECK (message_offset % 500 > 0 OR pg_sleep(0.05) IS NOT NULL) NOT VALID");
    edge.restart();
    twin.restart();
    proxy.lead_to(database.address);
    for sender in [&edge, &twin] {
        await_status(sender, "pending", 0);
    }
    ledger.assert_exactly_once(&numbers(&database));
    assert!((edge.log() + &twin.log()).contains("moved by another connection"));
}

#[test]
#[ignore = "needs PostgreSQL"]
fn what_a_sender_accepts_after_going_back_to_a_plain_copy_arrives() {
    let database = Database::start();
    let proxy = Proxy::to(database.address);
    let mut edge = Broker::with_config(&bridge_at(proxy.address, ""));
    await_status(&edge, "connected", true);
    edge.stop();
    copy_folder(&edge.data_dir(), &edge.path("copy"));
    edge.restart();
    let mut ledger = Ledger::on("t/1");
    ledger.write(&mut edge.client("device"), 10);
    await_status(&edge, "pending", 0);

    edge.stop();
    proxy.cut();
    copy_folder(&edge.path("copy"), &edge.data_dir());
    edge.restart();
    ledger.write(&mut edge.client("device"), 30);
    proxy.lead_to(database.address);
    await_status(&edge, "pending", 0);
    ledger.assert_exactly_once(&numbers(&database));
    edge.wait_for_log(&["must have been restored"]);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn any_name_and_any_payload_are_stored_as_they_are_and_only_a_bad_row_is_a_dead_letter() {
    let database = Database::start();
    database.query("CREATE SCHEMA \"Site 7\" AUTHORIZATION caddis");
    let table = r#""Site 7"."a""; DROP TABLE x; --""#;
    let edge = Broker::with_config(&bridge_at(
        database.address,
        "table = 'Site 7.a\"; DROP TABLE x; --'",
    ));
    await_status(&edge, "connected", true);
    database.query(&format!(
        "ALTER TABLE {table} ADD CONSTRAINT sane CHECK (payload <> 'poison')"
    ));
    let deep = "[".repeat(50_000) + &"]".repeat(50_000);
    let cases: [(&[u8], &str); 9] = [
        (br#"{"a":"\u00e9\ud83d\ude00"}"#, r#"{"a": "é😀"}"#),
        (b"21.50", "21.50"),
        (b"poison", ""),
        (br#""\u0000""#, ""),
        (br#""\ud83d""#, ""),
        (b"1e999999", ""),
        (deep.as_bytes(), ""),
        (b"\xFF\0'\\.\n", ""),
        (b"", ""),
    ];
    let topic = "t/'); DROP TABLE x; --\\温";
    edge.client("device")
        .publish_all(topic, cases.map(|it| it.0), 1);
    await_status(&edge, "pending", 0);

    let rows = database.query(&format!(
        "SELECT topic, encode(payload, 'hex'), json FROM {table} ORDER BY message_offset"
    ));
    let stored = cases
        .iter()
        .filter(|it| it.0 != b"poison")
        .map(|(payload, json)| {
            let hex = String::from_iter(payload.iter().map(|it| format!("{it:02x}")));
            format!("{topic}|{hex}|{json}")
        });
    assert!(stored.eq(rows));
    let history = |filter| {
        edge.http()
            .request("history/read", json!({"filter": filter, "limit": 1}))["messages"][0]
            .take()
    };
    let first = history("t/#");
    let time = first["time"].as_str().unwrap();
    let same = format!(
        "SELECT json->>'a' FROM {table} WHERE message_offset = {} AND time = '{time}'",
        first["offset"]
    );
    assert_eq!(database.query(&same)[0], "é😀");
    assert_eq!(history("$dead/bridge/link/#")["payload"], "poison");

    // What would fail every row makes the bridge wait.
    for (change, cause, repair) in [
        (
            "ADD extra int DEFAULT 1 NOT NULL; ALTER TABLE @ ALTER extra DROP DEFAULT",
            "not-null",
            "DROP extra",
        ),
        (
            "ALTER message_offset TYPE int",
            "has to be int8",
            "ALTER message_offset TYPE bigint",
        ),
    ] {
        let end_connection =
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'caddis'";
        database.query(&format!("ALTER TABLE @ {change}; {end_connection}").replace('@', table));
        edge.client("device").publish("t/1", "waits", 1);
        edge.wait_for_log(&[cause]);
        database.query(&format!("ALTER TABLE {table} {repair}"));
        await_status(&edge, "pending", 0);
    }
    assert_eq!(status(&edge)["dead"], 1);
    assert_eq!(
        database.query(&format!(
            "SELECT count(*) FROM {table} WHERE payload = 'waits'"
        )),
        ["2"]
    );
}

#[test]
#[ignore = "needs PostgreSQL"]
fn tls_verifies_the_server_and_a_user_who_may_only_write_is_enough() {
    let mut database = Database::start();
    let [trusted, other] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    for folder in [&trusted, &other] {
        make_certificates(folder.path());
    }
    let address = format!("localhost:{}", database.address.port());
    let config = |ca: &Path| {
        bridge_at(
            &address,
            &format!("tls = {{ ca = {:?} }}", ca.join("ca.crt")),
        )
    };
    let edge = Broker::with_config(&config(other.path()));
    edge.client("device").publish("t/1", "0", 1);
    await_error(&edge, "does not support TLS");

    for name in ["server.crt", "server.key"] {
        database.add_file(name, &fs::read(trusted.path().join(name)).unwrap());
    }
    database.query(
        "ALTER SYSTEM SET ssl = on; REVOKE CREATE ON SCHEMA public FROM caddis, public;
         CREATE TABLE messages (id serial, source text, message_offset bigint, time timestamptz, topic varchar(99), payload bytea, json jsonb);
         CREATE TABLE caddis_positions (source text, bridge text, epoch bigint, index bigint, fingerprint bigint, PRIMARY KEY (source, bridge));
         GRANT INSERT ON messages TO caddis; GRANT USAGE ON messages_id_seq TO caddis;
         GRANT SELECT, INSERT, UPDATE ON caddis_positions TO caddis",
    );
    database.kill();
    database.restart();
    await_error(&edge, "invalid peer certificate");
    edge.set_config(&config(trusted.path()).replace(DATABASE_PASSWORD, "wrong-5ec4e7"));
    edge.reload();
    await_error(&edge, "password authentication failed");
    edge.set_config(&config(trusted.path()));
    edge.reload();
    await_status(&edge, "pending", 0);
    assert_eq!(numbers(&database), [0]);
    let is_encrypted =
        "SELECT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE usename = 'caddis'";
    assert_eq!(database.query(is_encrypted), ["t"]);
    assert!(!edge.log().contains("5ec4e7"));
}
