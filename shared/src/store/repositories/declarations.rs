//! Publishing and withdrawing declarations. Their union is applied on top of the stored policy.

use std::{collections::BTreeSet, path::Path, time::Duration};

use crate::model::{Declaration, DeclarationKind, Name, Policy, Timestamp};
use crate::store::commit::write_transaction;
use crate::store::engine::{
    ConnectionRole, Session, Store, Transaction, parse_json, read_policy, to_json, values,
};
use crate::store::lifecycle::inbox::release_held_rows;
use crate::store::tables::instances::load_instances;
use crate::store::tables::partition_queues::invalidate_partition_queues;
use crate::store::tables::policy::change_policy;
use crate::store::tables::workflows::store_plan_document;
use crate::store::types::{PARKED_QUEUE, Result};

const DECLARATIONS_TABLE: &str = "@declarations (id, expires_at, holder, document)";
const RENEW_DECLARATIONS: &str = "UPDATE @declarations SET expires_at = {now} + ? WHERE holder = ?";
const SELECT_LAST_ID: &str = "SELECT coalesce(max(id), 0) FROM @declarations";
const DELETE_DECLARED_SCHEDULES: &str = "DELETE FROM @schedules WHERE declared = 1 AND name IN ?";

struct StoredDeclaration {
    id: i64,
    holder: String,
    /// `None` while `expires_at` is in the future.
    expired_for: Option<Duration>,
    declaration: Declaration,
}

/// A process that publishes declarations.
#[derive(Debug, Clone)]
pub struct PublisherIdentity {
    /// The lock token of its instance, or any unique string if it has no instance.
    pub token: String,
    pub host: String,
    /// Empty if it has no config file.
    pub config_path: String,
}

impl PublisherIdentity {
    pub fn build_declaration(
        &self,
        kind: DeclarationKind,
        policy: Policy,
        names: impl IntoIterator<Item = Name>,
    ) -> Declaration {
        let (host, config_path) = (self.host.clone(), self.config_path.clone());
        let names = names.into_iter().collect();
        Declaration { kind, host, is_new_host: false, config_path, policy, names }
    }
}

/// Replaces the publisher's earlier declarations, withdraws superseded ones, and updates the policy.
/// If this returns true, the caller must then call `jobs::apply_limit_bindings`.
pub async fn publish_declarations(
    store: &Store,
    publisher: &PublisherIdentity,
    declarations: &[Declaration],
) -> Result<bool> {
    if declarations.is_empty() {
        let mut session = Session::open_reader(store).await?;
        let (withdrawn, _) = partition_declarations(&mut session, publisher, &[]).await?;
        if withdrawn.is_empty() {
            return Ok(false);
        }
    }
    write_transaction!(store, |transaction| {
        write_declarations(transaction, publisher, declarations).await?;
        true
    })
}

/// Records that `publisher` is running. If it has no instance, it counts as live for `duration`.
pub async fn renew_declarations(
    store: &Store,
    publisher: &PublisherIdentity,
    duration: Duration,
) -> Result<()> {
    let values = values![duration.as_micros() as i64, &publisher.token];
    Session::open(store, ConnectionRole::Write).await?.execute(RENEW_DECLARATIONS, &values).await
}

/// Returns the plan hashes in the policy, and in declarations that a newer one currently overrides.
pub(super) async fn list_published_plans(session: &mut Session) -> Result<BTreeSet<String>> {
    let (policy, _) = read_policy(session, "").await?;
    let mut hashes = BTreeSet::from_iter(policy.workflows.values().cloned());
    for stored in load_declarations(session).await? {
        hashes.extend(stored.declaration.policy.workflows.into_values());
    }
    Ok(hashes)
}

/// Returns the oldest first. An undecodable declaration, such as one from a newer release, is
/// omitted and therefore never withdrawn.
async fn load_declarations(session: &mut Session) -> Result<Vec<StoredDeclaration>> {
    let sql = "SELECT id, holder, document, expires_at, {now} FROM @declarations ORDER BY id";
    let mut declarations = Vec::new();
    for row in session.fetch_rows(sql, &[]).await? {
        let (id, holder, document, (expires_at, now)): (_, _, _, (_, Timestamp)) = row.decode()?;
        if let Ok(Some(declaration)) = parse_json(document, "declaration") {
            let expired_for = (now >= expires_at).then(|| now.duration_since(expires_at));
            declarations.push(StoredDeclaration { id, holder, expired_for, declaration });
        }
    }
    Ok(declarations)
}

