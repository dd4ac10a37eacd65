//! Each program's command line and configuration.

use std::fs;
use std::path::Path;
use std::process::Command;

use super::credentials::{self, ACL, ADMIN, CERTIFICATE, KEY, PASSWORDS, TOKEN_KEY};
use super::{DATA, Ports, Program, disk};
use crate::Result;
use crate::process::raise_file_limit;

#[derive(Clone, Copy, PartialEq)]
pub enum Listener {
    Tcp,
    Tls,
    WebSocket,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Open,
    Passwords,
    PasswordsAndAcl,
    /// Passwords, and an ACL of patterns.
    Fleet,
    /// Passwords, an admin who can store users, and tokens.
    Rules,
}

/// How a scenario departs from a server's usual settings.
#[derive(Clone, Copy)]
pub struct Setup {
    pub cores: usize,
    pub listener: Listener,
    /// The most MiB that the server may allocate.
    pub memory_cap: Option<u64>,
    /// Whether its syncs can be slowed down.
    pub has_slow_disk: bool,
    /// For Caddis only.
    pub access: Access,
    /// For Caddis only: `history.max_size` in MiB.
    pub history_size: Option<u64>,
    /// For Caddis only: filters that each get a history budget of their own.
    pub budgets: &'static [&'static str],
    /// For Caddis only: `nodes` nodes, on three NATS servers.
    pub is_cluster: bool,
    pub nodes: u8,
}

impl Setup {
    pub const USUAL: Self = Self {
        cores: 1,
        listener: Listener::Tcp,
        memory_cap: None,
        has_slow_disk: false,
        access: Access::Open,
        history_size: None,
        budgets: &[],
        is_cluster: false,
        nodes: 3,
    };
}

/// Writes the program's files to `folder`, and returns the command to run there.
pub fn command(
    program: Program,
    setup: &Setup,
    ports: Ports,
    folder: &Path,
    more: &str,
) -> Result<Command> {
    let (flag, file, text) = match program {
        Program::Caddis | Program::Baseline => {
            (Some("--config"), "caddis.toml", caddis(setup, ports))
        }
        Program::FlashMq => (Some("-c"), "flashmq.conf", flashmq(setup, ports)?),
        Program::Mosquitto => (Some("-c"), "mosquitto.conf", mosquitto(setup, ports)),
        Program::Redis => (None, "redis.conf", redis(ports)),
        Program::Etcd => (Some("--config-file"), "etcd.yaml", etcd(ports)),
        Program::Nats => (Some("-c"), "nats.conf", nats(ports)),
    };
    fs::write(folder.join(file), text + more)?;
    if setup.access != Access::Open {
        credentials::write_users(folder)?;
    }
    if setup.access == Access::Fleet {
        fs::write(folder.join(ACL), credentials::fleet_acl(""))?;
    }
    let mut command = Command::new(program.executable().ok_or("it is not installed")?);
    command.args(flag).arg(folder.join(file));
    // FlashMQ allows one instance for each home folder.
    command.env("HOME", folder);
    if setup.has_slow_disk {
        command.env("LD_PRELOAD", disk::build_slow_disk(folder)?);
    }
    if program == Program::Nats {
        // Avoids the race at the start of NATS 2.10 that `docs/how-to/cluster.md` describes.
        command.env("GOMAXPROCS", "1");
    }
    Ok(command)
}

fn caddis(setup: &Setup, ports: Ports) -> String {
    let listener = |protocol, port| {
        format!("[[listener]]\nprotocol = '{protocol}'\nbind = '127.0.0.1:{port}'\n")
    };
    let mut text = format!("data_dir = '{DATA}'\n");
    text += &listener("mqtt", ports.plain);
    text += &listener("http", ports.http);
    match setup.listener {
        Listener::Tcp => {}
        Listener::WebSocket => text += &listener("http", ports.layered),
        Listener::Tls => {
            text += &listener("mqtt", ports.layered);
            text += &format!("tls = {{ cert = '{CERTIFICATE}', key = '{KEY}' }}\n");
        }
    }
    if setup.access != Access::Open {
        // The probe that waits for the start is anonymous.
        text += &format!("[auth]\nallow_anonymous = true\npassword_file = '{PASSWORDS}'\n");
    }
    if matches!(setup.access, Access::PasswordsAndAcl | Access::Fleet) {
        text += &format!("acl_file = '{ACL}'\n");
    }
    if setup.access == Access::Rules {
        text += &format!("admins = ['{ADMIN}']\njwt.key_file = '{TOKEN_KEY}'\n");
    }
    if let Some(size) = setup.history_size {
        text += &format!("[history]\nmax_size = '{size}MiB'\n");
    }
    for filter in setup.budgets {
        text += &format!("[[history.rule]]\ntopics = ['{filter}']\n");
    }
    text
}

fn flashmq(setup: &Setup, ports: Ports) -> Result<String> {
    let listener = |protocol, port, more| {
        format!(
            "listen {{\nprotocol {protocol}\ninet_protocol ip4\ninet4_bind_address 127.0.0.1\n\
             port {port}\ntcp_nodelay true\n{more}}}\n"
        )
    };
    let (threads, files) = (setup.cores, raise_file_limit()?.min(1_000_000));
    let mut text = format!(
        "thread_count {threads}\nrlimit_nofile {files}\nallow_anonymous true\nlog_level error\n\
         max_qos_msg_pending_per_client 65535\nmax_qos_bytes_pending_per_client 67108864\n\
         client_max_write_buffer_size 67108864\n"
    );
    let tls = format!("fullchain {CERTIFICATE}\nprivkey {KEY}\n");
    match setup.listener {
        Listener::Tcp => {}
        Listener::WebSocket => text += &listener("websockets", ports.layered, ""),
        Listener::Tls => text += &listener("mqtt", ports.layered, &tls),
    }
    Ok(text + &listener("mqtt", ports.plain, ""))
}

fn mosquitto(setup: &Setup, ports: Ports) -> String {
    let listener = |port| format!("listener {port} 127.0.0.1\n");
    // Started by root, it would otherwise become a user who cannot read its folder.
    let mut text = "user root\nallow_anonymous true\nlog_type error\nset_tcp_nodelay true\n\
                    max_queued_messages 65535\n"
        .to_owned();
    text += &listener(ports.plain);
    let more = match setup.listener {
        Listener::Tcp => return text,
        Listener::WebSocket => "protocol websockets\nsocket_domain ipv4\n".to_owned(),
        Listener::Tls => format!("certfile {CERTIFICATE}\nkeyfile {KEY}\n"),
    };
    text + &listener(ports.layered) + &more
}

fn redis(ports: Ports) -> String {
    let port = ports.plain;
    format!("bind 127.0.0.1\nport {port}\nappendonly yes\nappendfsync always\nsave ''\n")
}

fn nats(ports: Ports) -> String {
    let port = ports.plain;
    format!(
        "listen: \"127.0.0.1:{port}\"\njetstream {{ store_dir: {DATA}, sync_interval: always }}\n"
    )
}

fn etcd(ports: Ports) -> String {
    let [clients, peers] = [ports.plain, ports.http].map(|port| format!("http://127.0.0.1:{port}"));
    // The short timers only speed up the election at its start.
    format!(
        "name: bench\ndata-dir: {DATA}\nlogger: zap\nlog-level: error\n\
         listen-client-urls: {clients}\nadvertise-client-urls: {clients}\n\
         listen-peer-urls: {peers}\ninitial-advertise-peer-urls: {peers}\n\
         initial-cluster: bench={peers}\nheartbeat-interval: 50\nelection-timeout: 250\n"
    )
}
