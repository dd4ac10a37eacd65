//! `caddis service`: registers and lists service instances.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use serde::Deserialize;
use serde_json::value::RawValue;

use super::connector::{ConnectOptions, Connector};
use super::output::{self, TableRow};
use super::request::{ListItem, RequestClient, put_some, with_requester};
use super::{Error, Result, parse_json, stop_signal};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(after_help = r#"Examples:
  caddis service register chat chat-1 --meta '{"port":7001}' &
  caddis service list chat"#)]
pub(in crate::cli) struct Args {
    #[command(subcommand)]
    command: ServiceCommand,
    #[command(flatten)]
    options: ConnectOptions,
}

#[derive(clap::Subcommand)]
enum ServiceCommand {
    /// Register an instance until this command is stopped, reconnecting if the broker goes away
    #[command(
        after_help = "Example:\n  caddis service register chat chat-1 --meta '{\"port\":7001}' --keepalive 5"
    )]
    Register(Registration),
    /// List live instances
    #[command(after_help = "Example:\n  caddis service list chat")]
    List {
        /// Only this service's
        service: Option<String>,
    },
}

#[derive(clap::Args)]
struct Registration {
    service: String,
    /// The instance's name [default: the client id]
    instance: Option<String>,
    /// Any JSON, such as where to reach the instance
    #[arg(long, value_name = "JSON", value_parser = parse_json)]
    meta: Option<Box<RawValue>>,
}

pub(super) async fn run(Args { command, options }: Args) -> Result {
    match command {
        ServiceCommand::Register(registration) => register(&registration, &options).await,
        ServiceCommand::List { service } => {
            with_requester(&options, async |requester| {
                requester
                    .list::<Instance>("service/list", "instances", |fields| {
                        put_some(fields, "service", service.as_ref())
                    })
                    .await
            })
            .await
        }
    }
}

async fn register(registration: &Registration, options: &ConnectOptions) -> Result {
    let connector = Connector::new(options)?;
    let mut requester = RequestClient::open(&connector, options.json).await?;
    let mut stop = pin!(stop_signal()?);
    loop {
        let Err(error) = tokio::select! {
            outcome = hold(&mut requester, registration) => outcome,
            () = &mut stop => break,
        };
        let Error::Unreachable(why) = error else {
            return Err(error);
        };
        eprintln!("warning: {}; reconnecting", output::escape(why.as_bytes()));
        requester = tokio::select! {
            requester = reconnect(&connector, options.json) => requester?,
            () = &mut stop => return Ok(()),
        };
    }
    // The registration is ephemeral, so it goes with the connection.
    requester.connection.disconnect().await;
    Ok(())
}

async fn hold(requester: &mut RequestClient, registration: &Registration) -> Result<Infallible> {
    let request = requester.ask("service/register", |fields| {
        fields.put("service", &registration.service);
        put_some(fields, "instance", registration.instance.as_ref());
        put_some(fields, "meta", registration.meta.as_ref());
    });
    let registered: Instance = request.await?;
    requester.say(&format!(
        "registered {} until this command is stopped",
        registered.position()
    ))?;
    loop {
        requester.connection.next().await?;
    }
}

async fn reconnect(connector: &Connector, prints_json: bool) -> Result<RequestClient> {
    loop {
        match RequestClient::open(connector, prints_json).await {
            Err(Error::Unreachable(_)) => tokio::time::sleep(RETRY_INTERVAL).await,
            outcome => return outcome,
        }
    }
}

#[derive(Deserialize)]
struct Instance {
    service: String,
    instance: String,
    meta: Option<Box<RawValue>>,
}

impl TableRow for Instance {
    const TITLES: &[&str] = &["SERVICE", "INSTANCE", "META"];

    fn cells(&self) -> Vec<String> {
        let meta = output::excerpt(self.meta.as_deref().map_or("-", RawValue::get));
        vec![self.service.clone(), self.instance.clone(), meta]
    }
}

impl ListItem for Instance {
    fn position(&self) -> String {
        format!("{}/{}", self.service, self.instance)
    }
}
