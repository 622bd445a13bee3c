//! The `serve` command, and the background server of `work --serve`.

use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::thread;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use shiftboss_shared::model::Name;
use shiftboss_shared::store::{self, Access, Store};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tokio::sync::oneshot;

use super::context::Context;
use super::failure::{Failure, Result};
use crate::config::{Config, ROOT_PASSWORD_VARIABLE};
use crate::http::{self, ListenerConfig, RootUser};

#[derive(Debug, Clone, Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Server")]
pub(super) struct ServeFlags {
    /// The address to listen on [default: 127.0.0.1]
    #[arg(long, value_name = "ADDRESS")]
    host: Option<String>,
    /// The port to listen on; 0 selects a free port [default: 4321]
    #[arg(long, value_name = "N")]
    port: Option<u16>,
    /// The path prefix of all routes, for use behind a reverse proxy
    #[arg(long, value_name = "PATH", value_parser = parse_base_path)]
    base_path: Option<String>,
    /// The name of a user with the admin role [default: $SHIFTBOSS_ROOT_USER]
    #[arg(long, value_name = "NAME")]
    root_user: Option<Name>,
    /// The root user's password; flags are visible to the host's other users [default: $SHIFTBOSS_ROOT_PASSWORD]
    #[arg(long, value_name = "PASSWORD")]
    root_password: Option<String>,
}

fn parse_base_path(text: &str) -> std::result::Result<String, &'static str> {
    let is_valid =
        text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-_.~".contains(&byte));
    let segments =
        text.split('/').filter(|segment| !segment.is_empty()).map(|segment| format!("/{segment}"));
    is_valid.then(|| segments.collect()).ok_or("use letters, digits and /-_.~, as in /jobs")
}

impl ServeFlags {
    fn resolve_root_user(&self, config: &Config) -> Result<Option<RootUser>> {
        let get_variable = |name| config.environment.get(name);
        let user = self.root_user.as_deref().or(get_variable("SHIFTBOSS_ROOT_USER"));
        let password = self.root_password.as_deref().or(get_variable(ROOT_PASSWORD_VARIABLE));
        match (user, password.filter(|password| !password.is_empty())) {
            (Some(user), Some(password)) => Ok(Some(RootUser::new(user.parse()?, password))),
            (None, None) => Ok(None),
            _ => Err(Failure::Usage("--root-user and --root-password require each other".into())),
        }
    }

    /// Checks that a root user or a token exists, then binds the listening socket.
    pub(super) async fn bind_listener(&self, config: &Config) -> Result<ListenerConfig> {
        let root_user = self.resolve_root_user(config)?;
        if root_user.is_none() && !has_tokens(config).await? {
            return Err(Failure::Usage(
                "no credentials are configured; run `shiftboss token add NAME --role ROLE`, or set \
                 --root-user and --root-password (SHIFTBOSS_ROOT_USER, SHIFTBOSS_ROOT_PASSWORD)"
                    .into(),
            ));
        }
        let (host, port) = (self.host.as_deref().unwrap_or("127.0.0.1"), self.port.unwrap_or(4321));
        let socket = TcpListener::bind((host, port)).map_err(|error| {
            Failure::Failed(format!("cannot listen on {host}, port {port}: {error}"))
        })?;
        let base_path = self.base_path.clone().unwrap_or_default();
        Ok(ListenerConfig {
            socket,
            base_path,
            root_user,
            payload_budget: config.get_payload_budget(),
        })
    }
}

async fn has_tokens(config: &Config) -> store::Result<bool> {
    let store = match store::open_store(config.location.clone(), Access::Validate).await {
        Err(store::Error::Missing(_)) => return Ok(false),
        opened => opened?.0,
    };
    let policy = store::policy::load_policy(&store).await;
    store.close().await;
    Ok(!policy?.tokens.is_empty())
}

async fn run_server(
    listener: ListenerConfig,
    store: Store,
    config: Config,
    shutdown_signal: impl Future<Output = ()>,
) -> Result<()> {
    store::connections::configure_long_lived_store(&store, Duration::MAX).await?;
    let address = listener.socket.local_addr()?;
    tracing::info!("serving http://{address}{}/", listener.base_path);
    if !address.ip().is_loopback() {
        tracing::warn!("the server has no TLS, and other hosts can reach it; use a TLS proxy");
    }
    Ok(http::run_server(listener, store, config, shutdown_signal).await?)
}

/// The usual soft limit of 1,024 is too low for the maximum number of connections. If raising it
/// fails, the server accepts fewer. Under `work --serve`, the supervisor raises it.
fn raise_descriptor_limit() {
    if let Ok((_, hard_limit)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit);
    }
}

pub(super) async fn run_command(context: &Context, flags: ServeFlags) -> Result<()> {
    let (config, (signal_reader, signal_writer)) = (&context.config, UnixStream::pair()?);
    raise_descriptor_limit();
    let listener = flags.bind_listener(config).await?;
    let store = context.open_store(true).await?.clone();
    for signal in [SIGTERM, SIGINT] {
        signal_hook::low_level::pipe::register(signal, signal_writer.try_clone()?)?;
    }
    // Ignores SIGHUP, because the server has no state to reload.
    signal_hook::flag::register(SIGHUP, Arc::<AtomicBool>::default())?;
    let signal_reader = shiftboss_shared::read_readiness::ReadReadiness::new(&signal_reader)?;
    let console = context.start_log(config.get_log_format(), false)?;
    tracing::info!("using {}", config.describe_source());
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
    let shutdown_signal = async { drop(signal_reader.wait_for_data().await) };
    let result =
        run_server(listener, store, Config::from_flags(&context.flags)?, shutdown_signal).await;
    console.flush_queue();
    result
}

/// A server on a separate thread, so that requests cannot block the supervisor. Stops on drop.
pub(super) struct BackgroundServer(Option<(oneshot::Sender<()>, thread::JoinHandle<()>)>);

impl BackgroundServer {
    pub(super) fn start_thread(mut listener: ListenerConfig, context: &Context) -> Result<Self> {
        listener.payload_budget = listener.payload_budget.to_half();
        let ((stop_sender, stop_receiver), mut config) =
            (oneshot::channel(), Config::from_flags(&context.flags)?);
        // A local policy would become stale, because the supervisor republishes it on each reload.
        config.policy = Default::default();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let run_until_stopped = async move || -> Result<()> {
            let (store, _) = store::open_store(config.location.clone(), Access::Validate).await?;
            let shutdown_signal = async { drop(stop_receiver.await) };
            let result = run_server(listener, store.clone(), config, shutdown_signal).await;
            store.close().await;
            result
        };
        let thread =
            thread::Builder::new().name("http".into()).stack_size(8 << 20).spawn(move || {
                if let Err(failure) = runtime.block_on(run_until_stopped()) {
                    tracing::error!("the server has stopped: {failure}");
                }
                runtime.shutdown_background();
            })?;
        Ok(Self(Some((stop_sender, thread))))
    }
}

impl Drop for BackgroundServer {
    fn drop(&mut self) {
        if let Some((stop_sender, thread)) = self.0.take() {
            drop(stop_sender);
            let _ = thread.join();
        }
    }
}
