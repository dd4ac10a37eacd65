//! Writes TOML with comments, a line at a time.

use std::fmt::Display;
use std::path::Path;

#[derive(Default)]
pub struct Document {
    lines: Vec<String>,
}

impl Document {
    pub fn comment(&mut self, text: impl Display) {
        self.lines.push(format!("# {text}"));
    }

    pub fn gap(&mut self) {
        self.lines.push(String::new());
    }

    pub fn table(&mut self, header: &str) {
        self.gap();
        self.lines.push(header.to_owned());
    }

    /// Writes a key. `value` is TOML already: a number, a boolean, or the result of [`string`].
    pub fn set(&mut self, key: &str, value: impl Display) {
        self.lines.push(format!("{key} = {value}"));
    }

    /// Writes a list with an item on each line, or nothing if it is empty.
    pub fn list(&mut self, key: &str, items: impl Iterator<Item = String>) {
        let lines = String::from_iter(items.map(|item| format!("    {item},\n")));
        if !lines.is_empty() {
            self.set(key, format_args!("[\n{lines}]"));
        }
    }

    /// Writes a table of the keys that have values, or nothing if none has.
    pub fn table_if_any(&mut self, header: &str, keys: &[(&str, Option<impl Display>)]) {
        if keys.iter().any(|(_, value)| value.is_some()) {
            self.table(header);
        }
        for (key, value) in keys {
            value.iter().for_each(|value| self.set(key, value));
        }
    }

    pub fn finish(self) -> String {
        self.lines.join("\n") + "\n"
    }
}

/// Quotes text for TOML, whose basic strings are JSON's except that they forbid DEL.
pub fn string(text: &str) -> String {
    let json = serde_json::Value::from(text).to_string();
    json.replace('\x7f', "\\u007f")
}

pub fn path(path: &Path) -> String {
    string(&path.to_string_lossy())
}
