//! Snaps cells to the codebook at each of a run of falling scales.
//!
//! A cell rounds to one lattice point for several tries on end, a *span*. A rival's lead is linear in the
//! scale, so a point that clearly wins at both ends of a span wins all through it. Spans wait in a queue,
//! and sixteen with about as many rivals are decided at once.

use std::iter::zip;

use super::cell::LatticeCell;
use super::contest::Contest;
use super::neighbours::{LatticePoint, Neighbours, Rivals, levels};
use super::{is_doubtful, keys_of};
use crate::lanes::{LANES, LaneMask, Lanes, WRAP};

/// How many cells each lane has. With fewer, too many contests would be part empty.
pub const CELLS: usize = 16;
/// A word has a bit for each try, and one for the end.
const TRY_BITS: usize = 32;
/// Spans with this many rivals or more are not told apart.
const MANY_RIVALS: usize = 63;

/// The gain that rounds the values, and the scale that prices the points.
#[derive(Clone, Copy)]
pub struct Attempt<V> {
    pub gain: V,
    pub scale: V,
}

/// The tries from `first` to `last`, at which one lane's cell rounds to the site `key`.
#[derive(Clone, Copy, Default)]
struct Span {
    rivals: Rivals,
    key: u16,
    cell: u8,
    lane: u8,
    first: u8,
    last: u8,
}

impl Span {
    #[inline(always)]
    fn place(self) -> (usize, usize) {
        (usize::from(self.cell) % CELLS, usize::from(self.lane) % LANES)
    }
}

/// One cell of each lane.
#[derive(Clone, Copy)]
struct Column<V, const N: usize> {
    /// The values, and the roots of their weights, by which points are priced.
    terms: [[V; N]; 2],
    /// The same by lane, in eights. Lanes `i` and `i + 8` have the halves of element `i`.
    rows: [[V; 8]; 2],
    margin: V,
    scales: [V; TRY_BITS],
    /// Zero where the point is that of the try before. It is negated if rounding gave another.
    changes: [V; TRY_BITS],
}

impl<V: Lanes, const N: usize> Column<V, N> {
    const EIGHTS: usize = 2 * N / 8;

    #[inline(always)]
    fn cell(&self) -> LatticeCell<'_, V, N> {
        LatticeCell { x: &self.terms[0], weights: &self.terms[1] }
    }

    /// The key of the lattice point that the cell rounds to, and where that is doubtful.
    #[inline(always)]
    fn round<const WRAPS: bool>(&self, attempt: Attempt<V>) -> (V, LaneMask<V>) {
        let mut rounded = self.terms[0];
        let mut drift = V::zero();
        for x in &mut rounded {
            let exact = (attempt.gain * *x).estimate_mul_add(V::splat(0.5), V::splat(-0.5));
            let near = if WRAPS { exact.nearest() } else { exact.rounded() };
            drift = (exact - near).abs().at_least(drift);
            *x = near.raised(-0.0).lowered((levels(N) - 1) as f32);
        }
        (keys_of(&rounded), is_doubtful(drift, attempt.scale))
    }

    /// Prices every neighbour at one try, as the reference does.
    #[inline(always)]
    fn measure(&mut self, table: &Neighbours, span: Span, nth: u8) {
        let (_, lane) = span.place();
        let list = table.all(&table.sites[usize::from(span.key)]);
        let scale = self.scales[usize::from(nth)].as_array()[lane];
        self.set(lane, nth, -self.cell().cheapest(lane, list, scale, [1.0, 0.0]));
    }

    #[inline(always)]
    fn set(&mut self, lane: usize, nth: u8, point: LatticePoint) {
        self.changes[usize::from(nth) % TRY_BITS].as_mut_array()[lane % LANES] = point;
    }
}

pub struct Snapper<V, const N: usize> {
    table: &'static Neighbours,
    columns: Vec<Column<V, N>>,
    /// The first `waiting` are to be decided. The rest is room, so that adding one needs no branch.
    queue: Vec<Span>,
    waiting: usize,
    sorted: Vec<Span>,
}

