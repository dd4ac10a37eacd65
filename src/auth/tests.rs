//! Tests of where Caddis is stricter than Mosquitto, and of what Mosquitto 2.0 lacks.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::acl::Acl;
use super::passwords::Passwords;
use super::*;

fn rights(acl: &str, user: &str, client_id: Option<&str>) -> Rights {
    let identity = Identity::Certificate(user.into());
    let policy = Policy::with_acl(acl, &[]);
    policy.rights(&identity, client_id).unwrap()
}

#[test]
fn a_name_cannot_widen_a_pattern() {
    let cases = [
        ("u/%u/#", "ann/private", "c", "u/ann/private/x"),
        ("u/%u/#", "+", "c", "u/ann/x"),
        ("c/%c", "ann", "#", "c/x"),
        ("c/%c/#", "ann", "a/b", "c/a/b"),
        ("c/%c/#", "ann", "", "c//x"),
        ("%c/#", "ann", "$kv", "$kv/k"),
        ("u/%u", "%c", "bob", "u/bob"),
    ];
    for (pattern, user, client_id, topic) in cases {
        let rights = rights(&format!("pattern {pattern}"), user, Some(client_id));
        assert!(
            !rights.may_read(topic) && !rights.may_write(topic),
            "{topic}"
        );
    }
}

#[test]
fn a_remembered_grant_is_for_one_topic_under_the_same_rights() {
    let (before, after) = (rights("pattern u/%u", "ann", None), rights("", "ann", None));
    let mut last = LastGrant::default();
    for topic in ["u/ann", "u/ann", "u/bob", "u/bob", "u/ann/", "", "u/ann"] {
        assert_eq!(last.may_write(&before, topic), topic == "u/ann", "{topic}");
    }
    drop(before);
    assert!(!last.may_write(&after, "u/ann"));
}

#[test]
fn a_name_cannot_slip_past_a_pattern_that_denies() {
    let acl = "pattern #\npattern deny u/%u/locked";
    assert!(!rights(acl, "a/b", None).may_write("u/a/b/locked"));
    assert!(rights(acl, "a/b", None).may_write("u/a/b/open"));
}

#[test]
fn an_odd_client_id_loses_only_the_patterns_that_use_it() {
    let acl = "pattern c/%c\npattern 100%/dev-%u";
    for client_id in [None, Some("a/b")] {
        let rights = rights(acl, "ann", client_id);
        assert!(rights.may_write("100%/dev-ann") && !rights.may_write("c/"));
    }
}

#[test]
fn a_denying_pattern_does_not_refuse_a_subscription_that_the_user_is_granted_part_of() {
    let acl = "pattern deny a/#\nuser ann\ntopic read a/b";
    assert!(rights(acl, "ann", None).may_subscribe("a/+"));
    assert!(!rights(acl, "ann", None).may_subscribe("a/c"));
    assert!(!rights(acl, "bob", None).may_subscribe("a/+"));
}

#[test]
fn argon2id_agrees_with_the_reference_implementation() {
    // This is from: printf 'pä ss' | argon2 sixteen-byte-sal -id -t 2 -k 64 -p 2 -e
    let text = "$argon2id$v=19$m=64,t=2,p=2$c2l4dGVlbi1ieXRlLXNhbA$\
                Dp416zx7Rwk2i/GC6UtW9d9GbSiaZQp6v8hhnytbyQc";
    let hash: PasswordHash = text.parse().unwrap();
    assert!(hash.verify("pä ss".as_bytes()) && !hash.verify(b"pa ss"));
    for costs in [
        "m=4000000000,t=2,p=2",
        "m=64,t=0,p=2",
        "m=64,t=2,p=4000000000",
        "m=64",
    ] {
        let absurd = text.replace("m=64,t=2,p=2", costs);
        assert!(absurd.parse::<PasswordHash>().is_err(), "{costs}");
    }
}

