//! `caddis series`: each topic's numbers, summed up in steps of time.

use serde::Deserialize;
use serde_json::Number;

use super::connector::ConnectOptions;
use super::output::{self, TableRow};
use super::request::{put_some, with_requester};
use super::{POSITIONS, Result, parse_filter, parse_position};

#[derive(clap::Args)]
#[command(after_help = format!("{POSITIONS}

Examples:
  caddis series 'sensor/+/temp' --from 1w --points 7
  caddis series sensor/1/air --from 1d --field battery.level --json"))]
pub(in crate::cli) struct Args {
    /// A topic, or a filter with + and #
    #[arg(value_parser = parse_filter)]
    filter: String,
    /// The first position
    #[arg(short, long, value_name = "POS", value_parser = parse_position)]
    from: String,
    /// The position to stop before [default: now]
    #[arg(short, long, value_name = "POS", value_parser = parse_position)]
    to: Option<String>,
    /// Take the number from this member of each JSON payload. a.b goes inside a
    #[arg(long, value_name = "NAME")]
    field: Option<String>,
    /// The most points for each topic [default: 500]
    #[arg(long, value_name = "N")]
    points: Option<u32>,
    #[command(flatten)]
    options: ConnectOptions,
}

#[derive(Deserialize)]
struct SeriesReply {
    series: Vec<TopicSeries>,
    more: bool,
    gap: bool,
}

#[derive(Deserialize)]
struct TopicSeries {
    topic: String,
    points: Vec<PointRow>,
}

#[derive(Deserialize)]
struct PointRow {
    time: String,
    count: Number,
    min: Number,
    max: Number,
    mean: Number,
    last: Number,
}

/// The topic comes last, so that one with a space in it moves no column.
impl TableRow for (&PointRow, &str) {
    const TITLES: &'static [&'static str] =
        &["TIME", "COUNT", "MIN", "MAX", "MEAN", "LAST", "TOPIC"];

    fn cells(&self) -> Vec<String> {
        let (point, topic) = *self;
        let numbers = [
            &point.count,
            &point.min,
            &point.max,
            &point.mean,
            &point.last,
        ];
        let cells = [point.time.clone()]
            .into_iter()
            .chain(numbers.map(Number::to_string));
        cells.chain([topic.to_owned()]).collect()
    }
}

pub(super) async fn run(args: Args) -> Result {
    with_requester(&args.options, async |requester| {
        let request = requester.ask("history/series", |fields| {
            fields.put("filter", &args.filter).put("from", &args.from);
            put_some(fields, "to", args.to.as_ref());
            put_some(fields, "field", args.field.as_ref());
            put_some(fields, "points", args.points);
        });
        let reply: SeriesReply = request.await?;
        let rows =
            (reply.series.iter()).flat_map(|it| it.points.iter().map(|point| (point, &*it.topic)));
        requester.show(&Vec::from_iter(rows))?;
        if reply.series.is_empty() && args.field.is_none() {
            output::warn("no payload there is a number: for JSON, name a member with --field");
        }
        if reply.more {
            output::warn(
                "more topics match than are shown: narrow the filter, or ask for fewer points",
            );
        }
        if reply.gap {
            output::warn("history no longer has all the messages of that time");
        }
        Ok(())
    })
    .await
}
