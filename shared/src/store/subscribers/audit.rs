//! Writes the audit record of an operator's action, in the transaction of the change.

use crate::store::engine::{Conflict, Transaction, values};
use crate::store::types::{Actor, Result};

const AUDIT_TABLE: &str = "@audit (id, at, changed, principal, action, selector)";
const ADD_CHANGED_COUNT: &str = "UPDATE @audit SET changed = changed + ? WHERE id = ?";

pub(crate) async fn apply_changes(transaction: &mut Transaction) -> Result<()> {
    let changed_count = std::mem::take(&mut transaction.changes.audited_count);
    if changed_count == 0 {
        return Ok(());
    }
    let Actor { principal, audit_action, .. } = transaction.store.actor().clone();
    let Some(action) = audit_action else { return Ok(()) };
    let row_id = *action.row_id.get_or_init(|| transaction.now.0 * 1024 + fastrand::i64(0..1024));
    let row = values![row_id, transaction.now, 0, &*principal, action.name, &action.selector];
    transaction.insert_rows(AUDIT_TABLE, &[row], Conflict::Keep).await?;
    transaction.execute(ADD_CHANGED_COUNT, &values![changed_count as i64, row_id]).await
}
