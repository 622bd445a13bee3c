//! Asynchronous read readiness for a file descriptor that tokio has no type for.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use tokio::io::{Interest, unix::AsyncFd};

pub struct ReadReadiness(AsyncFd<OwnedFd>);

impl ReadReadiness {
    pub fn new(source: impl AsFd) -> io::Result<Self> {
        let fd = source.as_fd().try_clone_to_owned()?;
        #[allow(unsafe_code)]
        // SAFETY: the descriptor is owned, so it stays open and unchanged while it is registered.
        Ok(Self(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?))
    }

    /// Returns when data has arrived since the last call. The caller must then read all available
    /// data.
    pub async fn wait_for_data(&self) -> io::Result<()> {
        self.0.readable().await?.clear_ready();
        Ok(())
    }
}
