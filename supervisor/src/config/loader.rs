//! Finds and loads the config file and the environment, and resolves the store's location.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use shiftboss_shared::model::{Invalid, Limit, Name, Policy, Schedule};
use shiftboss_shared::store::{Access, Database, Location};

use super::environment::Environment;
use super::file::{ConfigFile, Migrate};
use super::{schedule, text::read_text_file, workflows::WorkflowDirectory};

pub(crate) const FILE_NAME: &str = "shiftboss.toml";
pub(crate) const ROOT_PASSWORD_VARIABLE: &str = "SHIFTBOSS_ROOT_PASSWORD";
pub(crate) const SAMPLE: &str = include_str!("sample.toml");

/// The global flags that select the config file and the store.
#[derive(Debug, Clone, Default, clap::Args)]
#[command(next_help_heading = "Store")]
pub(crate) struct StoreFlags {
    /// The config file [default: $SHIFTBOSS_CONFIG, ./shiftboss.toml, /etc/shiftboss/shiftboss.toml]
    #[arg(long, global = true, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// A postgres:// or mysql:// URL, or a SQLite file [default: $SHIFTBOSS_DATABASE, the config's,
    /// $DATABASE_URL, shiftboss.db]
    #[arg(long, global = true, value_name = "URL|FILE")]
    database: Option<String>,
    /// The schema that holds the tables
    #[arg(long, global = true, value_name = "NAME")]
    schema: Option<String>,
    /// The prefix of the table names [default: shiftboss_]
    #[arg(long, global = true, value_name = "PREFIX")]
    table_prefix: Option<String>,
    /// Use this server's API instead of the database [default: $SHIFTBOSS_SERVER]
    #[arg(long, global = true, value_name = "URL")]
    server: Option<String>,
    /// The token for --server [default: $SHIFTBOSS_TOKEN]
    #[arg(long, global = true)]
    token: Option<String>,
}

pub(crate) struct Config {
    pub(crate) path: Option<PathBuf>,
    /// The base directory for relative paths in the file.
    pub(crate) directory: PathBuf,
    pub(crate) workflows: WorkflowDirectory,
    pub(super) working_dir: PathBuf,
    pub(super) file: ConfigFile,
    pub(crate) environment: Environment,
    /// Unused if `server` is set.
    pub(crate) location: Location,
    pub(crate) server: Option<String>,
    pub(crate) token: Option<String>,
    /// This config's values for the settings that all hosts share.
    pub(crate) policy: Policy,
}

impl Config {
    pub(crate) fn from_flags(flags: &StoreFlags) -> Result<Self, Invalid> {
        let working_dir = std::env::current_dir()
            .map_err(|error| Invalid(format!("cannot find the current directory: {error}")))?;
        let mut environment = Environment::from_process();
        let explicit_path =
            flags.config.clone().or_else(|| environment.get("SHIFTBOSS_CONFIG").map(PathBuf::from));
        let defaults =
            [&*working_dir, Path::new("/etc/shiftboss")].map(|base| base.join(FILE_NAME));
        let may_exist =
            |path: &PathBuf| path.is_symlink() || !matches!(path.try_exists(), Ok(false));
        // Symbolic links are not resolved, so that a reload follows a link that a deploy replaced.
        let path = explicit_path.map(|path| working_dir.join(path).components().collect());
        let path = path.or_else(|| defaults.into_iter().find(may_exist));
        let directory = path.as_deref().and_then(Path::parent).unwrap_or(&working_dir).to_owned();
        let file = match &path {
            Some(path) => ConfigFile::from_toml(&read_text_file(path)?)
                .map_err(|error| Invalid(format!("{}{error}", path.display())))?,
            None => ConfigFile::default(),
        };
        if let Some(env_file) = &file.env_file {
            let path = directory.join(env_file);
            environment
                .load_env_file(&read_text_file(&path)?)
                .map_err(|error| Invalid(format!("{}: {error}", path.display())))?;
        }

        let get_variable = |name: &str| environment.get(name).map(str::to_owned);
        let server = match (&flags.server, &flags.database) {
            (Some(_), Some(_)) => Err(Invalid("pass --server or --database, not both".into()))?,
            (None, Some(_)) => None,
            (server, None) => server.clone().or(get_variable("SHIFTBOSS_SERVER")),
        };
        let token = flags.token.clone().or(get_variable("SHIFTBOSS_TOKEN"));
        // `env_file` may set the `PG*` variables, and has not been exported yet.
        let parse_database = |text: &str, directory: &Path| {
            Database::parse_with_environment(text, directory, &get_variable)
        };
        let database =
            match (flags.database.clone().or(get_variable("SHIFTBOSS_DATABASE")), &file.database) {
                _ if server.is_some() => Database::parse("shiftboss.db", &directory),
                (Some(text), _) => parse_database(&text, &working_dir),
                (None, Some(text)) => {
                    parse_database(&environment.expand_value("database", text)?, &directory)
                }
                (None, None) => match get_variable("DATABASE_URL") {
                    Some(text) => parse_database(&text, &working_dir)
                        .map_err(|error| Invalid(format!("DATABASE_URL: {error}"))),
                    None => Database::parse("shiftboss.db", &directory),
                },
            }?;
        let schema =
            flags.schema.clone().or(get_variable("SHIFTBOSS_SCHEMA")).or(file.schema.clone());
        let prefix = flags.table_prefix.clone().or(get_variable("SHIFTBOSS_TABLE_PREFIX"));
        let prefix = prefix.or(file.table_prefix.clone());
        let mut location = Location::new(database, schema, prefix)?;
        location.wakeups = file.wakeups.unwrap_or(true);
        let policy = build_policy(&file).map_err(|error| {
            Invalid(format!("{}: {error}", path.as_deref().unwrap_or(FILE_NAME.as_ref()).display()))
        })?;

        Ok(Self {
            path,
            workflows: WorkflowDirectory(directory.join("workflows")),
            directory,
            working_dir,
            file,
            environment,
            location,
            server,
            token,
            policy,
        })
    }

