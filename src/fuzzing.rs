//! What the targets in `fuzz/` run. Each takes any bytes, and panics only on finding a fault.

use crate::api::{Action, ProposerNote, Reply, Request, SensitiveRequest, number_in};
use crate::auth::{Identity, Policy};
use crate::config::Limits;
use crate::log::{Journal, Recovered};
use crate::mqtt::bridge::{BrokerId, Passage, Sequence, has_passed};
use crate::mqtt::position::{Position, format_time};
use crate::mqtt::{self, Connect, MAX_PACKET_SIZE, Packet, Version, client, topic};
use crate::store::script::source;
use crate::store::{Now, Principal, Store};
use crate::{auth, log};

/// Decodes a stream of packets. Whatever decodes must survive being encoded and decoded again.
pub fn packets(mut input: &[u8]) {
    fn whole(bytes: &[u8]) -> mqtt::Frame<'_> {
        mqtt::frame(bytes, MAX_PACKET_SIZE).unwrap().unwrap()
    }
    while let Ok(Some(frame)) = mqtt::frame(input, MAX_PACKET_SIZE) {
        input = &input[frame.len()..];
        if let Ok(connect) = Connect::decode(frame) {
            let mut again = Vec::new();
            client::connect(&mut again, &connect);
            assert_eq!(Connect::decode(whole(&again)), Ok(connect));
        }
        for version in [Version::V31, Version::V311, Version::V5] {
            if let Ok(client::Incoming::Publish { publish, .. }) =
                client::Incoming::decode(frame, version)
            {
                relay(&publish.properties);
            }
            if let Ok(terms) = client::BrokerTerms::decode(frame, version) {
                assert!(terms.receive_maximum > 0 && terms.maximum_packet_size > 0);
            }
            if let Ok(packet) = Packet::decode(frame, version) {
                let mut again = Vec::new();
                client::encode(&mut again, version, &packet);
                assert_eq!(Packet::decode(whole(&again), version), Ok(packet));
            }
        }
    }
}

/// Passes a message's properties over a bridge. Its position must come off as it went on.
fn relay(properties: &[u8]) {
    let (rest, sequence) = Sequence::split(properties).unwrap_or((properties, Sequence::Probe));
    let (broker, mut sent) = (BrokerId(7), Vec::new());
    let passage = Passage {
        time: 0,
        is_bridged: true,
        broker: Some(broker),
    };
    passage.put(rest, &mut sent);
    sequence.put(&mut sent);
    let (arrived, again) = Sequence::split(&sent).unwrap();
    assert!(again == sequence && has_passed(arrived, broker));
}

/// Tries each line as a filter, a topic and a replay position.
pub fn filters(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let lines = || text.lines().take(8);
    for line in lines() {
        if let Ok(Position::Time(time)) = line.parse() {
            let _ = format_time(time).to_string().parse::<Position>().unwrap();
        }
    }
    let filters = || lines().filter(|line| topic::validate_filter(line).is_ok());
    for name in lines().filter(|line| topic::validate_name(line).is_ok()) {
        for narrow in filters().filter(|filter| topic::matches(filter, name)) {
            assert!(name.starts_with(topic::literal_prefix(narrow)));
            for other in filters() {
                let matches_too = topic::matches(other, name);
                assert!(matches_too || !topic::covers(other, narrow));
                assert!(!matches_too || topic::overlaps(other, narrow));
            }
        }
    }
}

/// Runs each line, an op and its JSON, on one store. Every reply must be JSON.
pub fn requests(input: &[u8]) {
    // The source of a `script/load` is read before Luau sees it.
    let text = String::from_utf8_lossy(input);
    source::named_commands(&text);
    assert_eq!(
        source::as_in_lua_5_1(&text).matches('\n').count(),
        text.matches('\n').count()
    );

    let (mut store, mut journal) = (Store::new(&Limits::default()), Journal::default());
    let rights = auth::Rights::unrestricted();
    let mut now = Now { clock: 0, wall: 0 };
    for line in input.split(|&byte| byte == b'\n') {
        now = now.after(1000);
        while store.next_deadline().is_some_and(|due| due <= now.clock) {
            store.expire(now, &mut journal);
        }
        let (op, json) = line.split_at(line.iter().take_while(|&&byte| byte != b' ').count());
        let op = String::from_utf8_lossy(op);
        // The same line serves as a series' `field` and a payload.
        for path in [None, Some(&*op)] {
            assert!(number_in(json, path).is_none_or(f64::is_finite));
        }
        let request = Request::parse(&op, json);
        if let Some(sensitive) = SensitiveRequest::of(&op, json) {
            // The copy that is ordered must not succeed where the original would fail.
            let copy = Request::parse(&op, &sensitive.scrub(&ProposerNote::default()));
            assert!(request.action.is_ok() || copy.action.is_err());
        }
        let caller = Principal {
            rights: &rights,
            client_id: Some("fuzzer"),
            is_connected: true,
        };
        let outcome = match request.action {
            Ok(Action::Store(op) | Action::Wait { op, .. }) => {
                store.transact(now, caller, |txn| txn.run(&op))
            }
            Ok(_) => continue,
            Err(error) => Err(error),
        };
        let reply = outcome.map_or_else(Reply::from, |(outcome, draft)| {
            store.commit(draft, &mut journal);
            Reply::of(&outcome, &[], false)
        });
        let reply = reply.encode(request.id.as_ref());
        serde_json::from_slice::<serde::de::IgnoredAny>(&reply).unwrap();
    }
}

