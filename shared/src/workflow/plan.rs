//! The plan of a run: its definition and those of every workflow that it may start, immutable from the time the
//! run starts.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::StepView;
use super::definition::{Definition, Version};
use super::step::{Action, Budgets, FanOutStep, Step, WaitForSignalStep, Work};
use crate::model::{Invalid, Name};

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(try_from = "Bundle", into = "Value")]
pub struct Plan {
    bundle: Bundle,
    hash: String,
    pub(super) steps: Vec<Step>,
    pub(super) budgets: Budgets,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Bundle {
    name: Name,
    workflows: BTreeMap<Name, Definition>,
    /// Whether a `for_each` step's `key` is a template. Set only if one contains a placeholder, so
    /// a plan that was stored without the field keeps its literal keys and its hash.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    substitutes_keys: bool,
}

/// Omits unset keys, so that keys added by a later release do not change a hash.
fn to_canonical_json(bundle: &Bundle) -> Value {
    fn remove_nulls(value: &mut Value) {
        match value {
            Value::Object(fields) => fields.retain(|_, value| {
                remove_nulls(value);
                !value.is_null()
            }),
            Value::Array(items) => items.iter_mut().for_each(remove_nulls),
            _ => {}
        }
    }
    let mut value = serde_json::to_value(bundle).expect("a definition has only string keys");
    remove_nulls(&mut value);
    value.sort_all_objects();
    value
}

impl Plan {
    /// Validates the new definition `name`, and every one in `definitions` that it may start.
    pub fn new(name: &Name, definitions: &BTreeMap<Name, Definition>) -> Result<Self, Invalid> {
        let plan = Self::from_definitions(name, definitions, true)?;
        for (name, definition) in &plan.bundle.workflows {
            definition
                .validate_definition()
                .map_err(|error| Invalid(format!("{name}: {}", error.message)))?;
        }
        Ok(plan)
    }

    fn from_definitions(
        name: &Name,
        definitions: &BTreeMap<Name, Definition>,
        substitutes_keys: bool,
    ) -> Result<Self, Invalid> {
        let (mut workflows, mut pending, mut root) = (BTreeMap::new(), vec![name], None);
        while let Some(next_name) = pending.pop() {
            let missing = || Invalid(format!("there is no workflow {next_name}"));
            let definition = definitions.get(next_name).ok_or_else(missing)?;
            if workflows.insert(next_name.clone(), definition.clone()).is_none() {
                let steps = definition.build_steps();
                let steps =
                    steps.map_err(|error| Invalid(format!("{next_name}: {}", error.message)))?;
                root.get_or_insert((steps, definition.get_budgets()));
                pending.extend(definition.list_child_workflows().map(|(_, child)| child));
            }
        }
        let (steps, budgets) = root.expect("the root definition is visited first");
        let substitutes_keys =
            substitutes_keys && workflows.values().any(Definition::has_key_template);
        let bundle = Bundle { name: name.clone(), workflows, substitutes_keys };
        let hash = hex::encode(Sha256::digest(to_canonical_json(&bundle).to_string()));
        Ok(Self { bundle, hash, steps, budgets })
    }

    pub fn build_child_plan(&self, name: &Name) -> Result<Self, Invalid> {
        Self::from_definitions(name, &self.bundle.workflows, self.bundle.substitutes_keys)
    }

    /// Builds the plan of `name`, validating this plan's definitions as new ones.
    pub fn revalidate_plan(&self, name: &Name) -> Result<Self, Invalid> {
        Self::new(name, &self.bundle.workflows)
    }

    pub(super) fn has_key_templates(&self) -> bool {
        self.bundle.substitutes_keys
    }

    pub fn get_name(&self) -> &Name {
        &self.bundle.name
    }

    pub fn hash(&self) -> &str {
        &self.hash
    }

    pub fn get_version(&self) -> String {
        match &self.get_definition().version {
            None => "1".into(),
            Some(Version::Number(number)) => number.to_string(),
            Some(Version::Text(text)) => text.to_string(),
        }
    }

    pub(super) fn get_definition(&self) -> &Definition {
        &self.bundle.workflows[&self.bundle.name]
    }

    pub(super) fn get_action(&self, step: usize) -> Option<&Action> {
        Some(&self.steps.get(step)?.action)
    }

    pub(super) fn get_fan_out_step(&self, step: usize) -> Option<&FanOutStep> {
        if let Action::FanOut(fan_out) = self.get_action(step)? { Some(fan_out) } else { None }
    }

    pub(super) fn get_work(&self, step: usize) -> Option<&Work> {
        Some(&self.get_fan_out_step(step)?.work)
    }

    /// Returns the state keys that contain run ids. State passes between parent and child, so this
    /// covers every workflow in the plan.
    pub(super) fn list_run_id_keys(&self) -> BTreeSet<&str> {
        self.bundle.workflows.values().flat_map(Definition::list_run_id_keys).collect()
    }

    pub(super) fn get_wait_step(&self, step: usize) -> Option<&WaitForSignalStep> {
        let Action::WaitForSignal(wait_step) = self.get_action(step)? else { return None };
        Some(wait_step)
    }

    pub fn list_step_views(&self) -> Vec<StepView> {
        self.steps.iter().map(Step::to_view).collect()
    }

    /// Returns the index of the step that `text` identifies by index or by name.
    pub fn find_step_index(&self, text: &str) -> Option<usize> {
        let step = text.parse().ok().or_else(|| Step::find_index(&self.steps, text));
        step.filter(|step| *step < self.steps.len())
    }
}

impl TryFrom<Bundle> for Plan {
    type Error = Invalid;

    fn try_from(bundle: Bundle) -> Result<Self, Invalid> {
        Self::from_definitions(&bundle.name, &bundle.workflows, bundle.substitutes_keys)
    }
}

impl From<Plan> for Value {
    fn from(plan: Plan) -> Self {
        to_canonical_json(&plan.bundle)
    }
}
