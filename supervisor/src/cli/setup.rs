//! The `init` and `migrate` commands.

use std::fs::File;
use std::io::{ErrorKind, Write};

use serde_json::json;
use shiftboss_shared::store;

use super::context::{Context, describe_migration};
use super::failure::{Failure, Result};
use super::output::Output;
use crate::config::{FILE_NAME, Migrate, SAMPLE, StoreFlags};

#[derive(Debug, clap::Args)]
pub(super) struct MigrateArgs {
    /// Whether to change the store, or only to check it
    #[arg(long, value_enum, default_value_t, conflicts_with = "drop")]
    mode: Migrate,
    /// Remove this installation's tables, and every job in them
    #[arg(long, requires = "yes")]
    drop: bool,
    /// Confirm --drop
    #[arg(long)]
    yes: bool,
}

pub(super) fn write_sample_config(flags: &StoreFlags, output: Output) -> Result<()> {
    let path = flags.config.clone().unwrap_or(FILE_NAME.into());
    let path_text = path.display();
    let result = File::create_new(&path).and_then(|mut file| file.write_all(SAMPLE.as_bytes()));
    result.map_err(|error| {
        Failure::Failed(match error.kind() {
            ErrorKind::AlreadyExists => format!("{path_text} already exists, and was not changed"),
            _ => format!("cannot write {path_text}: {error}"),
        })
    })?;
    output.print_reply(&json!({ "config": path_text.to_string() }), |_| {
        format!(
            "Wrote {path_text}. Try it:\n\n  shiftboss dispatch hello --payload '{{\"name\":\"world\"}}'\n  \
             shiftboss flush\n  shiftboss inspect 1"
        )
    })
}

pub(super) async fn migrate_store(context: &Context, args: MigrateArgs) -> Result<()> {
    let location = &context.config.location;
    if args.drop {
        let store = context.open_store(false).await?;
        let instances = store::instances::list_instances(store).await?;
        if let Some(alive) = instances.iter().find(|instance| instance.is_alive()) {
            let store::Registration { pid, host, .. } = &alive.registration;
            let message = format!("the store is in use; first stop pid {pid} on {host}");
            return Err(Failure::Failed(message));
        }
        store::schema::drop_tables(store).await?;
        let message = format!("Dropped the store in {location}");
        return context.output.print_reply(&json!({ "dropped": true }), |_| message);
    }
    let (store, migration) = store::open_store(location.clone(), args.mode.into()).await?;
    store.close().await;
    context.output.print_reply(&migration, |&migration| {
        describe_migration(&store, migration)
            .unwrap_or_else(|| format!("The store in {location} is up to date"))
    })
}
