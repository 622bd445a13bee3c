//! Pagination of list operations.

use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use shiftboss_shared::as_text;
use shiftboss_shared::model::Invalid;
use shiftboss_shared::operations::{Page, Paging};

const MAX_OFFSET: u32 = 1_000_000;

/// Serialized as a string, because JavaScript rounds 64-bit integers.
#[derive(Debug, Clone, Copy)]
pub(crate) struct PageCursor(i64);

as_text!(PageCursor, "The `cursor` of the previous page");

impl FromStr for PageCursor {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let position = text.parse().ok().filter(|position| *position >= 0);
        position.map(Self).ok_or_else(|| Invalid(format!("{text:?} is not a cursor")))
    }
}

impl fmt::Display for PageCursor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
pub(crate) struct PageRequest {
    /// Maximum number of items; the default is 50.
    #[schemars(range(min = 1, max = 1000))]
    pub(crate) limit: Option<u32>,
    /// Number of items to skip.
    #[schemars(range(max = MAX_OFFSET))]
    pub(crate) offset: Option<u32>,
    pub(crate) cursor: Option<PageCursor>,
}

impl PageRequest {
    pub(crate) const MAX_LIMIT: u32 = 1000;

    pub(super) fn to_paging(self) -> Result<Paging, Invalid> {
        match (self.limit.unwrap_or(50), self.offset.unwrap_or(0)) {
            (limit @ 1..=Self::MAX_LIMIT, offset @ ..=MAX_OFFSET) => {
                let cursor = self.cursor.map(|cursor| cursor.0);
                Ok(Paging { cursor, offset: offset as usize, limit: limit as usize })
            }
            (1..=Self::MAX_LIMIT, _) => {
                Err(Invalid(format!("an offset is at most {MAX_OFFSET}; use the cursor")))
            }
            _ => Err(Invalid(format!("a page has from 1 to {} items", Self::MAX_LIMIT))),
        }
    }
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "PageOf{T}")]
pub(crate) struct PageReply<T> {
    pub(crate) items: Vec<T>,
    /// The cursor of the next page, if there is one.
    pub(crate) cursor: Option<PageCursor>,
}

impl<T> From<Page<T>> for PageReply<T> {
    fn from(Page { items, cursor }: Page<T>) -> Self {
        Self { items, cursor: cursor.map(PageCursor) }
    }
}
