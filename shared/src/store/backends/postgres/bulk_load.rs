//! Loads many rows into one table, with `COPY` or with array parameters.

use sqlx::PgConnection;

use super::dialect::translate_sql;
use crate::store::engine::{TableNames, Value};

const ARRAY_CHUNK_BYTES: usize = 1 << 20;
const COPY_CHUNK_BYTES: usize = 64 << 10;
const COPY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";

pub(super) struct BulkRows<'a> {
    pub(super) names: &'a TableNames,
    pub(super) table: &'a str,
    pub(super) column_count: usize,
    pub(super) values: &'a [Value<'a>],
}

impl BulkRows<'_> {
    /// Binds one array per column, with about `ARRAY_CHUNK_BYTES` of text per statement.
    pub(super) async fn insert_arrays(
        self,
        connection: &mut PgConnection,
        is_persistent: bool,
    ) -> sqlx::Result<()> {
        let Self { names, table, column_count, mut values } = self;
        let sql =
            format!("INSERT INTO {table} SELECT {}", vec!["unnest(?)"; column_count].join(", "));
        while !values.is_empty() {
            let mut byte_count = 0;
            let rows = values.chunks(column_count).take_while(|row| {
                let is_below_limit = byte_count < ARRAY_CHUNK_BYTES;
                byte_count += row.iter().map(Value::get_text_length).sum::<usize>();
                is_below_limit
            });
            let (chunk, remainder) = values.split_at(rows.count() * column_count);
            let mut query = sqlx::query(translate_sql(names, &sql)).persistent(is_persistent);
            for column in 0..column_count {
                let (mut numbers, mut texts) = (Vec::new(), Vec::new());
                for value in chunk[column..].iter().step_by(column_count) {
                    match *value {
                        Value::Int(number) => numbers.push(number),
                        Value::Text(text) => texts.push(text),
                        Value::Ints(_) | Value::Texts(_) => unreachable!("no column is a list"),
                    }
                }
                query = if texts.is_empty() { query.bind(numbers) } else { query.bind(texts) };
            }
            query.execute(&mut *connection).await?;
            values = remainder;
        }
        Ok(())
    }

    /// Uses the binary format of `COPY`, which needs no escaping or parsing.
    pub(super) async fn copy_binary(self, connection: &mut PgConnection) -> sqlx::Result<()> {
        let sql = format!("COPY {} FROM STDIN (FORMAT binary)", self.table);
        let mut copy = connection.copy_in_raw(&translate_sql(self.names, &sql).0).await?;
        let mut buffer = COPY_HEADER.to_vec();
        for row in self.values.chunks(self.column_count) {
            buffer.extend((self.column_count as i16).to_be_bytes());
            for value in row {
                match *value {
                    Value::Int(Some(number)) => {
                        buffer.extend(8i32.to_be_bytes());
                        buffer.extend(number.to_be_bytes());
                    }
                    Value::Text(Some(text)) => {
                        buffer.extend((text.len() as i32).to_be_bytes());
                        buffer.extend_from_slice(text.as_bytes());
                    }
                    Value::Int(None) | Value::Text(None) => buffer.extend((-1i32).to_be_bytes()),
                    Value::Ints(_) | Value::Texts(_) => unreachable!("no column is a list"),
                }
            }
            if buffer.len() >= COPY_CHUNK_BYTES {
                copy.send(&buffer[..]).await?;
                buffer.clear();
            }
        }
        buffer.extend((-1i16).to_be_bytes());
        copy.send(buffer).await?;
        copy.finish().await.map(drop)
    }
}
