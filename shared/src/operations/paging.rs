//! Pages of list results.

/// The requested page of a list.
#[derive(Debug, Clone, Copy)]
pub struct Paging {
    pub cursor: Option<i64>,
    pub offset: usize,
    pub limit: usize,
}

#[derive(Debug, Clone)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// The cursor of the next page, or `None` on the last page.
    pub cursor: Option<i64>,
}

impl<T> Page<T> {
    /// `items` contains at most `paging.limit + 1` items, each with the cursor that follows it.
    pub(super) fn from_items(items: impl IntoIterator<Item = (i64, T)>, paging: Paging) -> Self {
        let (cursors, mut items): (Vec<i64>, Vec<T>) = items.into_iter().unzip();
        let cursor = (items.len() > paging.limit).then(|| cursors[paging.limit.saturating_sub(1)]);
        items.truncate(paging.limit);
        Self { items, cursor }
    }
}
