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
mod passwd;
mod reload;
mod rights;
mod start;
mod systemd;
mod tls;
mod web;
