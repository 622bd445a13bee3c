//! Translates a statement from the shared dialect to MySQL's.

use core::fmt::NumBuffer;
use std::collections::BTreeSet;

use crate::store::engine::{TableNames, Value, expand_directive, to_json};

const NOW: &str = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))";

pub(super) fn translate_with_parameters(names: &TableNames, sql: &str) -> String {
    names.render_sql(&expand_directives(&add_primary_key_hint(sql)), |text, _| text.push('?'))
}

/// Even with a hint, `IN` scans a table that is estimated to be small, and so waits for locked
/// rows. A list of keys is therefore rewritten as a join, which looks up each key.
pub(super) fn translate_with_literals(names: &TableNames, sql: &str, values: &[Value]) -> String {
    let (mut sql, mut values) = (add_primary_key_hint(sql), values.to_vec());
    let mut list_parameter = None;
    if let Some((before, after)) = sql.split_once(" {by key}")
        && let Some((start, table)) = before.rsplit_once(' ')
        && let Some(index) = values.iter().position(Value::is_list)
    {
        let (json, kind, item) = match values.remove(index) {
            Value::Texts(texts) => (
                to_json(&BTreeSet::from_iter(texts)),
                "text CHARSET utf8mb4",
                "= CAST(item AS BINARY)",
            ),
            Value::Ints(numbers) => (to_json(&BTreeSet::from_iter(numbers)), "bigint", "= item"),
            _ => unreachable!("`index` is the position of a list"),
        };
        let list = format!(
            "JSON_TABLE(CONVERT(? USING utf8mb4), '$[*]' COLUMNS (item {kind} PATH '$')) AS list"
        );
        list_parameter = Some((start.matches('?').count(), json));
        // `OF` keeps MySQL from locking the list. MariaDB has no `OF`, and ignores the comment.
        let lock = format!("FOR UPDATE /*!80000 OF {table} */");
        let after = after.replace("IN ?", item).replace("FOR UPDATE", &lock);
        sql = format!("{start} {list} STRAIGHT_JOIN {table} {{by key}}{after}");
    }
    if let Some((index, json)) = &list_parameter {
        values.insert(*index, json.into());
    }
    let sql = names.render_sql(&expand_directives(&sql), |text, number| {
        write_literal(text, values[number - 1])
    });
    // A literal `@` in the statement would be expanded as a table prefix.
    if values.is_empty() { sql.replace("{system}", "@@") } else { sql }
}

fn add_primary_key_hint(sql: &str) -> String {
    let split_table = |start: &str| sql.trim_start().strip_prefix(start)?.split_once(' ');
    match (split_table("DELETE FROM "), split_table("UPDATE ")) {
        // Only the multiple-table form of DELETE accepts a hint.
        (Some((table, remainder)), _) => {
            format!("DELETE {table} FROM {table} {{by key}} {remainder}")
        }
        (_, Some((table, remainder))) => format!("UPDATE {table} {{by key}} {remainder}"),
        _ => sql.into(),
    }
}

fn expand_directives(sql: &str) -> String {
    let sql = expand_directive(sql, "{by ", |index| {
        format!("FORCE INDEX ({})", if index == "key" { "PRIMARY" } else { index })
    });
    expand_directive(&sql, "{bytes ", |column| format!("CAST({column} AS BINARY)"))
        .replace("AS bigint)", "AS SIGNED)")
        .replace("AS text)", "AS CHAR)")
        .replace("{now}", NOW)
}

/// Writes text in hexadecimal, which prevents SQL injection.
fn write_literal(sql: &mut String, value: Value) {
    match value {
        Value::Int(None) | Value::Text(None) => sql.push_str("NULL"),
        Value::Ints([]) | Value::Texts([]) => sql.push_str("(NULL)"),
        Value::Int(Some(number)) => sql.push_str(number.format_into(&mut NumBuffer::new())),
        Value::Ints(numbers) => {
            sql.push_str(&to_json(&numbers).replace('[', "(").replace(']', ")"))
        }
        Value::Text(Some(text)) => {
            sql.push_str("x'");
            sql.push_str(&hex::encode(text));
            sql.push('\'');
        }
        Value::Texts(texts) => {
            for (index, text) in texts.iter().enumerate() {
                sql.push(if index == 0 { '(' } else { ',' });
                write_literal(sql, (*text).into());
            }
            sql.push(')');
        }
    }
}
