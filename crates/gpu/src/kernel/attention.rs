//! The two kernels for attention, and the merging of spans. Each serves plain and latent logs.

use std::f32::consts::LOG2_E;

use hf2q_graph::{Error, KvType, LogShape, Mask, Op, PAGE_ROWS, ValueId, Weight};
use minijinja::{Value, context};

use super::{Draft, Grid, Kernel, Resource, Scratch, Target, literal};
use crate::state::Side;
use crate::task::Width;

/// How many ways a narrow and a medium step split a row's entries. A wide step has enough rows to fill a GPU.
const NARROW_SPANS: usize = 32;
const MEDIUM_SPANS: usize = 8;
/// Four for each entry of a page.
const SPAN_THREADS: usize = 4 * PAGE_ROWS;
/// The channels of keys that a span's workgroup takes at a time. More would lengthen its code, and leave a short
/// sequence to fewer workgroups.
const BLOCK_CHANNELS: usize = 4096;
/// The most threads that share one key.
const KEY_LANES: usize = 32;
const LARGEST_HEAD: usize = 512;
/// The most channels of a page that fit in a workgroup's memory, beside its scores.
const LARGEST_SLAB: usize = 128;

/// An `Attend` or an `AttendLatent` node.
struct Attend<'g> {
    q: ValueId,
    log: ValueId,
    /// That of `log`, with the values that a latent log's keys stand for.
    shape: LogShape,
    heads: usize,
    scale: f32,
    mask: Mask,
    /// Only latent attention has these three.
    sinks: Option<&'g Weight>,
    compressed: Option<ValueId>,
    chosen: Option<ValueId>,
}

pub(super) fn require_head(dim: usize) -> Result<(), Error> {
    if dim.is_multiple_of(4) && dim <= LARGEST_HEAD {
        return Ok(());
    }
    Err(Error::Unsupported(format!(
        "attention heads of {dim} channels (it takes multiples of 4, up to {LARGEST_HEAD})"
    )))
}

impl<'g> Attend<'g> {
    fn of(target: Target<'g>, id: ValueId) -> Result<Self, Error> {
        let shape_of = |log| target.setting.graph.log_of(log).1;
        let attend = match *target.op(id) {
            Op::Attend { q, log, attention } => {
                let hf2q_graph::Attention { heads, scale, mask } = attention;
                Self {
                    q,
                    log,
                    shape: shape_of(log),
                    heads,
                    scale,
                    mask,
                    sinks: None,
                    compressed: None,
                    chosen: None,
                }
            }
            Op::AttendLatent { q, recent: log, compressed, chosen, ref attention } => {
                let shape = LogShape { value_dim: shape_of(log).key_dim, ..shape_of(log) };
                let (heads, scale, mask) = (attention.heads, attention.scale, Mask::Window(attention.window));
                Self { q, log, shape, heads, scale, mask, sinks: Some(&attention.sinks), compressed, chosen }
            }
            _ => unreachable!("the node attends"),
        };
        Side::BOTH.into_iter().try_for_each(|side| require_head(side.dim(attend.shape)))?;
        // The kernels work out how many entries were chosen from how many there are.
        if let Some((chosen, compressed)) = attend.chosen.zip(attend.compressed)
            && !matches!(*target.op(chosen), Op::Select { log, .. } if shape_of(log).stride == shape_of(compressed).stride)
        {
            return Err(Error::Unsupported(
                "attention to entries that were chosen among other blocks".to_owned(),
            ));
        }
        Ok(attend)
    }

    fn window(&self) -> Option<usize> {
        match self.mask {
            Mask::Causal | Mask::PastFirst | Mask::Whole => None,
            Mask::Window(entries) => Some(entries.min(u32::MAX as usize)),
        }
    }

    /// The most entries that a row sees, however long its sequence is.
    fn most_seen(&self, target: Target) -> Option<usize> {
        let compressed = if self.compressed.is_some() { target.width_of(self.chosen?) } else { 0 };
        Some(self.window()? + compressed)
    }

    /// The entries that `attend_span.wgsl` takes at a time. They divide a page.
    fn block(&self) -> usize {
        PAGE_ROWS.min(1 << (BLOCK_CHANNELS / self.shape.key_dim.max(self.shape.value_dim)).ilog2())
    }

    /// The arguments of `spans.wgsl`.
    fn sight(&self, draft: &mut Draft) -> Value {
        let LogShape { heads: log_heads, key_dim, value_dim, .. } = self.shape;
        context! {
            block => self.block(),
            log_heads,
            key_dim,
            value_dim,
            heads => self.heads,
            window => self.window(),
            sees_whole => self.mask == Mask::Whole,
            past_first => self.mask == Mask::PastFirst,
            sinks => self.sinks.map(|sinks| draft.vector(sinks)),
            stride => self.compressed.map(|log| draft.target.setting.graph.log_of(log).1.stride),
            most_chosen => self.chosen.map(|chosen| draft.target.width_of(chosen)),
        }
    }

