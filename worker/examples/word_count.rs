//! A worker with one typed handler.
//!
//! ```sh
//! cargo build --example word_count
//! shiftboss dispatch count_words --payload '{"path":"README.md"}'
//! shiftboss flush -- target/debug/examples/word_count
//! ```

use std::{path::PathBuf, process::ExitCode};

use serde::{Deserialize, Serialize};
use shiftboss_worker::{Failure, Job, Worker};

#[derive(Deserialize)]
struct Document {
    path: PathBuf,
}

#[derive(Serialize)]
struct Count {
    words: usize,
}

fn count_words(job: &Job, document: Document) -> Result<Count, Failure> {
    job.log(format_args!("reading {}", document.path.display()));
    let text = std::fs::read_to_string(document.path)?;
    Ok(Count { words: text.split_whitespace().count() })
}

fn main() -> ExitCode {
    Worker::new().handler("count_words", count_words).run()
}
