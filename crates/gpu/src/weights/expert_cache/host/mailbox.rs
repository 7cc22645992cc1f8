//! The pinned memory through which the card asks for sums and the host gives them, while a kernel runs.
//! Each side polls its own memory. NVIDIA's cards keep what they read of the host's in their L2 cache until the
//! kernel ends.
//!
//! WGSL has no fence that reaches the host, so nothing relies on the order of writes. Each *cell* holds a value, and
//! that value xor the *stamp* of its request. A stale cell therefore shows another stamp, and a torn one shows the
//! right stamp only with the right value.

use std::hint::spin_loop;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use hf2q_graph::{Error, ExpertBank};

use crate::device::context::Context;
use crate::device::native::{Pinned, Side};
use crate::weights::SPAN;

/// The most picks in a request.
pub const MOST_PICKS: usize = 64;
/// The parts into which a miss is cut between the host and the card.
pub const PARTS: usize = 64;
/// The four-byte words in a span of an int8 operand.
pub const SPAN_CELLS: usize = 112;
/// Where the card writes: a request's head, the stamp of the last one that it gave up on, the picks and the operand.
pub const HEAD_AT: usize = 0;
pub const LATE_AT: usize = 8;
pub const PICKS_AT: usize = 16;
pub const LINES_AT: usize = PICKS_AT + MOST_PICKS;
/// How often the host looks at a cell that the card has yet to write. That takes a few milliseconds.
const PATIENCE: usize = 100_000;

/// One kernel's matmuls. `misses.wgsl` packs this and [`Pick`].
#[derive(Clone, Copy)]
pub struct Request {
    pub stamp: u32,
    pub bank: usize,
    /// A bit for each of the bank's weights that it takes.
    pub weights: u32,
    pub picks: usize,
}

#[derive(Clone, Copy)]
pub struct Pick {
    pub expert: usize,
    /// How many of the first [`PARTS`] of its outputs are the host's.
    pub parts: usize,
    /// Its line of the operand.
    pub line: usize,
}

pub struct Mailbox {
    pub requests: Pinned,
    pub answers: Pinned,
}

/// The cell of the first pick's first output. Each next pick's follow.
pub fn first_answer(bank: &ExpertBank, weight: usize) -> usize {
    MOST_PICKS * bank.weights[..weight].iter().map(|weight| weight.rows() / bank.experts).sum::<usize>()
}

fn value_and_stamp(cell: &AtomicU64) -> (u32, u32) {
    let bits = cell.load(Relaxed);
    (bits as u32, bits as u32 ^ (bits >> 32) as u32)
}

impl Mailbox {
    pub fn new(context: &Context, banks: &[ExpertBank]) -> Result<Self, Error> {
        let columns = banks.iter().flat_map(|bank| &bank.weights).map(|weight| weight.columns()).max();
        let requests = LINES_AT + MOST_PICKS * columns.unwrap_or(0).div_ceil(SPAN) * SPAN_CELLS;
        let answers = banks.iter().map(|bank| first_answer(bank, bank.weights.len())).max().unwrap_or(0);
        let pin = |cells: usize, side| context.pinned("the expert cache's mailbox", 8 * cells as u64, side);
        // A card that cannot map its own memory may never see an answer, and then does without.
        let answers = pin(answers, Side::Card).or_else(|_| pin(answers, Side::Host))?;
        let mailbox = Self { requests: pin(requests, Side::Host)?, answers };
        mailbox.clear();
        Ok(mailbox)
    }

    /// No request has the stamp zero.
    pub fn clear(&self) {
        for cell in self.requests.cells().iter().chain(self.answers.cells()) {
            cell.store(0, Relaxed);
        }
    }

    pub fn latest(&self) -> Request {
        let (head, stamp) = value_and_stamp(&self.requests.cells()[HEAD_AT]);
        Request { stamp, bank: head as usize & 0xffff, weights: head >> 16 & 15, picks: head as usize >> 20 }
    }

    /// Whether the card has given up on a request since this was last asked.
    pub fn take_lateness(&self) -> bool {
        self.requests.cells()[LATE_AT].swap(0, Relaxed) != 0
    }

    /// `None` if the card has gone on to another request.
    pub fn pick(&self, request: Request, nth: usize) -> Option<Pick> {
        let bits = self.wait_for(request, self.requests.cells()[PICKS_AT..LINES_AT].get(nth)?)? as usize;
        Some(Pick { expert: bits & 0x3ff, parts: (bits >> 10 & 0x7f).min(PARTS), line: bits >> 17 })
    }

    /// Fills `line`, whose length is that of each of the operand's.
    pub fn read_line(&self, request: Request, nth: usize, line: &mut [u32]) -> Option<()> {
        let cells = self.requests.cells().get(LINES_AT + nth * line.len()..)?.get(..line.len())?;
        for (word, cell) in line.iter_mut().zip(cells) {
            let (value, stamp) = value_and_stamp(cell);
            *word = if stamp == request.stamp { value } else { self.wait_for(request, cell)? };
        }
        Some(())
    }

    pub fn answer(&self, request: Request, first: usize, sums: &[f32]) {
        for (cell, sum) in self.answers.cells()[first..].iter().zip(sums) {
            cell.store(u64::from(sum.to_bits()) | u64::from(sum.to_bits() ^ request.stamp) << 32, Relaxed);
        }
    }

    /// What the host has answered in a cell.
    pub fn answered(&self, request: Request, cell: usize) -> Option<f32> {
        let (value, stamp) = value_and_stamp(&self.answers.cells()[cell]);
        (stamp == request.stamp).then_some(f32::from_bits(value))
    }

    fn wait_for(&self, request: Request, cell: &AtomicU64) -> Option<u32> {
        for _ in 0..PATIENCE {
            let (value, stamp) = value_and_stamp(cell);
            if stamp == request.stamp {
                return Some(value);
            }
            if self.latest().stamp != request.stamp {
                break;
            }
            spin_loop();
        }
        None
    }
}
