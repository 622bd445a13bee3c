//! Builds a supervisor's plan from the config's pools and the command-line overrides.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::mem::take;
use std::num::NonZeroUsize;
use std::path::Path;
use std::time::Duration;

use shiftboss_shared::model::{
    Declaration, DeclarationKind, Invalid, Name, Policy, Schedule, Settings, Span,
};
use shiftboss_shared::protocol::CONCURRENCY_VARIABLE;
use shiftboss_shared::store::PublisherIdentity;
use shiftboss_worker::runner::CommandHandler;

use super::environment::Environment;
use super::file::{CommandLine, PoolSection};
use super::loader::{Config, ROOT_PASSWORD_VARIABLE, SAMPLE};
use super::payload_budget::PayloadBudget;
use crate::pool::{PoolSettings, RecycleLimits};
use crate::process::{LaunchSpec, Program};
use crate::scaling::{Bounds, Reserve};

const MAX_WORKERS: usize = 1024;

/// Overrides for the only pool, or for the pool that `--pool` selects.
#[derive(Debug, Clone, Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Pool")]
pub(crate) struct PoolFlags {
    /// Run only this pool of the config file
    #[arg(long, value_name = "NAME")]
    pub(crate) pool: Option<Name>,
    /// The queues to serve, strictly in this order [default: `default` and those that handlers name,
    /// in turn]
    #[arg(long, value_name = "A,B", value_delimiter = ',', value_parser = |text: &str| text.trim().parse::<Name>())]
    pub(crate) queue: Vec<Name>,
    /// A fixed number of workers [default: 1]
    #[arg(long, value_name = "N", conflicts_with_all = ["min_workers", "max_workers"])]
    workers: Option<usize>,
    /// The minimum size of an adaptive pool; may be 0 [default: 1]
    #[arg(long, value_name = "N")]
    min_workers: Option<usize>,
    /// The maximum size of an adaptive pool
    #[arg(long, value_name = "N")]
    max_workers: Option<usize>,
    /// The maximum number of concurrent jobs in a worker that has slots
    #[arg(long, value_name = "N")]
    concurrency: Option<NonZeroUsize>,
    /// How long an excess worker stays idle before it exits [default: 15s]
    #[arg(long, value_name = "DURATION")]
    idle_grace: Option<Span>,
    /// A program that implements the worker protocol [default: run the handlers that have a
    /// `command`]
    #[arg(last = true, value_name = "PROGRAM")]
    pub(crate) program: Vec<OsString>,
}

