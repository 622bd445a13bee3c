//! The scripted worker's handlers for workflow steps.

use std::time::Duration;

use serde_json::{Value, json};
use shiftboss_worker::{Failure, Job, Worker};

use super::execution_log::{is_gate_open, record_event};

/// Each handler appends its name to the state's `trail`, or doubles its numeric `item`. The `item`,
/// or else the state's field with the handler's name, may set `gate` (block until it is open),
/// `broken` (fail until that gate is open) or `result`.
pub(super) fn register_step_handlers(worker: Worker) -> Worker {
    ["a", "b", "c", "undo_a", "undo_b", "clean_up"].into_iter().fold(worker, |worker, name| {
        worker.handler(name, move |job: &Job, payload: Value| run_step(name, job, &payload))
    })
}

fn is_unblocked(gate: &Value) -> bool {
    gate.as_str().is_none_or(is_gate_open)
}

fn run_step(name: &str, job: &Job, payload: &Value) -> Result<Value, Failure> {
    let script = payload.get("item").unwrap_or(&payload[name]);
    record_event(
        "start",
        job,
        &format!(
            "{name}{}",
            payload.get("index").unwrap_or(&json!("")).to_string().trim_matches('"')
        ),
    );
    while !is_unblocked(&script["gate"]) {
        std::thread::sleep(Duration::from_millis(10));
    }
    if !is_unblocked(&script["broken"]) {
        return Err(Failure::new("Broken", format!("{name} is broken")).permanent());
    }
    record_event("end", job, name);
    let trail = format!("{}{name}", payload["trail"].as_str().unwrap_or_default());
    Ok(match (script.get("result"), script.as_i64()) {
        (Some(result), _) => result.clone(),
        (_, Some(number)) => json!(2 * number),
        _ => json!({ "long": trail.len() >= 3, "trail": trail }),
    })
}
