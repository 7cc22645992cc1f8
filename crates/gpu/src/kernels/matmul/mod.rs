//! The kernels for matmuls. One kernel multiplies an operand by several weights, each of which is a *part* of it.

mod stage;
mod tiling;

use std::ops::Range;

use hf2q_graph::{Error, ValueId, Weight};
use hf2q_quant::BlockType;
use minijinja::{Value, context};

pub(super) use self::stage::stage;
use self::tiling::{MATRIX, SLIM, Tiling};
use super::builder::KernelBuilder;
use super::experts::{groups, misses, picks};
use super::launch::Grid;
use super::operand::{PLAIN_DEPTH, buffer_of, factors, operand_rows};
use super::task::{Epilogue, MatmulKind, Operand, Precision, Routed};
use super::{FusedGraph, GpuKernel, KernelSetting, Resource, literal};
use crate::weights::expert_cache::{CacheBuffer, INDEX_HEAD};
use crate::weights::formats::{codebook_of, format_of, has_signed_codes};
use crate::weights::in_place::{self, FileLayout};
use crate::weights::{self, SPAN};

/// One kernel for the first pieces of all the weights, one for their second pieces, and so on.
pub(super) fn kernels(
    fused: FusedGraph,
    operand: &Operand,
    kind: MatmulKind,
    epilogues: &[Epilogue],
) -> Result<Vec<GpuKernel>, Error> {
    let count = epilogues.iter().map(|epilogue| pieces_of(fused, epilogue).len()).max().unwrap_or(0);
    (0..count).map(|piece| kernel_of_piece(fused, operand, kind, epilogues, piece)).collect()
}

/// The picks of one expert that a workgroup of a tiled matmul takes.
pub(super) fn expert_tile_rows(fused: FusedGraph, routed: Routed, precision: Precision) -> usize {
    let builder = KernelBuilder::new(fused, routed.route);
    Tiling::tiled(&builder, precision, Some(routed), [1, 1]).rows
}

fn weight_of(fused: FusedGraph<'_>, matmul: ValueId) -> &Weight {
    fused.op(matmul).weight().expect("a matmul has a weight")
}

fn pieces_of(fused: FusedGraph, epilogue: &Epilogue) -> Vec<Range<usize>> {
    weights::pieces(weight_of(fused, epilogue.origins[0]), fused.setting.abilities.binding_bytes)
}

fn kernel_of_piece(
    fused: FusedGraph,
    operand: &Operand,
    kind: MatmulKind,
    epilogues: &[Epilogue],
    piece: usize,
) -> Result<GpuKernel, Error> {
    let mut builder = KernelBuilder::new(fused, operand.x);
    let form = operand.form;
    let routed = kind.routed();
    let chosen = routed.map_or(1, |routed| routed.chosen);
    let outputs_of = |epilogue: &Epilogue| fused.width_of(epilogue.origins[0]) / chosen;
    let all_outputs = epilogues.iter().map(outputs_of).sum();
    let tiling = if form.is_tiled {
        Tiling::tiled(&builder, form.precision, routed, [all_outputs, form.columns])
    } else {
        let types: Vec<BlockType> =
            epilogues.iter().map(|epilogue| weight_of(fused, epilogue.origins[0]).ty()).collect();
        Tiling::narrow(&builder, form, kind, all_outputs, &types)
    };
    builder.takes_fours =
        tiling.template == MATRIX && epilogues.iter().all(|epilogue| outputs_of(epilogue).is_multiple_of(4));
    builder.is_divisible = true;
    builder.can_pair = !form.is_tiled && builder.has_few_rows();

    let place_of = |&origin: &ValueId| fused.setting.experts.place_of(weight_of(fused, origin));
    let shared_bank =
        place_of(&epilogues[0].origins[0]).map(|(bank, _)| bank).filter(|&bank| fused.shared_banks[bank]);
    let is_shared = shared_bank.is_some();
    builder.can_pair &= !is_shared;

    let mut parts =
        MatmulParts { piece, routed, is_shared, tile_outputs: tiling.outputs, ..MatmulParts::default() };
    for epilogue in epilogues {
        parts.add(&mut builder, epilogue)?;
    }
    let of_experts = if routed.is_some() { " of experts" } else { "" };
    builder.detail = format!("{}{of_experts}, from {}", parts.descriptions.join(" + "), form.columns);

    let (grid, picks) = bind_picks(&mut builder, routed, form.is_tiled, tiling.rows);
    let element = match tiling.template {
        SLIM if fused.setting.abilities.packed_tiles => "vec4<f16>",
        SLIM => "f16",
        _ => "vec4<u32>",
    };
    let misses = routed.zip(shared_bank).map(|(routed, bank)| {
        let origins = epilogues.iter().flat_map(|epilogue| &epilogue.origins);
        let weights: Vec<usize> = origins.filter_map(place_of).map(|(_, weight)| weight).collect();
        misses::bind(&mut builder, routed, bank, &weights)
    });
    let has_starts = !parts.starts.is_empty();
    let own = context! {
        misses,
        index_head => INDEX_HEAD,
        weights => parts.weights,
        parts => parts.arguments,
        starts => has_starts.then(|| builder.read(Resource::Constants(parts.starts), "u32")),
        tile_rows => tiling.rows,
        tile_outputs => tiling.outputs,
        columns => form.columns,
        runs => form.runs,
        spans => form.columns.div_ceil(SPAN),
        steps => form.columns.div_ceil(PLAIN_DEPTH),
        eps => operand.norm.as_ref().map(|norm| literal(norm.eps)),
        operand => builder.read(buffer_of(&builder, operand), element),
        operand_rows => operand_rows(&builder, form),
        operand_depth => form.depth,
        factors => form.is_tiled.then(|| builder.read(factors(&builder, operand), "f32")),
        ..picks
    };
    let arguments = context! { ..own, ..tiling.arguments };
    Ok(builder.finish(tiling.template, tiling.threads, (grid, parts.tiles), [parts.work, 0], arguments))
}

