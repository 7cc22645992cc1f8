//! The mixes of `llama-quantize`: which matrices get more bits than a preset's base type, and which fewer.

use hf2q_quant::BlockType::{self, *};

use super::preset::Preset as P;
use super::{Facts, MatrixKind, Ordinal};

/// The type of a matrix of `columns`, before any fallback.
pub fn wanted(preset: P, facts: &Facts, kind: MatrixKind, place: Ordinal, columns: usize) -> BlockType {
    let special = match kind {
        MatrixKind::Head => Some(head(preset, columns)),
        _ if preset == P::Mxfp4Moe => Some(Q8_0),
        MatrixKind::Embedding => embedding(preset),
        _ if is_under_three_bits(preset) => under_three_bits(preset, facts, kind, place),
        MatrixKind::Value => Some(value(preset, facts, place)),
        MatrixKind::Key if facts.experts == 8 => Some(Q8_0),
        MatrixKind::Query | MatrixKind::Key if preset == P::IQ3XS => Some(IQ3XXS),
        MatrixKind::Query | MatrixKind::Key if preset == P::IQ3XXS => Some(IQ2S),
        MatrixKind::AttentionOut => attention_out(preset, facts),
        MatrixKind::Down => down(preset, facts, place),
        MatrixKind::Gate | MatrixKind::Up if preset == P::IQ3XS && !place.is_early() && !place.is_late() => {
            Some(IQ3XXS)
        }
        _ => None,
    };
    special.unwrap_or(preset.base_type())
}

pub fn is_under_three_bits(preset: P) -> bool {
    matches!(preset, P::IQ2M | P::IQ2S | P::IQ2XS | P::IQ2XXS | P::IQ1M | P::IQ1S)
}

/// What the presets under three bits give to the matrices that cannot bear their base type.
fn step_up(preset: P) -> BlockType {
    if matches!(preset, P::IQ2M | P::IQ2S) { IQ3S } else { Q2K }
}

fn head(preset: P, columns: usize) -> BlockType {
    if matches!(preset, P::Q8_0 | P::Mxfp4Moe) || !columns.is_multiple_of(preset.base_type().block_len()) {
        Q8_0
    } else if preset == P::IQ3XXS || is_under_three_bits(preset) {
        Q5K
    } else {
        Q6K
    }
}

fn embedding(preset: P) -> Option<BlockType> {
    match preset {
        P::IQ3XXS => Some(IQ3S),
        P::Q2_0 | P::TQ2_0 | P::TQ1_0 => Some(Q4K),
        _ => is_under_three_bits(preset).then(|| step_up(preset)),
    }
}

fn under_three_bits(preset: P, facts: &Facts, kind: MatrixKind, place: Ordinal) -> Option<BlockType> {
    Some(match (kind, preset) {
        (MatrixKind::Value, _) if facts.has_few_key_heads || facts.experts >= 4 => Q4K,
        (MatrixKind::Value, _) => step_up(preset),
        (MatrixKind::Down, _) if place.is_early() => step_up(preset),
        (MatrixKind::Key, _) if facts.experts == 8 => Q4K,
        (MatrixKind::AttentionOut, _) if facts.experts == 8 => Q5K,
        (MatrixKind::AttentionOut, P::IQ2M | P::IQ2S) => IQ3S,
        (MatrixKind::AttentionOut, P::IQ1M | P::IQ1S) => IQ2XXS,
        _ => return None,
    })
}

fn value(preset: P, facts: &Facts, place: Ordinal) -> BlockType {
    let ty = match preset {
        _ if facts.experts == 8 => Q8_0,
        P::Q5KM | P::Q4KM if place.is_sensitive() => Q6K,
        P::Q4KS if place.index < 4 => Q5K,
        P::IQ4NL | P::IQ4XS if facts.has_few_key_heads => Q5K,
        P::Q3KL => Q5K,
        P::Q3KM if place.index < 2 => Q5K,
        P::Q3KM | P::IQ3M => Q4K,
        P::IQ3S | P::IQ3XS | P::IQ3XXS | P::Q2K | P::Q2KS if facts.has_few_key_heads => Q4K,
        P::IQ3XXS if !facts.has_imatrix => IQ3S,
        P::Q2K => Q3K,
        _ => preset.base_type(),
    };
    if facts.favours_values && matches!(ty, Q3K | Q4K) { Q5K } else { ty }
}

fn attention_out(preset: P, facts: &Facts) -> Option<BlockType> {
    if facts.experts == 8 {
        let k_quants = [P::Q4KM, P::Q4KS, P::Q3KM, P::Q3KS, P::Q2K];
        let i_quants = [P::IQ4NL, P::IQ4XS, P::IQ3M, P::IQ3S, P::IQ3XS, P::IQ3XXS];
        return (k_quants.contains(&preset) || i_quants.contains(&preset)).then_some(Q5K);
    }
    match preset {
        P::Q3KL => Some(Q5K),
        P::Q3KM | P::IQ3M => Some(Q4K),
        P::IQ3XXS => Some(IQ3S),
        P::Q2K => Some(Q3K),
        _ => None,
    }
}

fn down(preset: P, facts: &Facts, place: Ordinal) -> Option<BlockType> {
    Some(match (preset, place.is_early(), facts.has_imatrix) {
        (P::Q5KM | P::Q4KM, ..) if place.is_sensitive() => Q6K,
        (P::Q5_0, true, true) => Q5_1,
        (P::Q4_0, true, true) => Q4_1,
        (P::Q4KS, true, _) | (P::IQ4NL | P::IQ4XS, true, false) | (P::Q3KL, ..) => Q5K,
        (P::Q3KM, ..) if place.index < place.count / 16 => Q5K,
        (P::Q3KM, ..) | (P::IQ3M | P::Q2KS, true, _) | (P::IQ3XXS, true, false) => Q4K,
        (P::IQ3M, ..) if facts.experts == 8 && place.is_sensitive() => Q4K,
        (P::IQ3XXS, false, false) | (P::Q2K, ..) => Q3K,
        _ => return None,
    })
}
