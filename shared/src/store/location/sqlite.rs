//! The URLs with which frameworks name a SQLite file.

use std::path::{Path, PathBuf};

use super::url_syntax::decode_component;
use crate::model::Invalid;

pub(super) fn create_memory_error() -> Invalid {
    Invalid("a database in memory would lose its jobs; give the path of a SQLite file".into())
}

/// `remainder` is the text after `scheme:`.
pub(super) fn parse_url(
    scheme: &str,
    remainder: &str,
    directory: &Path,
) -> Result<PathBuf, Invalid> {
    let (encoded_path, query) = remainder.split_once('?').unwrap_or((remainder, ""));
    for pair in query.split('&') {
        match pair.split_once('=').unwrap_or((pair, "")) {
            ("mode", "memory") | ("vfs", "memdb") => return Err(create_memory_error()),
            (key @ "mode", "ro")
            | (key @ "immutable", "1" | "true")
            | (key @ ("key" | "password" | "cipher"), _) => {
                return Err(Invalid(format!(
                    "the database parameter {key:?} is not supported; a SQLite store is writable and unencrypted"
                )));
            }
            _ => {}
        }
    }
    let decoded_path = decode_component(encoded_path)?;
    let (authority, path) = match decoded_path.strip_prefix("//") {
        Some(remainder) => remainder.split_at(remainder.find('/').unwrap_or(remainder.len())),
        None => ("", decoded_path.as_str()),
    };
    if authority.contains('@') || scheme == "file" && !matches!(authority, "" | "localhost" | ".") {
        return Err(Invalid("a SQLite URL cannot name a host or credentials".into()));
    }
    let path = match authority {
        "localhost" => path.to_owned(),
        "" if decoded_path.starts_with("///") && !matches!(scheme, "file" | "sqlite3") => {
            resolve_triple_slash(path, directory).to_owned()
        }
        _ => format!("{authority}{path}"),
    };
    if matches!(path.trim_start_matches('/'), "" | ":memory:" | "file::memory:") {
        return Err(create_memory_error());
    }
    // Prisma resolves `file:./dev.db` against the directory of its schema.
    let (resolved, prisma_path) = (directory.join(&path), directory.join("prisma").join(&path));
    let is_prisma = scheme == "file" && !resolved.exists() && prisma_path.exists();
    Ok(if is_prisma { prisma_path } else { resolved }.components().collect())
}

/// `sqlite:///a/b.db` is relative in SQLAlchemy and Django, and absolute in sqlx and Sequel. It is
/// relative here, unless only the absolute path's directory exists.
fn resolve_triple_slash<'a>(absolute: &'a str, directory: &Path) -> &'a str {
    // SQLAlchemy's `uri=true` nests a `file:` URI.
    if let Some(nested) = absolute.strip_prefix("/file:") {
        return nested;
    }
    let relative = &absolute[1..];
    let has_parent = |path: &str| directory.join(path).parent().is_some_and(Path::is_dir);
    if !has_parent(relative) && has_parent(absolute) { absolute } else { relative }
}
