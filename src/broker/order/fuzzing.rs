//! What a fuzz target runs on the parsers of entries' envelopes and commands, of settings, and of rows.

use std::sync::Arc;

use super::entry::Header;
use super::fields::FieldReader;
use super::sharing::Intent;
use super::{Chain, LOCAL, Settings, wire};
use crate::auth::Policy;
use crate::broker::state::{BridgeStep, Restorer, Rules, rows};
use crate::config::Config;
use crate::log::codec::Decoder;
use crate::log::{Journal, Recovered};

/// Takes any bytes. Whatever decodes must survive being encoded and decoded again.
pub fn fuzz_cluster_formats(input: &[u8]) {
    let _ = Chain::default().restore("#0", input);
    if let Some((&version, rest)) = input.split_first() {
        let entry = [&[version][..], &crc32fast::hash(rest).to_le_bytes(), rest].concat();
        if let Ok((header, commands)) = Header::decode(&entry, 1) {
            Chain::default().lineage(&header, 1);
            let again = header.encode(commands);
            let (header, commands) = Header::decode(&again, 1).unwrap();
            assert_eq!(header.encode(commands), again);
        }
    }
    let own = Settings::new(&Config::default(), Arc::new(Policy::open()));
    let offered = Intent::of_offer(input).and_then(|(_, it)| own.clone().overlay(it));
    if let Ok(offered) = offered {
        let again = own.overlay(&offered.encode()).unwrap();
        assert_eq!(again.differences(&offered), [""; 0]);
    }
    let mut restorer = Restorer::new(
        Rules::new(&Config::default(), Arc::new(Policy::open())),
        LOCAL,
    );
    let number = &1_u64.to_be_bytes()[..];
    let of_broker = [rows::TIMELINE, rows::SHORTAGES, rows::AUDIT].map(|key| (rows::BROKER, key));
    let numbered = [
        rows::SESSIONS,
        rows::CONSUMERS,
        rows::OUTBOXES,
        rows::RIGHTS,
        rows::RELEASES,
        rows::ERASURES,
        rows::BRIDGE_SOURCES,
    ];
    let session = Recovered::Row {
        table: rows::SESSIONS,
        key: number,
        value: Some(b"\x01a\x01\x00\x01\x00\x01"),
    };
    restorer.visit(session).unwrap();
    for (table, key) in of_broker.into_iter().chain(numbered.map(|it| (it, number))) {
        let _ = restorer.visit(Recovered::Row {
            table,
            key,
            value: Some(input),
        });
    }
    let (state, _) = restorer.finish(&mut Journal::default());
    let _ = BridgeStep::decode(&mut Decoder::new(input));
    for has_tags in [false, true] {
        let mut fields = FieldReader {
            input: Decoder::new(input),
            has_tags,
        };
        while wire::decode(&mut fields, &state, &mut Default::default()).is_ok() {}
    }
}

#[cfg(test)]
mod tests {
    use super::super::settings::FORMAT_2;
    use super::*;

    #[test]
    fn the_parsers_survive_sound_input_with_a_few_bytes_changed() {
        let policy = Arc::new(Policy::with_acl("topic t", &["ops"]));
        let settings = Settings::new(&Config::default(), policy).encode();
        let offer = [&FORMAT_2[..], &[2, 1, 7], &settings].concat();
        assert_eq!(
            Intent::of_offer(&offer),
            Ok((Intent::Replace(vec![7]), &*settings))
        );
        let mut random = fastrand::Rng::with_seed(1);
        for seed in [
            &offer[..],
            b"\x07\x02\x01\x06\x01\x0d\x01t\x11\x02hi\x00\x0f\x02\x01\x05\x03\x01\x07\x01\x00",
            b"\x02\x01a\x01\x01\x01\x05\x05\x00\x09\x00commands",
        ] {
            for _ in 0..500 {
                let mut input = seed.to_vec();
                for _ in 0..2 {
                    input[random.usize(..seed.len())] = random.u8(..);
                }
                fuzz_cluster_formats(&input);
            }
        }
    }
}
