//! The two kernels for attention, and the merging of spans. Each serves plain and latent caches.

mod select;

use std::f32::consts::LOG2_E;

use hf2q_graph::{ChosenBlocks, Error, KvCacheShape, KvType, Mask, Op, PAGE_ROWS, ValueId, Weight};
use minijinja::{Value, context};

pub(super) use self::select::select;
use super::builder::KernelBuilder;
use super::kv_cache::KvSide;
use super::launch::Grid;
use super::task::Width;
use super::{FusedGraph, GpuKernel, KernelSetting, Resource, ScratchBuffer, literal};

/// How many ways a narrow and a medium step split a row's entries. A wide step has enough rows to fill a GPU.
const NARROW_SPANS: usize = 32;
const MEDIUM_SPANS: usize = 8;
/// With few KV heads a narrow step on matrix units has more spans, so that it has this many workgroups at depth.
const SPAN_WORKGROUPS: usize = 256;
const MOST_SPANS: usize = 128;
/// The query heads that a workgroup of `attend_span.wgsl` takes.
const SPAN_HEADS: usize = 4;
/// Four for each entry of a page.
const SPAN_THREADS: usize = 4 * PAGE_ROWS;
/// The channels of keys that a span's workgroup takes at a time. More would lengthen its code, and leave a short
/// sequence to fewer workgroups.
const BLOCK_CHANNELS: usize = 4096;
/// The most threads that share one key.
const KEY_LANES: usize = 32;
const LARGE_HEAD: usize = 128;
const LARGEST_HEAD: usize = 512;
/// Keys that hold their values have a few channels more.
const LARGEST_LATENT_KEY: usize = 576;
/// The matrices of sums, and of queries, that a subgroup has registers for.
const SUBGROUP_MATRICES: usize = 16;

/// An `Attend` or an `AttendLatent` node.
struct Attend<'g> {
    q: ValueId,
    cache: ValueId,
    /// That of `cache`, with the values that a latent cache's keys stand for.
    shape: KvCacheShape,
    heads: usize,
    scale: f32,
    mask: Mask,
    sinks: Option<&'g Weight>,
    relative_bias: Option<&'g Weight>,
    /// Whether each key's first channels are its value.
    keys_are_values: bool,
    /// Whether it is an `AttendLatent` node, which alone has the next two.
    is_latent: bool,
    compressed: Option<ValueId>,
    chosen: Option<ValueId>,
    /// Only plain attention has these.
    blocks: Option<ChosenBlocks>,
}

fn require_head(dim: usize, largest: usize) -> Result<(), Error> {
    if dim.is_multiple_of(4) && dim <= largest {
        return Ok(());
    }
    Err(Error::Unsupported(format!(
        "attention heads of {dim} channels (it takes multiples of 4, up to {largest})"
    )))
}

impl<'g> Attend<'g> {
    fn of(fused: FusedGraph<'g>, id: ValueId) -> Result<Self, Error> {
        let shape_of = |cache| {
            let shape = fused.setting.graph.kv_cache_of(cache).1;
            KvCacheShape { value_dim: shape.result_dim(), ..shape }
        };
        let attend = match *fused.op(id) {
            Op::Attend { q, cache, attention, ref terms, chosen: blocks } => {
                let hf2q_graph::Attention { heads, scale, mask } = attention;
                Self {
                    q,
                    cache,
                    shape: shape_of(cache),
                    heads,
                    scale,
                    mask,
                    sinks: terms.sinks.as_ref(),
                    relative_bias: terms.relative_bias.as_ref(),
                    keys_are_values: shape_of(cache).latent_values > 0,
                    is_latent: false,
                    compressed: None,
                    chosen: None,
                    blocks,
                }
            }
            Op::AttendLatent { q, recent: cache, compressed, chosen, ref attention } => {
                let shape = shape_of(cache);
                let heads = attention.heads;
                let scale = attention.scale;
                let mask = Mask::Window(attention.window);
                Self {
                    q,
                    cache,
                    shape,
                    heads,
                    scale,
                    mask,
                    sinks: Some(&attention.sinks),
                    relative_bias: None,
                    keys_are_values: true,
                    is_latent: true,
                    compressed,
                    chosen,
                    blocks: None,
                }
            }
            _ => unreachable!("the node attends"),
        };
        require_head(
            attend.shape.key_dim,
            if attend.keys_are_values { LARGEST_LATENT_KEY } else { LARGEST_HEAD },
        )?;
        require_head(attend.shape.value_dim, LARGEST_HEAD)?;
        // The kernels work out how many entries were chosen from how many there are.
        let stride_among = |chosen| match *fused.op(chosen) {
            Op::Select { cache, .. } => Some(shape_of(cache).stride),
            _ => None,
        };
        if let Some(chosen) = attend.chosen
            && let Some(compressed) = attend.compressed
            && stride_among(chosen) != Some(shape_of(compressed).stride)
        {
            return Err(Error::Unsupported(
                "attention to entries that were chosen among other blocks".to_owned(),
            ));
        }
        Ok(attend)
    }