#[test]
fn a_salt_may_have_64_bytes() {
    // This is from Python: hashlib.pbkdf2_hmac("sha512", b"secret", b"s" * 64, 1000)
    let text = "$7$1000$c3Nzc3Nzc3Nzc3Nzc3Nzc3Nzc3Nzc3Nzc3Nzc3Nzc3Nzc3Nzc3Nzc3Nzc3Nz\
                c3Nzc3Nzc3Nzc3Nzc3Nzc3Nzcw==$OQjF8qx06V1DGi8FTiF1+hhwlZgO7I/+HorHvTOnd\
                905FCZm6IzLrM+WCkChiVVHeV86yUGK9vGs+CrfIPUv6Q==";
    let hash: PasswordHash = text.parse().unwrap();
    assert!(hash.verify(b"secret") && !hash.verify(b"secret "));
    assert!(
        text.replace("$1000$", "$2147483648$")
            .parse::<PasswordHash>()
            .is_err()
    );
}

#[test]
fn unknown_users_are_spread_over_the_real_entries() {
    let entry = |user| {
        format!(
            "{user}:{}\n",
            PasswordHash::create(b"x", 1.try_into().unwrap())
        )
    };
    let file = Passwords::parse(&["ann", "bob"].map(entry).concat()).unwrap();
    let decoy = |number: u32| file.decoy(&number.to_string()).unwrap().digest();
    assert!((0..100).all(|number| decoy(number) == decoy(number)));
    assert!((0..100).any(|number| decoy(number) != decoy(0)));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn names_that_differ_share_no_topic(
        pattern in prop::sample::select(&["%u/#", "a/%u", "a/%u/#", "+/%u/+"][..]),
        users in ["[ab/+#$%]{0,3}", "[ab/+#$%]{0,3}"],
        topics in prop::collection::vec("[ab/$]{1,6}", 50),
    ) {
        let [one, other] = users.each_ref().map(|u| rights(&format!("pattern {pattern}"), u, None));
        for topic in &topics {
            prop_assert!(users[0] == users[1] || !(one.may_read(topic) && other.may_read(topic)));
        }
    }

    #[test]
    fn no_line_panics_a_parser(
        acl in "((user|topic|pattern)[ \t]{1,2}(read |deny )?[a/+#%ucé ]{0,6}\r?\n){0,4}",
        passwords in "a:\\$(6|7\\$[0-9]|argon2id\\$v=19\\$m=8,t=1,p=1)(\\$[A=é]{0,90}){1,3}",
    ) {
        if Acl::parse(&acl).is_ok() {
            rights(&acl, "é", Some("%u")).may_read("a/é");
        }
        if let Ok(file) = Passwords::parse(&passwords) {
            prop_assert!(!file.get("a").unwrap().1.verify(b""));
        }
    }
}

#[test]
fn any_white_space_ends_a_keyword() {
    for gap in [" ", "\t", "\u{A0}", "\u{3000}", " \u{A0}"] {
        let acl = format!("user{gap}ann\ntopic{gap}a/#\ntopic deny{gap}a/secret\ntopic b\u{A0}c");
        let rights = rights(&acl, "ann", None);
        assert!(rights.may_read("a/open") && !rights.may_read("a/secret"));
        assert!(rights.may_read("b\u{A0}c"));
    }
}

#[test]
fn only_a_rule_that_spells_it_out_grants_the_presence_topics() {
    let may_read = |acl: &str| rights(acl, "ann", Some("clients")).may_read("$SYS/clients/bob");
    for wide in ["$SYS/#", "$SYS/+/+", "$SYS/+/bob", "$SYS/%c/#"] {
        assert!(!may_read(&format!("pattern read {wide}")), "{wide}");
    }
    assert!(may_read("pattern read $SYS/clients/#") && may_read("user ann\ntopic $SYS/clients/+"));
    assert!(rights("pattern read $SYS/#", "ann", None).may_read("$SYS/broker/clients/total"));
}

#[test]
fn some_of_a_filter_may_be_read_only_if_a_grant_reaches_it_past_every_denial() {
    let may_read = |rules: &str| {
        rights(&format!("user ann\n{rules}"), "ann", None).may_read_some_of("orders/#")
    };
    assert!(may_read("topic read +/eu/#") && may_read("pattern orders/%u"));
    assert!(!may_read("topic write orders/#") && !may_read("topic read other/#"));
    assert!(!may_read("topic read +/eu/#\ntopic deny orders/eu/#"));
}

