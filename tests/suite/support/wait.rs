//! Polling for conditions.

use std::time::{Duration, Instant};

/// The timeout of each wait. It exceeds any expected duration, so that a loaded host fails no test.
const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

/// Calls `poll` until it returns a value. Panics with `description` after `WAIT_TIMEOUT`.
#[track_caller]
pub fn wait_for_value<T>(description: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let started_at = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(started_at.elapsed() < WAIT_TIMEOUT, "timed out waiting for {description}");
        std::thread::sleep(
            (started_at.elapsed() / 10).clamp(Duration::from_millis(5), Duration::from_millis(100)),
        );
    }
}

#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    wait_for_value(description, || condition().then_some(()));
}

/// Asserts that `condition` is true at every poll for `duration`.
#[track_caller]
pub fn assert_holds_for(
    duration: Duration,
    description: &str,
    mut condition: impl FnMut() -> bool,
) {
    let started_at = Instant::now();
    while started_at.elapsed() < duration {
        assert!(condition(), "condition failed after {:?}: {description}", started_at.elapsed());
        std::thread::sleep(Duration::from_millis(50));
    }
}
