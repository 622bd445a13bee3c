//! The `Operation` trait, its routing metadata, and the access checks of a call.

use schemars::JsonSchema;
use serde::{Serialize, de::DeserializeOwned};
use shiftboss_shared::model::{Grant, Invalid, JobRef, Name, NewJob, Role};
use shiftboss_shared::operations::{self, EnqueueBatcher, Error, Inspected, Result};
use shiftboss_shared::store::{self, Store};

use crate::config::Config;

const MAX_JOB_IDS: usize = 10_000;

/// The implementing type's doc comment is the operation's description in OpenAPI and MCP.
pub(crate) trait Operation: Serialize + DeserializeOwned + JsonSchema + 'static {
    const ROUTE: Route;
    type Reply: Serialize + DeserializeOwned + JsonSchema;

    async fn run(self, call: &Call<'_>) -> Result<Self::Reply>;
}

/// Takes pairs of a request struct and its `run` method. Derives the struct's serialization and
/// schema, and implements [`Operation`] for it. `#[route(...)]` calls a constructor of [`Route`].
macro_rules! define_operations {
    ($(
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident $({ $($fields:tt)* })? $(($($tuple_fields:tt)*);)?
        #[route($($route:tt)+)]
        async fn run $parameters:tt -> Result<$reply:ty> $body:block
    )+) => {$(
        #[derive(serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        $(#[$attribute])*
        $visibility struct $name $({ $($fields)* })? $(($($tuple_fields)*);)?

        impl super::operation::Operation for $name {
            const ROUTE: super::operation::Route = super::operation::Route::$($route)+;
            type Reply = $reply;

            async fn run $parameters -> Result<$reply> $body
        }
    )+};
}
pub(super) use define_operations;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Route {
    pub(crate) name: &'static str,
    pub(crate) method: &'static str,
    /// Relative to `/v1`. Each `{field}` placeholder is a field of the request.
    pub(crate) path: &'static str,
    pub(crate) role: Role,
    /// Whether the operation checks queue access. If `false`, queue-scoped tokens are rejected.
    pub(crate) checks_queues: bool,
    /// Whether the operation creates a resource, in which case it may also create the store.
    pub(crate) creates: bool,
}

impl Route {
    pub(crate) const fn new_get(name: &'static str, path: &'static str) -> Self {
        Self { name, method: "GET", path, role: Role::Viewer, checks_queues: false, creates: false }
    }

    pub(super) const fn new_post(name: &'static str, path: &'static str) -> Self {
        Self { method: "POST", role: Role::Operator, ..Self::new_get(name, path) }
    }

    pub(super) const fn new_put(name: &'static str, path: &'static str) -> Self {
        Self { method: "PUT", ..Self::new_post(name, path) }
    }

    pub(super) const fn new_delete(name: &'static str, path: &'static str) -> Self {
        Self { method: "DELETE", ..Self::new_post(name, path) }
    }

    pub(super) const fn new_create(name: &'static str, path: &'static str, role: Role) -> Self {
        Self { role, creates: true, ..Self::new_post(name, path) }
    }

    pub(super) const fn with_role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    pub(super) const fn with_queue_check(self) -> Self {
        Self { checks_queues: true, ..self }
    }

    pub(crate) fn is_read_only(&self) -> bool {
        self.method == "GET"
    }

    /// If `false`, the request's fields are in the query string.
    pub(crate) fn has_body(&self) -> bool {
        !matches!(self.method, "GET" | "DELETE")
    }

    pub(crate) fn has_path_parameter(&self, field: &str) -> bool {
        self.path.contains(&format!("{{{field}}}"))
    }

    pub(crate) fn check_access(&self, grant: &Grant) -> Result<()> {
        let Grant { name, role, .. } = grant;
        if *role < self.role {
            let message = format!("this needs the role {}, and {name} has {role}", self.role);
            return Err(Error::Forbidden(message));
        }
        if self.checks_queues { Ok(()) } else { check_queue_access(grant, None) }
    }
}

/// A `queue` of `None` requires access to all queues.
pub(crate) fn check_queue_access(grant: &Grant, queue: Option<&Name>) -> Result<()> {
    if grant.queues.is_empty() || queue.is_some_and(|queue| grant.matches_queue(queue)) {
        return Ok(());
    }
    let (name, patterns) = (&grant.name, grant.queues.join(", "));
    Err(Error::Forbidden(match queue {
        Some(_) => format!("{name} may use only the queues {patterns}"),
        None => format!("this needs access to every queue, and {name} may use only {patterns}"),
    }))
}

/// The store, config and caller's permissions for one execution of an operation.
pub(crate) struct Call<'a> {
    pub(super) store: Store,
    pub(super) config: &'a Config,
    pub(super) grant: &'a Grant,
    /// Called with the number of jobs that a bulk operation processed since the previous call.
    pub(crate) progress: &'a dyn Fn(usize),
    /// If set, single-job enqueues are group-committed with those of concurrent calls.
    pub(crate) batcher: Option<&'a EnqueueBatcher>,
}

impl<'a> Call<'a> {
    pub(crate) fn new(store: &Store, config: &'a Config, grant: &'a Grant) -> Self {
        let store = store::events::with_principal(store, &grant.name);
        Self { store, config, grant, progress: &|_| {}, batcher: None }
    }

    pub(super) fn check_queue(&self, queue: Option<&Name>) -> Result<()> {
        check_queue_access(self.grant, queue)
    }

    /// Checks the length of `ids`, and the caller's access to each job's queue.
    pub(super) async fn check_jobs(&self, ids: &[JobRef]) -> Result<()> {
        if ids.len() > MAX_JOB_IDS {
            return Err(Invalid(format!("one request names at most {MAX_JOB_IDS} jobs")).into());
        }
        for id in ids.iter().filter(|_| !self.grant.queues.is_empty()) {
            self.inspect_job(*id).await?;
        }
        Ok(())
    }

    pub(super) async fn inspect_job(&self, id: JobRef) -> Result<Inspected> {
        let job = operations::inspect_job(&self.store, id).await?;
        self.check_queue(Some(job.get_queue())).map(|()| job)
    }

    /// For a queue-scoped token, sets `job.queue` to the resolved queue and checks access to it, so
    /// that a later routing change cannot move the job outside the token's scope.
    pub(super) fn pin_queue(&self, job: &mut NewJob) -> Result<()> {
        if self.grant.queues.is_empty() {
            return Ok(());
        }
        let (policy, local_policy) =
            (store::policy::get_cached_policy(&self.store), &self.config.policy);
        // A pool may serve several queues, so an explicit queue could reach any of its handlers.
        if let Some(handler_queue) = policy.get_handler_queue(&job.handler, local_policy) {
            self.check_queue(Some(handler_queue))?;
        }
        job.queue = Some(policy.resolve_queue(job, local_policy).clone());
        self.check_queue(job.queue.as_ref())
    }

    /// Removes the `items` whose queue the caller may not access.
    pub(super) fn filter_by_queue<T>(
        &self,
        mut items: Vec<T>,
        get_queue: fn(&T) -> Option<&Name>,
    ) -> Vec<T> {
        items.retain(|item| self.check_queue(get_queue(item)).is_ok());
        items
    }
}
