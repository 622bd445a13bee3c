//! Typed queries, and bulk statements that are split to fit a server's packet size.

use super::{
    dialect::Conflict,
    id_condition::build_locking_condition,
    row::FromRow,
    session::{BoxFuture, Session},
    value::Value,
};
use crate::store::types::Result;

/// As text, this many ids fit the smallest supported packet.
const MAX_IDS_PER_STATEMENT: usize = 100_000;
/// The maximum statement size, below the smallest supported `max_allowed_packet` of MySQL.
const MAX_STATEMENT_BYTES: usize = 4 << 20;
/// An `INSERT` has one of these row counts or 1, so that few statements need to stay prepared.
const INSERT_ROW_COUNTS: [usize; 5] = [512, 64, 8, 4, 2];

impl Session {
    pub(crate) async fn fetch_all<T: for<'r> FromRow<'r>>(
        &mut self,
        sql: &str,
        values: &[Value<'_>],
    ) -> Result<Vec<T>> {
        let rows = self.fetch_rows(&T::expand_columns(sql), values).await?;
        rows.iter().map(|row| row.decode()).collect()
    }

    pub(crate) async fn fetch_optional<T: for<'r> FromRow<'r>>(
        &mut self,
        sql: &str,
        values: &[Value<'_>],
    ) -> Result<Option<T>> {
        let rows = self.fetch_rows(&T::expand_columns(sql), values).await?;
        rows.first().map(|row| row.decode()).transpose()
    }

    pub(crate) async fn fetch_one<T: for<'r> FromRow<'r>>(
        &mut self,
        sql: &str,
        values: &[Value<'_>],
    ) -> Result<T> {
        self.fetch_optional(sql, values).await?.ok_or(sqlx::Error::RowNotFound.into())
    }

    pub(crate) async fn execute(&mut self, sql: &str, values: &[Value<'_>]) -> Result<()> {
        self.fetch_rows(sql, values).await.map(drop)
    }

    /// Runs `sql`, whose last parameter is a list, for each chunk of `texts` that fits a statement.
    pub(crate) async fn fetch_in_chunks<T: for<'r> FromRow<'r>>(
        &mut self,
        sql: &str,
        values: &[Value<'_>],
        mut texts: &[&str],
    ) -> Result<Vec<T>> {
        let mut rows = Vec::new();
        while !texts.is_empty() {
            // On MySQL, JSON escaping expands a byte to at most 6, and hexadecimal doubles that.
            let mut byte_count = 0;
            let fitting_texts = texts.iter().take_while(|text| {
                byte_count += 12 * text.len() + 8;
                byte_count <= MAX_STATEMENT_BYTES
            });
            let (chunk, remainder) = texts.split_at(fitting_texts.count().max(1));
            rows.extend(
                self.fetch_all::<T>(sql, &[values, &[Value::Texts(chunk)]].concat()).await?,
            );
            texts = remainder;
        }
        Ok(rows)
    }

    /// Deletes the rows of `table` whose `column`, the first of its primary key, is in `ids`.
    pub(crate) async fn delete_rows(
        &mut self,
        table: &str,
        column: &str,
        ids: &[i64],
    ) -> Result<()> {
        for ids in ids.chunks(MAX_IDS_PER_STATEMENT) {
            let (condition, values) =
                build_locking_condition(self, table, &[], column, ids).await?;
            self.execute(&format!("DELETE FROM {table} WHERE {condition}"), &values).await?;
        }
        Ok(())
    }

    /// Inserts new `rows` by the database's fastest method. `table` lists its columns.
    pub(crate) fn append_rows<'a, const N: usize>(
        &'a mut self,
        table: &'a str,
        rows: &'a [[Value<'_>; N]],
    ) -> BoxFuture<'a, Result<()>> {
        if self.get_capabilities().min_bulk_rows.is_none_or(|min_rows| rows.len() < min_rows) {
            return self.insert_rows(table, rows, Conflict::Fail);
        }
        let allows_copy = self.allows_copy;
        Box::pin(self.call_driver(move |connection, names| {
            connection.append_rows(names, table, N, rows.as_flattened(), allows_copy)
        }))
    }

    /// Inserts `rows` with `VALUES`. `table` lists its columns.
    pub(crate) fn insert_rows<'a, const N: usize>(
        &'a mut self,
        table: &'a str,
        rows: &'a [[Value<'_>; N]],
        conflict: Conflict,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(self.insert_values(table, N, rows.as_flattened(), conflict))
    }

    async fn insert_values(
        &mut self,
        table: &str,
        column_count: usize,
        mut values: &[Value<'_>],
        conflict: Conflict,
    ) -> Result<()> {
        while !values.is_empty() {
            let fits_statement = |row_count: &usize| {
                values.get(..row_count * column_count).is_some_and(|chunk| {
                    chunk.iter().map(Value::get_text_length).sum::<usize>() < MAX_STATEMENT_BYTES
                })
            };
            let row_count = INSERT_ROW_COUNTS.into_iter().find(fits_statement).unwrap_or(1);
            let (chunk, remainder) = values.split_at(row_count * column_count);
            self.execute(&self.get_dialect().build_insert(table, row_count, conflict), chunk)
                .await?;
            values = remainder;
        }
        Ok(())
    }
}
