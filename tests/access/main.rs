//! Starting, transports, logins, rights and limits, through the real binary.

#[allow(dead_code, reason = "the cluster's tests use the rest")]
#[path = "../cluster/nats.rs"]
mod nats;
#[path = "../support/mod.rs"]
mod support;

mod client_ca;
mod deleted_users;
mod disk_failure;
mod fixtures;
mod folder_lock;
#[cfg(target_os = "linux")]
mod limits;
mod log_output;
mod login;
mod login_service;
mod mosquitto;
mod old_clients;
mod passwd;
#[cfg(target_os = "linux")]
mod proxies;
mod reload;
mod revocation;
mod rights;
mod rights_cases;
mod sites;
mod start;
mod systemd;
mod tls;
mod tokens;
mod unix_sockets;
mod users;
mod web;
