//! The hashed n-gram table, and how its rows join the streams. transformers and llama.cpp call it PLE.

use std::iter::zip;

use hf2q_graph::{Activation, NgramHash, Value, Weight};
use hf2q_quant::BlockType;

use super::streams::{StreamNorm, Streams};
use crate::Error;
use crate::keys::{Keys, MAX_WIDTH};
use crate::origin::SourcePart;
use crate::qwen35::Qwen35;
use crate::spec::TensorRole::{Matrix, NgramTable, Norm};
use crate::spec::WeightSpec;
use crate::tensors::Tensors;

const TABLE: &str = "per_layer_token_embd.weight";
const MODULE: &str = "ple.ple_embedding";
/// Each list of the hash: its buffer in a checkpoint, and its key in a GGUF file.
const LISTS: [(&str, &str); 3] = [
    ("layer_multipliers", "ple.layer_multipliers"),
    ("ngram_heads_offsets", "ple.head_offsets"),
    ("ngram_heads_vocab_sizes", "ple.head_vocab_sizes"),
];
const MAX_HEAD_ROWS: usize = 1 << 30;
const MAX_HEADS: usize = 64;
const MAX_TAPS: usize = 16;
const MAX_SHARDS: usize = 1 << 12;

pub struct NgramSettings {
    layer: usize,
    /// In the order of [`LISTS`].
    lists: [Vec<u64>; 3],
    boundary: u32,
    shape: [usize; 2],
    shards: usize,
    taps: usize,
}

impl NgramSettings {
    pub fn read(k: &mut Keys, base: &Qwen35) -> Result<Option<Self>, Error> {
        const DIM: (&str, &str) = ("ple_embed_dim", "embedding_length_per_layer_input");
        const TOKENS: (&str, &str) = ("ngram_size", "ple.ngram_size");
        let Some(layer) = layer(k, base.trunk.layers)? else { return Ok(None) };
        let tokens = k.count(TOKENS.0, TOKENS.1, Some(3), NgramHash::MAX_TOKENS)?;
        let heads = (tokens - 1) * k.count("heads_per_ngram", "ple.heads_per_ngram", Some(8), MAX_HEADS)?;
        if heads == 0 {
            return Err(k.invalid(TOKENS.0, TOKENS.1, tokens, "at least 2"));
        }
        // A config gives the width of all the heads together.
        let counted = if k.is_gguf() { 1 } else { heads };
        let given = k.count(DIM.0, DIM.1, Some(base.trunk.hidden), MAX_WIDTH)?;
        if !given.is_multiple_of(counted) {
            return Err(k.invalid(DIM.0, DIM.1, given, format!("a multiple of the {heads} n-gram heads")));
        }
        let dim = k.record(DIM.1, given / counted);
        let lists = lists(k, base.trunk.vocab, tokens, heads)?;
        let used =
            zip(&lists[1], &lists[2]).map(|(first, rows)| first.saturating_add(*rows)).max().unwrap_or(0)
                as usize;
        let padding = k.config_only("make_ngram_vocab_size_divisible_by")?.unwrap_or(128).max(1);
        let rows = match k.stored_shape(TABLE) {
            Some(&[stored, _]) => stored.max(used),
            _ if k.is_gguf() => used,
            _ => used.next_multiple_of(padding),
        };
        if let Some(first) = k.raw("eos_token_id").get(0).cloned() {
            k.replace("eos_token_id", first);
        }
        k.optional::<usize>("image_token_id", "ple.image_token_id")?;
        Ok(Some(NgramSettings {
            layer,
            lists,
            boundary: k.get::<usize>("eos_token_id", "ple.eos_token_id")? as u32,
            shape: [rows, dim],
            shards: k.config_only("split_ngram_parts")?.unwrap_or(512).clamp(1, MAX_SHARDS),
            taps: k.count("ple_conv_kernel_size", "ple.conv_kernel", Some(4), MAX_TAPS)?,
        }))
    }

    /// A checkpoint has the table in shards of equal height, or whole.
    fn table<W>(&self, t: &Tensors<W>) -> WeightSpec {
        let [rows, dim] = self.shape;
        let whole = t.exact_spec(&self.source("weight"), TABLE, &self.shape, NgramTable);
        if t.has(&whole, false) {
            return whole;
        }
        let each = rows.div_ceil(self.shards);
        let shard = |nth: usize| {
            SourcePart::whole(
                self.source(&format!("shard_{nth}.weight")),
                &[each.min(rows - nth * each), dim],
            )
        };
        whole.edit(|assembly| assembly.parts = (0..rows.div_ceil(each)).map(shard).collect())
    }

    fn source(&self, name: &str) -> String {
        format!("model.layers.{}.{MODULE}.ngram_embedding.{name}", self.layer)
    }
}

/// A config counts the layers from 1.
fn layer(k: &mut Keys, layers: usize) -> Result<Option<usize>, Error> {
    const KEYS: (&str, &str) = ("ple_layer_ids", "ple.layers");
    let first = usize::from(!k.is_gguf());
    match k.peek::<Vec<usize>>(KEYS.0, KEYS.1)?.unwrap_or_default()[..] {
        [] => Ok(None),
        [given] if (first..first + layers).contains(&given) => {
            Ok(Some(k.record(KEYS.1, vec![given - first])[0]))
        }
        ref given => {
            Err(k.invalid(KEYS.0, KEYS.1, format!("{given:?}"), format!("one of the {layers} layers")))
        }
    }
}

