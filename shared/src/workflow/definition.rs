//! A workflow definition as deserialized from its file, its validation, and its conversion to
//! steps.

use std::{collections::BTreeMap, num::NonZeroU32};

use serde::{Deserialize, Deserializer, Serialize, de::Error as _};
use serde_json::{Value, json};

use super::step::{Action, Budgets, END_STEP, FanOutStep, Need, Step, WaitForSignalStep, Work};
use crate::model::*;

const MAX_STEPS: usize = 1000;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Definition {
    description: Option<String>,
    pub(super) version: Option<Version>,
    pub(super) deadline: Option<Span>,
    pub(super) on_cancel: Option<Name>,
    pub(super) compensate_on_failure: Option<bool>,
    max_transitions: Option<u64>,
    max_items: Option<u32>,
    max_state_bytes: Option<u64>,
    max_fan_out_bytes: Option<u64>,
    max_child_runs: Option<u32>,
    steps: Vec<Section>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(untagged, expecting = "an integer or a string")]
pub(super) enum Version {
    Number(u64),
    Text(Name),
}

/// Defines [`Section`] with the job options that a step accepts.
macro_rules! define_section {
    ($($option:ident: $type:ty,)*) => {
        #[derive(Debug, Clone, Default, Serialize, Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Section {
            name: Option<Name>,
            then: Option<Name>,
            run: Option<Name>,
            parallel: Option<Vec<BranchSection>>,
            for_each: Option<String>,
            wait_for: Option<Signals>,
            sleep: Option<Span>,
            workflow: Option<Name>,
            wait_for_workflows: Option<String>,
            repeat: Option<Name>,
            compensate: Option<Name>,
            need: Option<Need>,
            into: Option<String>,
            with: Option<Vec<String>>,
            detach: Option<bool>,
            on_timeout: Option<Name>,
            on_reject: Option<Name>,
            until: Option<String>,
            r#while: Option<String>,
            max_iterations: Option<u32>,
            $($option: Option<$type>,)*
        }

        const JOB_KEYS: &str = concat!("compensate", $(" ", stringify!($option),)*);

        impl Section {
            /// Builds a job without a payload. The options of `self` override those of `step`.
            fn build_job(&self, handler: &Name, step: &Self) -> NewJob {
                let mut job = NewJob::new(handler.clone(), Json::default());
                $(if let Some(value) = self.$option.as_ref().or(step.$option.as_ref()) {
                    job.$option = value.to_owned().into();
                })*
                job
            }
        }
    };
}
with_step_keys!(define_section);

#[derive(Debug, Clone, Serialize)]
#[serde(untagged)]
enum BranchSection {
    Handler(Name),
    Table(Box<Section>),
}

/// Not derived, because the error message lists [`JOB_KEYS`].
impl<'de> Deserialize<'de> for BranchSection {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, remote = "BranchSection")]
        enum Form {
            Handler(Name),
            Table(Box<Section>),
        }
        Form::deserialize(deserializer).map_err(|_| {
            let keys = JOB_KEYS.replace(' ', "`, `");
            D::Error::custom(format!(
                "a branch is a handler's name, or a table of `run` with any of `name`, `{keys}`"
            ))
        })
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(untagged, expecting = "a signal's name, or a list of them")]
enum Signals {
    One(Name),
    Many(Vec<Name>),
}

/// A validation error, with the index of its step and its key.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DefinitionError {
    pub step: Option<usize>,
    pub key: String,
    pub message: String,
}

type DefinitionResult<T = ()> = Result<T, DefinitionError>;

fn reject_key<T>(key: &str, message: impl Into<String>) -> DefinitionResult<T> {
    Err(DefinitionError { step: None, key: key.into(), message: message.into() })
}

/// Fails if any string within `value`, the value of `option`, contains a placeholder.
fn reject_nested_placeholders(option: &str, value: &Value) -> DefinitionResult {
    let reject = |value| reject_nested_placeholders(option, value);
    match value {
        Value::String(text) => {
            NewJob::reject_placeholder(option, text).or_else(|error| reject_key(option, error.0))
        }
        Value::Array(items) => items.iter().try_for_each(reject),
        Value::Object(fields) => fields.values().try_for_each(reject),
        _ => Ok(()),
    }
}

/// The key that selects each kind of step, and the other keys that the kind accepts.
const STEP_KINDS: [(&str, &[&str]); 8] = [
    ("for_each", &["run workflow detach need into with", JOB_KEYS]),
    ("run", &["into", JOB_KEYS]),
    ("parallel", &["need into", JOB_KEYS]),
    ("workflow", &["detach into compensate"]),
    ("wait_for", &["need timeout on_timeout on_reject compensate"]),
    ("wait_for_workflows", &["need into"]),
    ("sleep", &[]),
    ("repeat", &["until while max_iterations"]),
];

