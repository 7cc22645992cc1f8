//! Rows that stand for no token, such as an image's, are keyed by a hash of their content.
//! Invariant: a hit never ends among such rows, so it has matched all of the hash or none.

/// No vocabulary has an id with this bit.
const CONTENT: u32 = 1 << 31;

/// Gives a run of rows the keys of its content, in place of its tokens. A token must follow the run.
pub fn key_by_content(keys: &mut [u32], digest: &[u8; 32]) {
    let words = digest.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word) | CONTENT);
    for (key, word) in keys.iter_mut().zip(words.cycle()) {
        *key = word;
    }
}

/// `len`, or the start of the run of content that it would cut.
pub(crate) fn outside_content(keys: &[u32], len: usize) -> usize {
    if keys.get(len).is_some_and(|key| key & CONTENT == 0) {
        return len;
    }
    keys[..len].iter().rposition(|key| key & CONTENT == 0).map_or(0, |last| last + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_length_inside_a_run_moves() {
        let mut keys = [7; 7];
        key_by_content(&mut keys[2..5], &[0; 32]);
        assert_eq!([0, 1, 2, 3, 4, 5, 6, 7].map(|len| outside_content(&keys, len)), [0, 1, 2, 2, 2, 5, 6, 7]);
        assert_eq!(outside_content(&keys[..4], 4), 2, "the rest of the run may be missing");
    }
}
