//! The summary that `flush` and `work --stop-when-empty` print on exit.

use indicatif::HumanCount;

use super::output::{format_count, format_seconds};
use crate::state::Summary;

/// Returns whether all claimed jobs and workflow runs succeeded, and no signal stopped the
/// supervisor.
pub(super) fn is_successful(summary: &Summary) -> bool {
    summary.buried + summary.awaiting_retry + summary.deferred + summary.workflows_failed == 0
        && !summary.stopped_by_signal
}

pub(super) fn format_summary(summary: &Summary) -> String {
    let duration = format_seconds(summary.seconds);
    let mut text = format!("Completed {} in {duration}", format_count(summary.completed, "job"));
    let failures = [
        (summary.buried, "buried"),
        (summary.awaiting_retry, "awaiting a retry"),
        (summary.deferred, "without a handler"),
    ];
    if let Some(failures) = format_state_counts(&failures) {
        text += &format!("; {failures}");
    }
    text += if summary.stopped_by_signal { "; stopped by a signal.\n" } else { ".\n" };
    let runs = [(summary.workflows_completed, "completed"), (summary.workflows_failed, "failed")];
    if let Some(runs) = format_state_counts(&runs) {
        let hint = "; see `shiftboss workflow list --status failed`";
        let hint = if summary.workflows_failed > 0 { hint } else { "" };
        text += &format!("Workflow runs: {runs}{hint}.\n");
    }
    let Some(remaining) = &summary.remaining else { return text };
    let unfinished = [
        (remaining.pending, "pending"),
        (remaining.delayed, "delayed"),
        (remaining.failed, "awaiting a retry"),
        (remaining.processing, "running elsewhere"),
    ];
    let unfinished = unfinished.map(|(count, state)| (count.max(0) as u64, state));
    if let Some(unfinished) = format_state_counts(&unfinished) {
        text += &format!("Left in the queues: {unfinished}.\n");
    }
    if remaining.failed > 0 {
        text +=
            "See why with `shiftboss list --status failed`; `flush --wait` waits for retries.\n";
    }
    if remaining.buried > 0 {
        let jobs = format_count(remaining.buried as u64, "buried job");
        text += &format!("The queues hold {jobs}: see `shiftboss list --status buried`.\n");
    }
    text
}

/// Omits the states whose count is 0, and returns `None` if all are.
fn format_state_counts(states: &[(u64, &str)]) -> Option<String> {
    let nonzero = states.iter().filter(|(count, _)| *count > 0);
    let parts = nonzero.map(|(count, state)| format!("{} {state}", HumanCount(*count)));
    parts.reduce(|joined, part| format!("{joined}, {part}"))
}
