//! `caddis history`: exports messages as CSV or JSON lines.

use std::io::{self, IsTerminal};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::connector::ConnectOptions;
use super::request::with_requester;
use super::{Error, POSITIONS, Result, output, parse_filter, parse_position};
use crate::api::{Export, ExportFormat, ExportOptions};

#[derive(clap::Args)]
pub(super) struct HistoryRange {
    /// A topic, or a filter with + and #
    #[arg(value_parser = parse_filter)]
    pub filter: String,
    /// The first position [default: earliest]
    #[arg(short, long, value_name = "POS", value_parser = parse_position)]
    pub from: Option<String>,
    /// The position to stop before [default: now]
    #[arg(short, long, value_name = "POS", value_parser = parse_position)]
    pub to: Option<String>,
}

#[derive(clap::Args)]
#[command(after_help = format!("{POSITIONS}

Examples:
  caddis history 'sensor/#' --from 1d > sensors.csv
  caddis history 'sensor/+/air' --from 2026-12-24 --to 2026-12-25 --field temp --field battery.level
  caddis history 'orders/#' --format jsonl | jq .payload"))]
pub(in crate::cli) struct Args {
    #[command(flatten)]
    range: HistoryRange,
    /// [default: csv, or jsonl with --json]
    #[arg(long, conflicts_with = "json")]
    format: Option<ExportFormat>,
    /// Show this member of each JSON payload in its place. a.b goes inside a. It may be repeated
    #[arg(long = "field", value_name = "NAME")]
    fields: Vec<String>,
    #[command(flatten)]
    options: ConnectOptions,
}

pub(super) async fn run(args: Args) -> Result {
    let format = (args.format).or(args.options.json.then_some(ExportFormat::Jsonl));
    let export = Export::new(ExportOptions {
        filter: args.range.filter,
        from: args.range.from,
        to: args.range.to,
        format: format.unwrap_or_default(),
        fields: args.fields,
    });
    let mut export = export.map_err(|error| Error::Usage(error.message.to_string()))?;
    let is_terminal = io::stdout().is_terminal();
    with_requester(&args.options, async |requester| {
        // Rows on a terminal are their own sign of progress, and a bar would be drawn among them.
        let bar = if is_terminal {
            ProgressBar::hidden()
        } else {
            progress_bar()
        };
        while let Some(request) = export.next_request() {
            let reply = requester.exchange(Export::OP, &request).await?;
            let chunk = (export.take_reply(&reply))
                .map_err(|error| Error::Failed(error.message.to_string()))?;
            let chunk = if is_terminal {
                escape_lines(&chunk)
            } else {
                chunk
            };
            output::write_while_connected(chunk, &mut requester.connection).await?;
            if let Some((done, all)) = export.progress() {
                bar.set_length(all);
                bar.set_position(done);
            }
        }
        Ok(())
    })
    .await
}

/// It is drawn on standard error, if that is a terminal, until it is dropped.
fn progress_bar() -> ProgressBar {
    let style = ProgressStyle::with_template("exporting {wide_bar} {percent}% {eta}");
    ProgressBar::no_length()
        .with_style(style.expect("the template is valid"))
        .with_finish(ProgressFinish::AndClear)
}

fn escape_lines(chunk: &[u8]) -> Vec<u8> {
    let lines = chunk.split(|&byte| byte == b'\n').map(output::escape);
    Vec::from_iter(lines).join("\n").into_bytes()
}
