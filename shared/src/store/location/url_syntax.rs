//! Decoding of URL components. No error message includes the input, which may be a password.

use percent_encoding::percent_decode_str;

use crate::model::Invalid;

pub(super) fn create_url_error(reason: &str) -> Invalid {
    Invalid(format!(
        "the database URL is not valid: {reason}; percent-encode any / ? # or @ in its password"
    ))
}

pub(super) fn decode_component(text: &str) -> Result<String, Invalid> {
    match percent_decode_str(text).decode_utf8() {
        Ok(decoded) if !decoded.contains('\0') => Ok(decoded.into()),
        _ => Err(create_url_error("it encodes a NUL or invalid UTF-8")),
    }
}

/// Splits `host:port` or `[address]:port`. The port is empty if there is none.
pub(super) fn split_port(host: &str) -> (&str, &str) {
    if let Some((address, remainder)) =
        host.strip_prefix('[').and_then(|remainder| remainder.split_once(']'))
    {
        return (address, remainder.strip_prefix(':').unwrap_or(remainder));
    }
    match host.split_once(':') {
        Some((name, port)) if !host.starts_with('/') && !port.contains(':') => (name, port),
        _ => (host, ""),
    }
}