/// The grid of a matmul, and the arguments that tell a routed one which expert each workgroup takes.
fn bind_picks(
    builder: &mut KernelBuilder,
    routed: Option<Routed>,
    is_tiled: bool,
    tile_rows: usize,
) -> (Grid, Value) {
    let Some(routed) = routed else { return (Grid::Rows { each: tile_rows }, context! {}) };
    if is_tiled {
        let (_, buffer) = groups(builder, routed, tile_rows);
        let groups = builder.read(buffer, "u32");
        (Grid::Groups { routed, each: tile_rows }, context! { groups, ..picks(routed, None) })
    } else {
        let route = builder.input(routed.route);
        (Grid::Picks(routed), picks(routed, Some(route)))
    }
}

/// The parts of the kernel for one piece, as they are added.
#[derive(Default)]
struct MatmulParts {
    piece: usize,
    routed: Option<Routed>,
    /// Whether it takes the expert cache's misses itself, with the host.
    is_shared: bool,
    tile_outputs: usize,
    /// The template's arguments for each part.
    arguments: Vec<Value>,
    /// Those for each weight. A part has one weight, or a gate's and its up's.
    weights: Vec<Value>,
    /// What a profile calls each weight.
    descriptions: Vec<String>,
    /// Where each weight that is read in place starts in its buffer.
    starts: Vec<u32>,
    /// The workgroups across all the parts.
    tiles: usize,
    /// The multiplications for each row.
    work: usize,
}

impl MatmulParts {
    /// Adds nothing if the epilogue's weights end before this piece.
    fn add(&mut self, builder: &mut KernelBuilder, epilogue: &Epilogue) -> Result<(), Error> {
        let fused = builder.fused;
        let pieces = pieces_of(fused, epilogue);
        let Some(rows) = pieces.get(self.piece) else { return Ok(()) };
        let mut outputs = rows.len();
        let mut rows_multiplied = rows.len();
        if let Some(routed) = self.routed {
            outputs = weight_of(fused, epilogue.origins[0]).rows() / routed.experts;
            rows_multiplied = rows.len() * routed.chosen / routed.experts;
        }

        let mut names = Vec::new();
        let mut homes = Vec::new();
        for &origin in &epilogue.origins {
            let weight = weight_of(fused, origin);
            names.push(self.bind_weight(builder, weight, rows)?);
            if self.is_shared
                && let Some(place) = fused.setting.experts.place_of(weight)
            {
                homes.push(misses::bind_home(builder, weight, place));
            }
            self.descriptions.push(format!("{outputs} {}", weight.ty()));
            self.work += rows_multiplied * weight.columns();
        }
        let first_tile = self.tiles;
        self.tiles += outputs.div_ceil(self.tile_outputs);
        let cached = fused.setting.experts.place_of(weight_of(fused, epilogue.origins[0]));
        self.arguments.push(context! {
            index => cached.map(|(bank, _)| builder.read(Resource::Experts(CacheBuffer::Index { bank }), "u32")),
            weights => names,
            homes,
            first_row => rows.start,
            end_row => rows.end,
            outputs,
            first_tile,
            end_tile => self.tiles,
        });
        builder.add_epilogue(epilogue, &["source", "twin"]);
        Ok(())
    }

    /// Returns the name of the binding.
    fn bind_weight(
        &mut self,
        builder: &mut KernelBuilder,
        weight: &Weight,
        rows: &Range<usize>,
    ) -> Result<String, Error> {
        let ty = weight.ty();
        let KernelSetting { abilities, experts, .. } = builder.fused.setting;
        let cached = experts.place_of(weight);
        let in_place = cached.is_none() && in_place::is_read(weight, abilities);
        let layout = if in_place { Some(FileLayout::of(weight)?) } else { None };
        let element = layout.as_ref().map_or("vec4<u32>", FileLayout::element);
        let resource = match cached {
            Some((bank, weight)) => {
                Resource::Experts(CacheBuffer::Slots { pool: experts.pool_of(bank), weight })
            }
            None => Resource::Piece { weight: weight.clone(), piece: self.piece, in_place },
        };
        let name =
            if self.is_shared { builder.write(resource, element) } else { builder.read(resource, element) };
        self.weights.push(context! {
            name => &name,
            ty => ty.name(),
            is_float => ty.is_float(),
            has_signed_codes => has_signed_codes(ty),
            snippet => format_of(weight)?.snippet,
            span_bytes => ty.row_bytes(SPAN),
            codebook => codebook_of(ty).map(|(entries, entry)| builder.read(Resource::Constants(entries), entry)),
            in_place => layout.map(|layout| layout.arguments(weight, self.starts.len())),
        });
        if in_place {
            self.starts.push(in_place::start_of(weight, rows) as u32);
        }
        Ok(name)
    }
}
