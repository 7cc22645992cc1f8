//! Weights as a graph sees them: a matrix of blocks, in bytes that something else owns.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::{fmt, io};

use hf2q_quant::BlockType;

use crate::folding::Folding;

/// Where a weight's bytes live: usually a range of a mapped file.
pub trait WeightBytes: Send + Sync {
    fn bytes(&self) -> &[u8];

    /// Says that a device has its own copy of this part of [`bytes`](Self::bytes), so it need not
    /// stay in memory. It must still read the same afterwards.
    fn release(&self, _range: Range<usize>) {}

    /// Whether the bytes are those of a mapped file, which a device may read where they are.
    fn is_mapped(&self) -> bool {
        false
    }

    /// Copies a part that is wanted once, so that it need not pass through the mapping or stay in the page cache.
    fn read(&self, range: Range<usize>, target: &mut [u8]) -> io::Result<()> {
        target.copy_from_slice(&self.bytes()[range]);
        Ok(())
    }

    /// Has the disk start on a part that will soon be read.
    fn read_ahead(&self, _range: Range<usize>) {}
}

impl WeightBytes for Vec<u8> {
    fn bytes(&self) -> &[u8] {
        self
    }
}

struct RowSlice {
    whole: Weight,
    bytes: Range<usize>,
}

impl RowSlice {
    fn in_whole(&self, range: Range<usize>) -> Range<usize> {
        self.bytes.start + range.start..self.bytes.start + range.end
    }
}

impl WeightBytes for RowSlice {
    fn bytes(&self) -> &[u8] {
        &self.whole.bytes()[self.bytes.clone()]
    }

    fn release(&self, range: Range<usize>) {
        self.whole.0.bytes.release(self.in_whole(range));
    }

    fn read(&self, range: Range<usize>, target: &mut [u8]) -> io::Result<()> {
        self.whole.0.bytes.read(self.in_whole(range), target)
    }

    fn read_ahead(&self, range: Range<usize>) {
        self.whole.0.bytes.read_ahead(self.in_whole(range));
    }

    fn is_mapped(&self) -> bool {
        self.whole.is_mapped()
    }
}

/// A matrix of `rows` outputs by `columns` inputs, row after row. A vector has one row.
/// Clones are the same weight, and share their packed form on a device.
#[derive(Clone)]
pub struct Weight(Arc<WeightData>, Arc<[f32]>, Option<Arc<Folding>>);

struct WeightData {
    identity: u64,
    name: String,
    ty: BlockType,
    shape: [usize; 2],
    bytes: Box<dyn WeightBytes>,
}

impl Weight {
    /// # Panics
    /// If `bytes` does not hold exactly that shape. A reader checks its file before it gets here.
    pub fn new(name: &str, ty: BlockType, shape: [usize; 2], bytes: impl WeightBytes + 'static) -> Self {
        static NEXT_IDENTITY: AtomicU64 = AtomicU64::new(0);
        let [rows, columns] = shape;
        assert!(columns.is_multiple_of(ty.block_len()), "{name}: {columns} columns of {ty}");
        assert_eq!(bytes.bytes().len(), rows * ty.row_bytes(columns), "{name}: bytes of {shape:?}");
        let identity = NEXT_IDENTITY.fetch_add(1, Ordering::Relaxed);
        Self(
            Arc::new(WeightData { identity, name: name.to_owned(), ty, shape, bytes: Box::new(bytes) }),
            Arc::default(),
            None,
        )
    }

    /// Encodes `values` as a weight that owns its bytes.
    pub fn encode(name: &str, ty: BlockType, shape: [usize; 2], values: &[f32]) -> Self {
        let mut bytes = vec![0; shape[0] * ty.row_bytes(shape[1])];
        ty.encode(values, &mut bytes);
        Self::new(name, ty, shape, bytes)
    }

    /// Some of the rows, as a weight of the same name over the same bytes.
    pub fn slice(&self, rows: Range<usize>) -> Self {
        let slice = RowSlice { whole: self.clone(), bytes: self.place_of(rows.clone()) };
        let part = Self::new(self.name(), self.ty(), [rows.len(), self.columns()], slice);
        Self(part.0, self.1.clone(), self.2.clone())
    }

    /// Adds the global scale that NVFP4 and FP8 files keep beside a matrix: one, or one for each expert. The
    /// builder applies it to each matmul, so devices and [`Weight::decode`] see only the stored blocks.
    pub fn with_factors(self, factors: &[f32]) -> Self {
        Self(self.0, factors.into(), self.2)
    }

