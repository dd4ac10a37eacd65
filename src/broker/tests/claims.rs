//! Users who are no longer let in, and who gets their client ids.

use std::sync::Arc;

use super::client::{Got, durable, message};
use super::deadlines::with_will;
use super::rig::Rig;
use super::stream::cluster;
use crate::auth::{Identity, Policy};
use crate::mqtt::Reason;

fn user(name: &str) -> Identity {
    Identity::Password(name.into())
}

fn policy() -> Policy {
    Policy::with_acl("pattern #", &["admin"])
}

/// A lone broker and a node, each of which has a session of `owner` and then drops that user.
fn with_orphan(owner: &Identity, filter: &str, is_owed: bool) -> [Rig; 2] {
    [Rig::stopped(0), cluster(1, 0).remove(0)].map(|mut rig| {
        rig.identity = Identity::Certificate("admin".into());
        rig.policy = Arc::new(match owner.user() {
            Some(name) => policy().with_passwords(&[name]),
            None => policy(),
        });
        rig.start().unwrap();
        rig.settle();
        let (link, _) = rig.connect_as(owner.clone(), &durable("device"));
        rig.subscribe(link, filter, 1);
        rig.disconnect(link);
        rig.publish(message(if is_owed { "t" } else { "other" }, "x", 1));
        rig.policy = Arc::new(policy().with_passwords(&["new"]));
        rig.crash_for(0);
        rig.take_census();
        rig
    })
}

#[test]
fn an_anonymous_session_goes_to_the_first_user_once_anonymous_clients_are_shut_out() {
    for mut rig in with_orphan(&Identity::Anonymous, "t", true) {
        let (link, is_present) = rig.connect_as(user("new"), &durable("device"));
        assert!(is_present);
        assert_eq!(rig.payloads(link), ["x"]);
    }
}

#[test]
fn a_removed_user_gives_up_its_client_id_only_if_it_is_owed_nothing() {
    for filter in ["t", "$replay/earliest/t", "$share/g/t"] {
        for mut rig in with_orphan(&user("old"), filter, false) {
            assert!(
                !rig.connect_as(user("new"), &durable("device")).1,
                "{filter}"
            );
        }
        for mut rig in with_orphan(&user("old"), filter, true) {
            let link = rig.dial(&durable("device"), user("new"));
            let refused = Got::Refused(Reason::CLIENT_IDENTIFIER_NOT_VALID);
            assert_eq!(rig.packets(link), [refused], "{filter}");
        }
    }
}

#[test]
fn a_user_who_is_removed_at_any_step_of_its_connect_is_shut_out_and_leaves_no_will() {
    for steps in 0.. {
        let mut rig = cluster(1, 0).remove(0);
        rig.identity = Identity::Certificate("admin".into());
        rig.policy = Arc::new(policy().with_passwords(&["old"]));
        rig.start().unwrap();
        rig.settle();
        let link = rig.dial(&with_will(durable("device"), 0), user("old"));
        let is_under_way = (0..steps).all(|_| rig.step_engine() || rig.step_connection(|_| 0));
        (rig.core()).set_policy(Arc::new(policy().with_passwords(&["new"])));
        rig.advance(1000);
        assert!(rig.socket(link).is_shut_by_broker, "after {steps} steps");
        let session = rig.core().state.session_of("device");
        assert!(session.is_none_or(|it| it.link.is_none()));
        assert_eq!(rig.wills().len(), 0, "after {steps} steps");
        if steps == 0 {
            assert_eq!(rig.packets(link), [Got::Refused(Reason::NOT_AUTHORIZED)]);
            assert!(!rig.has_session("device"));
        }
        if !is_under_way {
            break;
        }
    }
}
