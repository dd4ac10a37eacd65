//! Connections that Caddis opens itself: for bridges, logins, a cluster's checks and the commands.

pub(crate) mod http;
pub(crate) mod mqtt;
pub(crate) mod tls;