    /// Says that the weight is stored in a rotated basis. The builder rotates each matmul's input to match, once for
    /// the weights that share a `folding`, and the host turns back the rows that it looks up.
    pub fn with_folding(self, folding: Option<Arc<Folding>>) -> Self {
        Self(self.0, self.1, folding)
    }

    pub(crate) fn folding(&self) -> Option<&Arc<Folding>> {
        self.2.as_ref()
    }

    pub fn has_factors(&self) -> bool {
        !self.1.is_empty()
    }

    pub(crate) fn factors(&self) -> &[f32] {
        &self.1
    }

    pub(crate) fn factor(&self) -> f32 {
        assert!(self.1.len() <= 1, "{self:?} has a factor for each expert");
        self.1.first().copied().unwrap_or(1.0)
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn ty(&self) -> BlockType {
        self.0.ty
    }

    pub fn rows(&self) -> usize {
        self.0.shape[0]
    }

    pub fn columns(&self) -> usize {
        self.0.shape[1]
    }

    pub fn row_bytes(&self) -> usize {
        self.ty().row_bytes(self.columns())
    }

    pub fn bytes(&self) -> &[u8] {
        self.0.bytes.bytes()
    }

    pub fn bytes_of(&self, rows: Range<usize>) -> &[u8] {
        &self.bytes()[self.place_of(rows)]
    }

    pub fn row(&self, row: usize) -> &[u8] {
        self.bytes_of(row..row + 1)
    }

    pub fn decode_row(&self, row: usize, values: &mut [f32]) {
        self.ty().decode(self.row(row), values);
    }

    /// A row of a table, in the model's own basis.
    pub(crate) fn look_up_row(&self, row: usize, values: &mut [f32]) {
        self.decode_row(row, values);
        if let Some(folding) = self.folding() {
            folding.unfold(values);
        }
    }

    pub fn decode(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows() * self.columns()];
        self.ty().decode(self.bytes(), &mut values);
        values
    }

    /// Lets these rows leave memory, once a device has its own copy.
    pub fn release_rows(&self, rows: Range<usize>) {
        self.0.bytes.release(self.place_of(rows));
    }

    /// Makes `target` a copy of rows that are wanted once.
    pub fn read_rows(&self, rows: Range<usize>, target: &mut Vec<u8>) -> io::Result<()> {
        target.resize(rows.len() * self.row_bytes(), 0);
        self.0.bytes.read(self.place_of(rows), target)
    }

    /// Has the disk start on rows that will soon be read.
    pub fn read_ahead(&self, rows: Range<usize>) {
        self.0.bytes.read_ahead(self.place_of(rows));
    }

    fn place_of(&self, rows: Range<usize>) -> Range<usize> {
        rows.start * self.row_bytes()..rows.end * self.row_bytes()
    }

    pub fn is_mapped(&self) -> bool {
        self.0.bytes.is_mapped()
    }

    pub fn identity(&self) -> u64 {
        self.0.identity
    }
}

impl fmt::Debug for Weight {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} ({} {:?})", self.name(), self.ty(), self.0.shape)
    }
}

/// A device's own form of each weight, shared by its plans and freed with the last of them.
pub struct PackedWeights<T>(Mutex<HashMap<u64, Weak<T>>>);

impl<T> Default for PackedWeights<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> PackedWeights<T> {
    pub fn get_or_pack<E>(&self, weight: &Weight, pack: impl FnOnce() -> Result<T, E>) -> Result<Arc<T>, E> {
        let mut packed = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(found) = packed.get(&weight.identity()).and_then(Weak::upgrade) {
            return Ok(found);
        }
        let made = Arc::new(pack()?);
        packed.retain(|_, held| held.strong_count() > 0);
        packed.insert(weight.identity(), Arc::downgrade(&made));
        Ok(made)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_weight_is_packed_once_while_a_plan_holds_it() {
        let weight = Weight::encode("w", BlockType::F32, [1, 1], &[1.0]);
        let namesake = Weight::encode("w", BlockType::F32, [1, 1], &[1.0]);
        let packed = PackedWeights::default();
        let pack = |weight: &Weight, mark| packed.get_or_pack(weight, || Ok::<_, ()>(mark)).unwrap();

        let first = pack(&weight, 1);
        assert_eq!(*pack(&weight.clone(), 2), 1);
        assert_eq!(*pack(&namesake, 3), 3);
        drop(first);
        assert_eq!(*pack(&weight, 4), 4);
    }
}
