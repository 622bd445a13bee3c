//! Plain data that the store accepts, returns or buffers. Nothing here performs I/O.

mod change_set;
mod claims;
mod counts;
mod error;
mod events;
mod health;
mod id_list;
mod inbox;
mod job_records;
mod jobs;
mod limits;
mod policy;
mod workflows;

pub use change_set::*;
pub use claims::*;
pub use counts::*;
pub use error::*;
pub use events::*;
pub use health::*;
pub(crate) use id_list::*;
pub use inbox::*;
pub use job_records::*;
pub use jobs::*;
pub(crate) use limits::*;
pub(crate) use policy::*;
pub use workflows::*;
