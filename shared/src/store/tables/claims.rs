//! The `claims` table. One row lists the unsettled jobs of one claim.

use std::collections::HashSet;

use crate::store::engine::{Session, Transaction, values};
use crate::store::types::{ClaimRequest, Result, format_id_list, parse_id_list};

pub(crate) const CLAIMS_TABLE: &str = "@claims (instance, number, claimed_at, jobs)";

pub(crate) async fn insert_claim(
    transaction: &mut Transaction,
    request: &ClaimRequest,
    ids: &[i64],
) -> Result<()> {
    let id_list = format_id_list(ids.iter().copied());
    let row = values![request.instance.0, request.number.0, transaction.now, &id_list];
    if ids.is_empty() { Ok(()) } else { transaction.append_rows(CLAIMS_TABLE, &[row]).await }
}

pub(crate) async fn load_claimed_ids(session: &mut Session) -> Result<HashSet<i64>> {
    let id_lists = session.fetch_all::<String>("SELECT jobs FROM @claims", &[]).await?;
    Ok(id_lists.iter().flat_map(|id_list| parse_id_list(id_list)).collect())
}