    fn window(&self) -> Option<usize> {
        match self.mask {
            Mask::Causal | Mask::PastFirst | Mask::Whole | Mask::Around(_) => None,
            Mask::Window(entries) => Some(entries.min(u32::MAX as usize)),
        }
    }

    /// How far a row sees to either side, if its window has two. An index plus this fits in 32 bits.
    fn reach(&self) -> Option<usize> {
        if let Mask::Around(reach) = self.mask { Some(reach.min(i32::MAX as usize)) } else { None }
    }

    /// The most entries that a row sees, however long its sequence is.
    fn most_seen(&self, fused: FusedGraph) -> Option<usize> {
        if let Some(reach) = self.reach() {
            return Some(2 * reach + 1);
        }
        if let Some(blocks) = self.blocks {
            return Some((fused.width_of(blocks.numbers) + 1) * blocks.stride - 1);
        }
        let compressed = if self.compressed.is_some() { fused.width_of(self.chosen?) } else { 0 };
        Some(self.window()? + compressed)
    }

    fn padded_dim(&self) -> usize {
        self.shape.key_dim.max(self.shape.value_dim).next_power_of_two().min(LARGEST_HEAD)
    }

    /// The entries that a workgroup takes at a time. They divide a page.
    fn block(&self, builder: &KernelBuilder, is_span: bool) -> usize {
        let setting = builder.fused.setting;
        // A workgroup that takes one row's chosen blocks has a span's shape.
        let is_span = is_span || (self.blocks.is_some() && self.spans_use_matrices(setting));
        let may_use_matrices = !is_span || self.spans_use_matrices(setting);
        let matrix = if may_use_matrices { setting.abilities.matrix } else { None };
        match matrix {
            // Beside the sums of a large head there are registers for no more.
            Some(_) if !is_span && self.padded_dim() > LARGE_HEAD => 16,
            Some(_) if !is_span && setting.abilities.tiles.small_attention => 16,
            // Its spans may have twice the lines, and there is room for no more of their scores.
            Some(_) if is_span && self.keys_are_values && !self.is_latent => {
                if self.padded_dim() == LARGEST_HEAD { 16 } else { 32 }
            }
            Some(matrix) => (512 * matrix.size / self.padded_dim()).clamp(16, 4 * matrix.size),
            None => PAGE_ROWS.min(BLOCK_CHANNELS / self.padded_dim()),
        }
    }

    /// `attend_span.wgsl` starts sooner, but reads a KV cache once for each four query heads, which counts at depth.
    /// Metal's matrices are no faster than its other arithmetic, and a few lines would leave them half empty.
    fn spans_use_matrices(&self, setting: KernelSetting) -> bool {
        let abilities = setting.abilities;
        let has_units = abilities.matrix.is_some() && abilities.attention_tiles && abilities.packed_tiles;
        let is_reread = self.heads / self.shape.heads > SPAN_HEADS && self.window().is_none();
        has_units && is_reread && setting.kv_type != KvType::F32
    }

    fn span_grid(&self, most: usize, block: usize) -> Grid {
        // Compressed entries come on top of the window's.
        Grid::Spans { most, each_page: PAGE_ROWS / block * (1 + usize::from(self.compressed.is_some())) }
    }

