//! `caddis serve`: runs the broker until a signal stops it.

use std::path::PathBuf;

use super::Outcome;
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
}

impl Args {
    /// Flags beat variables, which beat the file.
    pub(super) fn into_config(self) -> Result<Config, crate::config::Error> {
        let mut config = Config::from_file_and_environment(self.config.as_deref())?;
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

pub(super) fn run(args: Args) -> Outcome {
    Ok(args.into_config()?.validate()?)
}
