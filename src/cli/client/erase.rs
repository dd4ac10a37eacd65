//! `caddis erase`: removes messages for good, once a person has seen how many.

use std::fmt;
use std::io::{self, Write};

use serde::Deserialize;

use super::connector::ConnectOptions;
use super::history::HistoryRange;
use super::request::{RequestClient, put_some, with_requester};
use super::{Error, POSITIONS, Result, input_failed, output};

#[derive(clap::Args)]
#[command(after_help = format!("This is for admins, and cannot be undone. It does not reach backups.

{POSITIONS}

Examples:
  caddis erase 'devices/sensor-7/#'
  caddis erase home/wifi/config --from 1h --yes"))]
pub(in crate::cli) struct Args {
    #[command(flatten)]
    range: HistoryRange,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    options: ConnectOptions,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct EraseReply {
    messages: u64,
    retained: u64,
    as_of: Option<String>,
}

impl fmt::Display for EraseReply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let messages = output::count(self.messages, "message");
        let retained = output::count(self.retained, "retained message");
        write!(f, "{messages} and {retained}")
    }
}

pub(super) async fn run(args: Args) -> Result {
    with_requester(&args.options, async |requester| {
        let mut as_of = None;
        if !args.yes {
            let count = async |it: &mut RequestClient| erase(it, &args.range, None, true).await;
            let counted = requester.quietly(count).await?;
            let question = format!("{} has {counted}. Erase for good?", args.range.filter);
            confirm(requester, &question).await?;
            // What is erased must be what was counted, however long the answer took.
            as_of = counted.as_of;
        }
        let erased = erase(requester, &args.range, as_of, false).await?;
        requester.say(&format!("erased {erased}"))
    })
    .await
}

async fn erase(
    requester: &mut RequestClient,
    range: &HistoryRange,
    as_of: Option<String>,
    is_dry_run: bool,
) -> Result<EraseReply> {
    let request = requester.ask("history/erase", |fields| {
        fields
            .put("filter", &range.filter)
            .put("dryRun", is_dry_run);
        put_some(fields, "from", range.from.as_ref());
        put_some(fields, "to", range.to.as_ref());
        put_some(fields, "asOf", as_of.as_ref());
    });
    request.await
}

/// Asks on standard error, and fails unless the answer is yes.
async fn confirm(requester: &mut RequestClient, question: &str) -> Result {
    let _ = write!(
        io::stderr(),
        "{} [y/N] ",
        output::escape(question.as_bytes())
    );
    let reading = || io::stdin().lines().next().transpose().map_err(input_failed);
    let answer = requester.connection.stay_alive_during(reading).await?;
    match answer.map(|it| it.trim().to_lowercase()).as_deref() {
        Some("y" | "yes") => Ok(()),
        Some(_) => Err(Error::Failed("nothing was erased".into())),
        None => Err(Error::Failed(
            "nothing was erased: there was no answer, and no --yes".into(),
        )),
    }
}
