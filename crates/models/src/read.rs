//! Reads a GGUF tensor's rows from a checkpoint. Any thread may read any range of rows.
//!
//! Invariant: a read holds little more than the rows asked for, however the tensor is assembled.

use std::ops::Range;

use hf2q_formats::checkpoint::{Checkpoint, Tensor};

use crate::Error;
use crate::origin::{Assembly, Map, Origin, SourceSpan, Transform};
use crate::spec::WeightSpec;

fn find<'c>(checkpoint: &'c Checkpoint, name: &str) -> Result<&'c Tensor, Error> {
    checkpoint.tensors().get(name).ok_or_else(|| Error::MissingTensor { name: name.to_owned() })
}

impl WeightSpec {
    /// Ranges that start and end at multiples of this many rows read nothing twice.
    pub fn period(&self) -> usize {
        let orders = self.assembly().into_iter().flat_map(|assembly| &assembly.parts).map(|part| part.order);
        orders.filter(|order| order.scatters()).map(Transform::period).max().unwrap_or(1)
    }

    /// Fills `out` with these rows, as the GGUF file should hold them.
    pub fn read(
        &self,
        checkpoint: &Checkpoint,
        rows: Range<usize>,
        mut out: &mut [f32],
    ) -> Result<(), Error> {
        let width = self.width();
        let assembly = match &self.origin {
            Origin::Checkpoint { assembly, .. } => assembly,
            Origin::Computed(values) => {
                out.copy_from_slice(&values[rows.start * width..rows.end * width]);
                return Ok(());
            }
        };
        if assembly.abreast {
            let own = assembly.part_width(width);
            let mut part = vec![0.0; rows.len() * own];
            for (nth, span) in assembly.spans(rows).iter().enumerate() {
                read_span(find(checkpoint, &span.tensor)?, span, own, &mut part)?;
                for (row, values) in out.chunks_exact_mut(width).zip(part.chunks_exact(own)) {
                    row[nth * own..][..own].copy_from_slice(values);
                }
            }
            return Ok(());
        }
        let (rows, width) = assembly.counted(rows, width);
        for span in assembly.spans(rows) {
            let values;
            (values, out) = out.split_at_mut(span.rows.len() * width);
            read_span(find(checkpoint, &span.tensor)?, &span, width, values)?;
            reorder_columns(assembly.columns, width, values);
            assembly.map.apply(values);
        }
        Ok(())
    }

    /// The checkpoint's tensors behind this spec, in the order that they are first read.
    pub fn stored<'c>(&self, checkpoint: &'c Checkpoint) -> Vec<&'c Tensor> {
        let tensors = self.assembly().into_iter().flat_map(Assembly::tensors);
        tensors.filter_map(|(name, _)| checkpoint.tensors().get(&name)).collect()
    }

    /// Whether the sources have one exact type, and their rows are only moved, so that [`WeightSpec::read_blocks`]
    /// applies. The type, and any global scale that its blocks leave out, are those of [`WeightSpec::stored`].
    pub fn has_blocks(&self, checkpoint: &Checkpoint) -> bool {
        let only_moves = |assembly: &Assembly| {
            assembly.columns == Transform::Keep
                && assembly.map == Map::Keep
                && !assembly.abreast
                && !assembly.is_flat
        };
        let stored = self.stored(checkpoint);
        let ty = stored.first().and_then(|tensor| tensor.exact_type());
        self.assembly().is_some_and(only_moves)
            && ty.is_some_and(|ty| self.width().is_multiple_of(ty.block_len()))
            && stored.iter().all(|tensor| tensor.exact_type() == ty)
    }

    /// Fills `out` with these rows as the sources' own blocks.
    ///
    /// # Panics
    /// Unless [`WeightSpec::has_blocks`], and `out` has the size of the rows.
    pub fn read_blocks(
        &self,
        checkpoint: &Checkpoint,
        rows: Range<usize>,
        mut out: &mut [u8],
    ) -> Result<(), Error> {
        let width = self.width();
        let row_bytes = out.len() / rows.len().max(1);
        for span in self.assembly().expect("a computed tensor has no blocks").spans(rows) {
            let tensor = find(checkpoint, &span.tensor)?;
            for run in span.runs() {
                let blocks;
                (blocks, out) = out.split_at_mut(run.len() * row_bytes);
                tensor.read_blocks(run.start * width..run.end * width, blocks)?;
            }
        }
        Ok(())
    }

    /// Lets the sources of these rows leave memory. They stay readable.
    pub fn release(&self, checkpoint: &Checkpoint, rows: Range<usize>) {
        self.for_each_source(checkpoint, rows, Tensor::release);
    }

    /// Has the disk start on the sources of these rows.
    pub fn read_ahead(&self, checkpoint: &Checkpoint, rows: Range<usize>) {
        self.for_each_source(checkpoint, rows, Tensor::read_ahead);
    }

    fn for_each_source(&self, checkpoint: &Checkpoint, rows: Range<usize>, visit: fn(&Tensor, Range<usize>)) {
        let Some(assembly) = self.assembly() else { return };
        let (rows, width) = assembly.counted(rows, assembly.part_width(self.width()));
        for span in assembly.spans(rows) {
            let Some(tensor) = checkpoint.tensors().get(&span.tensor) else { continue };
            let whole = span.part.order.scatters() || span.rows == (0..span.part.rows.len());
            let ranges = if whole { vec![span.extent()] } else { span.runs().collect() };
            for rows in ranges {
                visit(tensor, rows.start * width..rows.end * width);
            }
        }
    }
}

fn read_span(tensor: &Tensor, span: &SourceSpan, width: usize, mut out: &mut [f32]) -> Result<(), Error> {
    // Some storages decode a lone row slowly, so scattered rows are read together.
    let together = if span.part.order.scatters() { span.extent() } else { 0..0 };
    let mut held = vec![0.0; together.len() * width];
    tensor.read(together.start * width, &mut held)?;
    for run in span.runs() {
        let values;
        (values, out) = out.split_at_mut(run.len() * width);
        if held.is_empty() {
            tensor.read(run.start * width, values)?;
        } else {
            values.copy_from_slice(&held[(run.start - together.start) * width..][..values.len()]);
        }
    }
    Ok(())
}

fn reorder_columns(order: Transform, width: usize, values: &mut [f32]) {
    if order == Transform::Keep {
        return;
    }
    let mut source = vec![0.0; width];
    let run = order.run_from(0);
    for row in values.chunks_exact_mut(width) {
        source.copy_from_slice(row);
        for (index, columns) in row.chunks_exact_mut(run).enumerate() {
            columns.copy_from_slice(&source[order.source_row(index * run)..][..run]);
        }
    }
}