impl Definition {
    /// Lists the workflows that this one starts, each with its step's index.
    pub fn list_child_workflows(&self) -> impl Iterator<Item = (usize, &Name)> {
        let steps = self.steps.iter().enumerate();
        steps.filter_map(|(index, step)| Some((index, step.workflow.as_ref()?)))
    }

    pub(super) fn list_run_id_keys(&self) -> impl Iterator<Item = &str> {
        self.steps.iter().filter_map(|step| match step.detach {
            Some(true) => step.into.as_deref(),
            _ => step.wait_for_workflows.as_deref(),
        })
    }

    /// Validates a new definition. For a stored one, only [`Self::build_steps`] must succeed.
    pub fn validate_definition(&self) -> DefinitionResult {
        self.reject_placeholders()?;
        self.build_steps().map(drop)
    }

    /// Whether the `key` of any `for_each` step contains a placeholder.
    pub(super) fn has_key_template(&self) -> bool {
        self.steps.iter().any(Section::has_key_template)
    }

    fn reject_placeholders(&self) -> DefinitionResult {
        reject_nested_placeholders("on_cancel", &json!(self.on_cancel))?;
        reject_nested_placeholders("version", &json!(self.version))?;
        for (index, section) in self.steps.iter().enumerate() {
            let options = json!(section);
            let options = options.as_object().into_iter().flatten();
            options
                .filter(|(option, _)| *option != "key" || !section.has_key_template())
                .try_for_each(|(option, value)| reject_nested_placeholders(option, value))
                .map_err(|error| DefinitionError { step: Some(index), ..error })?;
        }
        Ok(())
    }

    pub(super) fn get_budgets(&self) -> Budgets {
        Budgets {
            transitions: self.max_transitions.unwrap_or(100_000),
            items: self.max_items.unwrap_or(1_000_000),
            state_bytes: self.max_state_bytes.unwrap_or(Json::MAX_BYTES as u64),
            fan_out_bytes: self.max_fan_out_bytes.unwrap_or(4 << 30),
            child_runs: self.max_child_runs.unwrap_or(100_000),
        }
    }

    pub(super) fn build_steps(&self) -> DefinitionResult<Vec<Step>> {
        if !(1..=MAX_STEPS).contains(&self.steps.len()) {
            return reject_key("steps", format!("a workflow has from 1 to {MAX_STEPS} steps"));
        } else if self.get_budgets().state_bytes > Json::MAX_BYTES as u64 {
            return reject_key("max_state_bytes", "`max_state_bytes` is over the limit of 8 MiB");
        }
        let set_step = |step| move |error| DefinitionError { step: Some(step), ..error };
        let mut names = BTreeMap::new();
        for (index, name) in self.steps.iter().map(|step| step.name.as_deref()).enumerate() {
            if let Some(name) = name.filter(|name| names.insert(*name, index).is_some()) {
                return reject_key("name", format!("two steps are named {name:?}"))
                    .map_err(set_step(index));
            }
        }
        names.entry(END_STEP).or_insert(self.steps.len());
        let steps = self.steps.iter().enumerate();
        steps
            .map(|(index, section)| section.build_step(index, &names).map_err(set_step(index)))
            .collect()
    }
}

impl Section {
    fn has_key_template(&self) -> bool {
        let has_placeholder = |key: &Name| NewJob::reject_placeholder("key", key).is_err();
        self.for_each.is_some() && self.key.as_ref().is_some_and(has_placeholder)
    }

    fn list_keys(&self) -> Vec<String> {
        let Ok(Value::Object(fields)) = serde_json::to_value(self) else { return Vec::new() };
        fields.into_iter().filter(|(_, value)| !value.is_null()).map(|(key, _)| key).collect()
    }

    fn check_keys(&self, kind: &str, allowed: &[&str]) -> DefinitionResult {
        let allowed = allowed.iter().flat_map(|keys| keys.split(' ')).chain([kind, "name"]);
        match self.list_keys().into_iter().find(|key| !allowed.clone().any(|name| name == key)) {
            Some(key) => reject_key(&key, format!("`{key}` does not go with `{kind}`")),
            None => Ok(()),
        }
    }

    fn build_step(&self, index: usize, names: &BTreeMap<&str, usize>) -> DefinitionResult<Step> {
        let keys = self.list_keys();
        let Some((kind, allowed)) =
            STEP_KINDS.iter().find(|(kind, _)| keys.iter().any(|key| key == kind))
        else {
            let kinds = STEP_KINDS.map(|(kind, _)| format!("`{kind}`")).join(", ");
            return reject_key("", format!("a step needs one of {kinds}"));
        };
        self.check_keys(kind, &[allowed, &["then"][..]].concat())?;
        let resolve_jump = |key: &str, target: &Option<Name>| match target {
            None => Ok(None),
            Some(name) if let Some(step) = names.get(&**name) => Ok(Some(*step)),
            Some(name) => {
                let known = names.keys().copied().collect::<Vec<_>>().join(", ");
                reject_key(key, format!("no step is named {:?}; choose from {known}", &**name))
            }
        };
        let action = if let Some(signals) = &self.wait_for {
            let on_timeout = resolve_jump("on_timeout", &self.on_timeout)?;
            let on_reject = resolve_jump("on_reject", &self.on_reject)?;
            Action::WaitForSignal(self.build_wait_step(signals, on_timeout, on_reject)?)
        } else if let Some(Span(duration)) = self.sleep {
            Action::Sleep(duration)
        } else if let Some(to) = resolve_jump("repeat", &self.repeat)? {
            self.build_repeat_action(to, index)?
        } else {
            Action::FanOut(self.build_fan_out_step()?)
        };
        let then = resolve_jump("then", &self.then)?.unwrap_or(index + 1);
        Ok(Step { name: self.name.clone(), action, then, compensate: self.compensate.clone() })
    }

