//! Splits a list into chunks of bounded total size.

/// Returns how many of the leading `sizes` fit in `max_bytes`. The first is counted regardless of
/// its size, so that every item is eventually processed.
pub fn count_fitting_items(sizes: impl IntoIterator<Item = usize>, max_bytes: usize) -> usize {
    let mut total_bytes = 0usize;
    let fitting = sizes.into_iter().enumerate().take_while(|(index, size)| {
        total_bytes = total_bytes.saturating_add(*size);
        *index == 0 || total_bytes <= max_bytes
    });
    fitting.count()
}

/// Yields consecutive chunks of `items`. Each fits in `max_bytes`, or has only one item.
pub fn split_by_bytes<T>(
    mut items: &[T],
    max_bytes: usize,
    get_size: fn(&T) -> usize,
) -> impl Iterator<Item = &[T]> {
    std::iter::from_fn(move || {
        let item_count = count_fitting_items(items.iter().map(get_size), max_bytes);
        items.split_off(..item_count).filter(|chunk| !chunk.is_empty())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn isolates_oversized_items_and_omits_none() {
        let chunks = Vec::from_iter(split_by_bytes(&[4, 6, 1, 25, 10, 0], 10, |size| *size));
        assert_eq!(chunks, [&[4, 6][..], &[1], &[25], &[10, 0]]);
        assert_eq!(split_by_bytes(&[], 10, |size| *size).count(), 0);
    }
}
