//! KV caches, and the operations that read them.

use std::iter::zip;

use half::f16;

use super::store::Entry;
use super::{InterpreterStep, Kept, dot, highest, softmax, weighted_sum};
use crate::{
    Attention, ChosenBlocks, Error, KvCacheId, KvType, LatentAttention, Mask, ScoreTerms, ValueId, Weight,
};

fn rounded(head: &[f32], kv_type: KvType) -> Vec<f32> {
    let finite = head.iter().map(|x| x.clamp(f16::MIN.to_f32(), f16::MAX.to_f32()));
    match kv_type {
        KvType::F32 => head.to_vec(),
        KvType::F16 => finite.map(|x| f16::from_f32(x).to_f32()).collect(),
        KvType::Q8 => {
            let peak = finite.clone().fold(1e-30, |peak, x| x.abs().max(peak));
            finite.map(|x| (x * (127.0 / peak)).round_ties_even() * (peak / 127.0)).collect()
        }
    }
}

fn relative_bias(of_head: &[f32], query: usize, key: usize) -> f64 {
    let middle = of_head.len() / 2;
    f64::from(of_head[(middle + key).saturating_sub(query).min(2 * middle)])
}

impl InterpreterStep<'_> {
    pub(super) fn append(&self, cache: KvCacheId, inputs: [ValueId; 2], kept: &mut Kept) {
        let shape = self.graph.kv_caches()[cache.0];
        for (row, index) in self.indices() {
            let Some(entry) = shape.entry_of(index) else { continue };
            let sides = inputs.map(|id| self.row(id, row));
            let sides = sides.map(|side| {
                side.chunks(side.len() / shape.heads).flat_map(|head| rounded(head, self.kv_type)).collect()
            });
            let slot = shape.slot(self.batch.pages_in(self.batch.segment_of(row), shape), entry);
            kept.entries.insert((cache, slot), sides);
        }
    }

    pub(super) fn attend(
        &self,
        q: ValueId,
        cache: ValueId,
        attention: &Attention,
        terms: &ScoreTerms,
        chosen: Option<ChosenBlocks>,
        kept: &Kept,
    ) -> Result<Vec<f32>, Error> {
        let (_, shape) = self.graph.kv_cache_of(cache);
        let sinks = terms.sinks.as_ref().map(Weight::decode);
        let biases = terms.relative_bias.as_ref().map(Weight::decode);
        let mut result = Vec::new();
        for (row, index) in self.indices() {
            let is_chosen = |key: &usize| {
                let Some(ChosenBlocks { numbers, stride }) = chosen else { return true };
                let block = key / stride;
                block == (index + 1) / stride || self.row(numbers, row).contains(&(block as f32))
            };
            let keys = self.batch.segment_of(row).seen(row, attention.mask).filter(is_chosen);
            let seen = self.entries(cache, row, keys.clone(), kept)?;
            for (head, query) in self.row(q, row).chunks(shape.key_dim).enumerate() {
                let sink = sinks.as_ref().map(|sinks| f64::from(sinks[head]));
                let biases =
                    biases.as_ref().and_then(|all| all.chunks(all.len() / attention.heads).nth(head));
                let bias = |key: usize| biases.map_or(0.0, |biases| relative_bias(biases, index, key));
                let head = head / (attention.heads / shape.heads);
                let scores = seen.iter().map(|entry| dot(query, &entry[0][head * shape.key_dim..]));
                let scores = zip(scores, keys.clone())
                    .map(|(score, key)| score * f64::from(attention.scale) + bias(key));
                let shares = softmax(scores.chain(sink));
                let values = seen.iter().map(|entry| &entry[1][head * shape.value_dim..]);
                result.extend(weighted_sum(zip(shares, values), shape.result_dim()));
            }
        }
        Ok(result)
    }

    pub(super) fn attend_latent(
        &self,
        q: ValueId,
        recent: ValueId,
        compressed: Option<ValueId>,
        chosen: Option<ValueId>,
        attention: &LatentAttention,
        kept: &Kept,
    ) -> Result<Vec<f32>, Error> {
        let dim = self.graph.kv_cache_of(recent).1.key_dim;
        let sinks = attention.sinks.decode();
        let mut result = Vec::new();
        for (row, index) in self.indices() {
            let mut seen = self.entries(recent, row, Mask::Window(attention.window).seen(index, 0), kept)?;
            if let Some(cache) = compressed {
                let is_chosen =
                    |&entry: &usize| chosen.is_none_or(|ids| self.row(ids, row).contains(&(entry as f32)));
                let ended = 0..self.graph.kv_cache_of(cache).1.entries_at(index);
                seen.extend(self.entries(cache, row, ended.filter(is_chosen), kept)?);
            }
            for (query, &sink) in zip(self.row(q, row).chunks(dim), &sinks) {
                let scores = seen.iter().map(|entry| dot(query, &entry[0]) * f64::from(attention.scale));
                let shares = softmax(scores.chain([f64::from(sink)]));
                result.extend(weighted_sum(zip(shares, seen.iter().map(|entry| &entry[0][..])), dim));
            }
        }
        Ok(result)
    }

    pub(super) fn select(
        &self,
        q: ValueId,
        shares: ValueId,
        cache: ValueId,
        most: usize,
        kept: &Kept,
    ) -> Result<Vec<f32>, Error> {
        let (_, shape) = self.graph.kv_cache_of(cache);
        let mut result = Vec::new();
        for (row, index) in self.indices() {
            let score = |entry: &&Entry| {
                let heads = zip(self.row(q, row).chunks(shape.key_dim), self.row(shares, row));
                heads.map(|(query, &share)| f64::from(share) * dot(query, &entry[0]).max(0.0)).sum()
            };
            let scores: Vec<f64> =
                self.entries(cache, row, 0..shape.entries_at(index), kept)?.iter().map(score).collect();
            let mut best = highest(&scores, most);
            best.sort_unstable();
            result.extend(best.into_iter().map(|entry| entry as f32));
            result.resize((row + 1) * most, -1.0);
        }
        Ok(result)
    }

    /// Each row, with its index in its sequence.
    fn indices(&self) -> impl Iterator<Item = (usize, usize)> {
        self.batch.segments().iter().flat_map(|segment| zip(segment.rows.clone(), segment.first_index..))
    }

    /// Some entries of the sequence that `row` is in.
    fn entries<'k>(
        &self,
        cache: ValueId,
        row: usize,
        numbers: impl Iterator<Item = usize>,
        kept: &'k Kept,
    ) -> Result<Vec<&'k Entry>, Error> {
        let (cache, shape) = self.graph.kv_cache_of(cache);
        let pages = self.batch.pages_in(self.batch.segment_of(row), shape);
        let entries: Option<_> =
            numbers.map(|entry| kept.entries.get(&(cache, shape.slot(pages, entry)))).collect();
        entries.ok_or(Error::BadBatch("a row attends to an entry that no step wrote"))
    }
}
