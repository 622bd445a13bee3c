//! The flags for a bulk command's dry run, and for restricting it to the jobs that the dry run
//! counted.

use std::path::Path;

use shiftboss_shared::operations::{Confirmation, Snapshot};

use super::{failure::Result, input::read_file, output::Output};

/// A longer token is impractical to copy from a terminal.
const MAX_PRINTED_TOKEN_LENGTH: usize = 2000;
const MAX_TOKEN_FILE_BYTES: usize = 32 << 20;

#[derive(Debug, clap::Args)]
pub(super) struct ConfirmationFlags {
    /// Only count the jobs, and print the --snapshot that selects exactly those
    #[arg(long)]
    dry_run: bool,
    /// With --dry-run, include the snapshot in JSON, CSV or YAML output
    #[arg(long)]
    with_snapshot: bool,
    /// Change only the jobs that a dry run counted and whose status is unchanged: its token, or @FILE
    #[arg(long, value_name = "TOKEN")]
    snapshot: Option<String>,
}

impl ConfirmationFlags {
    pub(super) fn into_request(self, output: Output) -> Result<Confirmation> {
        let Self { dry_run, with_snapshot, snapshot } = self;
        let parse_snapshot = |argument: String| match argument.strip_prefix('@') {
            Some(path) => {
                String::from_utf8_lossy(&read_file(Path::new(path), MAX_TOKEN_FILE_BYTES)?).parse()
            }
            None => argument.parse(),
        };
        Ok(Confirmation {
            dry_run,
            with_snapshot: with_snapshot || dry_run && output.is_human_readable(),
            snapshot: snapshot.map(parse_snapshot).transpose()?,
        })
    }
}

/// `other_flags` lists the other flags that the confirmed command requires, each followed by a
/// space.
pub(super) fn print_snapshot_hint(output: Output, snapshot: Option<&Snapshot>, other_flags: &str) {
    let Some(snapshot) = snapshot.filter(|_| output.is_human_readable()) else { return };
    let token = snapshot.to_string();
    let instruction = if token.len() <= MAX_PRINTED_TOKEN_LENGTH {
        format!("replace --dry-run with {other_flags}--snapshot {token}")
    } else {
        format!(
            "save `snapshot` from --json --with-snapshot, and pass {other_flags}--snapshot @FILE"
        )
    };
    output.print_note(format_args!("To change only these jobs, {instruction}"));
}
