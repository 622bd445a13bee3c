//! Releases inbox rows that are held for a paused queue or an unpublished workflow.

use crate::store::engine::{Transaction, read_policy, values};
use crate::store::tables::policy::change_policy;
use crate::store::types::Result;

const RELEASE_PAGE_SIZE: usize = 10_000;

const LOCK_HELD_ROWS: &str = "SELECT id FROM @inbox {by inbox_order}
    WHERE held_for = ? ORDER BY id LIMIT ? FOR UPDATE SKIP LOCKED";
const RELEASE_ROWS: &str = "UPDATE @inbox SET held_for = '' WHERE id IN ?";

/// Makes the rows that are held for `queue` eligible for admission, and returns whether none
/// remains. If another transaction has locked some, adds `queue` to the policy's `inbox_releases`,
/// which maintenance retries.
pub(crate) async fn release_held_rows(transaction: &mut Transaction, queue: &str) -> Result<bool> {
    // The lock order requires the policy's lock before the inbox's.
    read_policy(transaction, "FOR UPDATE").await?;
    transaction.acquire_locks(&["inbox"]).await?;
    loop {
        let values = values![queue, RELEASE_PAGE_SIZE as i64];
        let ids: Vec<i64> = transaction.fetch_all(LOCK_HELD_ROWS, &values).await?;
        transaction.execute(RELEASE_ROWS, &values![&ids]).await?;
        if ids.len() < RELEASE_PAGE_SIZE {
            break;
        }
    }
    let sql = "SELECT id FROM @inbox WHERE held_for = ? LIMIT 1";
    let is_complete = transaction.fetch_optional::<i64>(sql, &values![queue]).await?.is_none();
    change_policy(transaction, |policy| match is_complete {
        true => policy.inbox_releases.remove(queue),
        false => policy.inbox_releases.insert(queue.into()),
    })
    .await?;
    Ok(is_complete)
}
