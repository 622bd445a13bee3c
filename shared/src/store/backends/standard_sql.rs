//! The dialect fragments that PostgreSQL and SQLite share.

use crate::store::engine::Conflict;

pub(super) const UPSERT_ALIAS: &str = " AS kept";

/// Finds each priority rank with one index probe.
pub(super) const SELECT_PRIORITY_RANKS: &str = "WITH RECURSIVE tiers (queue, tier) AS (
    SELECT queue, tier
    FROM (SELECT queue, tier FROM @ready WHERE queue = ? ORDER BY tier LIMIT 1) AS top
    UNION ALL
    SELECT queue, (SELECT min(tier) FROM @ready WHERE queue = tiers.queue AND tier > tiers.tier)
    FROM tiers WHERE tier IS NOT NULL)";

pub(super) fn format_conflict_clause(columns: &[&str], conflict: Conflict) -> String {
    let (Conflict::Replace(key_count) | Conflict::Add(key_count)) = conflict else {
        return "ON CONFLICT DO NOTHING".into();
    };
    let (key_columns, value_columns) = columns.split_at(key_count);
    let assignments = Vec::from_iter(value_columns.iter().map(|column| match conflict {
        Conflict::Add(_) => format!("{column} = kept.{column} + excluded.{column}"),
        _ => format!("{column} = excluded.{column}"),
    }));
    format!("ON CONFLICT ({}) DO UPDATE SET {}", key_columns.join(", "), assignments.join(", "))
}
