//! The names of handlers, queues, pools, limits and schedules.

use std::sync::{Arc, LazyLock};
use std::{borrow::Borrow, fmt, ops::Deref, str::FromStr};

use serde::{Deserialize, Serialize};

use super::Invalid;

const MAX_NAME_BYTES: usize = 200;

/// A name that is safe to print and to store, and cheap to clone.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(Arc<str>);

impl Name {
    /// Returns the name of the implicit queue and pool.
    pub fn get_default() -> Self {
        Self::get_default_ref().clone()
    }

    pub fn get_default_ref() -> &'static Self {
        static DEFAULT: LazyLock<Name> = LazyLock::new(|| Name("default".into()));
        &DEFAULT
    }

    /// Skips validation, which the store applied when it wrote `name`.
    #[cfg(feature = "store")]
    pub(crate) fn from_stored(name: &str) -> Self {
        Self(name.into())
    }
}

impl FromStr for Name {
    type Err = Invalid;

    fn from_str(name: &str) -> Result<Self, Invalid> {
        let message = if name.is_empty() {
            "a name cannot be empty".to_owned()
        } else if name.len() > MAX_NAME_BYTES {
            format!("a name of {} bytes is over the limit of {MAX_NAME_BYTES}", name.len())
        } else if name.contains(|c: char| c.is_control() || c == ',') {
            format!("the name {name:?} holds a comma or a control character")
        } else if name.trim() != name {
            format!("the name {name:?} starts or ends with white space")
        } else {
            return Ok(Self(name.into()));
        };
        Err(Invalid(message))
    }
}

impl TryFrom<String> for Name {
    type Error = Invalid;

    fn try_from(name: String) -> Result<Self, Invalid> {
        name.parse()
    }
}

/// Converts a step's `key`, which is validated as a name, to the job's field.
impl From<Name> for Option<String> {
    fn from(name: Name) -> Self {
        Some(name.to_string())
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for Name {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rejects_names_that_cannot_be_listed_or_printed() {
        for name in ["", "a,b", "a\nb", "\u{1b}[2J", " mail", &"x".repeat(201)] {
            assert!(name.parse::<Name>().is_err(), "{name:?}");
        }
        for name in ["App\\Jobs\\Send", "mail.résumé", "two words", &"x".repeat(200)] {
            assert_eq!(&*name.parse::<Name>().unwrap(), name);
        }
    }
}
