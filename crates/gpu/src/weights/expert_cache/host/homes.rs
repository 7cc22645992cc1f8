//! Every cached expert's copy in pinned memory, and one thread's work on it.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use hf2q_graph::{Error, ExpertBank, Weight};

use super::mailbox::{Mailbox, PARTS, Pick, Request, SPAN_CELLS, first_answer};
use super::sums::{can_sum, prefetch, tile_sums};
use crate::device::context::Context;
use crate::device::native::{Pinned, Side};
use crate::weights::{SPAN, TILE_ROWS, packed_bytes, repacked};

/// What is asked for of a weight while the operand is read.
const FIRST_BYTES: usize = 2048;
/// What a thread reads ahead of the next request. It must fit in the core's own cache.
const AHEAD_BYTES: usize = 512 << 10;

pub struct Homes {
    banks: Vec<ExpertBank>,
    /// By bank and weight.
    pub weights: Vec<Vec<Pinned>>,
    pub mailbox: Mailbox,
}

impl Homes {
    pub fn new(context: &Context, banks: &[ExpertBank]) -> Result<Self, Error> {
        let pin = |weight: &Weight| {
            let home =
                context.pinned(weight.name(), packed_bytes(weight, weight.rows()) as u64, Side::Host)?;
            repacked::write_piece(context, weight, 0..weight.rows(), home.buffer())?;
            Ok(home)
        };
        let weights = banks.iter().map(|bank| bank.weights.iter().map(pin).collect());
        Ok(Self {
            banks: banks.to_vec(),
            weights: weights.collect::<Result<_, Error>>()?,
            mailbox: Mailbox::new(context, banks)?,
        })
    }
}

/// A thread's place among those that share each request's tiles equally.
#[derive(Clone, Copy)]
pub struct Portion {
    pub nth: usize,
    pub of: usize,
}

/// Neighbouring tiles of one pick's part of one weight.
struct Stretch {
    weight: usize,
    pick: usize,
    tiles: Range<usize>,
}

pub struct Worker<'a> {
    homes: &'a Homes,
    portion: Portion,
    picks: Vec<Pick>,
    line: Vec<u32>,
}

impl<'a> Worker<'a> {
    pub fn new(homes: &'a Homes, portion: Portion) -> Self {
        Self { homes, portion, picks: Vec::new(), line: Vec::new() }
    }

    /// Returns the bytes of weights that it took, or `None` if the request was torn or given up.
    pub fn answer(&mut self, request: Request) -> Option<usize> {
        let Homes { banks, mailbox, .. } = self.homes;
        let bank = banks.get(request.bank)?;
        self.picks.clear();
        for nth in 0..request.picks {
            self.picks.push(mailbox.pick(request, nth).filter(|pick| pick.expert < bank.experts)?);
        }
        let mut bytes = 0;
        let mut held_line = None;
        for stretch in self.stretches(bank, request.weights) {
            let weight = &bank.weights[stretch.weight];
            let tiles = self.bytes_of(request.bank, &stretch);
            prefetch(&tiles[..FIRST_BYTES.min(tiles.len())]);
            let line = self.picks[stretch.pick].line;
            if held_line.replace(line) != Some(line) {
                self.line.resize(weight.columns().div_ceil(SPAN) * SPAN_CELLS, 0);
                mailbox.read_line(request, line, &mut self.line)?;
            }
            let first = first_answer(bank, stretch.weight) + stretch.pick * (weight.rows() / bank.experts);
            for (nth, tile) in stretch.tiles.zip(tiles.chunks(packed_bytes(weight, TILE_ROWS))) {
                let sums = tile_sums(weight.ty(), tile, &self.line);
                mailbox.answer(request, first + nth * TILE_ROWS, &sums);
            }
            // Writes to the card's memory wait in the core until a fence.
            fence(SeqCst);
            bytes += tiles.len();
        }
        Some(bytes)
    }

    /// After [`Worker::answer`], reads its share of the same experts' next weight, until the card asks for that.
    pub fn read_ahead(&self, request: Request) {
        let bank = &self.homes.banks[request.bank];
        let next = 1 << (u32::BITS - request.weights.leading_zeros());
        let stretches = self.stretches(bank, next);
        let chunks =
            stretches.iter().flat_map(|stretch| self.bytes_of(request.bank, stretch).chunks(FIRST_BYTES));
        for chunk in chunks.take(AHEAD_BYTES / FIRST_BYTES) {
            if self.homes.mailbox.latest().stamp != request.stamp {
                return;
            }
            prefetch(chunk);
        }
    }

    fn bytes_of(&self, bank: usize, stretch: &Stretch) -> &'a [u8] {
        let ExpertBank { experts, weights } = &self.homes.banks[bank];
        let weight = &weights[stretch.weight];
        let first = self.picks[stretch.pick].expert * (weight.rows() / experts / TILE_ROWS);
        let each = packed_bytes(weight, TILE_ROWS);
        self.homes.weights[bank][stretch.weight]
            .bytes((first + stretch.tiles.start) * each..(first + stretch.tiles.end) * each)
    }

    /// This thread's share of the host's tiles, in the weights whose bits are set.
    fn stretches(&self, bank: &ExpertBank, weights: u32) -> Vec<Stretch> {
        let mut all = Vec::with_capacity(2 * self.picks.len());
        for (nth, weight) in bank.weights.iter().enumerate() {
            if weights >> nth & 1 == 1 && can_sum(weight.ty()) {
                let tiles = weight.rows() / bank.experts / TILE_ROWS;
                for (pick, Pick { parts, .. }) in self.picks.iter().enumerate() {
                    all.push(Stretch { weight: nth, pick, tiles: 0..(parts * tiles).div_ceil(PARTS) });
                }
            }
        }
        let total: usize = all.iter().map(|stretch| stretch.tiles.end).sum();
        let mut own = [self.portion.nth, self.portion.nth + 1].map(|nth| nth * total / self.portion.of);
        all.retain_mut(|stretch| {
            let count = stretch.tiles.end;
            stretch.tiles = own[0].min(count)..own[1].min(count);
            own = own.map(|edge| edge.saturating_sub(count));
            !stretch.tiles.is_empty()
        });
        all
    }
}
