//! Conditions that select rows by id. Consecutive ids become a range, which is one index scan
//! instead of one lookup per id.

use super::{session::Session, value::Value, value::values};
use crate::store::types::Result;

/// For fewer ids, a range does not save the time of an additional query.
const MIN_PROBED_ID_COUNT: usize = 256;

/// An SQL condition and its parameters.
type Condition<'a> = (String, Vec<Value<'a>>);

fn find_bounds(ids: &[i64]) -> Option<(i64, i64)> {
    let [first, .., last] = ids else { return None };
    ids.is_sorted_by(|id, next_id| id.checked_add(1) == Some(*next_id)).then_some((*first, *last))
}

/// Builds the condition that `column` is in `ids`, for a statement that locks no row.
pub(crate) fn build_id_condition<'a>(column: &str, ids: &'a [i64]) -> Condition<'a> {
    match find_bounds(ids) {
        Some((first, last)) => (format!("{column} BETWEEN ? AND ?"), values![first, last].into()),
        None => (format!("{column} IN ?"), vec![ids.into()]),
    }
}

/// Like [`build_id_condition`], for a statement that locks or changes rows of `table`.
/// `key_prefix` has the name and value of each primary key column before `column`.
pub(crate) async fn build_locking_condition<'a>(
    session: &mut Session,
    table: &str,
    key_prefix: &[(&str, Value<'a>)],
    column: &str,
    ids: &'a [i64],
) -> Result<Condition<'a>> {
    let (prefix, prefix_values): (String, Vec<_>) =
        key_prefix.iter().map(|(name, value)| (format!("{name} = ? AND "), *value)).unzip();
    let add_prefix = |(condition, values): Condition<'a>| {
        (format!("{prefix}{condition}"), [&prefix_values[..], &values].concat())
    };
    let (condition, values) = add_prefix(build_id_condition(column, ids));
    if !session.get_capabilities().has_next_key_locks {
        return Ok((condition, values));
    }
    let build_list = |ids: &'a [i64]| add_prefix((format!("{column} IN ?"), vec![ids.into()]));
    let Some((first, _)) = find_bounds(ids).filter(|_| ids.len() >= MIN_PROBED_ID_COUNT) else {
        return Ok(build_list(ids));
    };
    // A range scan also locks the next row, so it ends before the last selected row that exists.
    let sql = format!("SELECT max({column}) FROM {table} WHERE {condition}");
    let Some(last) = session.fetch_one::<Option<i64>>(&sql, &values).await? else {
        return Ok(build_list(&[]));
    };
    let condition = format!("({column} BETWEEN ? AND ? OR {column} = ?)");
    Ok(add_prefix((condition, values![first, last - 1, last].into())))
}
