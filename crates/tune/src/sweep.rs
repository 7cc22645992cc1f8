//! Rounds a whole model: the text goes through a layer, its matrices are rounded by what they saw, and
//! they are kept together with the text's rows before the next layer starts.

use std::collections::BTreeMap;

use hf2q_graph::ValueId;

use crate::balance::{self, Balance, Scales};
use crate::factor::Guide;
use crate::layers::Carried;
use crate::round::Rounder;
use crate::weight_rows::Part;
use crate::{Chunk, Error, Format, Formats, Progress, Result, Store, Tuner};

/// No tensor has this name.
const PLACE: &str = "the rows between two layers";
/// The rows of a table that are read before they are let go.
const TABLE_ROWS: usize = 4096;

/// The tensors' bytes, which are in the store.
pub struct Rounded {
    store: Store,
    pub formats: Formats,
    balance: Balance,
    pub sparse: Vec<Sparse>,
}

/// The matrices of one tensor to which the text sent too few rows.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Sparse {
    pub tensor: String,
    /// How many matrices it has.
    pub of: usize,
    /// Those that saw no row, and were rounded plainly.
    pub unreached: Vec<usize>,
    /// How many more were rounded by importances alone.
    pub few: usize,
}

impl Rounded {
    /// How a tensor differs from the source's on purpose. One that was not rounded here has yet to be scaled.
    pub fn scales(&self, tensor: &str) -> Option<&Scales> {
        self.balance.get(tensor)
    }

    /// Fills `bytes` from a tensor, and says whether it has been rounded here.
    pub fn read(&self, tensor: &str, offset: usize, bytes: &mut [u8]) -> Result<bool> {
        let is_here = self.formats.contains_key(tensor);
        is_here.then(|| self.store.read_at(tensor, offset, bytes)).transpose().map(|_| is_here)
    }
}

fn balance_name(layer: usize) -> String {
    format!("the balance of layer {layer}")
}

/// How far a sweep has come.
#[derive(Default, serde::Serialize, serde::Deserialize)]
struct Place {
    layer: usize,
    sparse: Vec<Sparse>,
    /// For each chunk, its values' numbers and lengths. The values follow a line break.
    values: Vec<Vec<(usize, usize)>>,
}

impl Place {
    fn keep(&mut self, carried: &[Carried], store: &Store) -> Result<()> {
        let lengths = |chunk: &Carried| chunk.iter().map(|(id, rows)| (id.0, rows.len())).collect();
        self.values = carried.iter().map(lengths).collect();
        let mut bytes = serde_json::to_vec(self).unwrap_or_default();
        bytes.push(b'\n');
        carried.iter().flat_map(Carried::values).for_each(|rows| bytes.extend(bytemuck::cast_slice(rows)));
        store.keep(PLACE, &bytes)
    }

    fn kept(store: &Store) -> Option<(Place, Vec<Carried>)> {
        let bytes = store.get(PLACE)?;
        let end = bytes.iter().position(|byte| *byte == b'\n')?;
        let (place, mut rest): (Place, _) = (serde_json::from_slice(&bytes[..end]).ok()?, &bytes[end + 1..]);
        let mut value = |&(id, len): &(usize, usize)| {
            Some((ValueId(id), bytemuck::pod_collect_to_vec(rest.split_off(..len.checked_mul(4)?)?)))
        };
        let carried = place.values.iter().map(|chunk| chunk.iter().map(&mut value).collect());
        let carried = carried.collect::<Option<_>>()?;
        Some((place, carried))
    }
}

impl Tuner {
    /// Rounds those of the tensors that the model computes with. It goes on from where an equal call stopped.
    pub fn round(&self, formats: &Formats, chunks: &[Chunk], progress: Progress) -> Result<Rounded> {
        let (store, count) = (self.store_for(chunks, formats), self.layers.all.len());
        let mut last_use = BTreeMap::new();
        for (nth, layer) in self.layers.all.iter().enumerate() {
            last_use.extend(
                layer.parts().filter(|part| formats.contains_key(part.name())).map(|part| (part.name(), nth)),
            );
        }
        let is_whole =
            |place: &Place| last_use.iter().all(|(name, at)| *at >= place.layer || store.has(name));
        let with_balance = |(place, carried): (Place, _)| {
            let of_layer = |layer| serde_json::from_slice::<Balance>(&store.get(&balance_name(layer))?).ok();
            let each: Vec<_> = (0..place.layer).map(of_layer).collect::<Option<_>>()?;
            Some((place, carried, each.into_iter().flatten().collect()))
        };
        let kept = Place::kept(&store).filter(|(place, _)| is_whole(place)).and_then(with_balance);
        let (mut place, mut carried, mut balance) =
            kept.unwrap_or((Place::default(), vec![Carried::new(); chunks.len()], Balance::new()));
        if place.layer > 0 {
            tracing::info!("going on after {} of {count} layers, which an earlier run finished", place.layer);
        }
        for layer in place.layer..count {
            progress(layer, count);
            let started = std::time::Instant::now();
            let own = last_use.iter().filter(|(_, at)| **at == layer);
            let own: Formats = own.map(|(name, _)| (name.to_string(), formats[*name])).collect();
            let (tensors, mut own_balance) = self
                .pool
                .install(|| self.round_layer(layer, &own, chunks, &mut carried, &mut place.sparse))?;
            for (name, bytes) in tensors {
                if !own[&name].is_finite(&bytes) {
                    return Err(Error::Overflow(name));
                }
                store.keep(&name, &bytes)?;
            }
            store.keep(&balance_name(layer), &serde_json::to_vec(&own_balance).unwrap_or_default())?;
            balance.append(&mut own_balance);
            tracing::debug!("rounded layer {layer} in {:.1?}", started.elapsed());
            place.layer = layer + 1;
            place.keep(&carried, &store)?;
        }
        progress(count, count);
        let formats = last_use.into_keys().map(|name| (name.to_owned(), formats[name])).collect();
        Ok(Rounded { store, formats, balance, sparse: place.sparse })
    }

