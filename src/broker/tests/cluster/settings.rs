//! Whose settings are in force.

use std::sync::Arc;
use std::time::Duration;

use crate::auth::{Identity, Policy};
use crate::broker::order::ReplicaError;
use crate::broker::tests::rig::Rig;
use crate::broker::tests::stream::{advance_all, cluster, settle_all};
use crate::config::{Config, SlowConsumer};

fn acl(topic: &str) -> Arc<Policy> {
    Arc::new(Policy::with_acl(&format!("pattern {topic}"), &[]))
}

/// Nodes with one ACL, of which only the first has been started.
fn founded<const N: usize>(policy: &Arc<Policy>) -> [Rig; N] {
    let mut rigs = cluster(N as u64, 0);
    for rig in &mut rigs {
        (rig.policy, rig.config.apply_settings) = (policy.clone(), false);
    }
    start(&mut rigs, 0);
    rigs.try_into().ok().unwrap()
}

fn start(rigs: &mut [Rig], node: usize) {
    rigs[node].kill();
    rigs[node].start().unwrap();
    settle_all(rigs);
}

#[track_caller]
fn expect_acl(rigs: &mut [Rig], topic: &str) {
    advance_all(rigs, 1000);
    for rig in rigs {
        let ann = Identity::Password("ann".into());
        assert!((rig.core().state.rules().policy.rights(&ann, None).unwrap()).may_read(topic));
    }
}

fn who_differs<const N: usize>(rigs: &mut [Rig; N]) -> [bool; N] {
    (rigs.each_mut()).map(|rig| rig.core().cluster_status().unwrap().has_other_settings)
}

fn limits_in_force(rig: &mut Rig) -> String {
    let core = rig.core();
    format!(
        "{:?} {:?} {:?}",
        core.state.rules().history,
        core.state.rules().sessions,
        core.state.rules().limits
    )
}

#[test]
fn a_node_changes_a_shared_setting_only_when_told_to() {
    let changes: [fn(&mut Config); 13] = [
        |it| {
            it.history.rules.push(crate::config::HistoryRule {
                topics: vec!["camera/#".into()],
                max_size: Some(1 << 20),
                max_age: None,
            })
        },
        |it| it.history.topics.clear(),
        |it| it.history.exclude.push("x".into()),
        |it| it.history.max_size = 8 << 20,
        |it| it.history.max_age = Duration::from_secs(1),
        |it| it.sessions.max_backlog = Some(5),
        |it| {
            it.sessions.max_backlog = Some(5);
            it.sessions.slow_consumer = Some(SlowConsumer::Disconnect);
        },
        |it| it.sessions.max_absence = Some(Duration::from_secs(1)),
        |it| it.sessions.max_inflight = 1,
        |it| it.sessions.restart_grace = Duration::ZERO,
        |it| it.limits.max_payload_size = Some(1),
        |it| it.limits.max_backlog_memory = 4096,
        |it| it.limits.max_keys = 1,
    ];
    for change in changes {
        let mut rigs = founded::<2>(&acl("t"));
        let before = limits_in_force(&mut rigs[0]);
        change(&mut rigs[1].config);
        start(&mut rigs, 1);
        assert_eq!(rigs.each_mut().map(limits_in_force), [&*before; 2]);
        assert_eq!(who_differs(&mut rigs), [false, true]);

        rigs[1].config.apply_settings = true;
        start(&mut rigs, 1);
        let after = limits_in_force(&mut rigs[1]);
        assert_ne!(after, before);
        assert_eq!(who_differs(&mut rigs), [true, false]);
        rigs[0].checkpoint();
        start(&mut rigs, 0);
        assert_eq!(limits_in_force(&mut rigs[0]), after);
    }
}

#[test]
fn only_a_node_that_had_the_clusters_acl_changes_it_by_a_reload() {
    let mut rigs = founded::<2>(&acl("first"));
    rigs[1].policy = acl("stray");
    start(&mut rigs, 1);
    rigs[1].core().set_policy(acl("still-stray"));
    expect_acl(&mut rigs, "first");
    assert_eq!(who_differs(&mut rigs), [false, true]);

    rigs[0].core().set_policy(acl("second"));
    rigs[0].core().set_policy(acl("third"));
    expect_acl(&mut rigs, "third");
    rigs[1].core().set_policy(acl("third"));
    expect_acl(&mut rigs, "third");
    assert_eq!(who_differs(&mut rigs), [false, false]);
    rigs[1].core().set_policy(acl("fourth"));
    expect_acl(&mut rigs, "fourth");
    assert_eq!(who_differs(&mut rigs), [true, false]);
}

#[test]
fn reloads_during_an_outage_take_effect_unless_the_cluster_has_moved_on() {
    let mut rigs = founded::<2>(&acl("first"));
    start(&mut rigs, 1);
    rigs[1].cut_off(true);
    (0..40).for_each(|n| rigs[1].core().set_policy(acl(&n.to_string())));
    advance_all(&mut rigs, 20_000);
    rigs[1].cut_off(false);
    expect_acl(&mut rigs, "39");

    rigs[0].core().set_policy(acl("39"));
    rigs[1].cut_off(true);
    rigs[1].core().set_policy(acl("late"));
    rigs[0].core().set_policy(acl("newer"));
    advance_all(&mut rigs, 20_000);
    rigs[1].cut_off(false);
    expect_acl(&mut rigs, "newer");
    assert_eq!(who_differs(&mut rigs), [false, true]);
}

#[test]
fn a_node_that_joins_again_does_not_apply_its_settings_again() {
    let mut rigs = founded::<2>(&acl("first"));
    rigs[1].config.apply_settings = true;
    start(&mut rigs, 1);
    rigs[1].cut_off(true);
    rigs[0].core().set_policy(acl("second"));
    advance_all(&mut rigs, 20_000);
    rigs[1].cut_off(false);
    expect_acl(&mut rigs, "second");
}

#[test]
fn a_node_without_auth_stops_and_changes_nothing_even_if_its_join_is_ordered() {
    let mut rigs = founded::<2>(&acl("first"));
    (rigs[1].policy, rigs[1].config.apply_settings) = (Arc::new(Policy::open()), true);
    // It has yet to read that the cluster has `[auth]`.
    rigs[1].start().unwrap();
    assert!(rigs[1].send_entry() && rigs[1].append_entry());
    expect_acl(&mut rigs[..1], "first");
    assert!(
        rigs[0]
            .core()
            .state
            .rules()
            .policy
            .rights(&Identity::Open, None)
            .is_none()
    );
    let end = rigs[1].read_to_the_end();
    assert!(matches!(end, Err(ReplicaError::NodeLacksAuth)), "{end:?}");
}

#[test]
fn a_node_with_auth_joins_an_open_cluster_only_by_closing_it() {
    let mut rigs = founded::<2>(&Arc::new(Policy::open()));
    rigs[1].policy = acl("first");
    rigs[1].start().unwrap();
    let end = rigs[1].read_to_the_end();
    assert!(
        matches!(end, Err(ReplicaError::ClusterLacksAuth)),
        "{end:?}"
    );

    rigs[1].config.apply_settings = true;
    start(&mut rigs[1..], 0);
    expect_acl(&mut rigs[1..], "first");
    let end = rigs[0].read_to_the_end();
    assert!(matches!(end, Err(ReplicaError::NodeLacksAuth)), "{end:?}");
}