impl<V: Lanes, const N: usize> Snapper<V, N> {
    #[inline(always)]
    pub fn new(table: &'static Neighbours) -> Self {
        let zero = V::zero();
        let tries = [zero; TRY_BITS];
        let column = Column {
            terms: [[zero; N]; 2],
            rows: [[zero; 8]; 2],
            margin: zero,
            scales: tries,
            changes: tries,
        };
        // No two spans begin at one try of one cell.
        let queue = vec![Span::default(); CELLS * LANES * TRY_BITS];
        Snapper { table, columns: vec![column; CELLS], queue, waiting: 0, sorted: Vec::new() }
    }

    #[inline(always)]
    pub fn load(&mut self, cell: usize, x: &[V; N], weights: &[V; N]) {
        let Column { terms, rows, .. } = &mut self.columns[cell];
        terms[0] = *x;
        for (root, weight) in zip(&mut terms[1], weights) {
            *root = weight.sqrt();
        }
        for (rows, terms) in zip(rows, terms.as_flattened().as_chunks::<8>().0) {
            let mut halves = [&[0.0; 8]; LANES];
            for (i, term) in terms.iter().enumerate() {
                let both = term.as_array().as_chunks().0;
                halves[i] = &both[0];
                halves[i + 8] = &both[1];
            }
            *rows = V::deal(&halves);
        }
    }

    /// Begins to snap a cell's `wanted` lanes at each attempt. A doubtful try is a span of its own.
    #[inline(always)]
    pub fn begin(&mut self, cell: usize, attempts: &[Attempt<V>], wanted: LaneMask<V>) {
        let column = &mut self.columns[cell];
        let tries = attempts.len();
        assert!(tries < TRY_BITS);
        let last = attempts[tries - 1];
        column.margin = column.cell().margin(last.scale, attempts[0].scale);
        let mut is_near = !LaneMask::none();
        for &x in column.cell().x {
            is_near = is_near & (last.gain * x).abs().below(WRAP);
        }
        let wraps = (wanted & !is_near).any();

        let mut keys = [[0.0; LANES]; TRY_BITS];
        let mut starts = V::zero();
        let mut doubts = V::zero();
        let mut before = V::zero();
        for (nth, &attempt) in attempts.iter().enumerate() {
            let (key, doubtful) =
                if wraps { column.round::<true>(attempt) } else { column.round::<false>(attempt) };
            let bit = V::splat(f32::from_bits(1 << nth));
            starts = starts | (!key.equals(before)).keep(bit);
            doubts = doubts | doubtful.keep(bit);
            before = key;
            keys[nth] = *key.as_array();
            column.scales[nth] = attempt.scale;
            column.changes[nth] = V::zero();
        }

        let sites = &self.table.sites[..];
        let queue = &mut self.queue[..];
        let mut waiting = self.waiting;
        for lane in wanted.lanes() {
            let doubts = doubts.as_array()[lane].to_bits();
            let mut starts = starts.as_array()[lane].to_bits() | doubts | doubts << 1 | 1 << tries;
            let mut first = 0;
            while usize::from(first) < tries {
                starts &= starts - 1;
                let end = starts.trailing_zeros() as u8;
                let key = keys[usize::from(first) % TRY_BITS][lane].to_bits() as u16;
                let site = &sites[usize::from(key)];
                let rivals = site.rivals();
                let span = Span { rivals, key, cell: cell as u8, lane: lane as u8, first, last: end - 1 };
                column.set(lane, first, site.signed_point());
                queue[waiting] = span;
                if doubts >> first & 1 == 0 {
                    waiting += usize::from(rivals.count() > 1);
                } else if site.index.is_none() {
                    column.measure(self.table, span, first);
                }
                first = end;
            }
        }
        self.waiting = waiting;
    }

    /// Decides the spans of every cell that has been begun.
    #[inline(always)]
    pub fn finish(&mut self) {
        let mut sorted = std::mem::take(&mut self.sorted);
        while self.waiting > 0 {
            let count = std::mem::take(&mut self.waiting);
            sort_by_rivals(&self.queue[..count], &mut sorted);
            for (nth, spans) in sorted.as_chunks().0.iter().enumerate() {
                self.decide(spans, LANES.min(count - nth * LANES));
            }
        }
        self.sorted = sorted;
    }

