//! The settings that all hosts share. Supervisors publish them to the store, because hosts with
//! different configs route, limit and prune the same jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::{fmt, num::NonZeroU32, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    Invalid, Job, JobError, JobId, Json, Limit, LimitBinding, Name, NewJob, Retention, Settings,
    Timestamp, Token, Webhook,
};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Policy {
    handlers: BTreeMap<Name, Routing>,
    defaults: Routing,
    /// The limit of each queue that has one.
    pub queues: BTreeMap<Name, Name>,
    pub limits: BTreeMap<Name, Limit>,
    pub retention: Option<Retention>,
    pub buried_retention: Option<Retention>,

    pub paused: BTreeMap<Name, PauseMode>,
    /// The hash of each workflow's plan.
    pub workflows: BTreeMap<Name, String>,
    /// A local config's plans, keyed by hash. They are published separately from the policy.
    #[serde(skip)]
    pub plans: BTreeMap<String, String>,
    /// Keyed by the hash of each token's secret.
    pub tokens: BTreeMap<String, Token>,
    pub webhooks: Vec<Webhook>,
    /// The id of the most recently added webhook.
    pub last_webhook: i64,
    /// Log entries before this time were purged.
    pub log_begins: Option<Timestamp>,
    /// The number of changes to limit bindings, and the number of them that have been applied to
    /// the jobs that were already due.
    pub bindings_changed: u64,
    pub bindings_applied: u64,
    /// Route changes whose waiting jobs have not been moved.
    pub reroutes: BTreeSet<Reroute>,
    /// The `held_for` values of inbox rows that were locked when they were to be released.
    pub inbox_releases: BTreeSet<String>,
    /// The entries of the stored document that this release does not support.
    #[serde(skip)]
    pub unsupported: Vec<UnsupportedSetting>,
}

/// The waiting jobs of `handler` in the queue `from` must move to another queue. A `handler` of
/// `None` selects every handler without a route.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Reroute {
    pub handler: Option<Name>,
    pub from: Name,
}

/// The published subset of a handler's settings.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct Routing {
    queue: Option<Name>,
    limit: Option<Name>,
    cost: Option<NonZeroU32>,
    on_buried: Option<Name>,
}

impl Routing {
    fn from_settings(Settings { queue, limit, cost, on_buried, .. }: &Settings) -> Self {
        let [queue, limit, on_buried] = [queue, limit, on_buried].map(Option::clone);
        Self { queue, limit, cost: *cost, on_buried }
    }

    fn set_fields(&mut self, newer: &Self) {
        self.queue = newer.queue.clone().or(self.queue.take());
        self.limit = newer.limit.clone().or(self.limit.take());
        self.cost = newer.cost.or(self.cost);
        self.on_buried = newer.on_buried.clone().or(self.on_buried.take());
    }

