//! Chunked prefill. It sizes a prompt's chunks by the clock, since a token's cost depends on the device, the model
//! and the depth.

use std::time::Duration;

use crate::STEP_ROWS;

/// A chunk may add this many decode steps to the wait of the requests that are decoding.
const ALLOWED_DELAY: u32 = 4;
pub const FIRST_CHUNK: usize = 8;
const SMALLEST_CHUNK: usize = 2;
/// After this many mixed steps comes one that only decodes, to time it again.
const STALE: usize = 64;
/// With no request decoding, this only bounds how long a newcomer waits.
const IDLE_PATIENCE: Duration = Duration::from_millis(200);
/// A GPU takes as long over a tile of these rows whether or not it is full.
const TILE_ROWS: usize = 128;

/// Cuts a budget of prompt tokens so that the step ends with a full tile, unless that would take over half of them.
pub fn in_whole_tiles(budget: usize, decode_rows: usize) -> usize {
    let excess = (budget + decode_rows) % TILE_ROWS;
    if budget + decode_rows > TILE_ROWS && 2 * excess <= budget { budget - excess } else { budget }
}

/// What the latest mixed step showed. A token costs no more at a lesser depth, so a prompt that is little further
/// on need not start with small chunks.
#[derive(Clone, Copy)]
struct Precedent {
    chunk_size: usize,
    depth: usize,
    decode_time: Duration,
}

#[derive(Default)]
pub struct ChunkedPrefill {
    /// Of a step that only decodes.
    decode_time: Option<Duration>,
    precedent: Option<Precedent>,
    /// The steps with both prefill and decode, since the last that only decoded.
    mixed_steps: usize,
    /// What decoding has yet to get of its share of the time, after the last mixed step.
    owed: Duration,
}

impl ChunkedPrefill {
    /// Zero until a decode step has been timed.
    pub fn decode_time(&self) -> Duration {
        self.decode_time.unwrap_or_default()
    }

    /// The prompt tokens that the next step may hold beside decode, if its leader has this chunk size and depth.
    pub fn budget(&self, chunk_size: usize, depth: usize) -> usize {
        let Some(decode_time) = self.decode_time else { return 0 };
        if self.mixed_steps >= STALE {
            return 0;
        }
        match self.precedent {
            Some(precedent) if depth <= precedent.depth + STEP_ROWS => {
                let share = decode_time.div_duration_f64(precedent.decode_time).min(1.0);
                chunk_size.max((precedent.chunk_size as f64 * share) as usize)
            }
            _ => chunk_size,
        }
    }

    /// The same where small chunks would be little quicker than full ones. Decoding then gets its share between them.
    pub fn budget_in_turns(&self) -> usize {
        if self.decode_time.is_some() && self.owed.is_zero() { STEP_ROWS } else { 0 }
    }

    /// How long other work may take before the next step.
    pub fn patience(&self, is_decoding: bool) -> Duration {
        if is_decoding { self.decode_time() * 2 } else { IDLE_PATIENCE }
    }

    pub fn record_decode_step(&mut self, took: Duration) {
        // A step that the system held up must not license long chunks.
        let most = self.decode_time.map_or(took, |earlier| earlier * 3 / 2);
        self.decode_time = Some(took.min(most));
        self.mixed_steps = 0;
        self.owed = self.owed.saturating_sub(took);
    }

    /// Returns the next chunk size of the step's leader, which had `chunk_size` and is now at `depth`.
    pub fn record_mixed_step(
        &mut self,
        took: Duration,
        prefill_rows: usize,
        chunk_size: usize,
        depth: usize,
    ) -> usize {
        let Some(decode_time) = self.decode_time else { return chunk_size };
        let added = took.saturating_sub(decode_time).max(took / 16).max(Duration::from_nanos(1));
        let fitting = prefill_rows as f64 * (decode_time * ALLOWED_DELAY).div_duration_f64(added);
        let most = STEP_ROWS.min(2 * prefill_rows.max(chunk_size));
        let next = (fitting as usize).clamp(SMALLEST_CHUNK, most);
        self.precedent = Some(Precedent { chunk_size: next.min(2 * prefill_rows), depth, decode_time });
        self.mixed_steps += 1;
        self.owed = added / ALLOWED_DELAY;
        next
    }
}

#[cfg(test)]
mod tests {
    use super::in_whole_tiles;

    #[test]
    fn a_chunk_gives_up_a_tile_that_it_would_leave_part_empty() {
        for (budget, decode_rows, want) in
            [(0, 3, 0), (100, 8, 100), (130, 8, 120), (300, 2, 254), (8, 127, 8)]
        {
            assert_eq!(in_whole_tiles(budget, decode_rows), want, "{budget} beside {decode_rows}");
        }
    }
}