#[test]
fn clients_under_one_acl_share_its_rules() {
    let policy = Policy::with_acl("pattern d/%c/#\nuser ann\ntopic read all", &[]);
    let ann = Identity::Certificate("ann".into());
    let [a, b] = ["a", "b"].map(|id| policy.rights(&ann, Some(id)).unwrap());
    let mut pairs = a
        .rule_sets()
        .unwrap()
        .into_iter()
        .zip(b.rule_sets().unwrap());
    assert!(pairs.all(|(one, other)| std::sync::Arc::ptr_eq(one, other)));
    assert!(a.may_read("d/a/x") && !a.may_read("d/b/x") && b.may_read("d/b/x"));
}

fn rule_list(lines: &[impl AsRef<str>]) -> String {
    let rule = |line: &str| {
        let words = Vec::from_iter(line.splitn(3, ' '));
        serde_json::json!({"permission": words[0], "action": words[1], "topic": words[2]})
    };
    serde_json::Value::from_iter(lines.iter().map(|it| rule(it.as_ref()))).to_string()
}

fn rights_by_rules(acl: &str, rules: &[impl AsRef<str>], user: &str, client_id: &str) -> Rights {
    let identity = Identity::with_token(user, rule_list(rules).as_bytes(), None).unwrap();
    (Policy::with_acl(acl, &[]).rights(&identity, Some(client_id))).unwrap()
}

#[test]
fn the_files_denials_come_first_then_the_first_rule_and_then_the_files_grants() {
    let acl = "pattern deny a/pattern\npattern b/#\nuser ann\ntopic deny a/own\ntopic c/#";
    let rules = [
        "allow publish a/first",
        "deny all a/first",
        "deny all +/rule",
        "allow all a/#",
    ];
    // A wildcard in the client id forfeits the patterns' grants, but not their denials.
    for client_id in ["c", "+"] {
        let rights = rights_by_rules(acl, &rules, "ann", client_id);
        for topic in ["a/pattern", "a/own", "a/rule", "b/rule", "c/rule", "d"] {
            assert!(
                !rights.may_read(topic) && !rights.may_write(topic),
                "{topic}"
            );
        }
        assert!(rights.may_write("a/first") && !rights.may_read("a/first"));
        assert!(rights.may_read("a/x") && rights.may_read("c/x"));
        assert_eq!(rights.may_read("b/x"), client_id == "c");
    }
}

#[test]
fn a_name_cannot_widen_a_rule() {
    for (filter, user, client_id, topic) in [
        ("u/${username}/#", "ann/private", "c", "u/ann/private/x"),
        ("u/${username}/#", "+", "c", "u/ann/x"),
        ("u/${username}", "ann", "#", "u/ann"),
        ("${clientid}/#", "ann", "$kv", "$kv/k"),
        ("$SYS/${clientid}/#", "ann", "clients", "$SYS/clients/bob"),
        ("u/${username}", "${clientid}", "bob", "u/bob"),
    ] {
        let rights = rights_by_rules("", &[format!("allow all {filter}")], user, client_id);
        assert!(
            !rights.may_read(topic) && !rights.may_write(topic),
            "{filter}"
        );
    }
    let rules = ["deny all u/${username}/locked", "allow all u/#"];
    assert!(!rights_by_rules("", &rules, "a/b", "+").may_write("u/a/b/locked"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    /// Whatever lets a search, a group or a SUBSCRIBE skip topics must agree with `may_read`.
    #[test]
    fn no_shortcut_hides_a_topic_that_rules_let_be_read(
        rules in prop::collection::vec(
            "(allow|deny) (all|subscribe|publish) (a|b|\\+|\\$\\{username\\})(/a|/b|/\\+)?(/#)?", 0..6),
        acl in "(pattern (read|deny) (a|\\+|%u)/(a|b|#)\n){0,2}user a\n(topic (read|deny) (a|b)/(a|\\+)\n){0,2}",
        filter in "(a|b|\\+)(/a|/b|/\\+)?(/#)?",
    ) {
        let rights = rights_by_rules(&acl, &rules, "a", "c");
        for topic in ["a", "b", "a/a", "a/b", "b/a", "b/b", "a/a/a", "b/a/b"] {
            if rights.may_read(topic) && crate::mqtt::topic::matches(&filter, topic) {
                prop_assert!(rights.may_subscribe(&filter) && rights.may_read_some_of(&filter));
                prop_assert!(rights.narrow("").iter().any(|it| topic.starts_with(it)));
            }
        }
    }
}
