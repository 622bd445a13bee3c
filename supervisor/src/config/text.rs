//! Reads user-written text files.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use shiftboss_shared::model::Invalid;

const MAX_FILE_BYTES: usize = 64 << 20;

/// Reads a config file, an `env_file` or a workflow definition.
pub(super) fn read_text_file(path: &Path) -> Result<String, Invalid> {
    let text = match File::open(path).and_then(|file| read_bounded_file(file, MAX_FILE_BYTES)) {
        Ok(Some(bytes)) => decode_utf8(&bytes).map(String::from).map_err(|error| error.0),
        Ok(None) => Err(format!("it is over the limit of {} MiB", MAX_FILE_BYTES >> 20)),
        Err(error) => Err(describe_dangling_link(path).unwrap_or_else(|| error.to_string())),
    };
    text.map_err(|error| Invalid(format!("cannot read {}: {error}", path.display())))
}

/// Returns `None` unless `path` is a symbolic link whose target does not exist.
pub(super) fn describe_dangling_link(path: &Path) -> Option<String> {
    let target = path.read_link().ok().filter(|_| matches!(path.try_exists(), Ok(false)))?;
    Some(format!("it is a symbolic link to {}, which does not exist", target.display()))
}

/// Returns `None` if `file` is larger than `max_bytes`.
pub(crate) fn read_bounded_file(file: File, max_bytes: usize) -> io::Result<Option<Vec<u8>>> {
    if file.metadata()?.len() > max_bytes as u64 {
        return Ok(None);
    }
    let mut bytes = Vec::new();
    let size = file.take(max_bytes as u64 + 1).read_to_end(&mut bytes)?;
    Ok((size <= max_bytes).then_some(bytes))
}

/// Strips the byte-order mark that Windows editors add. In joined files, any line can have one.
pub(crate) fn decode_utf8(bytes: &[u8]) -> Result<&str, Invalid> {
    let text = str::from_utf8(bytes)
        .map_err(|_| Invalid("it is not UTF-8; save or convert it as UTF-8".into()))?;
    Ok(text.trim_start_matches('\u{feff}'))
}
