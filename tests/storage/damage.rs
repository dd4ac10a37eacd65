//! `caddis data verify`, and starting on a folder that it finds fault with.

use super::*;

const SEGMENT: &str = "0000000001.log";

fn with_three_messages() -> Broker {
    let broker = Broker::start();
    let mut client = broker.client("publisher");
    for word in ["alpha", "bravo", "charlie"] {
        client.publish("t", word, 1);
    }
    broker
}

/// Changes the first segment, given where a word is in it.
fn edit_at(broker: &Broker, word: &str, edit: impl FnOnce(&mut Vec<u8>, usize)) {
    let path = broker.data_dir().join(SEGMENT);
    let mut bytes = fs::read(&path).unwrap();
    let mut windows = bytes.windows(word.len());
    let at = windows.position(|it| it == word.as_bytes()).unwrap();
    edit(&mut bytes, at);
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_flipped_bit_is_found_named_and_never_delivered() {
    let mut broker = with_three_messages();
    let (status, said) = data("verify", &broker.data_dir(), &[]);
    assert!(status == 0 && said.contains("3 messages"), "{said}");
    broker.stop();
    edit_at(&broker, "bravo", |bytes, at| bytes[at] ^= 1);

    let loss = [SEGMENT, "offset 2 is lost"];
    let copy = broker.path("copy");
    for (command, rest) in [("verify", &[][..]), ("backup", &[&*copy])] {
        let (status, said) = data(command, &broker.data_dir(), rest);
        assert_eq!(status, 1);
        assert!(loss.iter().all(|part| said.contains(part)), "{said}");
    }

    broker.restart();
    for broker in [broker, broker_on(&copy, "")] {
        let messages = history(&broker, "t");
        assert_eq!(texts(&messages), ["alpha", "charlie"]);
        assert!(messages[1].follows_gap());
        broker.wait_for_log(&loss);
    }
}

#[test]
fn a_torn_tail_is_no_damage() {
    let mut broker = with_three_messages();
    broker.kill();
    edit_at(&broker, "charlie", |bytes, at| bytes[at..].fill(0));
    let (status, said) = data("verify", &broker.data_dir(), &[]);
    assert!(status == 0 && said.contains("unfinished write"), "{said}");
    broker.restart();
    broker.wait_for_log(&[SEGMENT, "unfinished write"]);
    assert_eq!(texts(&history(&broker, "t")), ["alpha", "bravo"]);
}

#[test]
fn a_newer_format_is_refused_untouched() {
    let mut broker = with_three_messages();
    broker.stop();
    let mut header = b"caddis\0\x1a\x03\0\0\0".to_vec();
    header.extend(crc32fast::hash(&header).to_le_bytes());
    fs::write(broker.data_dir().join("format"), header).unwrap();

    let size = broker.disk_usage();
    let (status, said) = data("verify", &broker.data_dir(), &[]);
    assert_eq!(status, 1);
    for said in [said, broker.refusal()] {
        assert!(said.contains("format 3") && said.contains("newer version"));
    }
    assert_eq!(broker.disk_usage(), size);
}
