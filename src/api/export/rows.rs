//! An export's messages as lines of CSV or JSON.

use std::borrow::Cow;
use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::api::fields::{excerpt, invalid, unquote};
use crate::api::payload::{check_path, member};
use crate::api::{MessageWriter, Reply};
use crate::log::Message;
use crate::mqtt::position::format_time;
use crate::store::{Error, Result};

pub(super) const MAX_FIELDS: usize = 100;
const MAX_FIELD_LEN: usize = 1024;
/// Every row starts with these.
const COLUMNS: [&str; 3] = ["offset", "time", "topic"];
const IN_MEMORY: &str = "writing to memory does not fail";

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum ExportFormat {
    #[default]
    Csv,
    Jsonl,
}

impl ExportFormat {
    pub fn parse(name: &str) -> Result<Self> {
        clap::ValueEnum::from_str(name, true).map_err(|_| invalid("format", "must be csv or jsonl"))
    }
}

/// What each row has, and in which form.
#[derive(Clone, Debug)]
pub struct RowLayout {
    pub(super) format: ExportFormat,
    /// The members of each payload to show in its place.
    pub(super) fields: Vec<String>,
}

impl RowLayout {
    pub(super) fn new(format: ExportFormat, fields: Vec<String>) -> Result<Self> {
        if fields.len() > MAX_FIELDS {
            return Err(invalid(
                "field",
                format_args!("can be given at most {MAX_FIELDS} times"),
            ));
        }
        for (index, path) in fields.iter().enumerate() {
            let why = (check_path(path).err())
                .or((path.len() > MAX_FIELD_LEN).then_some("is longer than 1024 bytes"))
                .or(fields[..index].contains(path).then_some("is given twice"));
            if let Some(why) = why {
                return Err(invalid("field", format_args!("{:?} {why}", excerpt(path))));
            }
        }
        Ok(Self { format, fields })
    }

    /// What comes before the first row.
    pub(super) fn header(&self) -> Vec<u8> {
        if self.format == ExportFormat::Jsonl {
            return Vec::new();
        }
        let titles = self
            .fields
            .iter()
            .map(|path| cell(&title(path)).into_owned());
        let titles = titles.chain(self.fields.is_empty().then(|| "payload".into()));
        csv_line(COLUMNS.map(String::from).into_iter().chain(titles))
    }

    pub(super) fn error_line(&self, error: Error) -> Vec<u8> {
        match self.format {
            ExportFormat::Jsonl => [&Reply::from(error).encode(None)[..], b"\n"].concat(),
            ExportFormat::Csv => csv_line([format!("error: {}", error.message)]),
        }
    }
}

fn title(path: &str) -> Cow<'_, str> {
    match COLUMNS.contains(&path) {
        true => format!("payload.{path}").into(),
        false => path.into(),
    }
}

fn csv_writer() -> csv::Writer<Vec<u8>> {
    // Spreadsheets also split at a semicolon. Calling it the comment character has it quoted.
    (csv::WriterBuilder::new().comment(Some(b';'))).from_writer(Vec::new())
}

fn csv_line(cells: impl IntoIterator<Item = String>) -> Vec<u8> {
    let mut csv = csv_writer();
    csv.write_record(cells).expect(IN_MEMORY);
    csv.into_inner().expect(IN_MEMORY)
}

/// Gathers the lines of one page.
pub struct RowWriter {
    fields: Vec<String>,
    lines: Lines,
    /// The last time that was written, and its text. Neighbours in the log often share one.
    time: (u64, String),
}

enum Lines {
    Csv(Box<csv::Writer<Vec<u8>>>),
    Json(Vec<u8>, MessageWriter),
}

impl RowWriter {
    /// How many bytes `write` goes through for a message's fields, each of which takes a pass.
    pub fn bytes_to_parse(&self, message: &Message<'_>) -> usize {
        self.fields.len() * message.payload.len()
    }

    pub fn new(layout: &RowLayout) -> Self {
        Self {
            fields: layout.fields.clone(),
            lines: match layout.format {
                ExportFormat::Csv => Lines::Csv(csv_writer().into()),
                ExportFormat::Jsonl => Lines::Json(Vec::new(), MessageWriter::default()),
            },
            time: (0, format_time(0).to_string()),
        }
    }

