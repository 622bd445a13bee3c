//! Formats workflow runs as text.

use bytesize::ByteSize;
use shiftboss_shared::model::{Json, Timestamp};
use shiftboss_shared::store::{Artifact, RunRecord};
use shiftboss_shared::workflow::{Entry, RunSummary, Wait};

use crate::cli::output::{DetailView, Output, format_cells, format_seconds};
use crate::cli::render;

fn format_wait(run: &RunSummary) -> Option<String> {
    let format_deadline = |time: &Option<Timestamp>| {
        time.map_or(String::new(), |time| format!(" until {}", time.to_local_string()))
    };
    Some(match run.waiting_for.as_ref()? {
        Wait::Signals { id, signals, need, until: time } => {
            let expected = match signals.len() {
                signal_count if signal_count == *need as usize => signals.join(" and "),
                _ => format!("{need} of {}", signals.join(", ")),
            };
            format!("{expected} (wait {id}){}", format_deadline(time))
        }
        Wait::Sleep { until: time } => format!("a sleep{}", format_deadline(time)),
        Wait::Compensation { handler } => format!("the compensation {handler}"),
        Wait::Jobs { total: 1, .. } => "its job".into(),
        Wait::Workflows { total: 1, .. } => "another run".into(),
        wait @ (Wait::Jobs { succeeded, failed, need, total }
        | Wait::Workflows { succeeded, failed, need, total }) => {
            let noun = if let Wait::Jobs { .. } = wait { "jobs" } else { "runs" };
            format!("{need} of {total} {noun}: {succeeded} succeeded, {failed} failed")
        }
    })
}

fn format_step(run: &RunSummary) -> Option<String> {
    run.step_name.as_ref().map(|name| format!("{} ({name})", run.step))
}

pub(super) fn format_status(run: &RunSummary) -> String {
    let mut view = DetailView::default();
    let step = format_step(run).map_or(String::new(), |step| format!(" at step {step}"));
    view.add_heading(format_args!("Run {}: {}{step}", run.id, run.status));
    view.add_optional_field("waits for", format_wait(run));
    view.add_optional_field("error", run.error.as_ref());
    view.0
}

pub(super) fn format_details(record: &RunRecord) -> String {
    let RunRecord { summary: run, artifacts, state, .. } = record;
    let mut view = DetailView(format_status(run));
    let (name, version, hash) = (&run.workflow, &run.version, &run.hash);
    view.add_field("workflow", format_args!("{name}, version {version}, hash {hash:.12}"));
    view.add_field("revision", run.revision);
    view.add_optional_field("parent", run.parent.map(|id| format!("run {id}")));
    view.add_field("started", run.created_at.to_local_string());
    view.add_optional_field("deadline", run.deadline.map(Timestamp::to_local_string));
    view.add_optional_field("finished", run.finished_at.map(Timestamp::to_local_string));
    view.add_optional_field("undone", run.compensated.then_some("its steps were compensated"));
    view.add_field("signals", run.signals.join(", "));
    let format_line =
        |artifact: &Artifact| format!("{} ({})\n", artifact.key, ByteSize(artifact.bytes as u64));
    view.add_field("artifacts", String::from_iter(artifacts.iter().map(format_line)));
    view.add_field("state", state.as_str());
    view.0
}

/// Returns `state` as JSON, with terminal control characters escaped.
pub(super) fn format_state(state: &Json) -> String {
    render::to_json(state).unwrap_or_default()
}

pub(super) fn format_run_table(runs: &[RunSummary], output: Output) -> String {
    let format_row = |run: &RunSummary| {
        let detail = run.error.as_ref().map(ToString::to_string).or(format_wait(run));
        let detail = format!("{:.80}", detail.unwrap_or_default());
        let (step, time) = (format_step(run).unwrap_or_default(), run.created_at.to_local_string());
        format_cells![run.id, run.workflow, run.status, step, time, detail]
    };
    let headings = [">ID", "WORKFLOW", "STATUS", "STEP", "STARTED", "DETAIL"];
    output.format_table(headings, runs.iter().map(format_row))
}

pub(super) fn format_timeline(entries: &[Entry], output: Output) -> String {
    let format_row = |entry: &Entry| {
        let index = entry.index.map_or(String::new(), |index| format!("[{index}]"));
        let started =
            [("job", &entry.jobs), ("run", &entry.runs)].map(|(noun, ids)| match &ids[..] {
                [] => None,
                [(_, id)] => Some(format!("{noun} {id}")),
                _ => Some(format!("{} {noun}s", ids.len())),
            });
        let others = [
            entry.error.as_ref().map(ToString::to_string),
            entry.signal.as_ref().map(ToString::to_string),
            entry.source.map(|id| format!("from run {id}")),
        ];
        let detail = others.into_iter().chain(started).flatten().next().unwrap_or_default();
        let step = entry.step.map_or_default(|step| format!("{step}{index}"));
        let (event, time) = (<&str>::from(entry.event), entry.at.to_local_string());
        let handler = entry.handler.as_deref().unwrap_or_default();
        let duration = entry.seconds.map_or_default(format_seconds);
        format_cells![entry.id, step, event, handler, duration, time, format!("{detail:.200}")]
    };
    let headings = [">ID", "STEP", "EVENT", "HANDLER", ">TOOK", "TIME", "DETAIL"];
    output.format_table(headings, entries.iter().map(format_row))
}
