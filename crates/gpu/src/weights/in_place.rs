//! Lets kernels read a matrix where its file is mapped, so that unified memory needs no copy of it.
//! `in_place.wgsl` gathers the very words that `repacked.rs` would have packed, so no bit of a result changes.

use std::ops::Range;

use hf2q_graph::{Error, Weight};
use minijinja::{Value, context};
use wgpu::Buffer;

use super::formats::format_of;
use super::{SPAN, WORD, write_in_chunks};
use crate::device::adapter::Abilities;
use crate::device::context::Context;
use crate::device::native::{self, Pages};
use crate::device::readback::{Readback, Words};

/// The places at which a wrapped buffer is read back, and the four-byte words at each.
const PROBES: usize = 8;
const PROBE_WORDS: usize = 16;

/// Whether kernels read this matrix in the file's layout. Rows of floats must be whole words.
pub fn is_read(weight: &Weight, abilities: Abilities) -> bool {
    abilities.tiles.in_place
        && weight.bytes().as_ptr().addr().is_multiple_of(WORD)
        && (!weight.ty().is_float() || weight.row_bytes().is_multiple_of(WORD))
}

/// Where a piece's first row is in its buffer, which starts at the edge of a page.
pub fn start_of(weight: &Weight, piece: &Range<usize>) -> usize {
    native::start_in_page(weight.row(piece.start))
}

/// The pages that hold a piece, or a copy of them if they are no file's, or the driver refuses or misreads them.
pub fn buffer(context: &Context, weight: &Weight, piece: Range<usize>) -> Result<Buffer, Error> {
    let start = start_of(weight, &piece);
    if weight.is_mapped()
        && let Some(wrapped) = native::wrap(&context.device, Pages::around(weight, piece.clone()))
    {
        if reads_as(context, &wrapped, start, weight.bytes_of(piece.clone()))? {
            return Ok(wrapped);
        }
        tracing::debug!("{} is copied, since the GPU misreads its file", weight.name());
    }
    let place = |row: usize| start + (row - piece.start) * weight.row_bytes();
    let buffer = context.storage(weight.name(), place(piece.end).next_multiple_of(WORD) as u64)?;
    write_in_chunks(context, weight, &buffer, piece.clone(), |rows, chunk| {
        weight.bytes_of(rows.clone()).clone_into(chunk);
        chunk.resize(chunk.len().next_multiple_of(4), 0);
        place(rows.start)
    })?;
    Ok(buffer)
}

/// Whether `buffer` has `bytes` from `start` on, at a few places from the first to the last. In virtual machines,
/// macOS 14 has given stale data for a wrapped file.
fn reads_as(context: &Context, buffer: &Buffer, start: usize, bytes: &[u8]) -> Result<bool, Error> {
    let words = bytes.len() / 4;
    let length = PROBE_WORDS.min(words);
    let mut parts: Vec<Words> = Vec::new();
    let mut want = Vec::new();
    for nth in 0..PROBES {
        let first = (words - length) * nth / (PROBES - 1);
        parts.push((buffer.clone(), start / 4 + first..start / 4 + first + length));
        want.extend_from_slice(&bytes[4 * first..][..4 * length]);
    }
    context.checked("a check of a mapped weight", want.len() as u64, || {
        let mut readback = Readback::default();
        readback.fetch(context, None, &parts, || ())?;
        Ok(readback.parts::<u8>(0..PROBES) == want)
    })
}

/// How the packed words of a span lie in a file.
pub struct FileLayout {
    block_bytes: usize,
    /// Every field starts and ends at a multiple of this many bytes.
    unit: usize,
    /// The block that each packed byte is in, and its place there.
    sources: Vec<(usize, usize)>,
}

impl FileLayout {
    pub fn of(weight: &Weight) -> Result<Self, Error> {
        let ty = weight.ty();
        let block_bytes = if ty.is_float() { WORD } else { ty.block_bytes() };
        let whole = [(0, block_bytes)];
        let blocks = ty.row_bytes(SPAN) / block_bytes;
        let fields = match format_of(weight)?.fields {
            [] => &whole,
            fields => fields,
        };
        let edges = fields.iter().fold(WORD, |edges, (start, end)| edges | start | end);
        let of_field = |&(start, end): &(usize, usize)| {
            (0..blocks).flat_map(move |block| (start..end).map(move |byte| (block, byte)))
        };
        Ok(Self {
            block_bytes,
            unit: 1 << edges.trailing_zeros(),
            sources: fields.iter().flat_map(of_field).collect(),
        })
    }

    /// The type of the array through which kernels read it.
    pub fn element(&self) -> &'static str {
        if self.unit == WORD { "vec4<u32>" } else { "u32" }
    }

    /// The arguments of `in_place.wgsl`. The weight has the `nth` of its kernel's starts.
    pub fn arguments(&self, weight: &Weight, nth: usize) -> Value {
        let (words, rest) = self.sources.as_chunks::<WORD>();
        let mut stretches = Vec::new();
        let mut first = 0;
        while let Some(word) = words.get(first) {
            let (count, each) = stretch(&words[first..]);
            let own = match count {
                0 => context! { units => self.units(word) },
                _ => context! { first, each, block => word[0].0, byte => word[0].1 },
            };
            first += count.max(1);
            stretches.push(context! { end => first, ..own });
        }
        context! {
            nth,
            stretches,
            rest => self.units(rest),
            unit => self.unit,
            block_bytes => self.block_bytes,
            row_blocks => weight.row_bytes() / self.block_bytes,
            span_blocks => self.sources.len() / self.block_bytes,
        }
    }

    /// The loads that gather each four of these bytes.
    fn units(&self, bytes: &[(usize, usize)]) -> Value {
        let load = |&(block, byte): &(usize, usize)| context! { block, byte };
        bytes.chunks(4).map(|four| four.iter().step_by(self.unit).map(load).collect::<Value>()).collect()
    }
}

