//! Splits a connection string into parameters, without interpreting them.
//!
//! No error repeats a value, which may be a password or part of one.

use std::{ops::Range, path::Path};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::parameters::{Parameters, normalize_key};
use super::url_syntax::{create_url_error, decode_component, split_port};
use crate::model::Invalid;

/// The keys, normalized, with which a `key=value` string is recognized.
const LEADING_KEYWORDS: &[&str] =
    &["host", "hostaddr", "port", "dbname", "user", "password", "service", "unixsocket"];
/// The parameters, normalized, whose value is a path.
const PATH_PARAMETERS: &[&str] = &[
    "sslrootcert",
    "sslca",
    "sslcapath",
    "sslcert",
    "sslkey",
    "sslcrl",
    "sslcrldir",
    "sslcrlpath",
    "passfile",
    "socket",
];
const ENCODED_IN_PATH: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

#[derive(Clone, Copy)]
pub(super) enum Syntax {
    /// `user:password@host:port,host:port/dbname?key=value&key=value`
    Url,
    /// libpq's `key=value key='quoted value'`
    Keywords,
    /// PDO's `key=value;key=value`
    Pdo,
}

pub(super) struct ConnectionString {
    /// The input, with its relative paths made absolute.
    pub(super) text: String,
    pub(super) parameters: Parameters,
}

struct Pair {
    key: String,
    value: String,
    /// The position of the encoded value in the connection string.
    value_range: Range<usize>,
}

impl ConnectionString {
    /// `start` is the offset of the first byte after the scheme and its `//`.
    pub(super) fn parse(
        text: &str,
        start: usize,
        syntax: Syntax,
        directory: &Path,
    ) -> Result<Self, Invalid> {
        let mut parameters = Parameters::default();
        let mut pairs = match syntax {
            Syntax::Url => {
                let query_start = text[start..].find('?').map_or(text.len(), |index| start + index);
                if text.contains('#') {
                    return Err(create_url_error("it holds a stray #"));
                }
                parse_authority_and_path(&text[start..query_start], &mut parameters)?;
                parse_query(text, (query_start + 1).min(text.len()))?
            }
            Syntax::Keywords => parse_keywords(text)?,
            Syntax::Pdo => split_pairs(text, start, ';').collect(),
        };
        let mut text = text.to_owned();
        for pair in pairs.iter_mut().rev().filter(|pair| pair.has_relative_path()) {
            pair.value = directory.join(&pair.value).to_string_lossy().into();
            text.replace_range(pair.value_range.clone(), &encode_value(&pair.value, syntax));
        }
        parameters.override_parameters(pairs.into_iter().map(|pair| (pair.key, pair.value)));
        Ok(Self { text, parameters })
    }
}

impl Pair {
    fn has_relative_path(&self) -> bool {
        PATH_PARAMETERS.contains(&normalize_key(&self.key).as_str())
            && !matches!(self.value.as_str(), "" | "system")
            && !self.value.starts_with('/')
    }
}

/// Whether `text` is in libpq's `key=value` syntax. ADO.NET's, with semicolons, is not.
pub(super) fn has_libpq_keywords(text: &str) -> bool {
    let is_keyword = |key: &str| key.trim().chars().all(|c| c.is_ascii_lowercase() || c == '_');
    text.split_once('=').is_some_and(|(key, remainder)| {
        is_keyword(key) && !remainder.split(' ').next().unwrap_or_default().contains(';')
    }) && text.split([' ', '\t', '\n', '=']).any(|word| LEADING_KEYWORDS.contains(&word))
}

pub(super) fn has_pdo_keywords(text: &str) -> bool {
    text.split_once('=').is_some_and(|(key, _)| LEADING_KEYWORDS.contains(&&*normalize_key(key)))
}

/// Whether `text` is a connection string in an unsupported syntax, and so not a file's name.
pub(super) fn has_other_syntax(text: &str) -> bool {
    let text = text.to_lowercase();
    let markers = ["://", "@tcp(", "@unix(", "host=", "dbname=", "data source=", "password="];
    markers.iter().any(|marker| text.contains(marker)) || text.contains('=') && text.contains(';')
}

