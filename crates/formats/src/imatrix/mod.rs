//! Importance matrices, in both of llama.cpp's formats: GGUF, and the older `.dat`.
//!
//! Invariant: every sum that was read is finite and not negative, and an entry's counts divide its sums.

mod legacy;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::Path;

use hf2q_quant::BlockType;

use crate::Error;
use crate::atomic::AtomicFile;
use crate::gguf::{self, Metadata, TensorSpec, Value};
use crate::mapped::Mapped;

const EXPECTED: &str = "an importance matrix";
const DATASETS: &str = "imatrix.datasets";
const CHUNK_COUNT: &str = "imatrix.chunk_count";
const CHUNK_SIZE: &str = "imatrix.chunk_size";
const SUMS: &str = ".in_sum2";
const COUNTS: &str = ".counts";

/// How strongly a text drove each column of each weight matrix.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Imatrix {
    /// By the name of the weight in a GGUF file.
    pub entries: BTreeMap<String, ImatrixEntry>,
    /// The names of the texts.
    pub datasets: Vec<String>,
    pub chunks: u32,
    /// Tokens in a chunk. The older format does not say, and gives 0.
    pub chunk_size: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ImatrixEntry {
    /// The sum of the squared inputs of each column, expert after expert.
    pub sums: Vec<f32>,
    /// How many rows each equal share of `sums` has seen: one count, or one for each expert.
    pub counts: Vec<u64>,
}

impl ImatrixEntry {
    /// An entry that has seen no row yet.
    pub fn empty(experts: usize, columns: usize) -> ImatrixEntry {
        ImatrixEntry { sums: vec![0.0; experts * columns], counts: vec![0; experts] }
    }

    /// The mean squares of one expert's `columns` inputs. They are all 1 if it saw no row.
    pub fn weights(&self, expert: usize, columns: usize) -> impl Iterator<Item = f32> {
        let share = self.sums.len() / self.counts.len();
        (expert * columns..(expert + 1) * columns).map(move |index| match self.counts[index / share] {
            0 => 1.0,
            count => self.sums[index] / count as f32,
        })
    }

    fn fault(&self) -> Option<&'static str> {
        if self.sums.is_empty() || !self.sums.len().is_multiple_of(self.counts.len()) {
            return Some("has counts that do not fit its sums");
        }
        let is_sound = |sum: &f32| sum.is_finite() && *sum >= 0.0;
        (!self.sums.iter().all(is_sound)).then_some("holds a NaN, an infinity or a negative sum")
    }
}

impl Imatrix {
    /// The file's content decides its format, not its name.
    pub fn read(path: &Path) -> Result<Imatrix, Error> {
        let refused = |reason: String| {
            let remedy = "Make one with `--imatrix-corpus` and `--imatrix-out`, or with llama-imatrix";
            Error::wrong_format(path, EXPECTED, format!("{reason}. {remedy}"))
        };
        let map = Mapped::open(path)?;
        let read =
            if map.starts_with(b"GGUF") { of_gguf(&gguf::File::open(path)?) } else { legacy::parse(&map) };
        let imatrix = read.map_err(refused)?;
        if imatrix.entries.is_empty() {
            return Err(refused("it has no entries".into()));
        }
        match imatrix.entries.iter().find_map(|(name, entry)| Some((name, entry.fault()?))) {
            Some((name, fault)) => Err(refused(format!("its entry for `{name}` {fault}"))),
            None => Ok(imatrix),
        }
    }

    /// Writes the GGUF format.
    pub fn write(&self, path: &Path) -> Result<(), Error> {
        let mut metadata = Metadata::default();
        metadata.set("general.type", "imatrix");
        metadata.set(DATASETS, self.datasets.clone());
        metadata.set(CHUNK_COUNT, self.chunks);
        metadata.set(CHUNK_SIZE, self.chunk_size);
        let specs = self.entries.iter().flat_map(|(name, ImatrixEntry { sums, counts })| {
            [(SUMS, sums.len() / counts.len()), (COUNTS, 1)].map(|(suffix, width)| TensorSpec {
                name: format!("{name}{suffix}"),
                shape: vec![counts.len(), width],
                ty: BlockType::F32.into(),
            })
        });

        let failed = Error::writing(path);
        let file = AtomicFile::create(path)?;
        let specs = specs.collect::<Vec<_>>();
        let mut writer = gguf::Writer::new(file, &metadata, &specs).map_err(&failed)?;
        for ImatrixEntry { sums, counts } in self.entries.values() {
            for values in [sums, &counts.iter().map(|count| *count as f32).collect()] {
                let mut bytes = vec![0; size_of_val(&values[..])];
                BlockType::F32.encode(values, &mut bytes);
                writer.write(&bytes).map_err(&failed)?;
            }
        }
        writer.finish().map_err(&failed)?.commit()
    }
}

fn floats(bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / size_of::<f32>()];
    BlockType::F32.decode(bytes, &mut values);
    values
}

fn of_gguf(file: &gguf::File) -> Result<Imatrix, String> {
    let values = |name: String| match file.tensor(&name) {
        Some(tensor) if tensor.ty == BlockType::F32.into() => {
            let values = floats(file.data(tensor));
            file.release(tensor, 0..tensor.bytes());
            Ok(values)
        }
        _ => Err(format!("it has no f32 tensor `{name}`")),
    };
    let mut entries = BTreeMap::new();
    for tensor in file.tensors() {
        let Some(name) = tensor.name.strip_suffix(SUMS) else { continue };
        let counts = values(format!("{name}{COUNTS}"))?.iter().map(|count| count.round() as u64).collect();
        entries.insert(name.to_owned(), ImatrixEntry { sums: values(tensor.name.clone())?, counts });
    }
    let metadata = file.metadata();
    let number = |key| metadata.get(key).and_then(Value::as_u64).and_then(|n| n.try_into().ok()).unwrap_or(0);
    let datasets = metadata.get(DATASETS).and_then(Value::as_strings).unwrap_or_default().to_vec();
    Ok(Imatrix { entries, datasets, chunks: number(CHUNK_COUNT), chunk_size: number(CHUNK_SIZE) })
}
