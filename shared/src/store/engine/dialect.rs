//! The SQL dialect in which a statement is written once for every database.
//!
//! - `@jobs` is this installation's table `jobs`, and `#name` is one of its indexes.
//! - `?` is a parameter, and `IN ?` takes a list.
//! - `{columns}` is the column list of the row struct that the statement returns.
//! - `{now}` is the database's clock, in microseconds.
//! - `{bytes COLUMN}` reads text as bytes. The server then neither validates them, as it would in a
//!   SQL_ASCII database, nor stops at a NUL.
//! - `FOR UPDATE` and `SKIP LOCKED` are removed for a database with a single writer.
//! - `{by key}` or `{by NAME}` after a table selects its index, and an `UPDATE` or `DELETE` always
//!   uses the primary key. MySQL locks every row that it reads, and would scan a table that it
//!   estimates to be small.

/// The capability flags that code outside `backends` checks, instead of the database's name.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Capabilities {
    /// A server with concurrent writers. Otherwise a local file with one write lock.
    pub(crate) is_networked: bool,
    pub(crate) has_notifications: bool,
    /// One row of `ready` can represent a block of jobs.
    pub(crate) has_ready_blocks: bool,
    /// Several statements with parameters can run in one call.
    pub(crate) has_parameterized_scripts: bool,
    /// A range condition also locks the row after the range.
    pub(crate) has_next_key_locks: bool,
    /// The minimum row count for `Connection::append_rows`, if the backend implements it.
    pub(crate) min_bulk_rows: Option<usize>,
    /// The maximum job count for `Backend::enqueue_fast_path`.
    pub(crate) max_fast_path_jobs: usize,
}

/// The SQL fragments that differ between databases.
pub(crate) struct Dialect {
    pub(crate) capabilities: Capabilities,
    pub(crate) begin_read: &'static str,
    pub(crate) begin_write: &'static str,
    /// Appended to `begin_write` to make the server end the transaction after at most 1 s idle.
    pub(crate) set_short_idle_timeout: &'static str,
    /// An expression that spreads connections over the shards of frequently updated rows.
    pub(crate) shard: &'static str,
    pub(crate) commit: &'static str,
    pub(crate) commit_and_notify: &'static str,
    /// A locking clause that blocks only the deletion of the selected rows.
    pub(crate) share_lock: &'static str,
    /// A `WITH` clause that defines `tiers`, the distinct priority ranks in the queue `?`.
    pub(crate) select_priority_ranks: &'static str,
    /// Whether `(a, b) >= (?, ?)` uses an index.
    pub(crate) has_row_value_seek: bool,
    /// Text that changes when a plain inbox row is updated. Only a fast-path enqueue compares it.
    pub(crate) inbox_row_version: &'static str,
    /// Follows the table name of an `INSERT` that has a conflict clause.
    pub(crate) upsert_alias: &'static str,
    /// Formats the clause for a `Conflict` other than `Fail`, given the inserted columns.
    pub(crate) format_conflict_clause: fn(&[&str], Conflict) -> String,
}

/// What an `INSERT` does if the row's key exists. The number is the count of leading key columns.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Conflict {
    Fail,
    Keep,
    Replace(usize),
    Add(usize),
}

impl Dialect {
    /// Builds an `INSERT` of `row_count` rows. `table` has the form `@name (column, column)`.
    pub(crate) fn build_insert(&self, table: &str, row_count: usize, conflict: Conflict) -> String {
        let (name, list) = table.split_once(' ').expect("`table` lists its columns");
        let columns: Vec<&str> = list.trim_matches(['(', ')']).split(',').map(str::trim).collect();
        let row = format!("({})", vec!["?"; columns.len()].join(","));
        let rows = vec![&*row; row_count].join(",");
        if let Conflict::Fail = conflict {
            return format!("INSERT INTO {table} VALUES {rows}");
        }
        let (alias, clause) =
            (self.upsert_alias, (self.format_conflict_clause)(&columns, conflict));
        format!("INSERT INTO {name}{alias} {list} VALUES {rows} {clause}")
    }
}

/// Replaces each `{NAME ARGUMENT}` in `sql` with `expand(ARGUMENT)`. `prefix` is `{NAME `.
pub(crate) fn expand_directive(
    mut sql: &str,
    prefix: &str,
    expand: impl Fn(&str) -> String,
) -> String {
    let mut expanded = String::new();
    while let Some((before, remainder)) = sql.split_once(prefix)
        && let Some((argument, after)) = remainder.split_once('}')
    {
        expanded.extend([before, &expand(argument)]);
        sql = after;
    }
    expanded + sql
}

/// The schema and table prefix of one installation.
#[derive(Debug, Clone, Default)]
pub(crate) struct TableNames {
    pub(crate) schema: String,
    pub(crate) prefix: String,
    /// `prefix` with its schema, quoted as needed.
    pub(crate) qualified_prefix: String,
}

impl TableNames {
    /// Expands `@` and `#`, and calls `write_parameter` for each `?` with its 1-based number.
    pub(crate) fn render_sql(
        &self,
        sql: &str,
        mut write_parameter: impl FnMut(&mut String, usize),
    ) -> String {
        let mut rendered = String::with_capacity(sql.len() * 2);
        let mut parameter_count = 0;
        for character in sql.chars() {
            match character {
                '@' => rendered.push_str(&self.qualified_prefix),
                '#' => rendered.push_str(&self.prefix),
                '?' => {
                    parameter_count += 1;
                    write_parameter(&mut rendered, parameter_count);
                }
                _ => rendered.push(character),
            }
        }
        rendered
    }
}
