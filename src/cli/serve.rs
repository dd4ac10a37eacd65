//! `caddis serve`: runs the broker until a signal stops it.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::PathBuf;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::runtime::{self, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tracing::{info, warn};

use super::CliResult;
use crate::Server;
use crate::config::{Bind, Config, Protocol};

#[derive(clap::Args)]
#[group(id = "serve")]
pub(super) struct Args {
    /// The configuration file, in TOML
    #[arg(short, long, value_name = "FILE", env = "CADDIS_CONFIG")]
    config: Option<PathBuf>,
    /// Where the data is kept [default: ./caddis-data]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Serve MQTT here, in place of the configured listeners [default: localhost:1883]
    #[arg(long, value_name = "ADDR", env = "CADDIS_MQTT", value_delimiter = ',')]
    mqtt: Vec<Bind>,
    /// Serve HTTP here, in place of the configured listeners [default: localhost:8083]
    #[arg(long, value_name = "ADDR", env = "CADDIS_HTTP", value_delimiter = ',')]
    http: Vec<Bind>,
    /// Make this node's shared settings and ACL those of its whole cluster
    #[arg(long)]
    apply_settings: bool,
}

impl Args {
    /// Builds the configuration. Flags override variables, which override the file.
    pub(super) fn into_config(self) -> Result<Config, crate::config::Error> {
        let mut config = Config::from_file_and_environment(self.config.as_deref())?;
        config.apply_settings = self.apply_settings;
        if let Some(folder) = self.data_dir {
            config = config.with_data_dir(folder);
        }
        for (protocol, binds) in [(Protocol::Mqtt, self.mqtt), (Protocol::Http, self.http)] {
            if !binds.is_empty() {
                config = config.with_listeners(protocol, binds);
            }
        }
        Ok(config)
    }
}

pub(super) fn run(args: Args) -> CliResult {
    let config = args.into_config()?;
    super::logging::start(&config.log);
    raise_open_file_limit();
    grow_descriptor_table(config.limits.max_connections);
    runtime()?.block_on(serve(config))
}

async fn serve(config: Config) -> CliResult {
    // Signals are caught before recovery, so that one during it waits and does not kill.
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut sighup = signal(SignalKind::hangup())?;

    let server = Server::start(config.clone()).await?;
    let version = env!("CARGO_PKG_VERSION");
    info!(version, data_dir = ?config.data_dir, "started");
    // Nobody need be reading, and a full pipe must not keep this task from its signals.
    let greeting = greeting(&server, &config);
    std::thread::spawn(move || io::stdout().write_all(greeting.as_bytes()));

    let mut is_announced = false;
    let failure = loop {
        tokio::select! {
            () = server.serving(), if !is_announced => {
                is_announced = true;
                tell_systemd(NotifyState::Ready);
            }
            _ = sighup.recv() => server.reload(),
            _ = terminate.recv() => break None,
            _ = interrupt.recv() => break None,
            failure = server.failed() => break Some(failure),
        }
    };
    info!("stopping");
    tell_systemd(NotifyState::Stopping);
    let flushed = server.shutdown().await;
    Ok(failure.map_or(flushed, Err)?)
}

/// Does nothing unless systemd has started the broker.
fn tell_systemd(state: NotifyState) {
    if let Err(cause) = sd_notify::notify(&[state]) {
        warn!(%cause, "cannot tell systemd how the broker is");
    }
}

fn runtime() -> io::Result<Runtime> {
    let mut builder = match std::thread::available_parallelism().map(usize::from) {
        // With one core, a second thread only adds wake-ups.
        Ok(1) => runtime::Builder::new_current_thread(),
        _ => runtime::Builder::new_multi_thread(),
    };
    builder.thread_name("caddis").enable_all().build()
}

pub(super) fn raise_open_file_limit() {
    /// The most open files that macOS allows when the hard limit is "unlimited".
    const OPEN_MAX: u64 = 10_240;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(OPEN_MAX);
    if current.is_some_and(|current| current < wanted) {
        let current = Some(wanted);
        if let Err(cause) = setrlimit(Resource::Nofile, Rlimit { current, maximum }) {
            warn!(%cause, "cannot raise the open-file limit");
        }
    }
}

/// Linux doubles the table as it fills, and each time stops the accepting thread for a grace period
/// of the whole kernel. A crowd that connects at once would stall every client a dozen times.
fn grow_descriptor_table(max_connections: usize) {
    /// The table takes 8 bytes for each.
    const MOST: u64 = 1 << 17;
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(MOST);
    let highest = limit
        .min(MOST)
        .min(max_connections as u64)
        .saturating_sub(1);
    let _only_an_optimisation = rustix::io::fcntl_dupfd_cloexec(io::stderr(), highest as i32);
}

/// Where the broker listens, and a command to try.
fn greeting(server: &Server, config: &Config) -> String {
    let ports = (server.listeners()).map(|(scheme, address)| (scheme, Bind::Address(address)));
    let files = (config.listeners.iter()).filter(|it| matches!(it.bind, Bind::Unix(_)));
    let lines = ports.chain(files.map(|it| (it.scheme(), it.bind.clone())));
    let lines = lines.map(|(scheme, bind)| format!("listening on {scheme}://{bind}\n"));
    lines.collect::<String>() + &format!("try: {}\n", command_to_try(server, config))
}

fn command_to_try(server: &Server, config: &Config) -> String {
    let preferred = ["mqtt", "mqtts", "http", "https"].into_iter();
    let mut found = preferred.filter_map(|scheme| Some((scheme, server.address(scheme)?)));
    let Some((scheme, address)) = found.next() else {
        return "caddis --help".to_owned();
    };
    let listener = config.listeners.iter().find(|l| l.scheme() == scheme);
    let wants_certificate = listener.is_some_and(|l| l.wants_client_certificate());
    let wants_password = config.auth.as_ref().is_some_and(|a| !a.allow_anonymous);
    let (host, port) = (reachable_host(address), address.port());
    let is_mqtt = scheme.starts_with("mqtt");

    let mut command = match is_mqtt {
        true => format!("mosquitto_pub -h {host} -p {port} -q 1 -t hello -m world"),
        false if host.contains(':') => format!("curl {scheme}://[{host}]:{port}/healthz"),
        false => format!("curl {scheme}://{host}:{port}/healthz"),
    };
    command += match scheme {
        "mqtts" => " --cafile CA.crt",
        "https" => " --cacert CA.crt",
        _ => "",
    };
    if wants_certificate {
        command += " --cert CLIENT.crt --key CLIENT.key";
    } else if wants_password && is_mqtt {
        command += " -u USER -P PASSWORD";
    }
    command
}

fn reachable_host(address: SocketAddr) -> String {
    match address.ip() {
        ip if ip.is_unspecified() => "localhost".to_owned(),
        ip => ip.to_string(),
    }
}
