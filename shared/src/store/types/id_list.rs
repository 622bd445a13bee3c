//! Compact text encodings for columns: a list of job ids as `3,7-9,12`, and long text as a hash.

use core::fmt::NumBuffer;

use sha2::{Digest, Sha256};

pub(crate) fn hash_text(text: &str) -> String {
    hex::encode(Sha256::digest(text))
}

pub(crate) fn format_id_list(ids: impl IntoIterator<Item = i64>) -> String {
    let mut ids: Vec<i64> = ids.into_iter().collect();
    ids.sort_unstable();
    let (mut text, mut digits) = (String::new(), NumBuffer::new());
    for range in ids.chunk_by(|a, b| a + 1 == *b) {
        text.push_str(range[0].format_into(&mut digits));
        if let [_, .., last] = range {
            text.extend(["-", last.format_into(&mut digits)]);
        }
        text.push(',');
    }
    text.pop();
    text
}

pub(crate) fn parse_id_list(list: &str) -> impl Iterator<Item = i64> {
    let parse_range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.split(',').filter_map(parse_range).flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn round_trips_any_id_set() {
        let mut rng = fastrand::Rng::with_seed(1);
        for density in 0..=20 {
            let ids: Vec<i64> = (1..200).filter(|_| rng.u8(..20) < density).collect();
            assert!(parse_id_list(&format_id_list(ids.iter().rev().copied())).eq(ids));
        }
        assert_eq!(format_id_list([12, 3, 8, 7, 9]), "3,7-9,12");
    }
}