    /// Unsets each field that `withdrawn` sets.
    fn unset_fields(&mut self, withdrawn: &Self) {
        self.queue.take_if(|_| withdrawn.queue.is_some());
        self.limit.take_if(|_| withdrawn.limit.is_some());
        self.cost.take_if(|_| withdrawn.cost.is_some());
        self.on_buried.take_if(|_| withdrawn.on_buried.is_some());
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "store", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum PauseMode {
    /// No job is claimed.
    Processing,
    /// New jobs are also rejected.
    All,
}

impl Policy {
    const DEFAULT_RETENTION: Duration = Duration::from_secs(7 * 86_400);

    pub fn from_handlers<'a>(
        handlers: impl IntoIterator<Item = (&'a Name, &'a Settings)>,
        defaults: &Settings,
    ) -> Self {
        let handlers = handlers
            .into_iter()
            .map(|(name, settings)| (name.clone(), Routing::from_settings(settings)));
        Self {
            handlers: handlers.filter(|(_, routing)| *routing != Routing::default()).collect(),
            defaults: Routing::from_settings(defaults),
            ..Self::default()
        }
    }

    /// Builds a worker's policy from `handlers`, excluding the settings that `config` overrides.
    pub fn from_announcement(handlers: &BTreeMap<Name, Settings>, config: &Self) -> Self {
        let mut policy = Self::from_handlers(handlers, &Settings::default());
        policy.remove_settings(config);
        policy
    }

    pub fn list_configured_handlers(&self) -> impl Iterator<Item = &Name> {
        self.handlers.keys()
    }

    /// Unsets the settings of `withdrawn`, then applies those of `declared` in order. Records the
    /// resulting reroutes and binding changes.
    pub fn apply_declarations(&mut self, withdrawn: &[&Self], declared: &[&Self]) {
        let before = self.clone();
        withdrawn.iter().for_each(|policy| self.remove_settings(policy));
        declared.iter().for_each(|policy| self.add_settings(policy));
        let had_limits = self.has_limits() || before.has_limits();
        self.bindings_changed +=
            u64::from(had_limits && self.get_binding_inputs() != before.get_binding_inputs());

        let handlers = before.handlers.keys().chain(self.handlers.keys());
        let former_routes =
            handlers.map(|handler| (Some(handler), before.get_route(Some(handler))));
        // A supervisor may have requeued jobs to an overridden route at any time while it ran.
        let withdrawn_routes = withdrawn
            .iter()
            .flat_map(|policy| &policy.handlers)
            .filter_map(|(handler, routing)| Some((Some(handler), routing.queue.as_ref()?)));
        let routes = former_routes.chain(withdrawn_routes).chain([(None, before.get_route(None))]);
        let changed = routes.filter(|(handler, from)| self.get_route(*handler) != *from);
        let changed = changed.map(|(handler, from)| (handler.cloned(), from.clone()));
        let reroutes = Vec::from_iter(changed.map(|(handler, from)| Reroute { handler, from }));
        self.reroutes.extend(reroutes);
    }

    fn add_settings(&mut self, newer: &Self) {
        for (name, routing) in &newer.handlers {
            self.handlers.entry(name.clone()).or_default().set_fields(routing);
        }
        self.defaults.set_fields(&newer.defaults);
        self.queues.extend(newer.queues.clone());
        self.limits.extend(newer.limits.clone());
        self.workflows.extend(newer.workflows.clone());
        self.retention = newer.retention.or(self.retention);
        self.buried_retention = newer.buried_retention.or(self.buried_retention);
    }

    fn remove_settings(&mut self, withdrawn: &Self) {
        self.handlers.retain(|name, routing| {
            let Some(removed) = withdrawn.handlers.get(name) else { return true };
            routing.unset_fields(removed);
            *routing != Routing::default()
        });
        self.defaults.unset_fields(&withdrawn.defaults);
        self.queues.retain(|name, _| !withdrawn.queues.contains_key(name));
        self.limits.retain(|name, _| !withdrawn.limits.contains_key(name));
        self.workflows.retain(|name, _| !withdrawn.workflows.contains_key(name));
        self.retention.take_if(|_| withdrawn.retention.is_some());
        self.buried_retention.take_if(|_| withdrawn.buried_retention.is_some());
    }

    /// Returns the queue for a job of `handler` that specifies none; for `None`, the default queue.
    fn get_route(&self, handler: Option<&Name>) -> &Name {
        let handler_queue = handler.and_then(|handler| self.get_handler_queue(handler, self));
        handler_queue.or(self.defaults.queue.as_ref()).unwrap_or(Name::get_default_ref())
    }

    /// Returns the queue to which `reroute` moves the jobs of `handler`, or `None` if they stay.
    pub fn get_reroute_target(&self, reroute: &Reroute, handler: &Name) -> Option<&Name> {
        let applies = reroute.handler.is_some() || self.get_handler_queue(handler, self).is_none();
        Some(self.get_route(Some(handler))).filter(|queue| applies && **queue != reroute.from)
    }

    /// Jobs stay in a paused queue until it is resumed.
    pub fn list_due_reroutes(&self) -> impl Iterator<Item = &Reroute> {
        self.reroutes.iter().filter(|reroute| !self.paused.contains_key(&reroute.from))
    }

    pub fn allows_claims(&self, queue: &Name) -> bool {
        !self.paused.contains_key(queue)
            && self.reroutes.iter().all(|reroute| reroute.from != *queue)
    }

    /// Returns every setting that determines a job's partition and cost.
    fn get_binding_inputs(&self) -> impl PartialEq + '_ {
        let handlers =
            self.handlers.iter().map(|(name, routing)| (name, &routing.limit, routing.cost));
        let handlers =
            Vec::from_iter(handlers.filter(|(_, limit, cost)| limit.is_some() || cost.is_some()));
        let partitions =
            self.limits.iter().map(|(name, limit)| (name, limit.per_key, limit.is_ordered()));
        let defaults = (&self.defaults.limit, self.defaults.cost);
        (handlers, Vec::from_iter(partitions), &self.queues, defaults)
    }

