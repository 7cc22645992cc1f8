// Products for a wide step, on matrix units. A workgroup makes a tile of rows by outputs, two runs
// deep at a time: while it multiplies one pair, it decodes the next and fetches the one after.
#include "weights.wgsl"
#include "lines.wgsl"
#include "halves.wgsl"

const TILE_OUTPUTS = {{ tile_outputs }}u;
const SUBGROUP = {{ subgroup }}u;
const STEPS = {{ steps }}u;
// The matrices that a subgroup holds, and the subgroups across the tile.
const DOWN = {{ down }}u;
const ACROSS = {{ across }}u;
const SUBGROUPS_ACROSS = TILE_OUTPUTS / (ACROSS * MATRIX);

// A line is 32 values of a row or an output, and 8 of padding, which spreads lines over the banks.
// There are two tiles, each with the rows' lines and then the outputs'.
const LINES = TILE_ROWS + TILE_OUTPUTS;
const STRIDE = 40u / PACK;
var<workgroup> tiles: array<Packed, 2u * LINES * STRIDE>;
{{ putter("tiles") }}

// One matrix for each subgroup.
var<workgroup> results: array<f32, THREADS / SUBGROUP * MATRIX * MATRIX>;

fn source(at: At) -> f32 { return results[at.cell] * factor_of(at); }

fn put_run(line: u32, nth: u32, halves: Halves) { put_halves(40u * line + 16u * nth, halves); }

fn fetch_operand(row: u32, run: u32) -> Halves {
    let nth = 2u * (run * {{ operand_rows }}u + row);
    return Halves({{ operand }}[nth], {{ operand }}[nth + 1u]);
}

#set row_jobs = [2 * tile_rows // threads, 1] | max
#set output_jobs = 2 * tile_outputs // threads

#macro fetch(part, step)
#call repeat("nth", row_jobs)
let job = nth * THREADS + thread;
if THREADS <= 2u * TILE_ROWS || job < 2u * TILE_ROWS { next_rows[nth] = fetch_operand(own_row_line, 2u * {{ step }} + job / TILE_ROWS); }
#endcall
#call repeat("nth", output_jobs)
let job = nth * THREADS + thread;
let run = 2u * {{ step }} + job / TILE_OUTPUTS;
next_outputs[nth] = fetch_{{ part.weights[0] }}(place_{{ part.weights[0] }}(own_weight_row, run / 16u), run % 16u);
#endcall
#endmacro

#macro fill(part, step)
#call repeat("nth", row_jobs)
let job = nth * THREADS + thread;
if THREADS <= 2u * TILE_ROWS || job < 2u * TILE_ROWS {
    put_run({{ step }} % 2u * LINES + job % TILE_ROWS, job / TILE_ROWS, next_rows[nth]);
}
#endcall
#call repeat("nth", output_jobs)
let job = nth * THREADS + thread;
let halves = halves_{{ part.weights[0] }}(next_outputs[nth], (2u * {{ step }} + job / TILE_OUTPUTS) % 16u);
put_run({{ step }} % 2u * LINES + TILE_ROWS + job % TILE_OUTPUTS, job / TILE_OUTPUTS, halves);
#endcall
#endmacro

#for part in parts
#set id = loop.index0
// All the values come before any write, so that their loads overlap.
fn finish_matrix_{{ id }}(lines: Lines, corner: vec2<u32>, first_cell: u32, lane: u32) {
    #set turns = matrix * matrix // subgroup
    var places: array<At, {{ turns }}>;
    var values: array<f32, {{ turns }}>;
    #call repeat("turn", turns)
    let line = corner.x + turn * SUBGROUP / MATRIX + lane / MATRIX;
    places[turn] = at_{{ id }}(lines, line, corner.y + lane % MATRIX, first_cell + turn * SUBGROUP + lane);
    values[turn] = value_{{ id }}(places[turn]);
    #endcall
    #call repeat("turn", turns)
    write_{{ id }}(places[turn], values[turn]);
    #endcall
}

fn part_{{ id }}(lines: Lines, tile: u32, place: vec2<u32>) {
    let subgroup = place.x;
    let lane = place.y;
    let thread = subgroup * SUBGROUP + lane;
    // The sides of a tile divide the number of threads, so all of a thread's jobs are in these two lines.
    let own_row_line = operand_row(lines, thread % TILE_ROWS);
    let own_weight_row = weight_row_{{ id }}(lines, tile * TILE_OUTPUTS + thread % TILE_OUTPUTS);
    let own_row = subgroup / SUBGROUPS_ACROSS * DOWN * MATRIX;
    let own_output = subgroup % SUBGROUPS_ACROSS * ACROSS * MATRIX;
    var sums: array<Sums, DOWN * ACROSS>;
    var next_rows: array<Halves, {{ row_jobs }}>;
    var next_outputs: array<Fetched_{{ part.weights[0] }}, {{ output_jobs }}>;
    {{ fetch(part, "0u") }}
    {{ fill(part, "0u") }}
    {{ fetch(part, "min(1u, STEPS - 1u)") }}
    workgroupBarrier();

    for (var step = 0u; step < bound(STEPS); step++) {
        #call repeat("depth", 32 // matrix)
        let first = step % 2u * LINES * STRIDE + depth * MATRIX / PACK;
        var rights: array<Right, ACROSS>;
        #call repeat("j", across)
        rights[j] = coopLoad<Right>(&tiles[first + (TILE_ROWS + own_output + j * MATRIX) * STRIDE], STRIDE);
        #endcall
        #call repeat("i", down)
        let left = coopLoadT<Left>(&tiles[first + (own_row + i * MATRIX) * STRIDE], STRIDE);
        #call repeat("j", across)
        sums[i * ACROSS + j] = coopMultiplyAdd(left, rights[j], sums[i * ACROSS + j]);
        #endcall
        #endcall
        // Halfway, so that decoding overlaps products that are under way.
        if (depth + 1u) * MATRIX == 16u {
            {{ fill(part, "(step + 1u)") }}
            {{ fetch(part, "min(step + 2u, STEPS - 1u)") }}
        }
        #endcall
        workgroupBarrier();
    }

    let first_cell = subgroup * MATRIX * MATRIX;
    #call repeat("nth", down * across)
    coopStoreT(sums[nth], &results[first_cell], MATRIX);
    workgroupBarrier();
    let corner = vec2(own_row + nth / ACROSS * MATRIX, tile * TILE_OUTPUTS + own_output + nth % ACROSS * MATRIX);
    finish_matrix_{{ id }}(lines, corner, first_cell, lane);
    workgroupBarrier();
    #endcall
}
#endfor

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
) {
    let thread = vec2(subgroup, lane);
    #include "parts.wgsl"
}
