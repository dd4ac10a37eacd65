//! The stored users, roles and tokens' rules in the folder of format 2.

use serde_json::json;

use super::*;
use crate::support::outside::{rules, token_for};

const CHOSEN: &str = "a stored password";

fn device<'a>(name: &'a str, password: &'a str) -> Connect<'a> {
    Connect {
        user_name: Some(name),
        password: Some(password.as_bytes()),
        ..durable(V5, name)
    }
}

/// Leaves a stored user with a role, and the holder of a token, each subscribed and away.
pub fn leave(broker: &Broker, name: &str) {
    let (mut ops, own) = (
        broker.log_in("ops"),
        rules(&["allow subscribe own/${username}"]),
    );
    let (stored, holder) = (format!("{name}-stored"), format!("{name}-holder"));
    ops.request("role/set", json!({"name": name, "acl": own}));
    ops.request(
        "user/set",
        json!({"name": stored, "password": CHOSEN, "roles": [name]}),
    );
    for (user, password) in [(&stored, CHOSEN), (&holder, &token_for(&holder, &own))] {
        let mut client = broker.connect(&device(user, password));
        client.subscribe("own/+", 1);
        client.disconnect();
    }
    ops.disconnect();
}

pub fn check(broker: &Broker, name: &str) {
    let (stored, holder) = (format!("{name}-stored"), format!("{name}-holder"));
    let token = token_for(&holder, &rules(&["allow subscribe own/+"]));
    let mut ops = broker.log_in("ops");
    for (user, password) in [(&stored, CHOSEN), (&holder, &token)] {
        ops.publish("own/nobody", "not theirs", 1);
        ops.publish(&format!("own/{user}"), "theirs", 1);
        broker.connect(&device(user, password)).expect(["theirs"]);
    }
    ops.disconnect();
}
