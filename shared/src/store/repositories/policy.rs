//! Reading and updating the published [`Policy`].

use std::sync::Arc;

use crate::model::Policy;
use crate::store::commit::write_transaction;
use crate::store::engine::{self, Session, Store};
use crate::store::tables::policy::change_policy;
use crate::store::types::{Actor, Result};

pub async fn load_policy(store: &Store) -> Result<Arc<Policy>> {
    let mut session = Session::open_reader(store).await?;
    let version = session.fetch_one("SELECT version FROM @policy WHERE id = 1", &[]).await?;
    Ok(engine::load_policy(&mut session, version).await?.policy)
}

/// Returns the most recently loaded policy, which may be stale.
pub fn get_cached_policy(store: &Store) -> Arc<Policy> {
    store.cached_policy().policy
}

/// Returns a handle for which the routes of `local_policy` take precedence over the published ones.
pub fn with_local_policy(store: &Store, local_policy: &Policy) -> Store {
    store.with_actor(Actor { local_policy: local_policy.clone().into(), ..store.actor().clone() })
}

pub fn get_local_policy(store: &Store) -> Arc<Policy> {
    Arc::clone(&store.actor().local_policy)
}

/// Applies `change` in its own transaction, which is audited if the policy was modified.
pub(crate) async fn update_policy<T>(
    store: &Store,
    change: impl Fn(&mut Policy) -> T,
) -> Result<T> {
    write_transaction!(store, |transaction| {
        let result = change_policy(transaction, &change).await?;
        transaction.changes.audited_count = usize::from(transaction.changes.should_wake);
        result
    })
}
