//! The values that were used last, within a number of bytes.

use std::collections::VecDeque;

pub(super) type Digest = [u8; 32];

pub(super) struct Recent<T> {
    /// Each with its size, the last used at the back.
    entries: VecDeque<(Digest, usize, T)>,
    budget: usize,
}

impl<T: Clone> Recent<T> {
    pub fn new(budget: usize) -> Self {
        Self { entries: VecDeque::new(), budget }
    }

    pub fn get(&mut self, wanted: &Digest) -> Option<T> {
        let entry = self.entries.remove(self.entries.iter().position(|(digest, ..)| digest == wanted)?)?;
        self.entries.push_back(entry);
        self.entries.back().map(|(.., value)| value.clone())
    }

    pub fn put(&mut self, digest: Digest, bytes: usize, value: T) {
        self.entries.push_back((digest, bytes, value));
        let mut held: usize = self.entries.iter().map(|(_, bytes, _)| bytes).sum();
        while held > self.budget
            && let Some((_, bytes, _)) = self.entries.pop_front()
        {
            held -= bytes;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_goes() {
        let mut recent = Recent::new(10);
        for nth in 0..2 {
            recent.put([nth; 32], 4, nth);
        }
        recent.get(&[0; 32]);
        recent.put([2; 32], 4, 2);
        assert_eq!([0, 1, 2].map(|nth| recent.get(&[nth; 32])), [Some(0), None, Some(2)]);
    }
}
