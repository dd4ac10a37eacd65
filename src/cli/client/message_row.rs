//! A topic's message as a row of a table.

use serde::Deserialize;

use super::output::{TableRow, excerpt};
use super::request::ListItem;

/// A message of `history/state` or `retained/list`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct MessageRow {
    topic: String,
    time: Option<String>,
    payload: Option<String>,
    payload_base64: Option<String>,
}

impl TableRow for MessageRow {
    const TITLES: &[&str] = &["TOPIC", "TIME", "PAYLOAD"];

    fn cells(&self) -> Vec<String> {
        let payload = match &self.payload_base64 {
            Some(encoded) => format!("base64:{}", excerpt(encoded)),
            None => excerpt(self.payload.as_deref().unwrap_or_default()),
        };
        let time = self.time.as_deref().unwrap_or("-");
        vec![self.topic.clone(), time.to_owned(), payload]
    }
}

impl ListItem for MessageRow {
    fn position(&self) -> String {
        self.topic.clone()
    }
}
