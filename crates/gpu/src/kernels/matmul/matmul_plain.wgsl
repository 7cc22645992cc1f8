// Matmuls for a wide step, in f32. A workgroup makes a tile of 64 rows by 64 outputs, two runs deep
// at a time, and each of its 256 threads makes four rows by four outputs.
#include "weights.wgsl"
#include "lines.wgsl"

const TILE = 64u;

// For each four columns, each row or output of the tile.
var<workgroup> row_tile: array<vec4<f32>, 8u * TILE>;
var<workgroup> output_tile: array<vec4<f32>, 8u * TILE>;
var<workgroup> results: array<f32, 16u * TILE>;

fn source(at: At) -> f32 { return results[at.cell] * factor_of(at); }

#for part in parts
#set w = part.weights[0]
#set id = loop.index0
fn part_{{ id }}(lines: Lines, tile: u32, thread: u32) {
    let line = thread % TILE;
    let nth_run = thread / TILE % 2u;
    let own_row = operand_row(lines, line);
    var sums: array<vec4<f32>, 4>;
    for (var step = 0u; step < bound({{ steps }}u); step++) {
        let run = 2u * step + nth_run;
        if thread < 2u * TILE {
            let place = place_{{ w }}(weight_row_{{ id }}(lines, tile * TILE + line), run / 16u);
            let values = values_{{ w }}(fetch_{{ w }}(place, run % 16u), run % 16u);
            #for i in range(4)
            output_tile[(4u * nth_run + {{ i }}u) * TILE + line] = values[{{ i }}];
            #endfor
        } else {
            #call repeat("i", 4)
            let values = {{ operand }}[4u * (run * {{ operand_rows }}u + own_row) + i];
            row_tile[(4u * nth_run + i) * TILE + line] = bitcast<vec4<f32>>(values);
            #endcall
        }
        workgroupBarrier();
        #call repeat("four", 8)
        let first = four * TILE + thread % 16u;
        let weights = mat4x4(output_tile[first], output_tile[first + 16u], output_tile[first + 32u], output_tile[first + 48u]);
        #call repeat("i", 4)
        sums[i] += row_tile[four * TILE + 16u * i + thread / 16u] * weights;
        #endcall
        #endcall
        workgroupBarrier();
    }

    let first_cell = thread / 16u * TILE;
    #call repeat("i", 4)
    #call repeat("j", 4)
    results[first_cell + 16u * j + thread % 16u] = sums[i][j];
    #endcall
    workgroupBarrier();
    for (var output = thread % 16u; output < TILE; output += 16u) {
        finish_{{ id }}(at_{{ id }}(lines, 16u * i + thread / 16u, tile * TILE + output, first_cell + output), true);
    }
    workgroupBarrier();
    #endcall
}
#endfor

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    #include "parts.wgsl"
}
