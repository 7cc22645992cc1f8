// Matmuls for a wide step, on matrix units. A workgroup makes a tile of rows by outputs, `DEPTH` columns
// at a time. It fetches the next columns into registers while it multiplies, and then decodes them.
#include "weights.wgsl"
#include "lines.wgsl"
#include "halves.wgsl"

const TILE_OUTPUTS = {{ tile_outputs }}u;
const SUBGROUP = {{ subgroup }}u;
const SUBGROUPS = THREADS / SUBGROUP;
const DEPTH = {{ depth }}u;
const STEPS = {{ (columns + depth - 1) // depth }}u;
// The matrices that a subgroup holds, and the subgroups across the tile.
const DOWN = {{ down }}u;
const ACROSS = {{ across }}u;
const SUBGROUPS_ACROSS = TILE_OUTPUTS / (ACROSS * MATRIX);

// A line for each row and then for each output. The padding spreads lines over the banks.
const LINE = DEPTH + 8u;
var<workgroup> tiles: array<Packed, (TILE_ROWS + TILE_OUTPUTS) * LINE / PACK>;
{{ putter("tiles") }}

// For each subgroup, 16 outputs of a matrix's rows.
var<workgroup> results: array<f32, SUBGROUPS * MATRIX * 16u>;

fn source(at: At) -> f32 { return results[at.cell] * factor_of(at); }

// Four threads load 32 columns of a row. Each eight threads take rows that are four apart, and so in other banks.
fn line_of(thread: u32, turn: u32) -> u32 { return turn * (THREADS / 4u) + thread / 32u * 8u + thread / 4u % 2u * 4u + thread / 8u % 4u; }

#set row_turns = [4 * tile_rows // threads, 1] | max
#set row_jobs = row_turns * depth // 32
// A thread decodes neighbouring runs of one output, which share their scales.
#set own_runs = depth // 16 * tile_outputs // threads

fn run_of(thread: u32, step: u32, nth: u32) -> u32 { return step * (DEPTH / 16u) + thread / TILE_OUTPUTS * {{ own_runs }}u + nth; }

// The `nth` eight columns of a row.
fn operand_eight(row: u32, nth: u32) -> vec4<u32> {
    let each = {{ operand_depth // 8 }}u;
    return {{ operand }}[each * (nth / each * {{ operand_rows }}u + row) + nth % each];
}

// The step after the last fetches what nothing multiplies.
#macro fetch(w, step)
#call repeat("nth", row_jobs)
let eight = min({{ step }}, STEPS - 1u) * (DEPTH / 8u) + nth / {{ row_turns }}u * 4u + thread % 4u;
next_rows[nth] = operand_eight(own_rows[nth % {{ row_turns }}u], eight);
#endcall
#call repeat("nth", own_runs)
let run = run_of(thread, {{ step }}, nth);
next_outputs[nth] = fetch_{{ w }}(place_{{ w }}(weight_row, min(run / 16u, {{ spans - 1 }}u)), run % 16u);
#endcall
#endmacro

#macro fill(w, step)
#call repeat("nth", row_jobs)
let line = line_of(thread, nth % {{ row_turns }}u);
if THREADS <= 4u * TILE_ROWS || line < TILE_ROWS {
    put_eight(line * LINE + nth / {{ row_turns }}u * 32u + thread % 4u * 8u, next_rows[nth]);
}
#endcall
#call repeat("nth", own_runs)
let run = run_of(thread, {{ step }}, nth);
put_halves((TILE_ROWS + thread % TILE_OUTPUTS) * LINE + run * 16u % DEPTH, halves_{{ w }}(next_outputs[nth], run % 16u));
#endcall
workgroupBarrier();
#endmacro

#macro multiply()
#call repeat("k", depth // matrix)
var rights: array<Right, ACROSS>;
#call repeat("j", across)
rights[j] = coopLoad<Right>(&tiles[((TILE_ROWS + own_output + j * MATRIX) * LINE + k * MATRIX) / PACK], LINE / PACK);
#endcall
#call repeat("i", down)
let left = coopLoadT<Left>(&tiles[((own_row + i * MATRIX) * LINE + k * MATRIX) / PACK], LINE / PACK);
#call repeat("j", across)
sums[i * ACROSS + j] = coopMultiplyAdd(left, rights[j], sums[i * ACROSS + j]);
#endcall
#endcall
#endcall
workgroupBarrier();
#endmacro

#for part in parts
#set id, w = [loop.index0, part.weights[0]]
// Finishes a subgroup's results. All the values come before any write, so that their loads overlap.
fn finish_results_{{ id }}(lines: Lines, corner: vec2<u32>, first_cell: u32, lane: u32) {
    #set along = 4 if epilogues[id].in_fours else 1
    #set turns = 16 * matrix // along // subgroup
    var places: array<At, {{ turns }}>;
    var values: array<{{ "vec4<f32>" if along == 4 else "f32" }}, {{ turns }}>;
    #call repeat("turn", turns)
    let cell = {{ along }}u * (turn * SUBGROUP + lane);
    places[turn] = at_{{ id }}(lines, corner.x + cell / 16u, corner.y + cell % 16u, first_cell + cell);
    values[turn] = {{ "four" if along == 4 else "value" }}_{{ id }}(places[turn]);
    #endcall
    #call repeat("turn", turns)
    write_{{ "four_" if along == 4 else "" }}{{ id }}(places[turn], values[turn]);
    #endcall
}

fn part_{{ id }}(lines: Lines, tile: u32, place: vec2<u32>) {
    let subgroup = place.x;
    let lane = place.y;
    let thread = subgroup * SUBGROUP + lane;
    var own_rows: array<u32, {{ row_turns }}>;
    #call repeat("turn", row_turns)
    own_rows[turn] = operand_row(lines, line_of(thread, turn) % TILE_ROWS);
    #endcall
    let weight_row = weight_row_{{ id }}(lines, tile * TILE_OUTPUTS + thread % TILE_OUTPUTS);
    let own_row = subgroup / SUBGROUPS_ACROSS * DOWN * MATRIX;
    let own_output = subgroup % SUBGROUPS_ACROSS * ACROSS * MATRIX;
    var sums: array<Sums, DOWN * ACROSS>;
    var next_rows: array<vec4<u32>, {{ row_jobs }}>;
    var next_outputs: array<Fetched_{{ w }}, {{ own_runs }}>;
    {{ fetch(w, "0u") }}
    {{ fill(w, "0u") }}

    // Where a round is a whole span, a compiler knows each run's place in its block.
    for (var round = 0u; round < rolled(STEPS / {{ round_steps }}u); round++) {
        #call repeat("nth_step", round_steps)
        let next = round * {{ round_steps }}u + nth_step + 1u;
        {{ fetch(w, "next") }}
        {{ multiply() }}
        {{ fill(w, "next") }}
        #endcall
    }

    let first_cell = subgroup * MATRIX * 16u;
    #set sixteens = across * matrix // 16
    #call repeat("nth", down * sixteens)
    let first_line = own_row + nth / {{ sixteens }}u * MATRIX;
    #call repeat("j", 16 // matrix)
    coopStoreT(sums[nth * (16u / MATRIX) + j], &results[first_cell + j * MATRIX], 16u);
    #endcall
    subgroupBarrier();
    if first_line < lines.count {
        finish_results_{{ id }}(lines, vec2(first_line, tile * TILE_OUTPUTS + own_output + nth % {{ sixteens }}u * 16u), first_cell, lane);
    }
    subgroupBarrier();
    #endcall
}
#endfor

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(num_workgroups) counts: vec3<u32>,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    {{ probe_parameter() }}
) {
    {{ answer_probe() }}
    // The remainders tell a compiler the ranges.
    let thread = vec2(subgroup % SUBGROUPS, lane % SUBGROUP);
    #if routed
    // Workgroups that run together share their picks, which may be too many for the cache.
    let nth = id.y * counts.x + id.x;
    let group = vec2(nth / counts.y, nth % counts.y);
    #else
    let group = id;
    #endif
    #include "parts.wgsl"
}