    /// Stays `true` after the last limit is withdrawn, because jobs and permits may remain under
    /// it.
    pub fn has_limits(&self) -> bool {
        !self.limits.is_empty() || self.bindings_changed > 0
    }

    /// Lists the limit that each handler, `[defaults]` and each queue names.
    fn list_bound_limits(&self) -> impl Iterator<Item = &Name> {
        let handlers = self.handlers.values().chain([&self.defaults]);
        handlers.filter_map(|routing| routing.limit.as_ref()).chain(self.queues.values())
    }

    /// Lists the bound limits of this policy that `local` does not define.
    pub fn list_nonlocal_limits<'a>(&'a self, local: &'a Self) -> impl Iterator<Item = &'a Name> {
        let is_bound = |name: &&Name| self.list_bound_limits().any(|limit| limit == *name);
        self.limits.keys().filter(is_bound).filter(|name| !local.limits.contains_key(*name))
    }

    /// Returns the queue for `job`. Routes in the `local` config take precedence over this
    /// policy's.
    pub fn resolve_queue<'a>(&'a self, job: &'a NewJob, local: &'a Self) -> &'a Name {
        (job.queue.as_ref().or_else(|| self.get_handler_queue(&job.handler, local)))
            .or(local.defaults.queue.as_ref())
            .or(self.defaults.queue.as_ref())
            .unwrap_or(Name::get_default_ref())
    }

    /// Returns the queue that is configured for `handler`, in `local` or else in this policy.
    pub fn get_handler_queue<'a>(&'a self, handler: &Name, local: &'a Self) -> Option<&'a Name> {
        [local, self].into_iter().find_map(|policy| policy.handlers.get(handler)?.queue.as_ref())
    }

    /// The handler's limit takes precedence over the queue's, and that over the one in
    /// `[defaults]`.
    pub fn find_limit_binding<'a>(
        &'a self,
        handler: &Name,
        queue: &Name,
        key: Option<&'a str>,
        cost: Option<NonZeroU32>,
    ) -> Option<LimitBinding<'a>> {
        if !self.has_limits() {
            return None;
        }
        let routing = self.handlers.get(handler);
        let candidates =
            [routing.and_then(|routing| routing.limit.as_ref()), self.queues.get(queue)];
        let name = match candidates {
            [None, None] => self.defaults.limit.as_ref(),
            _ => candidates.into_iter().flatten().find(|name| ***name != *Limit::NONE),
        }?;
        let limit = self.limits.get(name)?;
        let cost = cost.or(routing.and_then(|routing| routing.cost)).or(self.defaults.cost);
        let key = key.filter(|_| limit.per_key).unwrap_or_default();
        Some(LimitBinding { name, limit, key, cost: cost.map_or(1, NonZeroU32::get) })
    }

    /// Checks that every referenced limit is defined, and that no handler's cost exceeds its limit.
    pub fn validate_limits(&self) -> Result<(), Invalid> {
        for name in self.list_bound_limits() {
            if **name != *Limit::NONE && !self.limits.contains_key(name) {
                let message =
                    format!("the limit {name} is not defined; add a [limits.{name}] section");
                return Err(Invalid(message));
            }
        }
        for handler in self.handlers.keys() {
            self.find_limit_binding(handler, self.get_route(Some(handler)), None, None)
                .map_or(Ok(()), |binding| binding.validate_cost())
                .map_err(|error| Invalid(format!("handler {handler}: {error}")))?;
        }
        Ok(())
    }

    /// Returns the `on_buried` handler for `job`, or `None` if `job` is itself an `on_buried` job.
    pub fn find_burial_hook(&self, job: &Job) -> Option<&Name> {
        let hook = self.handlers.get(&job.handler).and_then(|routing| routing.on_buried.as_ref());
        let is_hook = job.overrides.as_ref().is_some_and(|overrides| overrides.hook_for.is_some());
        hook.or(self.defaults.on_buried.as_ref()).filter(|hook| !is_hook && ***hook != *Limit::NONE)
    }

    /// Builds the job that notifies `hook` of a burial, in the hook's queue or else the buried
    /// job's.
    pub fn build_hook_job(&self, hook: &Name, job: &Job, error: &JobError) -> NewJob {
        #[derive(Serialize)]
        struct HookPayload<'a> {
            job: BuriedJob<'a>,
            error: &'a JobError,
        }
        #[derive(Serialize)]
        struct BuriedJob<'a> {
            id: JobId,
            handler: &'a Name,
            queue: &'a Name,
            payload: Option<&'a Json>,
        }
        let Job { id, handler, queue, .. } = job;
        let build_payload = |payload| {
            Json::from_value(&HookPayload {
                job: BuriedJob { id: *id, handler, queue, payload },
                error,
            })
        };
        // A payload at the size or depth limit cannot be nested in another.
        let payload =
            build_payload(Some(&job.payload)).or_else(|_| build_payload(None)).unwrap_or_default();
        let queue = Some(self.get_handler_queue(hook, self).unwrap_or(queue).clone());
        NewJob { queue, hook_for: Some(*id), ..NewJob::new(hook.clone(), payload) }
    }

    pub fn is_rejecting_jobs(&self, queue: &Name) -> bool {
        self.paused.get(queue) == Some(&PauseMode::All)
    }

    /// Returns the retention of completed and cancelled jobs, and of buried jobs. `None` is
    /// unlimited.
    pub fn get_retention_periods(&self) -> (Option<Duration>, Option<Duration>) {
        let finished =
            self.retention.map_or(Some(Self::DEFAULT_RETENTION), |retention| retention.0);
        (finished, self.buried_retention.and_then(|retention| retention.0))
    }
}

