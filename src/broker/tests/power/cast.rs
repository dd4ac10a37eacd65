//! Chooses the clients of one run.

use fastrand::Rng;

use super::actor::Role;

pub fn cast(rng: &mut Rng) -> Vec<Role> {
    let mut roles = vec![
        Role::Publisher(1),
        Role::Publisher(2),
        Role::Drifter,
        Role::Testator,
    ];
    roles.push(Role::Clerk(rng.u8(1..3)));
    roles.extend(rng.bool().then_some(Role::Eraser));
    let mut subscriber = |filter, is_durable: bool, is_first: bool| Role::Subscriber {
        filter,
        reads_all: is_first || rng.bool(),
        qos: if is_durable { rng.u8(1..3) } else { 1 },
        is_durable,
    };
    let mut others = vec![];
    for filter in [
        "#",
        "t/#",
        "unkept/#",
        "$kv/#",
        "$replay/1/t/#",
        "$replay/1/$kv/a",
    ] {
        others.push(vec![subscriber(filter, true, true)]);
    }
    for filter in ["$share/queue/+/+/+", "$share/log/$replay/1/t/#"] {
        others.push(
            [(true, true), (true, false), (false, false)]
                .map(|(is_durable, is_first)| subscriber(filter, is_durable, is_first))
                .into(),
        );
    }
    rng.shuffle(&mut others);
    roles.extend(others.into_iter().take(rng.usize(2..6)).flatten());
    roles.push(Role::Registrar);
    roles
}