impl PoolFlags {
    pub(crate) fn from_program(program: Vec<OsString>) -> Self {
        Self { program, ..Self::default() }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Plan {
    pub(crate) pools: Vec<PoolPlan>,
    pub(crate) policy: Policy,
    pub(crate) schedules: BTreeMap<Name, Schedule>,
    pub(crate) grace: Duration,
    pub(crate) lease: Duration,
    pub(crate) reserve: Reserve,
    pub(crate) payload_budget: PayloadBudget,
    pub(crate) webhooks: WebhookSettings,
    /// The store's location, formatted for display.
    pub(crate) store: String,
}

/// This host's configuration for webhook deliveries.
#[derive(Debug, Clone)]
pub(crate) struct WebhookSettings {
    pub(crate) allow_link_local: bool,
    pub(crate) environment: Environment,
}

#[derive(Debug, Clone)]
pub(crate) struct PoolPlan {
    pub(crate) queues: Vec<Name>,
    /// True if no queues were listed, so the pool also serves those that its workers announce.
    pub(crate) follows_routes: bool,
    pub(crate) bounds: Bounds,
    pub(crate) settings: PoolSettings,
    pub(crate) launch: LaunchSpec,
}

impl Plan {
    pub(crate) fn list_declarations(&self, publisher: &PublisherIdentity) -> Vec<Declaration> {
        let (mut settings, mut workflows) = (self.policy.clone(), Policy::default());
        (workflows.workflows, workflows.plans) =
            (take(&mut settings.workflows), take(&mut settings.plans));
        let schedule_names = self.schedules.keys().cloned();
        vec![
            publisher.build_declaration(DeclarationKind::Config, settings, schedule_names),
            publisher.build_declaration(DeclarationKind::Workflows, workflows, []),
        ]
    }
}

impl PoolPlan {
    /// Returns the declaration of a pool whose workers announced `handlers`.
    pub(crate) fn declare_handlers(
        &self,
        publisher: &PublisherIdentity,
        handlers: &BTreeMap<Name, Settings>,
    ) -> Declaration {
        let program = match &self.launch.program {
            Program::Runner(_) => String::new(),
            Program::Worker(program, arguments) => format!("{program:?} {arguments:?}"),
        };
        let config = Policy::from_handlers(&self.settings.handlers, &Settings::default());
        let kind = DeclarationKind::Worker { pool: self.launch.pool.clone(), program };
        let policy = Policy::from_announcement(handlers, &config);
        publisher.build_declaration(kind, policy, handlers.keys().cloned())
    }
}

impl Config {
    /// Creates a unique identity for a process that publishes this config.
    pub(crate) fn create_publisher(&self) -> PublisherIdentity {
        let config_path = self.path.as_ref().map_or_default(|path| path.display().to_string());
        let token = format!("{:016x}", fastrand::u64(..));
        PublisherIdentity { token, host: crate::host::get_host_name(), config_path }
    }

    /// Returns the declaration of a process that only ticks schedules.
    pub(crate) fn declare_settings(&self, publisher: &PublisherIdentity) -> Declaration {
        let schedule_names = self.file.schedules.keys().cloned();
        publisher.build_declaration(DeclarationKind::Config, self.policy.clone(), schedule_names)
    }

    pub(crate) fn build_plan(&self, flags: &PoolFlags) -> Result<Plan, Invalid> {
        let mut sections = self.file.pools.clone();
        let pool_names = Vec::from_iter(sections.keys().map(|name| &**name)).join(", ");
        if sections.is_empty() {
            sections.insert(Name::get_default(), PoolSection::default());
        }
        if let Some(selected) = &flags.pool {
            sections.retain(|name, _| name == selected);
            if sections.is_empty() {
                let message = format!("there is no pool {selected}; the config has [{pool_names}]");
                return Err(Invalid(message));
            }
        }
        if sections.len() > 1 && *flags != PoolFlags::default() {
            let message = format!("use --pool to select the pool for these flags: {pool_names}");
            return Err(Invalid(message));
        }
        let pools = sections.into_iter().map(|(name, section)| {
            self.build_pool_plan(&name, section, flags)
                .map_err(|error| Invalid(format!("pool {name}: {error}")))
        });
        let mut policy = self.policy.clone();
        for workflow in self.workflows.load_workflows()? {
            policy.workflows.insert(workflow.get_name().clone(), workflow.hash().into());
            let hash = workflow.hash().into();
            policy.plans.insert(hash, serde_json::Value::from(workflow).to_string());
        }
        Ok(Plan {
            pools: pools.collect::<Result<_, _>>()?,
            policy,
            schedules: self.list_schedules(),
            grace: self.file.grace.map_or(Duration::from_secs(30), |span| span.0),
            lease: self.file.lease.map_or(Duration::from_secs(60), |lease| lease.0),
            reserve: Reserve {
                cores: self.file.reserve_cpu.0,
                memory: self.file.reserve_memory.map(|bytes| bytes.0),
            },
            payload_budget: self.file.payload_budget,
            webhooks: WebhookSettings {
                allow_link_local: self.file.allow_link_local_webhooks,
                environment: self.environment.clone(),
            },
            store: self.location.to_string(),
        })
    }

    fn build_pool_plan(
        &self,
        name: &Name,
        section: PoolSection,
        flags: &PoolFlags,
    ) -> Result<PoolPlan, Invalid> {
        let program = self.get_program(&section, flags)?;
        let is_runner = matches!(program, Program::Runner(_));
        let concurrency = flags.concurrency.or(section.concurrency);
        if is_runner && concurrency.is_some_and(|slots| slots.get() > 1) {
            let message = "a worker runs one command at a time; set `workers`, not `concurrency`";
            return Err(Invalid(message.into()));
        }
        let handlers = self.file.handlers.iter();
        let from_flags = (!flags.queue.is_empty()).then(|| flags.queue.clone());
        let explicit_queues = from_flags.or(section.queues.clone());
        let mut queues = explicit_queues.clone().unwrap_or_else(|| {
            let matching =
                handlers.clone().filter(|(_, handler)| handler.command.is_some() == is_runner);
            let routed = matching.filter_map(|(_, handler)| handler.settings.queue.clone());
            let fallback = self.file.defaults.settings.queue.clone();
            [Name::get_default()].into_iter().chain(fallback).chain(routed).collect()
        });
        let mut unique = HashSet::new();
        queues.retain(|queue| unique.insert(queue.clone()));
        if queues.is_empty() {
            return Err(Invalid("`queues` is empty".into()));
        }
        // A program on the command line is resolved from the working directory.
        let directory = match &section.directory {
            Some(path) => self.directory.join(path),
            None if flags.program.is_empty() => self.directory.clone(),
            None => self.working_dir.clone(),
        };
        let settings = handlers.map(|(name, handler)| (name.clone(), handler.settings.clone()));
        let idle_grace = flags.idle_grace.or(section.idle_grace);
        let bounds = resolve_bounds(&section, flags).map_err(Invalid)?;
        let environment = self.build_worker_environment(&section, concurrency)?;
        Ok(PoolPlan {
            queues,
            follows_routes: explicit_queues.is_none(),
            bounds,
            settings: PoolSettings {
                idle_grace: idle_grace.map_or(Duration::from_secs(15), |span| span.0),
                boot_timeout: section.boot_timeout.map_or(Duration::from_secs(60), |span| span.0),
                concurrency,
                recycle: RecycleLimits {
                    jobs: section.recycle.jobs.map(u64::from),
                    memory: section.recycle.memory.map(|bytes| bytes.0),
                    age: section.recycle.age.map(|age| age.0),
                },
                handlers: settings.collect(),
                defaults: self.file.defaults.settings.clone(),
                limits: self.file.limits.keys().cloned().collect(),
            },
            launch: LaunchSpec { pool: name.clone(), program, directory, environment },
        })
    }

    fn get_program(&self, section: &PoolSection, flags: &PoolFlags) -> Result<Program, Invalid> {
        let argv: Vec<OsString> = match &section.worker {
            _ if !flags.program.is_empty() => flags.program.clone(),
            Some(CommandLine::Array(argv)) => argv.iter().map(OsString::from).collect(),
            Some(CommandLine::Line(line)) => ["sh", "-c", line].map(OsString::from).into(),
            None => return self.build_runner_program(),
        };
        let (program, arguments) =
            argv.split_first().ok_or_else(|| Invalid("`worker` is empty".into()))?;
        Ok(Program::Worker(program.clone(), arguments.into()))
    }

    fn build_runner_program(&self) -> Result<Program, Invalid> {
        let defaults = &self.file.defaults;
        let commands = self.file.handlers.iter().filter_map(|(name, handler)| {
            let CommandHandler { command, stdin, output_dir } = handler.command.clone()?;
            let output_dir = output_dir.as_ref().or(defaults.output_dir.as_ref());
            let output_dir = output_dir.map(|path| self.directory.join(path));
            let stdin = stdin.or(defaults.stdin);
            Some((name.clone(), CommandHandler { command, stdin, output_dir }))
        });
        let commands: BTreeMap<_, _> = commands.collect();
        if commands.is_empty() {
            return Err(Invalid(format!(
                "nothing to run: no handler has a `command`, and no worker program was given.\n\
                 Name one after `--`, or run `shiftboss init` to write this shiftboss.toml:\n\n{SAMPLE}"
            )));
        }
        Ok(Program::Runner(commands))
    }

    fn build_worker_environment(
        &self,
        section: &PoolSection,
        concurrency: Option<NonZeroUsize>,
    ) -> Result<BTreeMap<OsString, OsString>, Invalid> {
        let mut variables = self.environment.0.clone();
        for inherited in [
            CONCURRENCY_VARIABLE,
            ROOT_PASSWORD_VARIABLE,
            "SHIFTBOSS_SERVER",
            "SHIFTBOSS_TOKEN",
            "NOTIFY_SOCKET",
            "WATCHDOG_PID",
            "WATCHDOG_USEC",
            "LISTEN_PID",
            "LISTEN_FDS",
            "JOURNAL_STREAM",
        ] {
            variables.remove(&OsString::from(inherited));
        }
        // These variables let a job run `shiftboss dispatch` against the same store.
        let mut set_variable = |name: &str, value: OsString| variables.insert(name.into(), value);
        set_variable("SHIFTBOSS_DATABASE", self.location.database.to_connection_string());
        set_variable("SHIFTBOSS_SCHEMA", self.location.schema().unwrap_or_default().into());
        set_variable("SHIFTBOSS_TABLE_PREFIX", self.location.prefix().into());
        if let Some(slots) = concurrency {
            set_variable(CONCURRENCY_VARIABLE, slots.to_string().into());
        }
        set_variable("SHIFTBOSS_CONFIG", self.path.clone().unwrap_or_default().into());
        if let Some(directory) = std::env::current_exe().ok().as_deref().and_then(Path::parent) {
            let path = self.environment.get("PATH").unwrap_or("/usr/local/bin:/usr/bin:/bin");
            set_variable("PATH", format!("{path}:{}", directory.display()).into());
        }
        for (name, value) in &section.env {
            let value = self.environment.expand_value(&format!("env.{name}"), value)?;
            set_variable(name, value.into());
        }
        Ok(variables)
    }
}

fn resolve_bounds(section: &PoolSection, flags: &PoolFlags) -> Result<Bounds, String> {
    if section.workers.is_some() && section.min_workers.or(section.max_workers).is_some() {
        return Err("set either `workers`, or `min_workers` and `max_workers`".into());
    }
    let (min, max) = match (flags.workers, flags.min_workers, flags.max_workers) {
        (Some(fixed), ..) => (Some(fixed), Some(fixed)),
        (None, None, None) => {
            (section.workers.or(section.min_workers), section.workers.or(section.max_workers))
        }
        (None, None, Some(max)) => (section.min_workers.map(|min| min.min(max)), Some(max)),
        (None, min, max) => (min, max.or(section.max_workers)),
    };
    match (min.unwrap_or(1), max) {
        (_, None) if min.is_some() => {
            Err("a minimum needs a maximum: add --max-workers or `max_workers`".into())
        }
        (_, Some(0)) => Err("the number of workers must be at least 1".into()),
        (_, Some(max)) if max > MAX_WORKERS => {
            Err(format!("{max} workers is over the limit of {MAX_WORKERS}"))
        }
        (min, Some(max)) if min > max => {
            Err(format!("the minimum of {min} workers is above the maximum of {max}"))
        }
        (min, max) => Ok(Bounds { min, max: max.unwrap_or(1) }),
    }
}