/// A GGUF file states the hash's numbers. transformers derives them from the config.
fn lists(k: &mut Keys, vocab: usize, tokens: usize, heads: usize) -> Result<[Vec<u64>; 3], Error> {
    const BASE: &str = "ngram_vocab_size_base";
    let seed = k.config_only::<u64>("seed")?.unwrap_or(1234);
    let least = k.config_only(BASE)?.unwrap_or(20_000_000);
    if least > MAX_HEAD_ROWS {
        return Err(k.invalid(BASE, "", least, format!("at most {MAX_HEAD_ROWS}")));
    }
    let sizes: Vec<u64> = (least as u64..).filter(|&number| is_prime(number)).take(heads).collect();
    let offsets = (0..heads).map(|head| sizes[..head].iter().sum()).collect();
    // Odd, and so small that a token times one fits in 63 bits.
    let multiplier = |nth: u64| 2 * (split_mix(seed, nth) % (i64::MAX as u64 / vocab as u64 / 2)) + 1;
    let mut lists = [(2..tokens as u64 + 2).map(multiplier).collect(), offsets, sizes];
    for (list, (_, key)) in zip(&mut lists, LISTS) {
        if k.is_gguf() {
            let stated: Vec<u64> = k.get("", key)?;
            if stated.len() != list.len() || key != LISTS[1].1 && stated.contains(&0) {
                return Err(k.invalid(
                    "",
                    key,
                    format!("{stated:?}"),
                    format!("{} numbers that fit the table", list.len()),
                ));
            }
            *list = stated;
        }
        k.record(key, list.clone());
    }
    Ok(lists)
}

fn is_prime(number: u64) -> bool {
    number > 1 && !(2..=number.isqrt()).any(|divisor| number.is_multiple_of(divisor))
}

/// The `nth` number of SplitMix64, from 1.
fn split_mix(seed: u64, nth: u64) -> u64 {
    let state = seed.wrapping_add(nth.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let state = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let state = (state ^ state >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    state ^ state >> 31
}

pub struct Ngrams<W> {
    pub layer: usize,
    hash: NgramHash,
    streams: Streams,
    table: W,
    /// An FP8 table has one.
    scale: Option<W>,
    key: W,
    value: W,
    key_norm: StreamNorm<W>,
    query_norm: StreamNorm<W>,
    conv_norm: StreamNorm<W>,
    conv: W,
}

impl<W> Ngrams<W> {
    #[rustfmt::skip]
    pub fn describe(t: &mut Tensors<W>, c: &NgramSettings, s: Streams) -> Result<Self, Error> {
        let [multipliers, offsets, sizes] = &c.lists;
        let table = t.claim(c.table(t))?;
        let scale = t.claim_if_there(t.exact_spec(&c.source("weight_scale"), "per_layer_token_embd.scale", &[1], Norm), false)?;
        let heads = zip(offsets, sizes).map(|(first, rows)| *first as usize..(first + rows) as usize).collect();
        let width = sizes.len() * c.shape[1];
        t.within(c.layer, &format!("model.layers.{}", c.layer), "blk", |t| {
            for (list, (buffer, _)) in zip(&c.lists, LISTS) {
                t.require_buffer(&format!("{MODULE}.{buffer}"), list)?;
            }
            let conv = t.spec("ple.conv1d", "ple_conv1d", [s.width(), c.taps], Matrix);
            Ok(Ngrams {
                layer: c.layer,
                hash: NgramHash { multipliers: multipliers.clone(), heads, boundary: c.boundary },
                streams: s,
                table,
                scale,
                key:        t.weight("ple.key_proj",   "ple_key",   [s.width(), width], Matrix)?,
                value:      t.weight("ple.value_proj", "ple_value", [s.hidden, width],  Matrix)?,
                key_norm:   s.norm(t, ["ple.norm_key",   "ple_norm_key"])?,
                query_norm: s.norm(t, ["ple.norm_query", "ple_norm_query"])?,
                conv_norm:  s.norm(t, ["ple.norm_conv",  "ple_norm_conv"])?,
                conv:       t.claim(conv.reshaped_from(&[s.width(), 1, c.taps]))?,
            })
        })
    }
}

impl Ngrams<Weight> {
    /// Each stream takes the n-grams' value as far as it agrees with their key, and a convolution of that.
    pub fn apply<'g>(&self, x: Value<'g>) -> Value<'g> {
        let scale = self.scale.as_ref().map_or(1.0, |scale| scale.decode()[0]);
        let rows = x.builder().look_up_ngrams(&self.table, &self.hash) * scale;
        let products =
            self.key_norm.apply(rows.matmul(&self.key)).gate(Activation::Identity, self.query_norm.apply(x));
        let shares = products.matmul(&self.stream_sums()).signed_root(1e-6).activate(Activation::Sigmoid);
        let taken = rows.matmul(&self.value).spread(shares, None);
        taken + self.conv_norm.apply(taken).conv_silu(&self.dilated_taps())
    }

    /// The matrix that sums each stream, over the root of its width.
    fn stream_sums(&self) -> Weight {
        let Streams { count, hidden, .. } = self.streams;
        let mut values = vec![0.0; count * count * hidden];
        for own in values.chunks_mut(hidden).step_by(count + 1) {
            own.fill((hidden as f32).sqrt().recip());
        }
        Weight::encode("stream sums", BlockType::F32, [count, count * hidden], &values)
    }

    /// The taps lie an n-gram apart, with zeros between them.
    fn dilated_taps(&self) -> Weight {
        let apart = self.hash.multipliers.len();
        let length = ((self.conv.columns() - 1) * apart + 1).max(2);
        let mut values = vec![0.0; self.conv.rows() * length];
        for (spaced, taps) in zip(values.chunks_mut(length), self.conv.decode().chunks(self.conv.columns())) {
            for (place, tap) in zip(spaced.iter_mut().rev().step_by(apart), taps.iter().rev()) {
                *place = *tap;
            }
        }
        Weight::encode(self.conv.name(), BlockType::F32, [self.conv.rows(), length], &values)
    }
}
