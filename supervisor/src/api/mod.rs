//! Defines each operation as a serializable request, with its fields, route, required role and
//! reply. The command line, the HTTP server and the MCP server all use these definitions.

pub(crate) mod admin;
pub(crate) mod dlq;
mod fields;
pub(crate) mod instances;
pub(crate) mod jobs;
pub(crate) mod monitoring;
mod operation;
mod paging;
pub(crate) mod queues;
pub(crate) mod schedules;
mod stream;
mod table;
pub(crate) mod workflows;

pub(crate) use fields::{Fields, MAX_BODY_BYTES, build_schema, list_field_names};
pub(crate) use operation::{Call, Operation, Route, check_queue_access};
pub(crate) use paging::{PageCursor, PageReply, PageRequest};
pub(crate) use stream::{ReplyStream, StreamedOperation, build_oversize_error};
pub(crate) use table::{Entry, get_entries};
