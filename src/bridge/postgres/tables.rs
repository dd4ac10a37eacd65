//! The two tables, and the transaction that adds rows to one and moves the position in the other.

use std::error::Error;
use std::iter::successors;
use std::pin::pin;
use std::time::{Duration, UNIX_EPOCH};

use tokio_postgres::binary_copy::BinaryCopyInWriter;
use tokio_postgres::error::{DbError, SqlState};
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Row, Statement};

use super::jsonb;
use crate::bridge::Parcel;
use crate::mqtt::bridge::{Bookmark, BridgePosition, Fingerprint};

const COLUMNS: [(&str, Type); 6] = [
    ("source", Type::TEXT),
    ("message_offset", Type::INT8),
    ("time", Type::TIMESTAMPTZ),
    ("topic", Type::TEXT),
    ("payload", Type::BYTEA),
    ("json", Type::JSONB),
];
const POSITION_COLUMNS: &str = "source text, bridge text, epoch bigint NOT NULL, index bigint NOT NULL, fingerprint bigint NOT NULL, PRIMARY KEY (source, bridge)";

#[derive(Debug, thiserror::Error)]
pub enum TableError {
    #[error("{}", describe(.0))]
    Database(#[from] tokio_postgres::Error),
    #[error("the column {0} is {1}, and has to be {2}")]
    ColumnType(&'static str, Type, Type),
    #[error("the position in caddis_positions has been moved by another connection")]
    Overtaken,
    #[error("no answer within {0:?}")]
    Timeout(Duration),
}

/// The library's own text is only a category. The server's details may hold a whole row.
fn describe(error: &tokio_postgres::Error) -> String {
    if let Some(error) = error.as_db_error() {
        return format!("{} (SQLSTATE {})", error.message(), error.code().code());
    }
    let causes = successors(Some(error as &dyn Error), |&error| error.source());
    Vec::from_iter(causes.map(ToString::to_string)).join(": ")
}

impl TableError {
    /// Whether a row is to blame. A missing partition or a column that Caddis never fills would fail
    /// every row, and has to be mended in the database.
    pub fn is_of_data(&self) -> bool {
        let is_of_data = |error: &DbError| match error.code() {
            &SqlState::NOT_NULL_VIOLATION => error.column() == Some("json"),
            &SqlState::RAISE_EXCEPTION | &SqlState::PROGRAM_LIMIT_EXCEEDED => true,
            code if code.code().starts_with("23") => error.constraint().is_some(),
            code => code.code().starts_with("22"),
        };
        matches!(self, Self::Database(error) if error.as_db_error().is_some_and(is_of_data))
    }
}

/// One connection's view of the tables.
pub struct Tables {
    client: Client,
    source: String,
    bridge: String,
    begin: String,
    copy: Statement,
    advance: Statement,
    /// What this connection last read or wrote.
    pub bookmark: Option<Bookmark>,
}

fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Asking first spares a user who may not create tables an error.
async fn create_if_missing(client: &Client, table: &str, columns: &str) -> Result<(), TableError> {
    if client
        .query_one_scalar("SELECT to_regclass($1::text) IS NULL", &[&table])
        .await?
    {
        client
            .batch_execute(&format!("CREATE TABLE IF NOT EXISTS {table} ({columns})"))
            .await?;
    }
    Ok(())
}

/// The server would take the bytes of another type for bad data, or for other values.
async fn check_columns(client: &Client, table: &str, names: &str) -> Result<(), TableError> {
    let select = client
        .prepare(&format!("SELECT {names} FROM {table}"))
        .await?;
    for (column, (name, wanted)) in select.columns().iter().zip(COLUMNS) {
        let found = column.type_();
        if *found != wanted && (found, &wanted) != (&Type::VARCHAR, &Type::TEXT) {
            return Err(TableError::ColumnType(name, found.clone(), wanted));
        }
    }
    Ok(())
}

fn read_bookmark(row: &Row) -> Result<Bookmark, TableError> {
    let number = |column: usize| row.try_get(column).map(i64::cast_unsigned);
    let (epoch, index) = (number(0)?, number(1)?);
    Ok(Bookmark {
        position: BridgePosition { epoch, index },
        fingerprint: Fingerprint(number(2)?),
    })
}

impl Tables {
    /// `table` may start with a schema and a dot. A transaction whose client is silent for `patience` is
    /// ended by the server, so that a half-open link does not keep the position locked.
    pub async fn open(
        client: Client,
        table: &str,
        source: String,
        bridge: String,
        patience: Duration,
    ) -> Result<Self, TableError> {
        let (schema, table) = match table.split_once('.') {
            Some((schema, table)) => (quote(schema) + ".", table),
            None => (String::new(), table),
        };
        let (table, positions) = (schema.clone() + &quote(table), schema + "caddis_positions");
        let names = COLUMNS.map(|(name, _)| quote(name)).join(", ");
        let columns = COLUMNS
            .map(|(name, kind)| format!("{} {kind}", quote(name)))
            .join(", ");
        create_if_missing(&client, &table, &columns).await?;
        create_if_missing(&client, &positions, POSITION_COLUMNS).await?;
        check_columns(&client, &table, &names).await?;

        let select = format!(
            "SELECT epoch, index, fingerprint FROM {positions} WHERE source = $1 AND bridge = $2"
        );
        let row = client.query_opt(&select, &[&source, &bridge]).await?;
        let bookmark = row.as_ref().map(read_bookmark).transpose()?;
        let copy = format!("COPY {table} ({names}) FROM STDIN (FORMAT binary)");
        let advance = format!(
            "INSERT INTO {positions} AS stored VALUES ($1, $2, $3, $4, $5) ON CONFLICT (source, bridge) \
             DO UPDATE SET epoch = $3, index = $4, fingerprint = $5 WHERE stored.epoch = $6 AND stored.index = $7"
        );
        // A commit has to be on the server's disk before the broker lets its messages go.
        let begin = format!(
            "BEGIN; SET LOCAL idle_in_transaction_session_timeout = {}; \
             SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'",
            patience.as_millis().min(i32::MAX as u128)
        );
        Ok(Self {
            copy: client.prepare(&copy).await?,
            advance: client.prepare(&advance).await?,
            client,
            source,
            bridge,
            begin,
            bookmark,
        })
    }

    /// Commits the messages with the last one's position, or else nothing.
    ///
    /// The position moves only from where this connection knows it. So if an earlier connection's
    /// commit arrives late, or another node sends too, only one of them adds the rows.
    pub async fn insert(&mut self, parcels: &[Parcel]) -> Result<(), TableError> {
        let bookmark = parcels.last().and_then(Parcel::last_bookmark);
        self.client.batch_execute(&self.begin).await?;
        self.copy_rows(parcels).await?;
        let parts = |it: Bookmark| {
            [it.position.epoch, it.position.index, it.fingerprint.0]
                .map(|it| Some(it.cast_signed()))
        };
        let [new, old] = [bookmark, self.bookmark].map(|it| it.map_or([None; 3], parts));
        let values = [
            &self.source as _,
            &self.bridge as _,
            &new[0] as _,
            &new[1] as _,
            &new[2] as _,
            &old[0] as _,
            &old[1] as _,
        ];
        if self.client.execute(&self.advance, &values).await? != 1 {
            return Err(TableError::Overtaken);
        }
        self.client.batch_execute("COMMIT").await?;
        self.bookmark = bookmark;
        Ok(())
    }

    async fn copy_rows(&self, parcels: &[Parcel]) -> Result<(), TableError> {
        // Binary COPY names no types, so `jsonb` can be given as the bytes that it is made of.
        let types = COLUMNS.map(|(_, it)| if it == Type::JSONB { Type::BYTEA } else { it });
        let mut writer = pin!(BinaryCopyInWriter::new(
            self.client.copy_in(&self.copy).await?,
            &types
        ));
        let mut buffer = Vec::new();
        for parcel in parcels {
            for message in parcel.iter() {
                let offset = message.offset.map(u64::cast_signed);
                let time = UNIX_EPOCH + Duration::from_millis(message.first_published());
                let json = jsonb::encode(message.payload, &mut buffer);
                (writer.as_mut())
                    .write(&[
                        &self.source,
                        &offset,
                        &time,
                        &message.topic,
                        &message.payload,
                        &json,
                    ])
                    .await?;
            }
        }
        writer.finish().await?;
        Ok(())
    }

    /// Ends a transaction that has failed.
    pub async fn roll_back(&self) -> Result<(), TableError> {
        Ok(self.client.batch_execute("ROLLBACK").await?)
    }

    pub async fn ping(&self) -> Result<(), TableError> {
        Ok(self.client.check_connection().await?)
    }
}