    /// The arguments of `spans.wgsl`.
    fn span_arguments(&self, builder: &mut KernelBuilder) -> Value {
        let KvCacheShape { heads: kv_heads, key_dim, value_dim, .. } = self.shape;
        context! {
            kv_heads,
            key_dim,
            value_dim,
            heads => self.heads,
            window => self.window(),
            sees_whole => self.mask == Mask::Whole,
            reach => self.reach(),
            past_first => self.mask == Mask::PastFirst,
            latent => self.is_latent,
            sinks => self.sinks.map(|sinks| builder.vector(sinks)),
            stride => self.compressed.map(|cache| builder.fused.setting.graph.kv_cache_of(cache).1.stride),
            block_stride => self.blocks.map(|blocks| blocks.stride),
            most_blocks => self.blocks.map(|blocks| builder.fused.width_of(blocks.numbers)),
            most_chosen => self.chosen.map(|chosen| builder.fused.width_of(chosen)),
        }
    }

    /// The arguments of `entries.wgsl` and `spans.wgsl`.
    fn inputs(&self, builder: &mut KernelBuilder, element: &str) -> Value {
        let graph = builder.fused.setting.graph;
        let mut side = |cache, side| builder.read_cache(graph.kv_cache_of(cache).0, side, element);
        context! {
            keys => side(self.cache, KvSide::Keys),
            keys_are_values => self.keys_are_values,
            values => (!self.keys_are_values).then(|| side(self.cache, KvSide::Values)),
            compressed => self.compressed.map(|cache| side(cache, KvSide::Keys)),
            list => usize::from(self.shape.window.is_some()),
            kv => builder.kv_type(),
            q => builder.input(self.q),
            chosen => self.chosen.map(|chosen| builder.input(chosen)),
            block_numbers => self.blocks.map(|blocks| builder.input(blocks.numbers)),
            relative_bias => self.relative_bias.map(|bias| builder.vector(bias)),
            bias_columns => self.relative_bias.map(Weight::columns),
            scale => literal(self.scale * LOG2_E),
            ..self.span_arguments(builder)
        }
    }

    /// The most spans of a row, and the buffer for their results.
    fn partials(&self, builder: &KernelBuilder) -> (usize, Resource) {
        let blocks = self
            .most_seen(builder.fused)
            .map_or(usize::MAX, |seen| seen.div_ceil(self.block(builder, true)) + 1);
        let narrow_spans = if self.spans_use_matrices(builder.fused.setting) {
            (SPAN_WORKGROUPS / self.shape.heads).clamp(NARROW_SPANS, MOST_SPANS)
        } else {
            NARROW_SPANS
        };
        let (rows, spans) = match builder.width() {
            Width::Short | Width::Wide | Width::Long => (builder.capacity(), 1),
            Width::Medium => (builder.most_rows(), MEDIUM_SPANS.min(blocks)),
            _ => (builder.capacity(), narrow_spans.min(blocks)),
        };
        let values = rows * self.heads * spans * (self.shape.value_dim + 2);
        (spans, Resource::Scratch(ScratchBuffer::Partials, 4 * values))
    }

    fn work(&self, fused: FusedGraph) -> [usize; 2] {
        let each_entry = self.heads * (self.shape.key_dim + self.shape.value_dim);
        self.most_seen(fused).map_or([0, each_entry], |seen| [each_entry * seen, 0])
    }
}

pub(super) fn spans(fused: FusedGraph, id: ValueId) -> Result<GpuKernel, Error> {
    let attend = Attend::of(fused, id)?;
    let mut builder = KernelBuilder::new(fused, id);
    let (most, partials) = attend.partials(&builder);
    if attend.spans_use_matrices(fused.setting) {
        return Ok(on_matrices(&attend, builder, id, Some((most, partials))));
    }
    let block = attend.block(&builder, true);
    let element = builder.cache_element();
    let arguments = context! {
        block,
        most_spans => most,
        lanes => (attend.shape.key_dim / 4).next_power_of_two().clamp(SPAN_THREADS / block, KEY_LANES),
        slices => block.min(1 << (SPAN_THREADS / (attend.shape.value_dim / 4)).ilog2()),
        partials => builder.write(partials, "f32"),
        ..attend.inputs(&mut builder, element)
    };
    builder.is_divisible = true;
    let grid = attend.span_grid(most, block);
    let across = attend.shape.heads * (attend.heads / attend.shape.heads).div_ceil(SPAN_HEADS);
    Ok(builder.finish("attend_span.wgsl", SPAN_THREADS, (grid, across), attend.work(fused), arguments))
}

