//! The files that the scripted worker shares with its test: the execution log, which has one line
//! per event, and gates, which block jobs until the test creates them.

use std::fs::{File, OpenOptions};
use std::io::Write;
use std::path::{Path, PathBuf};

use shiftboss_worker::Job;

pub const FILE_NAME: &str = "execution.log";

#[derive(Debug, Clone)]
pub struct LogEntry {
    /// `start`, `end`, `overlap` or `excess`.
    pub event: String,
    pub job: i64,
    pub pid: i32,
    pub tag: String,
}

/// Parses the complete lines of `text`. A worker may still be writing the last one.
pub(super) fn parse_entries(text: &str) -> Vec<LogEntry> {
    let complete_lines = text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
    let entries = complete_lines.map(|line| {
        let fields: Vec<&str> = line.splitn(4, ' ').collect();
        LogEntry {
            event: fields[0].into(),
            job: fields[1].parse().unwrap(),
            pid: fields[2].parse().unwrap(),
            tag: fields[3].into(),
        }
    });
    entries.collect()
}

pub(super) fn record_event(event: &str, job: &Job, tag: &str) {
    let line = format!("{event} {} {} {tag}\n", job.id(), std::process::id());
    open_for_append(FILE_NAME).write_all(line.as_bytes()).unwrap();
}

/// Opens or creates the file `name` in the test's directory.
pub(super) fn open_for_append(name: &str) -> File {
    OpenOptions::new().append(true).create(true).open(get_test_path(name)).unwrap()
}

pub(super) fn is_gate_open(gate: &str) -> bool {
    get_test_path(&format!("{gate}.gate")).exists()
}

fn get_test_path(name: &str) -> PathBuf {
    Path::new(&std::env::var_os("TEST_DIRECTORY").unwrap()).join(name)
}
