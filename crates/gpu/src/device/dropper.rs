//! Lets a test drop one command buffer without a word, as Metal may. The writes that go with a submission are one.

#[derive(Default)]
pub struct Dropper {
    dropped: Option<usize>,
    seen: usize,
    keeps_writes: bool,
}

impl Dropper {
    pub fn of(dropped: Option<usize>) -> Self {
        Self { dropped, ..Self::default() }
    }

    pub fn seen(&self) -> usize {
        self.seen
    }

    pub fn keeps_next(&mut self) -> bool {
        self.seen += 1;
        self.dropped != Some(self.seen - 1)
    }

    /// `is_first` says that no other write is waiting for this one's submission.
    pub fn keeps_writes(&mut self, is_first: bool) -> bool {
        if is_first {
            self.keeps_writes = self.keeps_next();
        }
        self.keeps_writes
    }
}
