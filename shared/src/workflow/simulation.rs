//! Seeded simulations of random workflows, checked against an independent record of their branches.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};

use super::{
    Answer, Effect, Entry, Input, Plan, ReadResult, Run, RunStatus, Task, TimelineEvent,
    advance_run,
};
use crate::model::{Branch, JobError, Json, Name, RunId, Timestamp};

const ITEM_COUNT: u32 = 4;
const SIGNALS: [&str; 3] = ["approval", "other", "rejected"];

fn parse_name(text: &str) -> Name {
    text.parse().expect("a name")
}

fn to_json(value: Value) -> Json {
    Json::from_value(&value).expect("JSON")
}

/// Returns a step, and the number of its branches that must succeed.
fn generate_step(rng: &mut Rng, index: usize, steps: usize, has_child: bool) -> (Value, u32) {
    let (need, count) =
        [(json!("all"), ITEM_COUNT), (json!("any"), 1), (json!(3), 3)][rng.usize(..3)].clone();
    let any_step = format!("s{}", rng.usize(..steps));
    let (mut step, count) = match rng.u8(..if has_child { 12 } else { 8 }) {
        0 | 1 => (json!({ "run": "a" }), 1),
        2 => (json!({ "parallel": ["a", { "run": "b", "compensate": "undo_b" }, "c"] }), 3),
        3 => (json!({ "for_each": "items", "run": "a", "need": need, "into": "out" }), count),
        4 => (json!({ "wait_for": "approval", "timeout": 5, "on_reject": any_step }), 0),
        5 => {
            (json!({ "wait_for": ["approval", "other"], "timeout": 9, "on_timeout": any_step }), 0)
        }
        6 if index > 0 => (json!({ "repeat": "s0", "max_iterations": 2 }), 0),
        6 | 7 => (json!({ "sleep": 2 }), 0),
        8 => (json!({ "workflow": "child" }), 1),
        9 => (json!({ "for_each": "items", "workflow": "child", "need": need }), count),
        10 => (
            json!({ "for_each": "items", "workflow": "child", "detach": true, "into": "ids" }),
            ITEM_COUNT,
        ),
        _ => (json!({ "wait_for_workflows": "ids" }), 0),
    };
    step["name"] = format!("s{index}").into();
    if count > 0 && rng.bool() {
        step["compensate"] = "undo".into();
    }
    (step, count)
}

