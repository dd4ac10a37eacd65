//! Starting, transports, logins, rights and limits, through the real binary.

#[path = "../support/mod.rs"]
mod support;

mod client_ca;
mod disk_failure;
mod fixtures;
mod folder_lock;
#[cfg(target_os = "linux")]
mod limits;
mod log_output;
mod login;
mod mosquitto;
mod old_clients;
mod passwd;
#[cfg(target_os = "linux")]
mod proxies;
mod reload;
mod revocation;
mod rights;
mod start;
mod systemd;
mod tls;
mod unix_sockets;
mod web;
