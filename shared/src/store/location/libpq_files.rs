//! libpq's connection service file and password file.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::parameters::GetVariable;
use crate::model::Invalid;

/// Returns the parameters of `service`, from the user's file or else the system's.
pub(super) fn read_service(
    service: &str,
    home_directory: Option<&Path>,
    get_variable: GetVariable,
) -> Result<Vec<(String, String)>, Invalid> {
    let user_file = get_variable("PGSERVICEFILE")
        .map(PathBuf::from)
        .or_else(|| Some(home_directory?.join(".pg_service.conf")));
    let system_directory = get_variable("PGSYSCONFDIR").unwrap_or("/etc/postgresql-common".into());
    let header = format!("[{service}]");
    for path in user_file.into_iter().chain([Path::new(&system_directory).join("pg_service.conf")])
    {
        let Ok(text) = fs::read_to_string(&path) else { continue };
        let mut lines = text.lines().map(str::trim);
        if !lines.any(|line| line.starts_with(&header)) {
            continue;
        }
        let parse_line = |line: &str| match line.split_once('=') {
            Some((key, value)) => Ok((key.to_owned(), value.to_owned())),
            None => Err(Invalid(format!("{}: {header} has a line with no =", path.display()))),
        };
        let section = lines.take_while(|line| !line.starts_with('['));
        return section
            .filter(|line| !line.is_empty() && !line.starts_with('#'))
            .map(parse_line)
            .collect();
    }
    Err(Invalid(format!(
        "the database service {service:?} is not defined in PGSERVICEFILE, ~/.pg_service.conf or {system_directory}/pg_service.conf"
    )))
}

/// Returns the password of the first line that matches `key`: host, port, database and user.
/// Like libpq, it ignores a file that other users can access.
pub(super) fn find_password(path: &Path, key: [&str; 4]) -> Option<String> {
    if fs::metadata(path).ok()?.permissions().mode() & 0o077 != 0 {
        return None;
    }
    let text = fs::read_to_string(path).ok()?;
    text.lines().filter(|line| !line.starts_with('#')).map(split_fields).find_map(|fields| {
        let is_match = fields.iter().zip(key).all(|(field, value)| field == "*" || field == value);
        fields.into_iter().nth(key.len()).filter(|_| is_match)
    })
}

fn split_fields(line: &str) -> Vec<String> {
    let (mut fields, mut field, mut characters) = (Vec::new(), String::new(), line.chars());
    while let Some(character) = characters.next() {
        match character {
            ':' => fields.push(std::mem::take(&mut field)),
            '\\' => field.push(characters.next().unwrap_or('\\')),
            other => field.push(other),
        }
    }
    fields.push(field);
    fields
}