    /// The lines as of the last `flush`, and perhaps some since.
    pub fn bytes(&self) -> &[u8] {
        match &self.lines {
            Lines::Csv(csv) => csv.get_ref(),
            Lines::Json(json, _) => json,
        }
    }

    pub fn flush(&mut self) {
        if let Lines::Csv(csv) = &mut self.lines {
            csv.flush().expect(IN_MEMORY);
        }
    }

    /// `wall` is the Unix time that the message shows.
    pub fn write(&mut self, message: &Message<'_>, wall: u64) {
        if self.time.0 != wall {
            self.time = (wall, format_time(wall).to_string());
        }
        let (time, fields) = (&self.time.1, &self.fields);
        match &mut self.lines {
            Lines::Csv(csv) => write_csv(csv, message, time, fields).expect(IN_MEMORY),
            Lines::Json(json, writer) if fields.is_empty() => {
                json.extend_from_slice(writer.write(message, wall));
                json.push(b'\n');
            }
            Lines::Json(json, _) => write_json(json, message, time, fields).expect(IN_MEMORY),
        }
    }
}

fn write_csv(
    csv: &mut csv::Writer<Vec<u8>>,
    message: &Message<'_>,
    time: &str,
    fields: &[String],
) -> csv::Result<()> {
    csv.write_field(itoa::Buffer::new().format(message.offset))?;
    csv.write_field(time)?;
    csv.write_field(&*cell(message.topic))?;
    match fields.is_empty().then(|| str::from_utf8(message.payload)) {
        None => {}
        Some(Ok(text)) => csv.write_field(&*cell(text))?,
        Some(Err(_)) => csv.write_field(format!(
            "base64:{}",
            BASE64_STANDARD.encode(message.payload)
        ))?,
    }
    for path in fields {
        let json = member(message.payload, path).map(RawValue::get);
        let json = json.filter(|&it| it != "null").unwrap_or_default();
        csv.write_field(&*cell(&unquote(json).unwrap_or(json.into())))?;
    }
    csv.write_record(None::<&[u8]>)
}

fn write_json(
    out: &mut Vec<u8>,
    message: &Message<'_>,
    time: &str,
    fields: &[String],
) -> std::io::Result<()> {
    write!(
        out,
        r#"{{"offset":{},"time":"{time}","topic":"#,
        message.offset
    )?;
    serde_json::to_writer(&mut *out, message.topic)?;
    for path in fields {
        out.push(b',');
        serde_json::to_writer(&mut *out, &title(path))?;
        out.push(b':');
        let json = member(message.payload, path).map_or("null", RawValue::get);
        // In JSON a line break is only ever white space.
        out.extend(json.bytes().filter(|it| !matches!(it, b'\n' | b'\r')));
    }
    out.write_all(b"}\n")
}

/// Puts an apostrophe before text that a spreadsheet would run as a formula. A number is left alone.
///
/// Spreadsheets that split at semicolons or tabs see no quotes there, so each piece counts as a cell.
fn cell(text: &str) -> Cow<'_, str> {
    const SEPARATORS: [char; 4] = [';', '\t', '\r', '\n'];
    // This is one pass that the compiler can vectorise, and nearly all text is one piece.
    let is_split = (text.bytes()).fold(false, |found, it| found | (it == b';') | (it < b' '));
    if !is_split && !is_formula(text) {
        return text.into();
    }
    let mut safe = String::with_capacity(text.len() + 1);
    for piece in text.split_inclusive(SEPARATORS) {
        safe.extend(is_formula(piece.trim_end_matches(SEPARATORS)).then_some('\''));
        safe.push_str(piece);
    }
    safe.into()
}

fn is_formula(text: &str) -> bool {
    let shown =
        text.trim_start_matches(|it: char| it.is_whitespace() || it.is_control() || it == '"');
    let is_number = || (text.trim_ascii().parse()).is_ok_and(f64::is_finite);
    shown.starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']) && !is_number()
}
