// Matmuls for a medium step, on matrix units. Such a step has too few tiles to fill a GPU, so a workgroup's
// subgroups all make the same small tile, each from its own share of the columns, and then add their sums.
// In a turn each thread decodes four runs of one output. The rows go from the operand straight to the units.
#include "weights.wgsl"
#include "lines.wgsl"
#include "halves.wgsl"

const SUBGROUP = {{ subgroup }}u;
const TILE_OUTPUTS = SUBGROUP;
const SUBGROUPS = THREADS / SUBGROUP;
#set down, across = [tile_rows // matrix, tile_outputs // matrix]
const DOWN = {{ down }}u;
const ACROSS = {{ across }}u;
// The runs that a subgroup takes in a turn, and those of a row.
const RUNS = 4u;
const ROW_RUNS = {{ 16 * spans }}u;
const TURNS = (ROW_RUNS + SUBGROUPS * RUNS - 1u) / (SUBGROUPS * RUNS);

// For each subgroup, a line for each output. The padding spreads lines over the banks.
const LINE = 16u * RUNS + 8u;
var<workgroup> tiles: array<Packed, SUBGROUPS * TILE_OUTPUTS * LINE / PACK>;
{{ putter("tiles") }}

// One matrix for each subgroup, and in the end the whole tile.
const CELLS = MATRIX * MATRIX;
var<workgroup> results: array<f32, max(SUBGROUPS * CELLS, TILE_ROWS * TILE_OUTPUTS)>;

fn source(at: At) -> f32 { return results[at.cell] * factor_of(at); }

// The first run of a subgroup's turn. It may be past the row's end.
fn first_run(subgroup: u32, turn: u32) -> u32 { return (turn * SUBGROUPS + subgroup) * RUNS; }

#macro fetch(w, turn)
{
    let quad = min(first_run(subgroup, {{ turn }}), ROW_RUNS - RUNS) / 4u;
    #call repeat("nth", 4)
    fetched[nth] = fetch_{{ w }}(place_{{ w }}(weight_row, quad / 4u), quad % 4u * 4u + nth);
    #endcall
}
#endmacro

#macro fetch_rows(turn)
#call repeat("nth", 64 // matrix * down)
let column = nth / DOWN * MATRIX;
let block = (16u * min(first_run(subgroup, {{ turn }}), ROW_RUNS - RUNS) + column) / {{ operand_depth }}u;
let first = (block * {{ operand_rows }}u + lines.first + nth % DOWN * MATRIX) * {{ operand_depth }}u + column % {{ operand_depth }}u;
lefts[nth] = coopLoadT<Left>(&{{ operand }}[first / PACK], {{ operand_depth }}u / PACK);
#endcall
#endmacro

#set cell_turns = (matrix * matrix + threads - 1) // threads
#set tile_turns = tile_rows * tile_outputs // threads

#for part in parts
#set id, w = [loop.index0, part.weights[0]]
fn part_{{ id }}(lines: Lines, tile: u32, place: vec2<u32>) {
    let subgroup = place.x;
    let lane = place.y;
    let thread = subgroup * SUBGROUP + lane;
    let weight_row = weight_row_{{ id }}(lines, tile * TILE_OUTPUTS + lane);
    let first_line = subgroup * TILE_OUTPUTS;
    var sums: array<Sums, DOWN * ACROSS>;
    // The weights of the next turn, and the rows of this one.
    var fetched: array<Fetched_{{ w }}, RUNS>;
    var lefts: array<Left, 16u * RUNS / MATRIX * DOWN>;
    {{ fetch(w, "0u") }}

    for (var turn = 0u; turn < rolled(TURNS); turn++) {
        let is_inside = ROW_RUNS % (SUBGROUPS * RUNS) == 0u || first_run(subgroup, turn) < ROW_RUNS;
        let quad = min(first_run(subgroup, turn), ROW_RUNS - RUNS) / 4u;
        #call repeat("nth", 4)
        let halves = halves_{{ w }}(fetched[nth], quad % 4u * 4u + nth);
        let kept = Halves(select(vec4(0u), halves.first, is_inside), select(vec4(0u), halves.second, is_inside));
        put_halves(thread * LINE + 16u * nth, kept);
        #endcall
        {{ fetch(w, "turn + 1u") }}
        subgroupBarrier();
        {{ fetch_rows("turn") }}

        #call repeat("nth", 64 // matrix * across)
        let right = coopLoad<Right>(&tiles[((first_line + nth % ACROSS * MATRIX) * LINE + nth / ACROSS * MATRIX) / PACK], LINE / PACK);
        #call repeat("i", down)
        sums[i * ACROSS + nth % ACROSS] = coopMultiplyAdd(lefts[nth / ACROSS * DOWN + i], right, sums[i * ACROSS + nth % ACROSS]);
        #endcall
        #endcall
        subgroupBarrier();
    }

    var totals: array<f32, DOWN * ACROSS * {{ cell_turns }}u>;
    #call repeat("nth", down * across)
    coopStoreT(sums[nth], &results[subgroup * CELLS], MATRIX);
    workgroupBarrier();
    #call repeat("turn", cell_turns)
    for (var other = 0u; other < bound(SUBGROUPS); other++) {
        totals[nth * {{ cell_turns }}u + turn] += results[other * CELLS + (turn * THREADS + thread) % CELLS];
    }
    #endcall
    workgroupBarrier();
    #endcall
    #call repeat("nth", down * across * cell_turns)
    let matrix = nth / {{ cell_turns }}u;
    let cell = nth % {{ cell_turns }}u * THREADS + thread;
    if cell < CELLS {
        results[(matrix / ACROSS * MATRIX + cell / MATRIX) * TILE_OUTPUTS + matrix % ACROSS * MATRIX + cell % MATRIX] = totals[nth];
    }
    #endcall
    workgroupBarrier();

    // All the values come before any write, so that their loads overlap.
    var places: array<At, {{ tile_turns }}>;
    var values: array<f32, {{ tile_turns }}>;
    #call repeat("turn", tile_turns)
    let cell = turn * THREADS + thread;
    places[turn] = at_{{ id }}(lines, cell / TILE_OUTPUTS, tile * TILE_OUTPUTS + cell % TILE_OUTPUTS, cell);
    values[turn] = value_{{ id }}(places[turn]);
    #endcall
    #call repeat("turn", tile_turns)
    write_{{ id }}(places[turn], values[turn]);
    #endcall
}
#endfor

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    {{ probe_parameter() }}
) {
    {{ answer_probe() }}
    let thread = vec2(subgroup, lane);
    #include "parts.wgsl"
}