    /// Returns the access mode with which writing commands open the store.
    pub(crate) fn get_write_access(&self) -> Access {
        self.file.migrate.into()
    }

    pub(crate) fn get_log_format(&self) -> crate::log::LogFormat {
        self.file.log_format
    }

    pub(crate) fn get_payload_budget(&self) -> super::payload_budget::PayloadBudget {
        self.file.payload_budget
    }

    pub(crate) fn is_link_local_allowed(&self) -> bool {
        self.file.allow_link_local_webhooks
    }

    /// Returns whether the file defines a pool, or a handler with a `command`.
    pub(crate) fn has_work(&self) -> bool {
        !self.file.pools.is_empty()
            || self.file.handlers.values().any(|handler| handler.command.is_some())
    }

    pub(crate) fn has_handler(&self, name: &Name) -> bool {
        self.file.handlers.contains_key(name)
    }

    pub(crate) fn list_schedules(&self) -> BTreeMap<Name, Schedule> {
        let declared = self.file.schedules.iter();
        declared.map(|(name, schedule)| (name.clone(), schedule.0.clone())).collect()
    }

    /// Describes the server, or the store and config file, for a log message.
    pub(crate) fn describe_source(&self) -> String {
        match &self.path {
            _ if let Some(url) = &self.server => format!("server {url}"),
            Some(path) => format!("store {}, config {}", self.location, path.display()),
            None => format!("store {}, no config file", self.location),
        }
    }
}

impl From<Migrate> for Access {
    fn from(mode: Migrate) -> Self {
        match mode {
            Migrate::Auto => Self::Migrate,
            Migrate::ValidateOnly => Self::Validate,
        }
    }
}

fn build_policy(file: &ConfigFile) -> Result<Policy, Invalid> {
    if file.limits.contains_key(Limit::NONE) {
        return Err(Invalid("a limit cannot be named \"none\", which means no limit".into()));
    }
    let handlers = file.handlers.iter().map(|(name, handler)| (name, &handler.settings));
    let mut policy = Policy::from_handlers(handlers, &file.defaults.settings);
    policy.limits = file.limits.iter().map(|(name, limit)| (name.clone(), limit.0)).collect();
    policy.queues =
        file.queues.iter().map(|(name, queue)| (name.clone(), queue.limit.clone())).collect();
    (policy.retention, policy.buried_retention) = (file.retention, file.buried_retention);
    policy.validate_limits()?;
    for (name, schedule::Declared(Schedule { job, .. })) in &file.schedules {
        let binding = job.find_limit_binding(policy.resolve_queue(job, &policy), &policy);
        let result = binding.map_or(Ok(()), |binding| binding.validate_cost());
        result.map_err(|error| Invalid(format!("schedule {name}: {error}")))?;
    }
    Ok(policy)
}
