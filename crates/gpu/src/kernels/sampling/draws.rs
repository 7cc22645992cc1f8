//! Tells `draw.wgsl` how each row is to choose its token.

use hf2q_graph::{Draw, Draws};
use wgpu::Buffer;

use super::{DRAW_WORDS, ban_words};
use crate::device::context::Context;

const LEFT_TO_THE_HOST: Draw = Draw { temperature: -1.0, ..Draw::GREEDY };

/// The bits that ban tokens, the same with the ends banned too, and then each row's words, as they are on the device.
#[derive(Default)]
pub struct DrawTable {
    /// The vocabulary and the ids that the bits were made from.
    bans: Option<(usize, [Vec<u32>; 2])>,
    rows: Vec<[u32; DRAW_WORDS]>,
}

impl DrawTable {
    pub fn bytes(width: usize, rows: usize) -> u64 {
        4 * (2 * ban_words(width) + rows * DRAW_WORDS) as u64
    }

    /// Writes what has changed since the last step. A row of logits has `width` values.
    pub fn upload(&mut self, context: &Context, buffer: &Buffer, width: usize, draws: Draws) {
        let Draws { rows, vocabulary, banned, ends } = draws;
        let has_bans =
            self.bans.as_ref().is_some_and(|(end, ids)| *end == vocabulary && *ids == [banned, ends]);
        if !has_bans {
            context.queue.write(buffer, 0, bytemuck::cast_slice(&ban_bits(width, draws)));
            self.bans = Some((vocabulary, [banned.to_vec(), ends.to_vec()]));
        }
        let words = rows.iter().map(|draw| words_of(draw.unwrap_or(LEFT_TO_THE_HOST)));
        if !words.clone().eq(self.rows.iter().copied()) {
            self.rows.clear();
            self.rows.extend(words);
            context.queue.write(buffer, Self::bytes(width, 0), bytemuck::cast_slice(&self.rows));
        }
    }

    /// All that the buffer holds after an upload.
    #[cfg(all(test, target_os = "linux"))]
    pub fn words(width: usize, draws: Draws) -> Vec<u32> {
        let rows = draws.rows.iter().flat_map(|draw| words_of(draw.unwrap_or(LEFT_TO_THE_HOST)));
        ban_bits(width, draws).into_iter().chain(rows).collect()
    }
}

fn ban_bits(width: usize, draws: Draws) -> Vec<u32> {
    let with = |further: &[u32]| {
        let mut bits = vec![0; ban_words(width)];
        let banned = draws.banned.iter().chain(further).map(|&id| id as usize);
        for id in banned.chain(draws.vocabulary..width).filter(|&id| id < width) {
            bits[id / 32] |= 1 << (id % 32);
        }
        bits
    };
    [with(&[]), with(draws.ends)].concat()
}

fn words_of(draw: Draw) -> [u32; DRAW_WORDS] {
    let top_k = if draw.top_k == 0 { u32::MAX } else { u32::try_from(draw.top_k).unwrap_or(u32::MAX) };
    // A fast-math compiler assumes finite numbers.
    let min_score = draw.min_score.max(-1e30);
    [
        draw.temperature.to_bits(),
        top_k,
        draw.top_p.to_bits(),
        min_score.to_bits(),
        draw.key,
        u32::from(!draw.may_end),
    ]
}
