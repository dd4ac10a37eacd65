//! `broker/status`: what a page or a script asks again and again, so it needs no disk.

use crate::api::{BrokerStatus, FurthestBehind, Reply};
use crate::auth::Rights;
use crate::broker::delivery::Delivery;
use crate::broker::state::{RouteTarget, View};
use crate::store::WallTime;

impl Delivery {
    pub(super) fn broker_status(&self, view: &View<'_>, rights: &Rights) -> Reply {
        let behind = (self.holders.furthest_behind)
            .filter(|_| rights.is_admin())
            .and_then(|it| kind_and_name(view, it));
        let lag = self.max_lag_ms(view).div_ceil(1000);
        Reply::success(&BrokerStatus {
            time: WallTime(view.now.wall),
            user: rights.user(),
            admin: rights.is_admin(),
            furthest_behind: behind.map(|(kind, name)| FurthestBehind { kind, name, lag }),
        })
    }
}

/// Returns `None` if the holder has gone since the census.
fn kind_and_name<'a>(view: &'a View<'_>, holder: RouteTarget) -> Option<(&'static str, &'a str)> {
    let session = match holder {
        RouteTarget::Session(key) => key,
        RouteTarget::Consumer(key) => {
            let consumer = view.consumers().get(key)?;
            if consumer.is_named_bridge() {
                return Some(("bridge", consumer.bridge_name()));
            } else if consumer.bridge.is_some() {
                // It is served to another broker, which is a client here.
                return Some(("client", consumer.bridge_name()));
            } else if consumer.is_shared() {
                return Some(("group", &consumer.name));
            }
            consumer.owner()?
        }
    };
    Some(("client", &view.sessions().get(session)?.client_id))
}
