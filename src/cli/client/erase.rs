//! `caddis erase`: removes messages for good, once a person has seen how many.

use std::io::{self, Write};
use std::time::Instant;

use serde::Deserialize;

use super::connector::ConnectOptions;
use super::history::HistoryRange;
use super::request::{RequestClient, put_some, with_requester};
use super::{Error, POSITIONS, Result, input_failed, output};
use crate::mqtt::position::Position;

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
struct EraseReply {
    messages: u64,
    retained: u64,
}

pub(super) async fn run(args: Args) -> Result {
    with_requester(&args.options, async |requester| {
        let (filter, mut range) = (&args.range.filter, [args.range.from, args.range.to]);
        if !args.yes {
            // What is erased must be what was counted, however long the answer takes.
            for (position, is_end) in range.iter_mut().zip([false, true]) {
                if let Some(position) = position
                    && let Ok(Position::Last(_)) = position.parse()
                {
                    // A count of more than history has lies at 1, from where erasure would also take what is only owed.
                    let offset = requester.locate(filter, position).await?;
                    if offset > 1 || is_end {
                        *position = offset.to_string();
                    }
                }
            }
            let asked_at = Instant::now();
            let counts =
                (requester.quietly(async |it| erase(it, filter, &range, true).await)).await?;
            let counted_at = Instant::now();
            confirm(
                requester,
                &format!("{filter} has {counts}. Erase for good?"),
            )
            .await?;
            let waited = asked_at.elapsed().as_millis() as u64;
            for position in range.iter_mut().flatten() {
                if let Ok(Position::Ago(ms)) = position.parse() {
                    *position = format!("{}s", ms.saturating_add(waited).div_ceil(1000));
                }
            }
            // The age is cut short, so that it leaves out nothing that was counted.
            let seconds = counted_at.elapsed().as_secs();
            if seconds > 1 && range[1].as_deref().is_none_or(|it| it == "latest") {
                range[1] = Some(format!("{}s", seconds - 1));
            }
        }
        let counts = erase(requester, filter, &range, false).await?;
        requester.say(&format!("erased {counts}"))
    })
    .await
}

/// Returns the counts in words.
async fn erase(
    requester: &mut RequestClient,
    filter: &str,
    [from, to]: &[Option<String>; 2],
    is_dry_run: bool,
) -> Result<String> {
    let request = requester.ask("history/erase", |fields| {
        fields.put("filter", filter).put("dryRun", is_dry_run);
        put_some(fields, "from", from.as_ref());
        put_some(fields, "to", to.as_ref());
    });
    let EraseReply { messages, retained } = request.await?;
    let (messages, retained) = (
        output::count(messages, "message"),
        output::count(retained, "retained message"),
    );
    Ok(format!("{messages} and {retained}"))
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
