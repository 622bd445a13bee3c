//! Claims or enqueues fast-path jobs in as few calls as possible. The driver moves each row between
//! threads, so a claim packs a queue's jobs into one row.

use super::dialect::DIALECT;
use super::listener::send_wakeup;
use crate::model::Timestamp;
use crate::store::engine::{Conflict, ConnectionRole, Session, Store, Transaction, values};
use crate::store::tables::claims::CLAIMS_TABLE;
use crate::store::tables::counts;
use crate::store::tables::id_ranges::{ID_RANGE_CHECK_DELAY, ID_RANGE_SIZE};
use crate::store::tables::inbox::build_plain_expression;
use crate::store::types::{ClaimQuery, ClaimedRows, Error, FastPathBatch, Result, format_id_list};

const RETRY_FLAG: i64 = 1;
const FAST_PATH_FLAG: i64 = 2;

/// For each job: six integers, each followed by a space, then the handler, and then the payload if
/// `FAST_PATH_FLAG` is set.
const SELECT_PACKED_HEAD: &str = "
    SELECT CAST(group_concat(concat(
               id, ' ', tier, ' ', retry + 2 * is_fast, ' ', octet_length(handler), ' ', size, ' ',
               due, ' ', handler, iif(is_fast, payload, '')), '') AS BLOB)
    FROM (SELECT head.job_id AS id, tier, retry, handler, payload,
                 octet_length(payload) AS size, max(run_at, created_at) AS due,
                 tally IS NULL AND settings IS NULL AND job.expires_at IS NULL
                     AND octet_length(payload) <= ? AS is_fast
          FROM (SELECT tier, job_id, retry FROM @ready
                WHERE queue = ? ORDER BY tier, job_id LIMIT ?) AS head
          LEFT JOIN @jobs AS job ON job.id = head.job_id)";

/// A claim from one queue takes two calls: one begins and reads, and the other writes and commits.
pub(super) async fn claim_jobs(
    store: &Store,
    query: &ClaimQuery<'_>,
) -> Result<Option<ClaimedRows>> {
    let payload_limit = query.request.get_small_payload_limit();
    let build_values = |queue, max_count: usize| values![payload_limit, queue, max_count as i64];
    let (mut transaction, mut prefetched_rows) = match query.queues {
        [queue] | [queue, _] => {
            let (sql, values) =
                (format!(";{SELECT_PACKED_HEAD}"), build_values(*queue, query.limit));
            Transaction::begin_write_with_query(store, &sql, &values).await?
        }
        _ => (Transaction::begin_write(store).await?, Vec::new()),
    };
    if transaction.policy.version != query.policy.version {
        return transaction.send_commit("", &[]).await.map(|()| None);
    }
    let mut claimed = ClaimedRows { claimed_at: transaction.now, ..ClaimedRows::new(query) };
    let (mut claimed_ids, mut sql, mut values) = (Vec::new(), String::new(), Vec::new());
    for queue in counts::filter_nonempty_queues(&mut transaction, query.queues).await? {
        let row = match (prefetched_rows.pop(), query.limit - claimed_ids.len()) {
            (Some(row), _) => row,
            (None, 0) => break,
            // An aggregate always returns one row.
            (None, max_count) => transaction
                .fetch_rows(SELECT_PACKED_HEAD, &build_values(queue, max_count))
                .await?
                .remove(0),
        };
        let mut packed = PackedJobs(row.decode()?);
        let (deltas, mut last_key) = (transaction.get_count_deltas(queue), None);
        while !packed.0.is_empty() {
            let [id, rank, flags, handler_size, payload_size, due_at] = packed.read_integers()?;
            let handler = String::from_utf8_lossy(packed.read_bytes(handler_size)?);
            if flags & FAST_PATH_FLAG == 0 {
                claimed.unloaded.push((id, Some(payload_size)));
            } else {
                let payload = packed.read_bytes(payload_size)?;
                claimed.push_fast_path_job(queue, [id, -rank, due_at], &handler, payload);
            }
            *deltas.get_due_count_mut(flags & RETRY_FLAG != 0) -= 1;
            deltas.processing += 1;
            claimed_ids.push(id);
            last_key = last_key.max(Some((rank, id)));
        }
        if let Some((rank, id)) = last_key {
            sql += "DELETE FROM @ready WHERE queue = ? AND (tier, job_id) <= (?, ?);";
            values.extend(values![queue, rank, id]);
        }
    }
    let (id_list, request) = (format_id_list(claimed_ids), query.request);
    if !id_list.is_empty() {
        sql += &(store.get_dialect().build_insert(CLAIMS_TABLE, 1, Conflict::Fail) + ";");
        values.extend(values![request.instance.0, request.number.0, transaction.now, &id_list]);
    }
    counts::commit_counts(transaction, sql, values).await?;
    Ok(Some(claimed))
}