    fn build_wait_step(
        &self,
        signals: &Signals,
        on_timeout: Option<usize>,
        on_reject: Option<usize>,
    ) -> DefinitionResult<WaitForSignalStep> {
        let signals = match signals {
            Signals::One(signal) => vec![signal.clone()],
            Signals::Many(signals) => signals.clone(),
        };
        let (need, timeout) =
            (self.need.unwrap_or_default(), self.timeout.and_then(|timeout| timeout.0));
        let count = std::collections::BTreeSet::from_iter(&signals).len();
        if count == 0 || count < signals.len() {
            reject_key("wait_for", "`wait_for` needs one or more signals, each named once")
        } else if need.get_required_count(count as u32) as usize > count {
            reject_key("need", "`need` is more than there are signals")
        } else if on_timeout.is_some() && timeout.is_none() {
            reject_key("on_timeout", "`on_timeout` needs a `timeout`")
        } else if on_reject.is_some() && !WaitForSignalStep::can_be_rejected(&signals) {
            let message = "`on_reject` needs a wait for \"approval\" and not for \"rejected\"";
            reject_key("on_reject", message)
        } else {
            Ok(WaitForSignalStep { signals, need, timeout, on_timeout, on_reject })
        }
    }

    fn build_repeat_action(&self, to: usize, index: usize) -> DefinitionResult<Action> {
        let condition = match (self.until.clone(), self.r#while.clone()) {
            _ if to >= index => return reject_key("repeat", "`repeat` must name an earlier step"),
            (Some(_), Some(_)) => return reject_key("while", "give `until` or `while`, not both"),
            (None, None) if self.max_iterations.is_none() => {
                return reject_key("repeat", "`repeat` needs `until`, `while` or `max_iterations`");
            }
            (until, while_key) => {
                until.map(|key| (key, false)).or(while_key.map(|key| (key, true)))
            }
        };
        Ok(Action::Repeat { to, condition, max_iterations: self.max_iterations })
    }

    fn build_fan_out_step(&self) -> DefinitionResult<FanOutStep> {
        let work = match (&self.run, &self.workflow, &self.parallel) {
            (Some(handler), ..) => {
                self.check_keys("run", &["for_each need into with then", JOB_KEYS])?;
                Work::Jobs(vec![(self.build_job(handler, self), None)])
            }
            (_, Some(workflow), _) => {
                self.check_keys("workflow", &["for_each need into with then detach compensate"])?;
                Work::Child { workflow: workflow.clone(), detach: self.detach == Some(true) }
            }
            (.., Some(branches)) if (1..=MAX_STEPS).contains(&branches.len()) => {
                let branches = branches.iter().map(|branch| self.build_branch(branch));
                let set_key = |error| DefinitionError { key: "parallel".into(), ..error };
                Work::Jobs(branches.collect::<Result<_, _>>().map_err(set_key)?)
            }
            (.., Some(_)) => {
                let message = format!("`parallel` has from 1 to {MAX_STEPS} branches");
                return reject_key("parallel", message);
            }
            _ if self.wait_for_workflows.is_some() => Work::Watch,
            _ => return reject_key("for_each", "`for_each` needs a `run` or a `workflow`"),
        };
        if self.detach == Some(true) && self.need.is_some() {
            return reject_key("need", "`need` does not go with `detach`; put it on the wait");
        }
        let list_key = self.for_each.clone().or(self.wait_for_workflows.clone());
        let (with, into, need) =
            (self.with.clone(), self.into.clone(), self.need.unwrap_or_default());
        let is_single = list_key.is_none() && self.parallel.is_none();
        Ok(FanOutStep { work, list_key, is_single, with, need, into })
    }

    fn build_branch(&self, branch: &BranchSection) -> DefinitionResult<(NewJob, Option<Name>)> {
        match branch {
            BranchSection::Handler(handler) => Ok((self.build_job(handler, self), None)),
            BranchSection::Table(section) => {
                let Some(handler) = &section.run else {
                    return reject_key("", "a branch needs a `run`");
                };
                section.check_keys("run", &[JOB_KEYS])?;
                Ok((section.build_job(handler, self), section.compensate.clone()))
            }
        }
    }
}
