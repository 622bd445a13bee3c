//! The `doctor` command, which checks the store and this host's handlers.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use nix::unistd::{AccessFlags, access};
use shiftboss_shared::model::Invalid;
use shiftboss_shared::operations::{self, Finding};
use shiftboss_shared::store::{self, Access};

use super::{context::Context, failure::Result};
use crate::config::{Config, PoolFlags, PoolPlan};
use crate::log::escape_controls;
use crate::process::Program;

pub(super) async fn run_checks(context: &Context) -> Result<ExitCode> {
    let mut findings = check_store(&context.config).await;
    findings.extend(check_handlers(&context.config));
    let format_finding = |Finding { ok, check, finding, remedy }: &Finding| {
        let status = if *ok { "ok" } else { "PROBLEM" };
        let remedy =
            remedy.iter().map(|remedy| format!("{:21}Remedy: {}\n", "", escape_controls(remedy)));
        format!("{status:<9}{check:<12}{}\n{}", escape_controls(finding), String::from_iter(remedy))
    };
    context.output.print_reply(&findings, |_| findings.iter().map(format_finding).collect())?;
    Ok(ExitCode::from(u8::from(findings.iter().any(|finding| !finding.ok))))
}

async fn check_store(config: &Config) -> Vec<Finding> {
    const REMEDY: &str = "check the server's log";
    match store::open_store(config.location.clone(), Access::Validate).await {
        Ok((store, migration)) => {
            let findings = operations::diagnose_store(&store, migration).await;
            store.close().await;
            findings.unwrap_or_else(|error| vec![Finding::from_problem("database", error, REMEDY)])
        }
        Err(error) => {
            let is_unreachable = matches!(error, store::Error::Unreachable { .. });
            let check = if is_unreachable { "database" } else { "schema" };
            let text = error.to_string();
            let (finding, remedy) = text.rsplit_once("; ").unwrap_or((&text, REMEDY));
            vec![Finding::from_problem(check, finding, remedy)]
        }
    }
}

fn check_handlers(config: &Config) -> Vec<Finding> {
    match config.build_plan(&PoolFlags::default()) {
        _ if !config.has_work() => {
            vec![Finding::from_success("handlers", "this host's config runs none")]
        }
        Ok(plan) => Finding::from_problems(
            "handlers",
            plan.pools.iter().flat_map(find_pool_problems),
            "every pool's worker boots, and every command exists",
        ),
        Err(Invalid(message)) => {
            let summary = message.lines().next().unwrap_or_default();
            vec![Finding::from_problem("handlers", summary, "fix the config file")]
        }
    }
}

fn find_pool_problems(pool: &PoolPlan) -> Vec<(String, String)> {
    let launch = &pool.launch;
    let Program::Runner(commands) = &launch.program else {
        let error = launch.probe_worker(pool.settings.boot_timeout).err();
        let remedy = "run its `worker` manually, in its `directory`";
        let describe_error = |error| (format!("pool {}: {error}", launch.pool), remedy.into());
        return Vec::from_iter(error.map(describe_error));
    };
    let path = launch.environment.get(OsStr::new("PATH")).cloned().unwrap_or_default();
    let is_runnable = |program: &str| {
        let directories = match program.contains('/') {
            true => vec![PathBuf::new()],
            false => std::env::split_paths(&path).collect(),
        };
        let is_executable = |file: &Path| file.is_file() && access(file, AccessFlags::X_OK).is_ok();
        directories.iter().any(|base| is_executable(&launch.directory.join(base).join(program)))
    };
    let missing =
        commands.iter().filter(|(_, handler)| !is_runnable(handler.command.get_program()));
    let problems = missing.map(|(name, handler)| {
        let (program, directory) = (handler.command.get_program(), launch.directory.display());
        let finding = format!("handler {name}: {program:?} is missing, or not executable");
        (finding, format!("install it on PATH, or give its path from {directory}"))
    });
    problems.collect()
}