fn encode_value(value: &str, syntax: Syntax) -> String {
    match syntax {
        Syntax::Url => utf8_percent_encode(value, ENCODED_IN_PATH).to_string(),
        Syntax::Keywords => format!("'{}'", value.replace('\\', r"\\").replace('\'', r"\'")),
        Syntax::Pdo => value.into(),
    }
}

fn parse_authority_and_path(text: &str, parameters: &mut Parameters) -> Result<(), Invalid> {
    let (authority, path) = text.trim_end().split_once('/').unwrap_or((text.trim_end(), ""));
    // An unencoded password can be parsed as part of the host, path or query, which messages show.
    if path.contains('@') {
        return Err(create_url_error("it holds a stray @"));
    }
    let (credentials, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    // Go's MySQL driver writes `tcp(host:port)`.
    let hosts =
        hosts.strip_prefix("tcp(").and_then(|inner| inner.strip_suffix(')')).unwrap_or(hosts);
    let (names, ports): (Vec<_>, Vec<_>) = hosts.split(',').map(split_port).unzip();
    let (names, ports) = (names.join(","), ports.join(","));
    let ports = if ports.chars().all(|c| c == ',') { "" } else { &ports };
    let components = [
        ("user", user),
        ("password", password),
        ("host", &names),
        ("port", ports),
        ("dbname", path.trim_start_matches('/')),
    ];
    for (key, value) in components.into_iter().filter(|(_, value)| !value.is_empty()) {
        parameters.set_default(key, decode_component(value)?);
    }
    Ok(())
}

fn split_pairs(text: &str, start: usize, separator: char) -> impl Iterator<Item = Pair> {
    let mut offset = start;
    text[start..].split(separator).filter_map(move |segment| {
        let end = offset + segment.trim_end().len();
        offset += segment.len() + 1;
        let (key, value) = segment.trim().split_once('=').unwrap_or((segment.trim(), ""));
        let value_range = end - value.len()..end;
        (!key.is_empty()).then(|| Pair { key: key.into(), value: value.into(), value_range })
    })
}

fn parse_query(text: &str, start: usize) -> Result<Vec<Pair>, Invalid> {
    let decode_pair = |Pair { key, value, value_range }| {
        if key.contains('@') {
            return Err(create_url_error("it holds a stray @"));
        }
        // A second ? would make the parser include the parameters after it in this one's value.
        if key != "password"
            && value.split_once('?').is_some_and(|(_, remainder)| remainder.contains('='))
        {
            return Err(create_url_error("it holds a second ?, where an & is expected"));
        }
        // A plus sign is literal in libpq, but SQLAlchemy writes spaces with it.
        let has_spaces = key.starts_with("options") || normalize_key(&key) == "applicationname";
        let value = if has_spaces { value.replace('+', " ") } else { value };
        Ok(Pair { key: decode_component(&key)?, value: decode_component(&value)?, value_range })
    };
    split_pairs(text, start, '&').map(decode_pair).collect()
}

fn parse_keywords(text: &str) -> Result<Vec<Pair>, Invalid> {
    let create_error = |reason| Invalid(format!("the key=value connection string {reason}"));
    let (mut pairs, mut remainder) = (Vec::new(), text.trim_start());
    while !remainder.is_empty() {
        let (key, after_key) = remainder
            .split_once('=')
            .filter(|(key, _)| !key.trim_end().contains(char::is_whitespace))
            .ok_or_else(|| create_error("has a word with no =; quote a value that has spaces"))?;
        let encoded = after_key.trim_start();
        let is_quoted = encoded.starts_with('\'');
        let (mut characters, mut value) =
            (encoded[usize::from(is_quoted)..].chars(), String::new());
        let length = loop {
            let position = encoded.len() - characters.as_str().len();
            match characters.next() {
                None if is_quoted => return Err(create_error("has an unterminated quote")),
                None => break position,
                Some('\'') if is_quoted => break position + 1,
                Some(c) if c.is_whitespace() && !is_quoted => break position,
                Some('\\') => value.extend(characters.next()),
                Some(c) => value.push(c),
            }
        };
        let start = text.len() - encoded.len();
        pairs.push(Pair { key: key.trim_end().into(), value, value_range: start..start + length });
        remainder = encoded[length..].trim_start();
    }
    Ok(pairs)
}
