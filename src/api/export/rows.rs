//! An export's messages as lines of CSV or JSON.

use std::borrow::Cow;
use std::io::Write;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::api::Reply;
use crate::api::fields::unquote;
use crate::api::payload::member;
use crate::log::Offset;
use crate::store::Error;

/// Every row starts with these.
const COLUMNS: [&str; 3] = ["offset", "time", "topic"];
const IN_MEMORY: &str = "writing to memory does not fail";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum ExportFormat {
    #[default]
    Csv,
    Jsonl,
}

/// A message of `history/read`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ExportRow<'a> {
    pub offset: Offset,
    pub time: &'a str,
    #[serde(borrow)]
    topic: Cow<'a, str>,
    #[serde(borrow, default)]
    payload: Cow<'a, str>,
    payload_base64: Option<&'a str>,
}

impl<'a> ExportRow<'a> {
    pub fn parse(raw: &'a RawValue) -> serde_json::Result<Self> {
        serde_json::from_str(raw.get())
    }
}

pub(super) struct RowWriter {
    format: ExportFormat,
    /// Each field's path and title.
    fields: Vec<(String, String)>,
}

/// The lines of one page.
pub(super) struct Chunk<'w> {
    fields: &'w [(String, String)],
    lines: Lines,
}

enum Lines {
    Csv(Box<csv::Writer<Vec<u8>>>),
    Json(Vec<u8>),
}

impl RowWriter {
    pub fn new(format: ExportFormat, paths: Vec<String>) -> Self {
        let with_title = |path: String| match COLUMNS.contains(&&*path) {
            true => (path.clone(), format!("payload.{path}")),
            false => (path.clone(), path),
        };
        let fields = paths.into_iter().map(with_title).collect();
        Self { format, fields }
    }

    pub fn start_chunk(&self, is_first: bool, capacity: usize) -> Chunk<'_> {
        let (fields, buffer) = (&self.fields, Vec::with_capacity(capacity));
        if self.format == ExportFormat::Jsonl {
            let lines = Lines::Json(buffer);
            return Chunk { fields, lines };
        }
        // Spreadsheets also split at a semicolon. Calling it the comment character has it quoted.
        let mut csv = (csv::WriterBuilder::new().comment(Some(b';'))).from_writer(buffer);
        if is_first {
            let titles = fields.iter().map(|(_, title)| title.as_str());
            let titles = titles.chain(fields.is_empty().then_some("payload"));
            let cells = COLUMNS.into_iter().chain(titles).map(cell);
            csv.write_record(cells.map(Cow::into_owned))
                .expect(IN_MEMORY);
        }
        let lines = Lines::Csv(csv.into());
        Chunk { fields, lines }
    }

    pub fn error_line(&self, error: Error) -> Vec<u8> {
        match self.format {
            ExportFormat::Jsonl => [&Reply::from(error).encode(None)[..], b"\n"].concat(),
            ExportFormat::Csv => {
                let mut csv = csv::Writer::from_writer(Vec::new());
                (csv.write_record([format!("error: {}", error.message)])).expect(IN_MEMORY);
                csv.into_inner().expect(IN_MEMORY)
            }
        }
    }
}

impl Chunk<'_> {
    /// About how many bytes it has.
    pub fn len(&self) -> usize {
        match &self.lines {
            Lines::Csv(csv) => csv.get_ref().len(),
            Lines::Json(json) => json.len(),
        }
    }

    /// `raw` is the JSON that `row` was read from.
    pub fn write(&mut self, row: &ExportRow<'_>, raw: &RawValue) {
        match &mut self.lines {
            Lines::Csv(csv) => write_csv(csv, row, self.fields).expect(IN_MEMORY),
            Lines::Json(json) if self.fields.is_empty() => {
                json.extend_from_slice(raw.get().as_bytes());
                json.push(b'\n');
            }
            Lines::Json(json) => write_json(json, row, self.fields).expect(IN_MEMORY),
        }
    }

    pub fn finish(self) -> Vec<u8> {
        match self.lines {
            Lines::Csv(csv) => csv.into_inner().expect(IN_MEMORY),
            Lines::Json(json) => json,
        }
    }
}

fn write_csv(
    csv: &mut csv::Writer<Vec<u8>>,
    row: &ExportRow<'_>,
    fields: &[(String, String)],
) -> csv::Result<()> {
    csv.write_field(itoa::Buffer::new().format(row.offset))?;
    csv.write_field(row.time)?;
    csv.write_field(&*cell(&row.topic))?;
    match row.payload_base64 {
        _ if !fields.is_empty() => {}
        Some(encoded) => csv.write_field(format!("base64:{encoded}"))?,
        None => csv.write_field(&*cell(&row.payload))?,
    }
    for (path, _) in fields {
        let json = member(row.payload.as_bytes(), path).map(RawValue::get);
        let json = json.filter(|&it| it != "null").unwrap_or_default();
        csv.write_field(&*cell(&unquote(json).unwrap_or(json.into())))?;
    }
    csv.write_record(None::<&[u8]>)
}

fn write_json(
    out: &mut Vec<u8>,
    row: &ExportRow<'_>,
    fields: &[(String, String)],
) -> std::io::Result<()> {
    write!(
        out,
        r#"{{"offset":{},"time":"{}","topic":"#,
        row.offset, row.time
    )?;
    serde_json::to_writer(&mut *out, &row.topic)?;
    for (path, title) in fields {
        out.push(b',');
        serde_json::to_writer(&mut *out, title)?;
        out.push(b':');
        let json = member(row.payload.as_bytes(), path).map_or("null", RawValue::get);
        // In JSON a line break is only ever white space.
        out.extend(json.bytes().filter(|it| !matches!(it, b'\n' | b'\r')));
    }
    out.write_all(b"}\n")
}

/// Puts an apostrophe before text that a spreadsheet would run as a formula. A number is left alone.
fn cell(text: &str) -> Cow<'_, str> {
    let shown = text.trim_start_matches(|it: char| it.is_whitespace() || it.is_control());
    let is_number = || (text.trim_ascii().parse()).is_ok_and(f64::is_finite);
    match shown.starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']) && !is_number() {
        true => format!("'{text}").into(),
        false => text.into(),
    }
}
