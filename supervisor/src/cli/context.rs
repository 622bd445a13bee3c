//! A command's config and output, and its connection to the store or to a server.

use std::io::Write;

use nix::unistd::{User, getuid};
use shiftboss_shared::model::{Grant, Name, Role};
use shiftboss_shared::operations;
use shiftboss_shared::store::{self, Access, MigrationReport, Store};
use tokio::sync::OnceCell;

use super::failure::{Failure, Result};
use super::output::Output;
use super::remote::Remote;
use crate::api::{Call, Entry, Fields, Operation, StreamedOperation, build_oversize_error};
use crate::config::{Config, StoreFlags};
use crate::log::{self, Console, LogFormat};

/// Exceeds the reply for a job whose payload, result and progress have the maximum size.
const MAX_TOOL_REPLY_BYTES: usize = 32 << 20;

pub(super) struct Context {
    pub(super) config: Config,
    pub(super) flags: StoreFlags,
    pub(super) output: Output,
    remote: OnceCell<Remote>,
    store: OnceCell<Store>,
}

/// Direct access to the store implies the `admin` role. The grant's name appears in the audit log.
fn create_local_grant(prefix: &str) -> Grant {
    let uid = getuid();
    let get_user_name =
        |_| User::from_uid(uid).ok().flatten().map_or(uid.to_string(), |user| user.name);
    let user = std::env::var("SUDO_USER").unwrap_or_else(get_user_name);
    let name = format!("{prefix}{user}@{}", crate::host::get_host_name()).parse();
    let name = name.or_else(|_| uid.to_string().parse()).unwrap_or_else(|_| Name::get_default());
    Grant::with_all_queues(name, Role::Admin)
}

/// Returns a message if opening the store created or upgraded it.
pub(super) fn describe_migration(store: &Store, migration: MigrationReport) -> Option<String> {
    match migration.format_found {
        0 => Some(format!("Created a store in {}", store.location())),
        format if format < migration.format => Some(format!(
            "Upgraded the store in {} to format {}",
            store.location(),
            migration.format
        )),
        _ => None,
    }
}

impl Context {
    pub(super) fn new(config: Config, flags: StoreFlags, output: Output) -> Self {
        Self { config, flags, output, remote: OnceCell::new(), store: OnceCell::new() }
    }

    /// Returns `None` unless `--server` is set.
    pub(super) async fn get_remote(&self) -> Result<Option<&Remote>> {
        let Some(url) = &self.config.server else { return Ok(None) };
        let create_remote = async || Remote::new(url, self.config.token.as_deref());
        self.remote.get_or_try_init(create_remote).await.map(Some)
    }

    /// Fails if `--server` is set, because `command` requires direct access to `resource`.
    pub(super) fn require_local(&self, command: &str, resource: &str) -> Result<()> {
        let message = format!(
            "`{command}` needs {resource} itself, so it does not work through --server or SHIFTBOSS_SERVER"
        );
        self.config.server.as_ref().map_or(Ok(()), |_| Err(Failure::Usage(message)))
    }

    /// The caller must finish the returned console, to flush the log.
    pub(super) fn start_log(&self, format: LogFormat, shows_progress: bool) -> Result<Console> {
        let console = Console::start_thread(shows_progress)?;
        let uses_color = self.output.uses_color(&std::io::stderr());
        log::init_logging(&console, format, self.output.quiet, uses_color);
        Ok(console)
    }

    /// Opens the store on the first call, and prints a note if that created or upgraded it.
    pub(super) async fn open_store(&self, may_create: bool) -> Result<&Store> {
        let access = if may_create { self.config.get_write_access() } else { Access::Validate };
        let open_store = async || {
            let (store, migration) =
                store::open_store(self.config.location.clone(), access).await?;
            if let Some(message) = describe_migration(&store, migration) {
                self.output.print_note(message);
            }
            Ok(store::policy::with_local_policy(&store, &self.config.policy))
        };
        self.store.get_or_try_init(open_store).await
    }

    pub(super) async fn close_store(&self) {
        if let Some(store) = self.store.get() {
            store.close().await;
        }
    }

    pub(super) async fn call_api<T: Operation>(&self, request: T) -> Result<T::Reply> {
        self.call_api_with_progress(request, &|_| {}).await
    }

    /// Shows a progress bar with the number of processed jobs.
    pub(super) async fn call_bulk_api<T: Operation>(&self, request: T) -> Result<T::Reply> {
        let bar = self.output.create_progress_bar();
        self.call_api_with_progress(request, &|job_count| bar.inc(job_count as u64)).await
    }

    pub(super) async fn call_api_with_progress<T: Operation>(
        &self,
        request: T,
        progress: &dyn Fn(usize),
    ) -> Result<T::Reply> {
        if let Some(remote) = self.get_remote().await? {
            return remote.call_api(T::ROUTE, &request);
        }
        let grant = create_local_grant("");
        let mut call = Call::new(self.open_store(T::ROUTE.creates).await?, &self.config, &grant);
        call.progress = progress;
        Ok(Box::pin(request.run(&call)).await?)
    }

    /// Writes the JSON of the reply to `writer`, in bounded memory. After an error it is incomplete.
    pub(super) async fn copy_reply<T: StreamedOperation>(
        &self,
        request: T,
        writer: &mut impl Write,
    ) -> Result<()> {
        if let Some(remote) = self.get_remote().await? {
            return remote.copy_reply(T::ROUTE, &request, u64::MAX, writer).map(drop);
        }
        let (store, grant) = (self.open_store(false).await?, create_local_grant(""));
        let reply = request.open_stream(&Call::new(store, &self.config, &grant)).await?;
        let write_part = async |part: Vec<u8>| {
            let result = writer.write_all(&part);
            result.map_err(|error| {
                operations::Error::Refused(format!("cannot write the reply: {error}"))
            })
        };
        Ok(Box::pin(reply.write_json(store, write_part)).await?)
    }

    /// Runs an MCP tool, audited with the prefix `mcp:`, and returns its reply as JSON.
    pub(super) async fn call_tool(&self, entry: &Entry, fields: Fields) -> Result<String> {
        if let Some(remote) = self.get_remote().await? {
            let mut json = Vec::new();
            if remote.copy_reply(entry.route, &fields, MAX_TOOL_REPLY_BYTES as u64, &mut json)?
                == MAX_TOOL_REPLY_BYTES as u64
            {
                return Err(build_oversize_error(MAX_TOOL_REPLY_BYTES).into());
            }
            return String::from_utf8(json).map_err(|error| Failure::Failed(error.to_string()));
        }
        let (store, grant) =
            (self.open_store(entry.route.creates).await?, create_local_grant("mcp:"));
        let reply = entry.run_operation(fields, &Call::new(store, &self.config, &grant)).await?;
        Ok(reply.collect_json(store).await?)
    }
}
