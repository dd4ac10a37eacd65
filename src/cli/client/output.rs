//! Standard output: tables for people, and users' text made safe for a terminal.

use std::fmt::Write as _;
use std::io::{self, Write};

use super::connection::ClientConnection;
use super::{Error, Result};

/// A cell that is longer than this does not widen its column.
const MAX_COLUMN_WIDTH: usize = 48;

pub(super) fn write(bytes: &[u8]) -> Result {
    let mut out = io::stdout().lock();
    out.write_all(bytes)
        .and_then(|()| out.flush())
        .map_err(|error| match error.kind() {
            io::ErrorKind::BrokenPipe => Error::OutputClosed,
            _ => Error::Failed(format!("cannot write to standard output: {error}")),
        })
}

/// Writes without losing the connection, however slow the reader is.
pub(super) async fn write_while_connected(
    bytes: Vec<u8>,
    connection: &mut ClientConnection,
) -> Result {
    if bytes.is_empty() {
        return Ok(());
    }
    connection.stay_alive_during(move || write(&bytes)).await
}

/// Prints a warning on standard error, if that is still there.
pub(super) fn warn(text: &str) {
    let _ = writeln!(io::stderr(), "warning: {text}");
}

/// A number with its noun, such as "1 message" or "2 messages".
pub(super) fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Prints one line, escaped.
pub(super) fn line(text: &str) -> Result {
    write((escape(text.as_bytes()) + "\n").as_bytes())
}

/// Spells out whatever could move the cursor, change the terminal or reorder a line.
///
/// Characters get JSON's escapes, so compact JSON keeps its meaning. Bytes that are not UTF-8 become `\xNN`.
pub(super) fn escape(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '\n' | '\r' | '\t' => text.extend(character.escape_default()),
                '\0'..='\x1F'
                | '\x7F'..='\u{9F}'
                | '\u{202A}'..='\u{202E}'
                | '\u{2066}'..='\u{2069}' => {
                    let _ = write!(text, "\\u{:04x}", u32::from(character));
                }
                _ => text.push(character),
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

/// The start of a long value, for a list.
pub(super) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(100) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// Something that is shown as a row of a table.
pub(super) trait TableRow {
    const TITLES: &[&str];

    fn cells(&self) -> Vec<String>;
}

/// Prints rows a page at a time, so a long list needs little memory. A later page may widen a column.
#[derive(Default)]
pub(super) struct TablePrinter {
    /// The width of each column. It is empty until the titles have been printed.
    widths: Vec<usize>,
}

impl TablePrinter {
    pub(super) fn print<R: TableRow>(&mut self, rows: &[R]) -> Result {
        write(self.render(rows).as_bytes())
    }

    pub(super) fn render<R: TableRow>(&mut self, rows: &[R]) -> String {
        let titles = self
            .widths
            .is_empty()
            .then(|| R::TITLES.iter().map(|&title| title.to_owned()).collect());
        let escaped = |row: &R| {
            row.cells()
                .iter()
                .map(|cell| escape(cell.as_bytes()))
                .collect()
        };
        let lines: Vec<Vec<String>> = titles.into_iter().chain(rows.iter().map(escaped)).collect();
        self.widths.resize(R::TITLES.len(), 0);
        for cells in &lines {
            for (width, cell) in self.widths.iter_mut().zip(cells) {
                *width = cell.chars().count().clamp(*width, MAX_COLUMN_WIDTH);
            }
        }
        let mut text = String::new();
        for cells in &lines {
            let padded = cells
                .iter()
                .zip(&self.widths)
                .map(|(cell, &width)| format!("{cell:width$}  "));
            text += padded.collect::<String>().trim_end();
            text.push('\n');
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_what_a_terminal_would_obey() {
        let hostile = "a\x1B[2J\u{9B}\u{202E}\r\n温度".as_bytes();
        assert_eq!(escape(hostile), r"a\u001b[2J\u009b\u202e\r\n温度");
        assert_eq!(escape(b"\xFF\xC3 ok"), r"\xff\xc3 ok");
    }

    #[test]
    fn escaped_json_means_the_same() {
        let text = "\x1B\x7F\u{9B}\u{202E}\n\\";
        let json = escape(&serde_json::to_vec(text).unwrap());
        assert!(json.is_ascii());
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
    }

    impl TableRow for (&str, &str) {
        const TITLES: &'static [&'static str] = &["NAME", "NOTE"];

        fn cells(&self) -> Vec<String> {
            vec![self.0.into(), self.1.into()]
        }
    }

    #[test]
    fn a_table_has_its_titles_once_and_its_columns_aligned() {
        let mut table = TablePrinter::default();
        assert_eq!(
            table.render(&[("café-1", "a\nb"), ("b", "")]),
            "NAME    NOTE\ncafé-1  a\\nb\nb\n"
        );
        assert_eq!(table.render(&[("c", "d")]), "c       d\n");
    }
}
