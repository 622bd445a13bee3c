//! Deserializes human-readable text lossily, so that an unpaired surrogate does not invalidate the
//! message.

use serde::{Deserialize, Deserializer};
use serde_bytes::ByteBuf;

pub(crate) fn deserialize_optional_text<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<String>, D::Error> {
    Ok(Option::<ByteBuf>::deserialize(deserializer)?
        .map(|bytes| String::from_utf8_lossy(&bytes).into()))
}

pub(crate) fn deserialize_text<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<String, D::Error> {
    deserialize_optional_text(deserializer).map(Option::unwrap_or_default)
}
