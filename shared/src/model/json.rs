//! JSON that is passed through verbatim: payloads, results and progress.

use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, de::Error as _};
use serde_json::value::RawValue;

use super::Invalid;

const MAX_DEPTH: usize = 128;

/// Valid JSON on one line. Only white space between tokens is removed.
#[derive(Debug, Clone, Serialize)]
pub struct Json(Box<RawValue>);

impl Json {
    pub const MAX_BYTES: usize = 8 << 20;

    pub fn from_value(value: &impl Serialize) -> Result<Self, Invalid> {
        serde_json::value::to_raw_value(value).map_err(to_syntax_error)?.try_into()
    }

    pub fn as_str(&self) -> &str {
        self.0.get()
    }

    pub fn as_raw(&self) -> &RawValue {
        &self.0
    }

    /// Parses stored JSON, which is compact unless the row was edited. Compacts it only if it
    /// contains a line break, which would split a protocol message.
    #[cfg(feature = "store")]
    pub(crate) fn from_stored(bytes: &[u8]) -> Result<Self, Invalid> {
        let raw: Box<RawValue> = serde_json::from_slice(bytes).map_err(to_syntax_error)?;
        match memchr::memchr2(b'\n', b'\r', bytes) {
            None => Ok(Self(raw)),
            Some(_) => raw.try_into(),
        }
    }
}

/// The empty object.
impl Default for Json {
    fn default() -> Self {
        Self(RawValue::from_string("{}".into()).expect("an empty object is JSON"))
    }
}

impl FromStr for Json {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        serde_json::from_str::<Box<RawValue>>(text).map_err(to_syntax_error)?.try_into()
    }
}

impl TryFrom<Box<RawValue>> for Json {
    type Error = Invalid;

    fn try_from(raw: Box<RawValue>) -> Result<Self, Invalid> {
        let raw = match compact_json(raw.get())? {
            Some(compacted) => RawValue::from_string(compacted).map_err(to_syntax_error)?,
            None => raw,
        };
        match raw.get().len() {
            0..=Self::MAX_BYTES => Ok(Self(raw)),
            bytes => Err(Invalid(format!("{bytes} bytes of JSON is over the limit of 8 MiB"))),
        }
    }
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Box::<RawValue>::deserialize(deserializer)?.try_into().map_err(D::Error::custom)
    }
}

fn to_syntax_error(error: serde_json::Error) -> Invalid {
    Invalid(format!("not valid JSON: {error}"))
}

/// Checks the depth of the valid JSON `text`. Returns it without white space, or `None` if it has
/// none.
fn compact_json(text: &str) -> Result<Option<String>, Invalid> {
    let bytes = text.as_bytes();
    let (mut index, mut copied_end, mut depth) = (0, 0, 0);
    let mut compacted = String::new();
    while let Some(byte) = bytes.get(index) {
        match byte {
            b'"' => index = find_closing_quote(bytes, index + 1),
            b'[' | b'{' if depth == MAX_DEPTH => {
                return Err(Invalid(format!("JSON is nested past the limit of {MAX_DEPTH}")));
            }
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth -= 1,
            b' ' | b'\t' | b'\n' | b'\r' => {
                compacted.push_str(&text[copied_end..index]);
                copied_end = index + 1;
            }
            _ => {}
        }
        index += 1;
    }
    Ok((copied_end > 0).then(|| compacted + &text[copied_end..]))
}

fn find_closing_quote(bytes: &[u8], mut index: usize) -> usize {
    while let Some(offset) = memchr::memchr2(b'"', b'\\', &bytes[index..]) {
        if bytes[index + offset] == b'"' {
            return index + offset;
        }
        index += offset + 2;
    }
    bytes.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removes_only_white_space_between_tokens() {
        let mut rng = fastrand::Rng::with_seed(1);
        let atoms =
            ["1.50", "9007199254740993", "-0", "1E+2", r#"" a\\""#, r#""\" [ ""#, "\"🚀 \""];
        for _ in 0..2000 {
            let mut tokens = vec!["["];
            for _ in 0..rng.usize(0..6) {
                tokens.extend(["{", r#""k k""#, ":", atoms[rng.usize(..atoms.len())], "}", ","]);
            }
            tokens.extend(["null", "]"]);
            let gaps = ["", " ", "\r\n", "\t "];
            let padded: String =
                tokens.iter().flat_map(|token| [gaps[rng.usize(..4)], token]).collect();
            assert_eq!(padded.parse::<Json>().unwrap().as_str(), tokens.concat());
        }
    }

    #[test]
    fn enforces_and_reports_exact_depth_and_size_limits() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(nested(128).parse::<Json>().is_ok());
        assert!(nested(129).parse::<Json>().unwrap_err().0.contains("128"));
        let text = |bytes: usize| format!("\"{}\"", "x".repeat(bytes - 2));
        assert!(text(Json::MAX_BYTES).parse::<Json>().is_ok());
        assert!(text(Json::MAX_BYTES + 1).parse::<Json>().unwrap_err().0.contains("8 MiB"));
    }
}
