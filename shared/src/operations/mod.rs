//! Every user action, implemented once, as a function from a typed request to a typed reply. The
//! CLI, the API and the supervisor's tasks are adapters over these.

mod bulk;
mod dispatch;
mod doctor;
mod enqueue_batcher;
mod error;
mod exports;
mod instances;
mod job_mutations;
mod jobs;
mod json_writer;
mod paging;
mod queues;
mod records;
mod recovery;
mod schedules;
mod snapshot;
mod tokens;
mod webhooks;
mod workflows;

pub use bulk::*;
pub use dispatch::{Dispatched, dispatch_job, dispatch_job_stream, dispatch_jobs};
pub use doctor::{Finding, diagnose_store};
pub use enqueue_batcher::EnqueueBatcher;
pub use error::{Error, Result};
pub use exports::{Export, Import, MAX_EXPORT_BYTES, fork_run, open_export, replay_run};
pub use instances::*;
pub use job_mutations::{Change, Changed, Precondition, change_jobs};
pub use jobs::{Inspected, get_job_record, inspect_job, list_attempts, list_jobs};
pub use json_writer::{JsonWriter, split_at_attempts};
pub use paging::{Page, Paging};
pub use queues::*;
pub use records::*;
pub use recovery::{FailureDetector, Recovery, RecoveryScan, recover_dead_instances};
pub use schedules::*;
pub use snapshot::{Confirmation, Snapshot};
pub use tokens::{TokenView, add_token, generate_secret, hash_secret, list_tokens, remove_token};
pub use webhooks::{WebhookView, add_webhook, list_webhooks, remove_webhook};
pub use workflows::*;
