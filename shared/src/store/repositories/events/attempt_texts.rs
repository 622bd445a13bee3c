//! Adds the errors and output of attempts to log entries. They may be large, so they are read last,
//! and only for the entries of one page.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::model::{Event, JobError, LogEntry, count_fitting_items, split_by_bytes};
use crate::store::engine::{Session, Store, parse_json, values};
use crate::store::types::Result;

/// Bounds the total size of a page's texts. Each of the server's event streams holds a few pages.
const MAX_PAGE_BYTES: usize = 256 << 10;
const MAX_QUERY_BYTES: usize = 1 << 20;
/// The maximum size of the result of `JobError::to_truncated`.
const MAX_ERROR_BYTES: usize = 2200;

const SELECT_TEXT_SIZES: &str = "
    SELECT job_id, number, CAST(octet_length(error) AS bigint), CAST(octet_length(output) AS bigint)
    FROM @attempts WHERE job_id IN ? AND (error IS NOT NULL OR output IS NOT NULL)";

/// Completes as many leading `entries` as fit in a page, and returns their count.
pub async fn complete_log_page(store: &Store, entries: &mut [(i64, LogEntry)]) -> Result<usize> {
    add_attempt_texts(&mut Session::open_reader(store).await?, entries).await
}

pub(super) async fn add_attempt_texts(
    session: &mut Session,
    entries: &mut [(i64, LogEntry)],
) -> Result<usize> {
    let is_output = |entry: &LogEntry| entry.event == Event::Debug;
    let get_attempt_key = |entry: &LogEntry| {
        let number = entry.attempt.filter(|_| is_output(entry) || entry.seconds.is_some())?;
        Some((entry.get_subject_id(), number))
    };
    let keys = entries.iter().filter_map(|(_, entry)| get_attempt_key(entry));
    let job_ids = Vec::from_iter(BTreeSet::from_iter(keys.map(|(job_id, _)| job_id)));
    if job_ids.is_empty() {
        return Ok(entries.len());
    }
    let rows: Vec<(i64, i64, Option<i64>, Option<i64>)> =
        session.fetch_all(SELECT_TEXT_SIZES, &values![&job_ids]).await?;
    let sizes = rows.into_iter().map(|(id, number, error, output)| ((id, number), (error, output)));
    let sizes = HashMap::<_, _>::from_iter(sizes);
    let get_stored_size = |entry: &LogEntry| {
        let (error, output) = sizes.get(&get_attempt_key(entry)?)?;
        Some(if is_output(entry) { (*output)? } else { (*error)? } as usize)
    };
    let page_sizes = entries.iter().map(|(_, entry)| match get_stored_size(entry).unwrap_or(0) {
        size if is_output(entry) => size,
        size => size.min(MAX_ERROR_BYTES),
    });
    let entry_count = count_fitting_items(page_sizes, MAX_PAGE_BYTES);
    // By column and attempt number: the job id, entry index and size of each text.
    let mut groups = BTreeMap::<_, Vec<(i64, usize, usize)>>::new();
    for (index, (_, entry)) in entries[..entry_count].iter().enumerate() {
        if let Some(((job_id, number), size)) = get_attempt_key(entry).zip(get_stored_size(entry)) {
            let column = if is_output(entry) { "output" } else { "error" };
            groups.entry((column, number)).or_default().push((job_id, index, size));
        }
    }
    for ((column, number), texts) in groups {
        let sql =
            format!("SELECT job_id, {column} FROM @attempts WHERE job_id IN ? AND number = ?");
        for chunk in split_by_bytes(&texts, MAX_QUERY_BYTES, |(.., size)| *size) {
            let job_ids = Vec::from_iter(chunk.iter().map(|(job_id, ..)| *job_id));
            let rows = session.fetch_all(&sql, &values![&job_ids, number]).await?;
            let texts = HashMap::<i64, Option<Vec<u8>>>::from_iter(rows);
            for (job_id, index, _) in chunk {
                let (entry, text) =
                    (&mut entries[*index].1, texts.get(job_id).and_then(Option::as_deref));
                if is_output(entry) {
                    entry.message = text.map(|text| String::from_utf8_lossy(text).into());
                } else {
                    entry.error = parse_json(text, "error")?.as_ref().map(JobError::to_truncated);
                }
            }
        }
    }
    Ok(entry_count)
}