struct PackedJobs<'a>(&'a [u8]);

impl<'a> PackedJobs<'a> {
    /// A field is empty, and is read as 0, if the job's row was deleted externally.
    fn read_integers<const N: usize>(&mut self) -> Result<[i64; N]> {
        let mut integers = [0; N];
        for integer in &mut integers {
            let end = self.0.iter().position(|&byte| byte == b' ');
            let field = self.read_bytes(end.ok_or(Error::Corrupt("job"))? as i64 + 1)?;
            let digits = str::from_utf8(field).unwrap_or_default().trim_ascii_end();
            *integer = digits.parse().unwrap_or(0);
        }
        Ok(integers)
    }

    fn read_bytes(&mut self, length: i64) -> Result<&'a [u8]> {
        self.0.split_off(..length as usize).ok_or(Error::Corrupt("job"))
    }
}

/// Each statement takes effect only if the previous one changed a row. Parameters are `$N`, because
/// the driver consumes a value for each number that a statement with `?N` skips.
fn build_enqueue_script(is_admission: bool, is_claimed: bool) -> String {
    let (mut condition, mut admission) = (String::new(), "");
    if is_admission {
        let version = build_plain_expression(DIALECT.inbox_row_version);
        condition =
            format!("AND $11 = (SELECT {version} FROM @inbox WHERE id = $10 AND held_for = '')");
        admission = "DELETE FROM @inbox WHERE id = $10 AND changes() = 1;
            REPLACE INTO @receipts (id, job_id) SELECT $10, last FROM @job_ids WHERE changes() = 1;";
    }
    let (placement, count_column) = match is_claimed {
        true => (
            "@claims (instance, number, claimed_at, jobs) SELECT $12, $13, {now}, last",
            "processing",
        ),
        false => ("@ready (job_id, tier, retry, queue) SELECT last, -$3, 0, $2", "pending"),
    };
    format!(
        "BEGIN IMMEDIATE;
         UPDATE @job_ids SET last = last + 1 WHERE $1 = (SELECT version FROM @policy) {condition};
         {admission}
         INSERT INTO @jobs (id, priority, created_at, run_at, queue, handler, settings, payload, explicit_queue)
         SELECT last, $3, {{now}}, {{now}}, $2, $4, $5, $6, nullif($9, 0) FROM @job_ids WHERE changes() = 1;
         INSERT INTO {placement} FROM @job_ids WHERE changes() = 1;
         INSERT INTO @counts (queue, shard, {count_column}) SELECT $2, 0, 1 WHERE changes() = 1
         ON CONFLICT (queue, shard) DO UPDATE SET {count_column} = {count_column} + 1
         RETURNING {{now}}, (SELECT last FROM @job_ids);
         INSERT OR IGNORE INTO @spans (span, shard, handler, queue, check_at)
         SELECT last / $7, 0, $4, $2, {{now}} + $8 FROM @job_ids WHERE changes() = 1;
         COMMIT"
    )
}

/// Also returns `None` if the job's inbox row was deleted or changed.
pub(super) async fn enqueue_single_job(
    store: &Store,
    &FastPathBatch { policy_version, jobs, claim }: &FastPathBatch<'_>,
) -> Result<Option<(Timestamp, Vec<i64>)>> {
    let [job] = jobs else { return Ok(None) };
    let values = values![
        policy_version,
        job.queue,
        job.priority,
        job.handler,
        job.settings.as_deref(),
        job.payload,
        ID_RANGE_SIZE,
        ID_RANGE_CHECK_DELAY.as_micros() as i64,
        job.is_queue_explicit,
        job.inbox_row.map(|(id, _)| id),
        job.inbox_row.map(|(_, version)| version),
        claim.map(|request| request.instance.0),
        claim.map(|request| request.number.0)
    ];
    let sql = build_enqueue_script(job.inbox_row.is_some(), claim.is_some());
    let mut session = Session::open(store, ConnectionRole::Write).await?;
    let row: Option<(Timestamp, i64)> = session.fetch_optional(&sql, &values).await?;
    if claim.is_none() {
        send_wakeup(store.location());
    }
    Ok(row.map(|(enqueued_at, id)| (enqueued_at, vec![id])))
}