/// How many of the first words are whole in the file and follow each other, block after block, and how many of them a
/// block has.
fn stretch(words: &[[(usize, usize); WORD]]) -> (usize, usize) {
    let (block, byte) = words[0][0];
    let count_with = |each: usize| {
        let is_next = |(nth, word): &(usize, &[(usize, usize); WORD])| {
            (0..WORD).all(|i| word[i] == (block + nth / each, byte + nth % each * WORD + i))
        };
        words.iter().enumerate().take_while(is_next).count()
    };
    let each = count_with(usize::MAX).max(1);
    (count_with(each), each)
}

#[cfg(test)]
mod tests {
    use std::io::{Seek, Write};

    use hf2q_graph::check::{Random, Trial};
    use hf2q_graph::{Graph, KvType, WeightBytes};
    use hf2q_quant::BlockType;

    use super::*;
    use crate::device::checks::{every_layout, same_bits};
    use crate::device::tiles::Tiles;
    use crate::{Gpu, GpuOptions};

    fn in_place(gpu: &Gpu) -> Tiles {
        Tiles { in_place: true, ..gpu.abilities.tiles }
    }

    #[test]
    #[ignore = "needs a GPU or lavapipe"]
    fn every_type_has_the_same_bits_in_place() {
        let gpu = Gpu::open_with(true, GpuOptions::default()).unwrap();
        for graph in every_layout().iter() {
            same_bits(&gpu, in_place(&gpu), graph, &[1]).unwrap();
        }
    }

    #[test]
    #[ignore = "needs a GPU or lavapipe"]
    fn a_buffer_with_stale_bytes_at_its_start_middle_or_end_is_found_out() {
        let context = Gpu::open_with(true, GpuOptions::default()).unwrap().context;
        let words: Vec<u32> = (1..5000).collect();
        let buffer = context.filled("a test", &words).unwrap();
        let right = &words[8..];
        let reads = |words: &[u32]| reads_as(&context, &buffer, 32, bytemuck::cast_slice(words)).unwrap();
        assert!(reads(right) && reads(&right[..3]));
        // The middle is a page's worth.
        for stale in [0..1, 2000..3024, right.len() - 1..right.len()] {
            let mut file = right.to_vec();
            file[stale.clone()].fill(0);
            assert!(!reads(&file), "{stale:?}");
        }
    }

    /// A file's bytes from this place on.
    struct FileBytes(memmap2::Mmap, usize);

    impl WeightBytes for FileBytes {
        fn bytes(&self) -> &[u8] {
            &self.0[self.1..]
        }

        fn is_mapped(&self) -> bool {
            true
        }
    }

    #[test]
    #[ignore = "needs a GPU or lavapipe"]
    fn a_mapped_weight_is_not_copied_where_memory_is_unified() {
        const HEADER: usize = 4128;
        let r = &mut Random::new(5);
        let shape = [600, 352];
        let [first, second] = [0, 1].map(|_| r.matrix(BlockType::Q8_0, shape));
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&[&[0xff; HEADER], first.bytes()].concat()).unwrap();
        #[allow(unsafe_code)]
        // SAFETY: the file is this test's own. It changes only between steps, while no reference to its bytes is held.
        let map = unsafe { memmap2::Mmap::map(&file) }.unwrap();
        let mapped = Weight::new("mapped", BlockType::Q8_0, shape, FileBytes(map, HEADER));

        // The binding is so small that the weight has three pieces.
        let gpu =
            Gpu::open_with(true, GpuOptions { binding_bytes: 200_000, ..GpuOptions::default() }).unwrap();
        let trial = |weight: &Weight, tiles| {
            let gpu = gpu.with(Abilities { tiles, ..gpu.abilities });
            let graph = Graph::build(|g| g.input(352).matmul(weight));
            let state = hf2q_graph::Device::state(&gpu, &Trial::layout(&graph, KvType::F16)).unwrap();
            let limits = hf2q_graph::PlanLimits { rows: 70, outputs: 70, ..Trial::LIMITS };
            Trial::with_plan(&graph, hf2q_graph::Device::plan(&gpu, &graph, &state, limits).unwrap())
        };
        let mut trials = [&first, &second].map(|weight| trial(weight, gpu.abilities.tiles));
        let mut from_the_file = trial(&mapped, in_place(&gpu));
        let steps = [vec![1], vec![70]];
        assert!(
            from_the_file.run(&steps).unwrap()
                == trials.each_mut().map(|trial| trial.run(&steps).unwrap())[0]
        );

        file.seek(std::io::SeekFrom::Start(HEADER as u64)).unwrap();
        file.write_all(second.bytes()).unwrap();
        let sees_the_file = native::can_wrap(&crate::AdapterChoice::Any.adapter().unwrap());
        assert!(
            from_the_file.run(&steps).unwrap() == trials[usize::from(sees_the_file)].run(&steps).unwrap()
        );
    }
}
