//! `caddis script`: loads, runs, lists and deletes Lua scripts.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::value::RawValue;

use super::connector::ConnectOptions;
use super::request::{RequestClient, with_requester};
use super::{Error, Result, output, text_argument};

#[derive(clap::Args)]
#[command(after_help = "All but run are for admins.

Examples:
  sha=$(caddis script load limiter.lua)
  caddis script run $sha rate/ann , 100 60000")]
pub(in crate::cli) struct Args {
    #[command(subcommand)]
    command: ScriptCommand,
    #[command(flatten)]
    options: ConnectOptions,
}

#[derive(clap::Subcommand)]
enum ScriptCommand {
    /// Store a script, and print its SHA
    #[command(after_help = "Example:\n  caddis script load limiter.lua")]
    Load {
        /// The file with the Lua source, or - for standard input
        file: PathBuf,
    },
    /// Run a script, and print its result as JSON
    #[command(after_help = "Example:\n  caddis script run $sha rate/ann , 100 60000")]
    Run {
        /// What `script load` printed
        sha: String,
        /// The items of KEYS, a comma by itself, and the items of ARGV, as for redis-cli --eval
        #[arg(value_name = "KEY... , ARG", allow_negative_numbers = true)]
        words: Vec<String>,
    },
    /// Print the SHA of every script
    #[command(after_help = "Example:\n  caddis script list")]
    List,
    /// Delete a script
    #[command(after_help = "Example:\n  caddis script delete $sha")]
    Delete {
        /// What `script load` printed
        sha: String,
    },
}

pub(super) async fn run(Args { command, options }: Args) -> Result {
    match command {
        ScriptCommand::Load { file } => {
            let source = read_source(&file)?;
            with_requester(&options, async |it| load(it, &source).await).await
        }
        ScriptCommand::Run { sha, words } => {
            with_requester(&options, async |it| run_script(it, &sha, &words).await).await
        }
        ScriptCommand::List => with_requester(&options, list).await,
        ScriptCommand::Delete { sha } => {
            with_requester(&options, async |it| delete(it, &sha).await).await
        }
    }
}

/// The source is sent as it is, so that its SHA is that of the file.
fn read_source(file: &Path) -> Result<String> {
    match file.to_str() {
        Some("-") => text_argument("-".into()),
        _ => std::fs::read_to_string(file)
            .map_err(|error| Error::Failed(format!("cannot read {file:?}: {error}"))),
    }
}

async fn load(requester: &mut RequestClient, source: &str) -> Result {
    #[derive(Deserialize)]
    struct Reply {
        sha: String,
        #[serde(default)]
        unsupported: Vec<String>,
    }
    let Reply { sha, unsupported } = requester
        .ask("script/load", |fields| _ = fields.put("source", source))
        .await?;
    if !unsupported.is_empty() {
        let names = output::escape(unsupported.join(", ").as_bytes());
        output::warn(&format!(
            "a run fails when it reaches a command that Caddis lacks: {names}"
        ));
    }
    requester.say(&sha)
}

async fn run_script(requester: &mut RequestClient, sha: &str, words: &[String]) -> Result {
    #[derive(Deserialize)]
    struct Reply {
        result: Box<RawValue>,
    }
    let mut parts = words.splitn(2, |word| word == ",");
    let (keys, args) = (parts.next(), parts.next());
    let Reply { result } = requester
        .ask("script/run", |fields| {
            _ = fields.put("sha", sha).put("keys", keys).put("args", args)
        })
        .await?;
    requester.say(result.get())
}

async fn list(requester: &mut RequestClient) -> Result {
    #[derive(Deserialize)]
    struct Reply {
        scripts: Vec<String>,
    }
    let Reply { scripts } = requester.ask("script/list", |_| {}).await?;
    scripts.iter().try_for_each(|sha| requester.say(sha))
}

async fn delete(requester: &mut RequestClient, sha: &str) -> Result {
    #[derive(Deserialize)]
    struct Reply {
        deleted: bool,
    }
    let Reply { deleted } = requester
        .ask("script/delete", |fields| _ = fields.put("sha", sha))
        .await?;
    match deleted {
        true => requester.say(&format!("deleted {sha}")),
        false => Err(Error::Failed(format!("there is no script {sha:?}"))),
    }
}