    /// Those of `entries.wgsl` too.
    fn inputs(&self, draft: &mut Draft, element: &str) -> Value {
        let graph = draft.target.setting.graph;
        let mut side = |log, side| draft.read(Resource::Log(graph.log_of(log).0, side), element);
        context! {
            keys => side(self.log, Side::Keys),
            values => self.sinks.is_none().then(|| side(self.log, Side::Values)),
            compressed => self.compressed.map(|log| side(log, Side::Keys)),
            list => usize::from(self.shape.window.is_some()),
            kv => draft.kv_type(),
            q => draft.input(self.q),
            chosen => self.chosen.map(|chosen| draft.input(chosen)),
            scale => literal(self.scale * LOG2_E),
            ..self.sight(draft)
        }
    }

    /// The most spans of a row, and the buffer for their results.
    fn partials(&self, draft: &Draft) -> (usize, Resource) {
        let blocks = self.most_seen(draft.target).map_or(usize::MAX, |seen| seen.div_ceil(self.block()) + 1);
        let (rows, spans) = match draft.width() {
            Width::Wide => (draft.capacity(), 1),
            Width::Medium => (draft.most_rows(), MEDIUM_SPANS.min(blocks)),
            _ => (draft.capacity(), NARROW_SPANS.min(blocks)),
        };
        let values = rows * self.heads * spans * (self.shape.value_dim + 2);
        (spans, Resource::Scratch(Scratch::Partials, 4 * values))
    }

    fn work(&self, target: Target) -> [usize; 2] {
        let each_entry = self.heads * (self.shape.key_dim + self.shape.value_dim);
        self.most_seen(target).map_or([0, each_entry], |seen| [each_entry * seen, 0])
    }
}

pub(super) fn spans(target: Target, id: ValueId) -> Result<Kernel, Error> {
    let (attend, mut draft) = (Attend::of(target, id)?, Draft::new(target, id));
    let ((most, partials), element) = (attend.partials(&draft), draft.log_element());
    let block = attend.block();
    let arguments = context! {
        most_spans => most,
        lanes => (attend.shape.key_dim / 4).next_power_of_two().clamp(SPAN_THREADS / block, KEY_LANES),
        slices => block.min(1 << (SPAN_THREADS / (attend.shape.value_dim / 4)).ilog2()),
        partials => draft.write(partials, "f32"),
        ..attend.inputs(&mut draft, element)
    };
    draft.is_divisible = true;
    // Compressed entries come on top of the window's.
    let grid =
        Grid::Spans { most, each_page: PAGE_ROWS / block * (1 + usize::from(attend.compressed.is_some())) };
    let across = attend.shape.heads * (attend.heads / attend.shape.heads).div_ceil(4);
    Ok(draft.finish("attend_span.wgsl", SPAN_THREADS, (grid, across), attend.work(target), arguments))
}

/// The arguments with which `map.wgsl` merges what [`spans`] wrote.
pub(super) fn merge(draft: &mut Draft, id: ValueId) -> Result<Value, Error> {
    let attend = Attend::of(draft.target, id)?;
    let (most_spans, partials) = attend.partials(draft);
    Ok(context! { most_spans, partials => draft.read(partials, "f32"), ..attend.sight(draft) })
}

pub(super) fn tiles(target: Target, id: ValueId) -> Result<Kernel, Error> {
    let (attend, mut draft) = (Attend::of(target, id)?, Draft::new(target, id));
    let abilities = target.setting.abilities;
    let matrix = abilities.matrix.expect("tiles are chosen only where there are matrices");
    let [key_slab, value_slab] = Side::BOTH.map(|side| {
        let mut slabs = (1..=LARGEST_SLAB / 16).rev().map(|sixteens| 16 * sixteens);
        let padded = side.dim(attend.shape).next_multiple_of(16);
        slabs.find(|&slab| padded.is_multiple_of(slab)).expect("the least slab divides it")
    });
    let element = if target.setting.kv_type == KvType::Q8 { draft.log_element() } else { "vec4<f16>" };
    let arguments = context! {
        key_slab,
        value_slab,
        matrix => matrix.size,
        packed_tiles => abilities.packed_tiles,
        result => draft.store(id),
        ..attend.inputs(&mut draft, element)
    };
    let (grid, tiles) = match attend.sinks {
        Some(_) => (Grid::Rows { each: 1 }, attend.heads.div_ceil(4 * matrix.size)),
        None => (Grid::QueryTiles, attend.heads),
    };
    draft.is_divisible = true;
    let tiling = (grid, tiles * attend.shape.value_dim.div_ceil(value_slab));
    Ok(draft.finish("attend_matrix.wgsl", 4 * matrix.subgroup, tiling, attend.work(target), arguments))
}
