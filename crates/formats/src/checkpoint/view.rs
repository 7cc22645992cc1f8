//! Tensors made of runs of other tensors: renamed, reshaped, cut out of a stack, or joined.

use std::ops::Range;
use std::sync::Arc;

use hf2q_quant::BlockType;

use super::decoder::{Decoder, StoredSpan};
use super::{Checkpoint, Element, Storage, Tensor, unreadable};
use crate::Error;

/// A tensor whose values are those of its parts, one after another, plus `add`.
#[derive(Clone, Debug, PartialEq)]
pub struct View {
    pub name: String,
    pub shape: Vec<usize>,
    /// Each is a tensor's name, and a range of its values.
    pub parts: Vec<(String, Range<usize>)>,
    pub add: f32,
}

impl Checkpoint {
    /// A checkpoint of these views alone.
    pub fn rearranged(mut self, views: Vec<View>) -> Result<Checkpoint, Error> {
        let made = views.iter().map(|view| {
            let tensor = self.view(view).ok_or_else(|| {
                let names: Vec<_> = view.parts.iter().map(|(name, _)| name).collect();
                let reason = format!("{names:?} do not make up `{}`, of shape {:?}", view.name, view.shape);
                unreadable(
                    &self.folder,
                    format!("{reason}. Check that its config.json belongs to its weights"),
                )
            })?;
            Ok((view.name.clone(), tensor))
        });
        self.tensors = made.collect::<Result<_, Error>>()?;
        Ok(self)
    }

    fn view(&self, View { shape, parts, add, .. }: &View) -> Option<Tensor> {
        let part = |(name, values): &(String, Range<usize>)| {
            let tensor = self.tensors.get(name).filter(|tensor| values.end <= tensor.values())?;
            Some((tensor.clone(), values.clone()))
        };
        let parts: Vec<_> = parts.iter().map(part).collect::<Option<_>>()?;
        let count = shape.iter().try_fold(1_usize, |count, len| count.checked_mul(*len))?;
        if parts.iter().map(|(_, values)| values.len()).sum::<usize>() != count {
            return None;
        }
        let mut tensor = Tensor { shape: shape.clone(), ..parts.first()?.0.clone() };
        let is_mixed = parts.iter().any(|(part, _)| part.storage != tensor.storage);
        if *add != 0.0 || is_mixed && matches!(tensor.storage, Storage::Plain(_)) {
            tensor.storage = Storage::Plain(Element::F32);
        }
        let whole = &parts[0].0;
        let width = shape.last().copied().unwrap_or(1);
        let keeps_rows = whole.decoder.unit() == 1 || whole.decoder.unit() == width;
        if !(parts.len() == 1 && whole.values() == count && keeps_rows && *add == 0.0) {
            tensor.decoder = Arc::new(Joined { parts, add: *add, width });
        }
        Some(tensor)
    }
}

struct Joined {
    parts: Vec<(Tensor, Range<usize>)>,
    add: f32,
    width: usize,
}

impl Joined {
    /// The part of each part that these values are, and where among them it lies.
    fn pieces(&self, values: Range<usize>) -> impl Iterator<Item = (&Tensor, Range<usize>, Range<usize>)> {
        let mut next = 0;
        self.parts.iter().filter_map(move |(tensor, part)| {
            let first = next;
            next += part.len();
            let start = values.start.max(first);
            let end = values.end.min(next);
            (start < end).then(|| {
                let own = part.start + start - first..part.start + end - first;
                (tensor, own, start - values.start..end - values.start)
            })
        })
    }
}

impl Decoder for Joined {
    fn unit(&self) -> usize {
        1
    }

    fn decode(&self, values: Range<usize>, out: &mut [f32]) -> Result<(), Error> {
        self.pieces(values).try_for_each(|(tensor, own, place)| tensor.read(own.start, &mut out[place]))?;
        if self.add != 0.0 {
            out.iter_mut().for_each(|value| *value += self.add);
        }
        Ok(())
    }

    fn spans(&self, values: Range<usize>) -> Vec<StoredSpan<'_>> {
        self.pieces(values).flat_map(|(tensor, own, _)| tensor.spans(own)).collect()
    }

    fn forget(&self) {
        for (tensor, _) in &self.parts {
            tensor.decoder.forget();
        }
    }

    fn exact_type(&self) -> Option<BlockType> {
        if self.add != 0.0 {
            return None;
        }
        let (first, _) = &self.parts[0];
        let ty = first.exact_type()?;
        let keeps = |(tensor, part): &(Tensor, Range<usize>)| {
            let unit = tensor.decoder.unit();
            let whole_rows = [part.start, part.end, self.width].iter().all(|at| at.is_multiple_of(unit));
            tensor.exact_type() == Some(ty)
                && whole_rows
                && (self.parts.len() == 1 || !tensor.decoder.has_global_scale())
        };
        self.parts.iter().all(keeps).then_some(ty)
    }

    fn blocks(&self, values: Range<usize>, out: &mut [u8]) -> Result<(), Error> {
        let ty = self.exact_type().expect("only a tensor with an exact type has blocks");
        self.pieces(values).try_for_each(|(tensor, own, place)| {
            tensor.read_blocks(own, &mut out[ty.row_bytes(place.start)..ty.row_bytes(place.end)])
        })
    }

    fn has_global_scale(&self) -> bool {
        self.exact_type().is_some() && self.parts[0].0.decoder.has_global_scale()
    }

    fn global_scale(&self) -> Result<f32, Error> {
        self.parts[0].0.decoder.global_scale()
    }
}
