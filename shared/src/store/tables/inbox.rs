//! Reads the `inbox` table. Most rows are plain, and one narrow query returns them. Only the others
//! are loaded with all columns.

use crate::model::inbox::{self, InboxEntry, InboxRow};
use crate::model::{Invalid, Timestamp};
use crate::store::engine::{Dialect, Session, define_row, impl_column, values};
use crate::store::types::{Error, Result};

/// With the payload, the only columns that are set in a plain row.
const PLAIN_COLUMNS: [&str; 3] = ["handler", "queue", "priority"];
/// Exceeds the length of a valid name.
const MAX_PLAIN_COLUMN_BYTES: usize = 255;

// Decodes a row of the query in `load_entries`.
impl_column!(reader: InboxEntry => {
    let to_invalid = |error: Error| Invalid(error.to_string());
    InboxEntry::from_row(&InboxRow {
        id: reader.read()?,
        created_at: reader.read()?,
        payload_size: reader.read().unwrap_or_default(),
        payload: reader.read().map_err(to_invalid),
        get_column: |offset| reader.peek_column(offset).map_err(to_invalid),
    })
});

define_row! {
    /// A row of the query in `read_head_rows`.
    struct NarrowRow<'r> {
        id: i64,
        created_at: Timestamp,
        payload_size: Option<i64>,
        key_size: Option<i64>,
        /// NULL unless the row is plain.
        version: Option<&'r str>,
        payload: Option<&'r [u8]>,
        plain_columns: [Option<&'r [u8]>; PLAIN_COLUMNS.len()],
    }
}

pub(crate) struct HeadQuery {
    pub(crate) after_id: i64,
    pub(crate) limit: usize,
    /// A row with a larger payload is not plain.
    pub(crate) max_payload_bytes: i64,
    /// Locks the rows, and skips those that another transaction has locked. Otherwise reads their versions.
    pub(crate) should_lock: bool,
}

pub(crate) struct HeadRow {
    pub(crate) id: i64,
    pub(crate) byte_count: i64,
    /// The entry and the version, if the row is plain and valid.
    pub(crate) plain: Option<(InboxEntry, String)>,
}

/// Builds an expression that is `value` for a row that has only plain columns, and otherwise NULL.
pub(crate) fn build_plain_expression(value: &str) -> String {
    let other_columns = inbox::list_columns().filter(|column| !PLAIN_COLUMNS.contains(column));
    let conditions = Vec::from_iter(other_columns.map(|column| format!("{column} IS NULL")));
    format!("CASE WHEN {} THEN {value} END", conditions.join(" AND "))
}

/// Selects one byte more than `max_bytes`, to detect an oversized value. `coalesce` is for SQLite,
/// where the substring of an empty blob is NULL.
fn build_bounded_column(column: &str, max_bytes: usize) -> String {
    format!("coalesce(substr({{bytes {column}}}, 1, {}), {{bytes {column}}})", max_bytes + 1)
}

fn build_head_query(dialect: &Dialect, query: &HeadQuery) -> String {
    let HeadQuery { limit, max_payload_bytes, should_lock, .. } = *query;
    let (version, lock) = match should_lock {
        true => ("''", "FOR UPDATE SKIP LOCKED"),
        false => (dialect.inbox_row_version, ""),
    };
    let is_small = format!("coalesce(octet_length(payload), 0) <= {max_payload_bytes}");
    let version = build_plain_expression(version);
    let columns = PLAIN_COLUMNS.map(|column| build_bounded_column(column, MAX_PLAIN_COLUMN_BYTES));
    format!(
        "SELECT id, CAST(created_at AS bigint), CAST(octet_length(payload) AS bigint),
                CAST(octet_length(idempotency_key) AS bigint), CASE WHEN {is_small} THEN {version} END,
                CASE WHEN {is_small} THEN {{bytes payload}} END, {}
         FROM @inbox {{by inbox_order}} WHERE held_for = '' AND id > ? ORDER BY id LIMIT {limit} {lock}",
        columns.join(", ")
    )
}

/// Returns the oldest admissible rows, in order.
pub(crate) async fn read_head_rows(
    session: &mut Session,
    query: &HeadQuery,
) -> Result<Vec<HeadRow>> {
    let sql = build_head_query(session.get_dialect(), query);
    let rows = session.fetch_rows(&sql, &values![query.after_id]).await?;
    let plain_indexes = Vec::from_iter(
        inbox::list_columns().map(|column| PLAIN_COLUMNS.iter().position(|name| *name == column)),
    );
    let parse_row = |row: NarrowRow| {
        let NarrowRow { id, created_at, payload_size, payload, plain_columns, .. } = row;
        let is_truncated =
            plain_columns.iter().flatten().any(|bytes| bytes.len() > MAX_PLAIN_COLUMN_BYTES);
        let plain = row.version.filter(|_| !is_truncated).and_then(|version| {
            let get_column =
                |index: usize| Ok(plain_indexes[index].and_then(|index| plain_columns[index]));
            let row = InboxRow { id, created_at, payload_size, payload: Ok(payload), get_column };
            let entry = InboxEntry::from_row(&row);
            entry.error.is_none().then(|| (entry, version.to_owned()))
        });
        HeadRow { id, byte_count: payload_size.unwrap_or(0) + row.key_size.unwrap_or(0), plain }
    };
    rows.iter().map(|row| row.decode().map(parse_row)).collect()
}

/// Returns the rows `ids`, in order.
pub(crate) async fn load_entries(session: &mut Session, ids: &[i64]) -> Result<Vec<InboxEntry>> {
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    let columns = Vec::from_iter(
        inbox::list_columns().map(|name| build_bounded_column(name, inbox::get_max_bytes(name))),
    );
    let sql = format!(
        "SELECT id, CAST(created_at AS bigint), CAST(octet_length(payload) AS bigint),
                CASE WHEN octet_length(payload) <= ? THEN {{bytes payload}} END, {}
         FROM @inbox WHERE id IN ? ORDER BY id",
        columns.join(", ")
    );
    session.fetch_all(&sql, &values![inbox::MAX_PAYLOAD_BYTES, ids]).await
}