/// The arguments with which `map.wgsl` merges what [`spans`] wrote.
pub(super) fn merge(builder: &mut KernelBuilder, id: ValueId) -> Result<Value, Error> {
    let attend = Attend::of(builder.fused, id)?;
    let (most_spans, partials) = attend.partials(builder);
    let block = attend.block(builder, true);
    Ok(
        context! { block, most_spans, partials => builder.read(partials, "f32"), ..attend.span_arguments(builder) },
    )
}

/// Flash attention on matrix units. With `partials` it takes one span of one row, and leaves the merging to a map.
fn on_matrices(
    attend: &Attend,
    mut builder: KernelBuilder,
    id: ValueId,
    partials: Option<(usize, Resource)>,
) -> GpuKernel {
    let fused = builder.fused;
    let abilities = builder.fused.setting.abilities;
    let matrix = abilities.matrix.expect("tiles are chosen only where there are matrices");
    let KvCacheShape { heads: kv_heads, key_dim, value_dim, .. } = attend.shape;
    let dim = attend.padded_dim();
    let is_span = partials.is_some();
    let is_small = !is_span && abilities.tiles.small_attention;
    // Rows that choose their own blocks share no entries, so a tile has few lines.
    let has_few_lines = is_span || attend.blocks.is_some();
    // Twice the lines let all the heads of a latent cache share each block that a span loads.
    let is_tall = if is_span {
        attend.keys_are_values && !attend.is_latent && attend.heads > matrix.size
    } else {
        !has_few_lines && !is_small && dim > LARGE_HEAD
    };
    let subgroups = if is_tall { 8 } else { 4 };
    let split = if has_few_lines { 4 } else { dim.div_ceil(SUBGROUP_MATRICES * matrix.size) };
    let block = attend.block(&builder, is_span);
    let (grid, rows) = match (&partials, attend.is_latent || attend.blocks.is_some()) {
        (Some((most, _)), _) => (attend.span_grid(*most, block), 1),
        (None, true) => (Grid::Rows { each: 1 }, 1),
        (None, false) => (Grid::QueryTiles, fused.setting.step.query_tile),
    };
    let parts = (rows * attend.heads / kv_heads).div_ceil(subgroups / split * matrix.size);
    let (unit, element) = match fused.setting.kv_type {
        KvType::Q8 => (4, builder.cache_element()),
        _ if key_dim.is_multiple_of(8) && value_dim.is_multiple_of(8) => (8, "vec4<u32>"),
        _ => (4, "vec4<f16>"),
    };
    builder.takes_fours = true;
    builder.is_divisible = true;
    builder.detail = format!("of {key_dim}");
    let result = match partials {
        Some((most_spans, partials)) => context! { most_spans, partials => builder.write(partials, "f32") },
        None => context! { result => builder.write(Resource::Value(id), "vec4<f32>") },
    };
    let sizes = context! {
        split,
        block,
        unit,
        parts,
        // Metal loads matrices with any stride, but Vulkan's must be a multiple of 16 bytes.
        score_padding => if is_small { 4 } else { 8 },
        own_keys => key_dim.div_ceil(split).next_multiple_of(16),
        own_values => value_dim.div_ceil(split).next_multiple_of(16),
        matrix => matrix.size,
        subgroup => matrix.subgroup,
        packed_tiles => abilities.packed_tiles,
        ..result
    };
    let arguments = context! { ..sizes, ..attend.inputs(&mut builder, element) };
    let threads = subgroups * matrix.subgroup;
    let tiling = (grid, kv_heads * parts);
    builder.finish("flash_attention.wgsl", threads, tiling, attend.work(fused), arguments)
}

pub(super) fn flash(fused: FusedGraph, id: ValueId) -> Result<GpuKernel, Error> {
    Ok(on_matrices(&Attend::of(fused, id)?, KernelBuilder::new(fused, id), id, None))
}
