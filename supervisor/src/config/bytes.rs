//! A size in the config file, such as `"512MiB"`.

use bytesize::ByteSize;
use serde::Deserialize;

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Bytes(pub(super) u64);

impl TryFrom<String> for Bytes {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let format_error = || format!("{text:?} is not a size such as \"512MiB\"");
        let size = text.parse::<ByteSize>().map_err(|_| format_error())?;
        Ok(Self(size.as_u64().min(1 << 60)))
    }
}