impl Job {
    pub fn find_limit_binding<'a>(&'a self, policy: &'a Policy) -> Option<LimitBinding<'a>> {
        let overrides = self.overrides.as_deref();
        let key = overrides.and_then(|overrides| overrides.key.as_deref());
        let cost = overrides.and_then(|overrides| overrides.settings.cost);
        policy.find_limit_binding(&self.handler, &self.queue, key, cost)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct UnsupportedSetting {
    pub(super) section: &'static str,
    pub(super) name: String,
    pub(super) cause: String,
}

impl fmt::Display for UnsupportedSetting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { section, name, cause } = self;
        let effect = match *section {
            "limits" => "claims no job under it",
            "paused" => "treats the queue as paused",
            "tokens" => "refuses the token",
            "webhooks" => "sends it no event",
            _ => "prunes no job by it",
        };
        write!(
            f,
            "`{section}` entry {name} of the policy is from a newer release ({cause}), so this one {effect}"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_policy(json: &str) -> Policy {
        serde_json::from_str(json).unwrap()
    }

    #[test]
    fn applies_newest_settings_and_keeps_omitted_ones() {
        let mut stored =
            parse_policy(r#"{"retention":"36000d","handlers":{"h":{"queue":"a","cost":2}}}"#);
        stored.apply_declarations(&[], &[&parse_policy(r#"{"handlers":{"h":{"queue":"b"}}}"#)]);
        let expected = parse_policy(
            r#"{"retention":"36000d","handlers":{"h":{"queue":"b","cost":2}},"reroutes":[{"handler":"h","from":"a"}]}"#,
        );
        assert_eq!(parse_policy(&serde_json::to_string(&stored).unwrap()), expected);
    }

    #[test]
    fn prefers_handler_limit_then_queue_limit_then_default() {
        let policy = parse_policy(
            r#"{"limits":{"a":{},"b":{},"c":{}},"defaults":{"limit":"c"},"queues":{"q":"b"},
                "handlers":{"own":{"limit":"a"},"lifted":{"limit":"none"}}}"#,
        );
        let get_limit_name = |handler: &str, queue: &str| {
            let (handler, queue) = (handler.parse().unwrap(), queue.parse().unwrap());
            policy
                .find_limit_binding(&handler, &queue, None, None)
                .map_or("", |binding| binding.name)
        };
        let cases = [("own", "q"), ("x", "q"), ("lifted", "q"), ("x", "x"), ("lifted", "x")];
        assert_eq!(
            cases.map(|(handler, queue)| get_limit_name(handler, queue)),
            ["a", "b", "b", "c", ""]
        );
    }
}