/// Reads the body of a log record whose checksum has passed, and gives its rows to the store.
pub fn records(input: &[u8]) {
    crate::broker::fuzz_cluster_formats(input);
    let mut store = Store::new(&Limits::default());
    for entry in log::sound_entries(input) {
        let _ = log::ErasureRows::default().visit(&entry);
        if let Recovered::Row { table, key, value } = entry {
            let _ = store.restore(table, key, value);
        }
    }
}

/// Reads the body of a compressed frame whose checksum has passed, and compresses the same bytes.
pub fn frames(input: &[u8]) {
    log::fuzz_compression(input);
}

/// Reads a user name, a client id and a topic, a line each, and then an ACL or password file.
pub fn access(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let [user, client_id, name, file] = text.splitn(4, '\n').collect::<Vec<_>>()[..] else {
        return;
    };
    if let Some((_, hash)) = file.split_once(':') {
        let _ = hash.parse::<auth::PasswordHash>();
    }
    let (Ok(policy), Ok(())) = (Policy::try_with_acl(file), topic::validate_name(name)) else {
        return;
    };
    for identity in [Identity::Anonymous, Identity::Certificate(user.into())] {
        let rights = policy.rights(&identity, Some(client_id)).unwrap();
        assert!(rights.may_subscribe(name) || !rights.may_read(name));
        let is_granted = rights.may_read(name) || rights.may_write(name);
        assert!(!is_granted || !name.starts_with('$') || file.contains('$'));
    }
}

/// Reads a PROXY header, and the lines of an `X-Forwarded-For`.
pub fn proxies(input: &[u8]) {
    crate::net::proxy::fuzz_proxy_headers(input);
}

/// Reads a client's certificate, and a revocation list.
pub fn certificates(input: &[u8]) {
    crate::net::tls::fuzz_x509(input);
}

/// Reads a user name, a client id and a topic, a line each, and then JSON: as a list of rules, and as
/// the login service's answer.
pub fn rules(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let [user, client_id, name, json] = text.splitn(4, '\n').collect::<Vec<_>>()[..] else {
        return;
    };
    let _ = auth::read_answer(hyper::StatusCode::OK, json.as_bytes(), user, 0);
    let identity = Identity::with_token(user, json.as_bytes(), None);
    let (Some(identity), Ok(())) = (identity, topic::validate_name(name)) else {
        return;
    };
    let list = auth::RuleList::parse(json.as_bytes()).unwrap();
    assert_eq!(auth::RuleList::parse(&list.encode()).as_ref(), Ok(&list));
    let rights = Policy::default()
        .rights(&identity, Some(client_id))
        .unwrap();
    assert!(!rights.may_read(name) || rights.may_subscribe(name) && rights.may_read_some_of(name));
    let is_granted = rights.may_read(name) || rights.may_write(name);
    let spells_dollar = String::from_utf8_lossy(&list.encode())
        .replace("${", "")
        .contains('$');
    assert!(!is_granted || !name.starts_with('$') || spells_dollar);
}

/// Reads a token's header and claims, and a key server's answer, a line each.
pub fn tokens(input: &[u8]) {
    auth::fuzz_token(input);
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    /// Keeps the targets in working order between runs of the fuzzer.
    #[test]
    fn every_target_survives_its_seeds_with_a_few_bytes_changed() {
        let targets = [
            ("packets", super::packets as fn(&[u8])),
            ("filters", super::filters),
            ("requests", super::requests),
            ("records", super::records),
            ("frames", super::frames),
            ("access", super::access),
            ("proxies", super::proxies),
            ("certificates", super::certificates),
            ("rules", super::rules),
            ("tokens", super::tokens),
        ];
        let seeds = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/seeds");
        let mut random = fastrand::Rng::with_seed(1);
        for (name, target) in targets {
            for file in fs::read_dir(seeds.join(name)).unwrap() {
                let seed = fs::read(file.unwrap().path()).unwrap();
                target(&seed);
                for _ in 0..100 {
                    let mut input = seed.clone();
                    for _ in 0..3 {
                        input[random.usize(..seed.len())] = seed[random.usize(..seed.len())];
                    }
                    target(&input);
                }
            }
        }
    }
}
