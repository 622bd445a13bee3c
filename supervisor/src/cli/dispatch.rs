//! The `dispatch` command, and the job flags that it shares with `schedule add`.

use std::path::PathBuf;

use clap::{Arg, ArgMatches, Command, value_parser};
use indicatif::HumanCount;
use shiftboss_shared::model::{JOB_OPTIONS, JobOption, Json, Name, NewJob};
use shiftboss_shared::operations;

use super::context::Context;
use super::failure::Result;
use super::input::dialect::parse_delimiter;
use super::input::{self, InputFormat, JobFile};
use super::output::format_count;
use crate::api::{self, jobs::DispatchMany};

/// The job flags of both `dispatch` and `schedule add`.
#[derive(Debug, clap::Args)]
pub(super) struct JobFlags {
    /// The handler that runs the job
    pub(super) handler: Name,
    /// JSON, @FILE, or - for standard input [default: {}]
    #[arg(long, value_name = "JSON", allow_hyphen_values = true)]
    payload: Option<String>,
    #[command(flatten)]
    options: OptionFlags<true>,
}

impl JobFlags {
    pub(super) fn into_job(self) -> Result<NewJob> {
        self.options.apply_flags(NewJob::new(self.handler, input::read_payload(self.payload)?))
    }
}

/// The flags of the [`JOB_OPTIONS`] whose `is_schedule_key` equals `IS_SCHEDULE_KEY`. Holds the
/// text of each flag that was passed.
#[derive(Debug)]
struct OptionFlags<const IS_SCHEDULE_KEY: bool>(Vec<(&'static JobOption, String)>);

impl<const IS_SCHEDULE_KEY: bool> OptionFlags<IS_SCHEDULE_KEY> {
    fn list_options() -> impl Iterator<Item = &'static JobOption> {
        let options = JOB_OPTIONS.iter().filter(|option| option.flag.is_some());
        options.filter(|option| option.is_schedule_key == IS_SCHEDULE_KEY)
    }

    fn apply_flags(&self, mut job: NewJob) -> Result<NewJob> {
        self.0.iter().try_for_each(|(option, text)| (option.parse_flag)(&mut job, text))?;
        Ok(job)
    }
}

fn build_flag(option: &'static JobOption) -> Arg {
    let (value_name, help) = option.flag.unwrap_or_default();
    let validate = |text: &str| {
        (option.parse_flag)(&mut NewJob::new(Name::get_default(), Json::default()), text)
    };
    // clap needs a `&'static str`. The command is built a constant number of times.
    let long_name: &str = option.name.replace('_', "-").leak();
    let flag = Arg::new(option.name).long(long_name).value_name(value_name).help(help);
    match option.name {
        "priority" => {
            flag.value_parser(value_parser!(i16)).default_value("0").allow_negative_numbers(true)
        }
        "at" => flag.value_parser(validate).conflicts_with("delay"),
        _ => flag.value_parser(validate),
    }
}

impl<const IS_SCHEDULE_KEY: bool> clap::Args for OptionFlags<IS_SCHEDULE_KEY> {
    fn augment_args(command: Command) -> Command {
        command.args(Self::list_options().map(build_flag))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<const IS_SCHEDULE_KEY: bool> clap::FromArgMatches for OptionFlags<IS_SCHEDULE_KEY> {
    fn from_arg_matches(matches: &ArgMatches) -> clap::error::Result<Self> {
        let flags = Self::list_options().filter_map(|option| {
            Some((option, matches.get_raw(option.name)?.next()?.to_str()?.to_owned()))
        });
        Ok(Self(flags.collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> clap::error::Result<()> {
        Self::from_arg_matches(matches).map(|flags| self.0.extend(flags.0))
    }
}

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    job: JobFlags,
    #[command(flatten)]
    single_job_options: OptionFlags<false>,
    /// Enqueue a job for each line of JSON in FILE, each element of a .json array, or each row of a .csv or .tsv; - is standard input. The enqueue is atomic
    #[arg(long, value_name = "FILE", help_heading = "Many jobs")]
    #[arg(conflicts_with_all = ["payload", "idempotency_key", "unique_key"])]
    from: Option<PathBuf>,
    /// The lines are text; each becomes the payload {FIELD: line}
    #[arg(long, value_name = "FIELD", requires = "from", help_heading = "Many jobs")]
    lines: Option<String>,
    /// The file is CSV with a header, and this character, or `tab`, separates its columns [default: detected in a .csv]
    #[arg(long, value_name = "CHAR", requires = "from", conflicts_with = "lines", value_parser = parse_delimiter, help_heading = "Many jobs")]
    delimiter: Option<u8>,
    /// The lines end with NUL, as from `find -print0`
    #[arg(short = '0', long, requires = "lines", help_heading = "Many jobs")]
    null: bool,
    /// Skip the lines whose FIELD value was already enqueued for this handler and queue, so that a rerun adds only what is new
    #[arg(long, value_name = "FIELD", requires = "from", help_heading = "Many jobs")]
    idempotency_field: Option<String>,
}

pub(super) async fn run_dispatch(context: &Context, args: Args) -> Result<()> {
    let job = args.single_job_options.apply_flags(args.job.into_job()?)?;
    job.validate_keys()?;
    // A single job's keys may contain braces, unless they enclose a field name of its payload.
    job.reject_placeholders(|field| {
        args.from.is_some() || input::parse_fields(&job.payload).contains_key(field)
    })?;

    let Some(path) = args.from else {
        let receipt = context.call_api(api::jobs::Dispatch(job)).await?;
        if receipt.deduplicated {
            context.output.print_note("A job with this key exists, so none was added");
        }
        return context.output.print_reply(&receipt, |receipt| receipt.id.to_string());
    };
    let has_extension =
        |extension| path.extension().is_some_and(|actual| actual.eq_ignore_ascii_case(extension));
    let format = match args.lines {
        Some(field) => InputFormat::Text { field, is_nul_terminated: args.null },
        None if args.delimiter.is_some() || has_extension("csv") => {
            InputFormat::Csv(args.delimiter)
        }
        None if has_extension("tsv") => InputFormat::Csv(Some(b'\t')),
        None if has_extension("json") => InputFormat::JsonDocument,
        None => InputFormat::JsonLines,
    };
    let is_json_lines = matches!(format, InputFormat::JsonLines);
    let jobs = JobFile::open_path(&path, format, job, args.idempotency_field)?;
    let total = match context.get_remote().await? {
        Some(_) => context.call_api(DispatchMany::from_jobs(jobs.read_jobs())?).await?.total,
        None => {
            let (store, local_policy) = (context.open_store(true).await?, &context.config.policy);
            operations::dispatch_job_stream(store, local_policy, || jobs.read_jobs()).await?
        }
    };
    let is_array = |job: NewJob| job.payload.as_str().starts_with('[');
    if is_json_lines
        && (total.added, total.skipped) == (1, 0)
        && jobs.read_jobs().flatten().next().is_some_and(is_array)
    {
        context.output.print_note(
            "The input is one line, so its array is one payload; a .json file gives a job per element",
        );
    }
    let (added, skipped) =
        (format_count(total.added as u64, "job"), HumanCount(total.skipped as u64));
    context.output.print_reply(&total, |_| format!("Added {added}, skipped {skipped}"))
}