    /// A cell's point at a try, given that at the try `before`. It is negated if rounding gave another.
    #[inline(always)]
    pub fn point(&self, cell: usize, nth: usize, before: V) -> V {
        let change = self.columns[cell].changes[nth];
        change.equals(V::zero()).keep(before) | change
    }

    /// The spans' cells, one in each lane.
    #[inline(always)]
    fn contest(&self, spans: &[Span; LANES]) -> Contest<V, N> {
        let columns = &self.columns[..CELLS];
        let mut rows = [[&[0.0; 8]; LANES]; 2];
        let mut scales = [[0.0; LANES]; 2];
        let mut margins = [0.0; LANES];
        for (nth, span) in spans.iter().enumerate() {
            let (cell, lane) = span.place();
            let column = &columns[cell];
            for (rows, own) in zip(&mut rows, &column.rows) {
                rows[nth] = &own[lane % 8].as_array().as_chunks().0[lane / 8];
            }
            for (scales, end) in zip(&mut scales, [span.first, span.last]) {
                scales[nth] = column.scales[usize::from(end) % TRY_BITS].as_array()[lane];
            }
            margins[nth] = column.margin.as_array()[lane];
        }
        let dealt = [V::deal(&rows[0]), V::deal(&rows[Column::<V, N>::EIGHTS - 1])];
        let cell = dealt.as_flattened().as_chunks().0;
        let scales = [V::load(&scales[0]), V::load(&scales[1])];
        Contest::new(LatticeCell { x: &cell[0], weights: &cell[1] }, scales, V::load(&margins))
    }

    /// Settles both ends of the first `count` spans, and queues what lies between ends that disagree.
    #[inline(always)]
    fn decide(&mut self, spans: &[Span; LANES], count: usize) {
        let rivals = std::array::from_fn(|nth| spans[nth].rivals);
        let [(early, is_early_clear), (late, is_late_clear)] =
            self.contest(spans).winners(self.table, &rivals);
        let columns = &mut self.columns[..CELLS];
        let ends = [early.negated(), late.negated()];
        for (nth, span) in spans.iter().enumerate() {
            let (cell, lane) = span.place();
            columns[cell].set(lane, span.first, ends[0].as_array()[nth]);
            columns[cell].set(lane, span.last, ends[1].as_array()[nth]);
        }
        let open = !(is_early_clear & is_late_clear & early.equals(late));
        let clear = [is_early_clear.bits(), is_late_clear.bits()];
        for nth in open.lanes().take_while(|nth| *nth < count) {
            let span = spans[nth];
            for (clear, end) in zip(clear, [span.first, span.last]) {
                if clear >> nth & 1 == 0 {
                    columns[span.place().0].measure(self.table, span, end);
                }
            }
            let middle = u8::midpoint(span.first, span.last);
            for (first, end) in [(span.first + 1, span.last.min(middle + 1)), (middle + 1, span.last)] {
                self.queue[self.waiting] = Span { first, last: end.wrapping_sub(1), ..span };
                self.waiting += usize::from(first < end);
            }
        }
    }
}

/// Puts those with the most rivals first, and repeats the last up to a whole number of contests.
fn sort_by_rivals(spans: &[Span], sorted: &mut Vec<Span>) {
    let rank = |span: &Span| MANY_RIVALS.saturating_sub(span.rivals.count());
    let mut places = [0; MANY_RIVALS + 1];
    for span in spans {
        places[rank(span)] += 1;
    }
    let mut total = 0;
    for place in &mut places {
        total += std::mem::replace(place, total);
    }
    sorted.resize(spans.len(), Span::default());
    for span in spans {
        sorted[places[rank(span)]] = *span;
        places[rank(span)] += 1;
    }
    sorted.resize(spans.len().next_multiple_of(LANES), sorted[spans.len() - 1]);
}