#[derive(Default)]
struct Simulation {
    rng: Rng,
    now: Timestamp,
    /// Keyed by workflow and step index.
    required_counts: BTreeMap<(Name, usize), u32>,
    runs: BTreeMap<RunId, (Run, Plan, Vec<Entry>)>,
    pending_inputs: VecDeque<(RunId, Input)>,
    /// The running jobs, each with whether a stop was requested.
    jobs: BTreeMap<Branch, bool>,
    children: BTreeMap<Branch, RunId>,
    succeeded: BTreeSet<Branch>,
    finished: Vec<Branch>,
    seen_events: BTreeSet<&'static str>,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut simulation = Self { rng: Rng::with_seed(seed), ..Self::default() };
        let definitions = ["main", "child"].map(|workflow| {
            let (rng, is_main) = (&mut simulation.rng, workflow == "main");
            let count = rng.usize(1..if is_main { 6 } else { 3 });
            let steps = (0..count).map(|index| {
                let (step, need) = generate_step(rng, index, count, is_main);
                simulation.required_counts.insert((parse_name(workflow), index), need);
                step
            });
            let definition = json!({
                "steps": steps.collect::<Vec<_>>(),
                "max_transitions": 40,
                "deadline": rng.bool().then_some(30),
                "on_cancel": rng.bool().then_some("tidy"),
                "compensate_on_failure": rng.u8(..4) == 0,
            });
            (parse_name(workflow), serde_json::from_value(definition).expect("a definition"))
        });
        let plan = Plan::new(&parse_name("main"), &definitions.into()).expect("a plan");
        simulation.create_run(plan, to_json(json!({ "items": [1, 2, 3, 4], "ids": [] })), None);
        simulation.run_until_idle();
        simulation
    }

    fn create_run(&mut self, plan: Plan, state: Json, origin: Option<super::Origin>) -> RunId {
        let id = RunId(self.runs.len() as i64 + 1);
        let (run, effect) = Run::start_run(id, &plan, state, origin, self.now);
        self.runs.insert(id, (run, plan, Vec::new()));
        self.apply_effect(id, effect);
        id
    }

    /// Returns whether `input` was accepted.
    fn apply_input(&mut self, id: RunId, input: Input) -> bool {
        let (run, plan, _) = self.runs.get_mut(&id).expect("a run");
        let before = serde_json::to_string(run).expect("JSON");
        // Round-trips the run through JSON, as the store does.
        *run = serde_json::from_str(&before).expect("a run");
        let success = match &input {
            Input::Ended { branch, outcome: Ok(_), .. } => Some(*branch),
            _ => None,
        };
        let Ok(effects) = advance_run(run, plan, input, self.now) else {
            assert_eq!(
                serde_json::to_string(run).expect("JSON"),
                before,
                "a rejected input changed the run"
            );
            return false;
        };
        assert!(
            success.is_none_or(|branch| self.succeeded.insert(branch)),
            "{success:?} counted twice"
        );
        effects.into_iter().for_each(|effect| self.apply_effect(id, effect));
        true
    }

    fn apply_effect(&mut self, id: RunId, effect: Effect) {
        match effect {
            Effect::Record(entry) => self.record_entry(id, entry),
            Effect::Send(to, input) => self.pending_inputs.push_back((to, input)),
            Effect::StartBranches(start) => {
                self.record_entry(id, start.entry);
                start.tasks.into_iter().for_each(|(branch, task)| self.start_task(branch, task));
            }
            Effect::Stop { step_execution_id, indexes } => {
                let is_selected = |branch: &Branch| {
                    (branch.run, branch.step_execution_id) == (id, step_execution_id)
                        && indexes.contains(&branch.index)
                };
                self.jobs
                    .iter_mut()
                    .filter(|(branch, _)| is_selected(branch))
                    .for_each(|(_, is_stopping)| *is_stopping = true);
                let children = self.children.iter().filter(|(branch, _)| is_selected(branch));
                self.pending_inputs
                    .extend(children.map(|(branch, child)| (*child, Input::CancelChild(*branch))));
            }
        }
    }

    fn record_entry(&mut self, id: RunId, entry: Entry) {
        let (_, plan, entries) = self.runs.get_mut(&id).expect("a run");
        assert_eq!(entry.id as usize, entries.len() + 1);
        if let (TimelineEvent::StepCompleted, Some(step)) = (entry.event, entry.step) {
            let start = entries
                .iter()
                .rfind(|entry| entry.event == TimelineEvent::StepStarted)
                .map(|entry| entry.id);
            let succeeded = self
                .succeeded
                .iter()
                .filter(|branch| (branch.run, Some(branch.step_execution_id)) == (id, start));
            let need = self.required_counts[&(plan.get_name().clone(), step)];
            assert!(succeeded.count() >= need as usize, "step {step} of run {id} joined early");
        }
        self.seen_events.insert(entry.event.into());
        entries.push(entry);
    }

    fn start_task(&mut self, branch: Branch, task: Task) {
        assert!(!self.succeeded.contains(&branch), "{branch:?} ran again after it succeeded");
        match task {
            Task::Job(_) => {
                assert!(self.jobs.insert(branch, false).is_none(), "{branch:?} was started twice")
            }
            Task::Child { workflow, state, origin } => {
                let earlier = self.children.get(&branch).copied();
                if earlier.is_some_and(|child| self.apply_input(child, Input::Reattach(branch))) {
                    return;
                }
                assert!(earlier.is_none_or(|child| self.runs[&child].0.ended_at.is_some()));
                let plan = self.runs[&branch.run].1.build_child_plan(&workflow).expect("a plan");
                let state = if branch.index == 0 {
                    state
                } else {
                    to_json(json!({ "items": [1, 2, 3, 4] }))
                };
                let child = self.create_run(plan, state, Some(origin));
                self.children.insert(branch, child);
                if origin.detached {
                    let outcome = Ok(Some(to_json(json!(child))));
                    self.pending_inputs
                        .push_back((branch.run, Input::Ended { branch, outcome, seconds: None }));
                }
            }
        }
    }

    /// Applies the pending inputs and every due transition, then checks the invariants.
    fn run_until_idle(&mut self) {
        loop {
            while let Some((id, input)) = self.pending_inputs.pop_front() {
                self.apply_input(id, input);
            }
            let next = self.runs.iter().find_map(|(id, (run, plan, entries))| {
                let (request, mut read_result) =
                    (run.build_read_request(plan, self.now)?, ReadResult::default());
                for Entry { id, event, index, data, .. } in entries.iter().cloned() {
                    let is_result =
                        event == TimelineEvent::BranchCompleted && request.results.contains(&id);
                    read_result.results.extend(index.filter(|_| is_result).zip(data.clone()));
                    read_result
                        .entries
                        .extend(request.entries.contains(&id).then_some(id).zip(data));
                }
                Some((*id, read_result))
            });
            let Some((id, data)) = next else { break };
            self.apply_input(id, Input::Proceed(data));
        }
        for (id, (run, plan, entries)) in &self.runs {
            assert!(run.is_consistent(plan, entries));
            assert!(run.error.as_ref().is_none_or(|error| error.kind != "undecodable"), "{run:?}");
            let is_open = |other: &Run| other.watchers.iter().any(|branch| branch.run == *id);
            let can_progress = run.get_wake_time(plan, self.now).is_some()
                || run.get_status(plan) == RunStatus::Paused
                || self.jobs.keys().any(|branch| branch.run == *id)
                || self.runs.values().any(|(other, ..)| other.ended_at.is_none() && is_open(other));
            assert!(run.ended_at.is_some() || can_progress, "the run cannot progress: {run:?}");
        }
    }

    fn finish_random_job(&mut self, should_fail: bool) {
        let Some((&branch, &is_stopping)) = self.rng.choice(&self.jobs) else { return };
        self.jobs.remove(&branch);
        self.finished.push(branch);
        let outcome = match self.rng.u8(..20) {
            _ if should_fail || is_stopping && self.rng.bool() => {
                Err(JobError::new("scripted", ""))
            }
            0 => Ok(Some(to_json(json!({ "_next_step": "s0" })))),
            1 => Ok(Some(to_json(json!({ "_next_step": "nowhere" })))),
            _ => Ok(Some(to_json(json!({ "last": branch.index })))),
        };
        self.apply_input(branch.run, Input::Ended { branch, outcome, seconds: None });
    }

    fn apply_random_input(&mut self) {
        let id = RunId(if self.rng.bool() { 1 } else { self.rng.i64(1..=self.runs.len() as i64) });
        let input = match self.rng.u8(..40) {
            0..18 => return self.finish_random_job(false),
            18..21 => return self.finish_random_job(true),
            21..24 => {
                let repeated = self
                    .rng
                    .choice(&self.finished)
                    .filter(|branch| !self.jobs.contains_key(branch));
                let Some(&branch) = repeated else { return };
                let repeat = Input::Ended { branch, outcome: Ok(None), seconds: None };
                return assert!(
                    !self.apply_input(branch.run, repeat),
                    "a second result was accepted"
                );
            }
            24..27 => return self.now = self.now + Duration::from_secs(self.rng.u64(..4)),
            27..29 => {
                let (run, plan, _) = &self.runs[&id];
                let open_wait_id = run.get_open_wait(plan).map(|wait| wait.id);
                let answer = Input::Answer(Answer {
                    signal: parse_name(SIGNALS[self.rng.usize(..3)]),
                    data: Json::default(),
                    wait_id: open_wait_id.filter(|_| self.rng.bool()),
                    principal: "operator".into(),
                    observed_entry_count: run.entries,
                });
                self.apply_input(id, answer.clone());
                self.run_until_idle();
                return assert!(!self.apply_input(id, answer), "a duplicate answer was accepted");
            }
            29..31 => {
                let name = parse_name(SIGNALS[self.rng.usize(..3)]);
                Input::Signal { name, data: Json::default(), at: None }
            }
            31 => Input::Pause,
            32 | 33 => Input::Resume,
            34 | 35 => Input::Retry(None),
            36 => Input::Retry(
                self.rng.choice(&self.finished).filter(|branch| branch.run == id).copied(),
            ),
            37 => Input::Cancel,
            _ => {
                let completions = self.runs[&id]
                    .2
                    .iter()
                    .filter(|entry| entry.event == TimelineEvent::StepCompleted);
                let Some(entry) = self.rng.choice(Vec::from_iter(completions)) else { return };
                Input::Rewind(entry.clone().into(), ReadResult::default())
            }
        };
        self.apply_input(id, input);
    }

    /// Resumes the runs and completes their jobs. Returns whether all runs ended.
    fn finish_all_runs(&mut self) -> bool {
        (0..5000).any(|_| {
            Vec::from_iter(self.runs.keys().copied()).into_iter().for_each(|id| {
                self.pending_inputs.push_back((id, Input::Resume));
            });
            self.now = self.now + Duration::from_secs(self.jobs.is_empty().into());
            self.finish_random_job(false);
            self.run_until_idle();
            self.runs.values().all(|(run, ..)| run.ended_at.is_some())
        })
    }
}

#[test]
fn finishes_random_runs_without_duplicate_branches_or_early_joins() {
    let mut seen_events = BTreeSet::new();
    for seed in 0..std::env::var("SEEDS").map_or(200, |count| count.parse().expect("a number")) {
        println!("seed {seed}");
        let mut simulation = Simulation::new(seed);
        for _ in 0..60 {
            simulation.apply_random_input();
            simulation.run_until_idle();
        }
        assert!(simulation.finish_all_runs(), "a run never ended");
        seen_events.append(&mut simulation.seen_events);
    }
    // Every event occurs, except the fork and the replay.
    assert_eq!(seen_events.len(), 19, "{seen_events:?}");
}