/// Returns the stored declarations that are withdrawn once `publisher` adds `added`, and those
/// that remain.
async fn partition_declarations(
    session: &mut Session,
    publisher: &PublisherIdentity,
    added: &[Declaration],
) -> Result<(Vec<StoredDeclaration>, Vec<StoredDeclaration>)> {
    // Declarations are read before instances, because a supervisor registers before it publishes.
    let stored = load_declarations(session).await?;
    let instances = load_instances(session).await?.into_iter();
    let live_instances = instances.filter(|instance| instance.is_alive());
    let live_tokens =
        BTreeSet::from_iter(live_instances.map(|instance| instance.registration.lock_token));
    let is_withdrawn = |(index, row): (usize, &StoredDeclaration)| {
        let StoredDeclaration { holder, declaration, expired_for, .. } = row;
        if *holder == publisher.token && added.iter().any(|new| declaration.has_same_source(new)) {
            return true;
        }
        let Some(absence) = expired_for.filter(|_| !live_tokens.contains(holder)) else {
            return false;
        };
        let is_config_deleted = || {
            declaration.host == publisher.host
                && !declaration.config_path.is_empty()
                && Path::new(&declaration.config_path).try_exists().is_ok_and(|exists| !exists)
        };
        let mut newer = stored[index + 1..].iter().map(|row| &row.declaration).chain(added);
        newer.any(|newer| declaration.is_superseded_by(newer, absence))
            || (!added.is_empty() && is_config_deleted())
    };
    let mut flags = Vec::from_iter(stored.iter().enumerate().map(is_withdrawn)).into_iter();
    Ok(stored.into_iter().partition(|_| flags.next() == Some(true)))
}

async fn write_declarations(
    transaction: &mut Transaction,
    publisher: &PublisherIdentity,
    added: &[Declaration],
) -> Result<()> {
    // The lock on the policy serializes publishers.
    let (previous_policy, _) = read_policy(transaction, "FOR UPDATE").await?;
    let (withdrawn, kept) = partition_declarations(transaction, publisher, added).await?;
    let withdrawn_ids = Vec::from_iter(withdrawn.iter().map(|row| row.id));
    transaction.delete_rows("@declarations", "id", &withdrawn_ids).await?;
    let last_id: i64 = transaction.fetch_one(SELECT_LAST_ID, &[]).await?;
    let is_new_host = (withdrawn.iter().chain(&kept))
        .filter(|row| row.declaration.host == publisher.host)
        .all(|row| row.holder == publisher.token && row.declaration.is_new_host);
    let documents = added.iter().map(|new| to_json(&Declaration { is_new_host, ..new.clone() }));
    let (documents, now) = (Vec::from_iter(documents), transaction.now);
    let rows = (last_id + 1..)
        .zip(&documents)
        .map(|(id, document)| values![id, now, &publisher.token, document]);
    transaction.append_rows(DECLARATIONS_TABLE, &Vec::from_iter(rows)).await?;

    let withdrawn = Vec::from_iter(withdrawn.iter().map(|row| &row.declaration));
    let mut declared = Vec::from_iter(kept.iter().map(|row| &row.declaration).chain(added));
    declared.sort_by_key(|declaration| !matches!(declaration.kind, DeclarationKind::Worker { .. }));
    let [withdrawn_policies, declared_policies] = [&withdrawn, &declared]
        .map(|list| Vec::from_iter(list.iter().map(|declaration| &declaration.policy)));
    let change =
        |policy: &mut Policy| policy.apply_declarations(&withdrawn_policies, &declared_policies);
    change_policy(transaction, change).await?;

    for (hash, document) in added.iter().flat_map(|declaration| &declaration.policy.plans) {
        store_plan_document(transaction, hash, document).await?;
    }
    if transaction.policy.workflows != previous_policy.workflows {
        release_held_rows(transaction, PARKED_QUEUE).await?;
    }
    let removed =
        Vec::from_iter(&list_schedule_names(&withdrawn) - &list_schedule_names(&declared));
    transaction.fetch_in_chunks::<()>(DELETE_DECLARED_SCHEDULES, &[], &removed).await?;
    if transaction.policy.limits != previous_policy.limits {
        invalidate_partition_queues(transaction, previous_policy.limits.keys().cloned()).await?;
    }
    Ok(())
}

fn list_schedule_names<'a>(declarations: &[&'a Declaration]) -> BTreeSet<&'a str> {
    let configs = declarations.iter().filter(|config| config.kind == DeclarationKind::Config);
    configs.flat_map(|config| &config.names).map(|name| &**name).collect()
}