    fn round_layer(
        &self,
        layer: usize,
        formats: &Formats,
        chunks: &[Chunk],
        carried: &mut [Carried],
        sparse: &mut Vec<Sparse>,
    ) -> Result<(BTreeMap<String, Vec<u8>>, Balance)> {
        let (mut moments, mut balance) = (self.gather(layer, chunks, carried)?, Balance::new());
        // MLX does not round its inputs, and keeps gains in too few bits.
        let is_free =
            |name: &str| self.options.feedback && matches!(formats.get(name), Some(Format::Block(_)));
        for (input, moments) in self.layers.all[layer].inputs.iter().zip(&mut moments) {
            if let Some(scales) = balance::scales_of(input, &moments[0], is_free) {
                moments[0].divide(&scales, self.vectors());
                balance::add(&mut balance, input, &scales);
            }
        }
        let (file, isa) = (&self.file, self.options.isa);
        let mut tensors = BTreeMap::new();
        for tensor in formats.keys().filter_map(|name| file.tensor(name)) {
            let values: usize = tensor.shape.iter().product();
            let is_done = vec![false; values / tensor.shape[tensor.shape.len() - 1]];
            tensors
                .insert(&*tensor.name, (tensor, vec![0; formats[&tensor.name].row_bytes(values)], is_done));
        }
        for (input, moments) in self.layers.all[layer].inputs.iter().zip(moments) {
            let parts: Vec<&Part> =
                input.parts.iter().filter(|part| formats.contains_key(part.name())).collect();
            let (mut unreached, mut few) = (Vec::new(), 0);
            for (expert, moments) in moments.into_iter().enumerate().filter(|_| !parts.is_empty()) {
                let guide = Guide::new(moments, self.vectors());
                unreached.extend(guide.importance.is_none().then_some(expert));
                few += usize::from(
                    self.options.feedback && guide.importance.is_some() && guide.factors.is_empty(),
                );
                for part @ Part { weight, rows } in parts.iter().copied() {
                    let Some((_, bytes, is_done)) = tensors.get_mut(part.name()) else { continue };
                    let (format, height) = (formats[part.name()], rows.len() / input.experts);
                    let (first, row_bytes) = (expert * height, format.row_bytes(input.width()));
                    let out = &mut bytes[(rows.start + first) * row_bytes..][..height * row_bytes];
                    let scales = balance.get(part.name());
                    let read = |row: usize, values: &mut [f32]| {
                        weight.decode_row(first + row, values);
                        scales.into_iter().for_each(|scales| scales.apply(row, input.width(), values));
                    };
                    Rounder::new(format, &guide, isa).round(input.width(), read, out);
                    weight.release_rows(first..first + height);
                    is_done[rows.start + first..][..height].fill(true);
                }
            }
            let of_part = |part: &&Part| Sparse {
                tensor: part.name().to_owned(),
                of: input.experts,
                unreached: unreached.clone(),
                few,
            };
            sparse.extend(parts.iter().map(of_part).filter(|_| few + unreached.len() > 0));
        }

        // What is left multiplies nothing, as a table's rows do.
        let (blind, mut rounded) = (Guide::default(), BTreeMap::new());
        for (name, (tensor, mut bytes, is_done)) in tensors {
            let (ty, width) = (tensor.block_type()?, tensor.shape[tensor.shape.len() - 1]);
            let (rounder, mut first) = (Rounder::new(formats[name], &blind, isa), 0);
            let (from, to) = (ty.row_bytes(width), formats[name].row_bytes(width));
            for run in is_done.chunk_by(|a, b| a == b).flat_map(|run| run.chunks(TABLE_ROWS)) {
                if !run[0] {
                    let read = |row: usize, values: &mut [f32]| {
                        ty.decode(&file.data(tensor)[(first + row) * from..][..from], values);
                    };
                    rounder.round(width, read, &mut bytes[first * to..][..run.len() * to]);
                    file.release(tensor, first * from..(first + run.len()) * from);
                }
                first += run.len();
            }
            rounded.insert(name.to_owned(), bytes);
        }
        Ok((rounded, balance))
    }
}
