// Products of a few rows. A workgroup makes 16 outputs for `ROWS` rows, and a thread takes one
// output's share of the spans. For a thin matrix it makes fewer, and a thread takes a share of the runs.
// Each row's sum has the same order whatever `ROWS` is.
//
// A span of the operand is 16 runs of values (int8 codes and then each run's scale and sum, or f32),
// and then each run's sum of squares, from which a fused norm is applied to the result.
#include "weights.wgsl"
#include "lines.wgsl"

const ROWS = TILE_ROWS;
const SPANS = {{ spans }}u;
const SPAN_WORDS = {{ span_words }}u;
const OUTPUTS = {{ tile_outputs }}u;
const SPLITS = THREADS / OUTPUTS;

// For each of a part's weights, each row and each thread.
var<workgroup> partial_sums: array<f32, 2u * ROWS * THREADS>;
var<workgroup> partial_squares: array<f32, ROWS * SPLITS>;
var<workgroup> results: array<vec2<f32>, ROWS * OUTPUTS>;

fn source(at: At) -> f32 { return results[at.cell].x; }
fn twin(at: At) -> f32 { return results[at.cell].y; }

fn floats(nth: u32) -> vec4<f32> { return bitcast<vec4<f32>>({{ operand }}[nth]); }

#if int8
struct Inputs { codes: vec4<u32>, scale: f32, sum: f32 }

fn inputs_of(span: u32, run: u32) -> Inputs {
    let lines = floats(span + 16u + run / 2u);
    let line = select(lines.xy, lines.zw, run % 2u == 1u);
    return Inputs({{ operand }}[span + run], line.x, line.y);
}

fn add_run(sum: f32, w: Run, x: Inputs) -> f32 {
    let whole = dot4I8Packed(w.codes.x, x.codes.x) + dot4I8Packed(w.codes.y, x.codes.y)
        + dot4I8Packed(w.codes.z, x.codes.z) + dot4I8Packed(w.codes.w, x.codes.w);
    return fma(w.scale * x.scale, f32(whole), fma(-w.offset, x.sum, sum));
}
#else
fn inputs_of(span: u32, run: u32) -> mat4x4<f32> {
    let first = span + 4u * run;
    return mat4x4(floats(first), floats(first + 1u), floats(first + 2u), floats(first + 3u));
}

fn add_run(sum: f32, w: mat4x4<f32>, x: mat4x4<f32>) -> f32 {
    let lanes = fma(w[3], x[3], fma(w[2], x[2], fma(w[1], x[1], w[0] * x[0])));
    return sum + ((lanes.x + lanes.y) + (lanes.z + lanes.w));
}
#endif

#macro add_runs(part)
#for w in part.weights
let {{ w }}_run = {{ "decode" if int8 else "values" }}_{{ w }}(fetch_{{ w }}(place_{{ w }}(weight_row, span), run), run);
#endfor
#call repeat("row", tile_rows)
let inputs = inputs_of(first_word + row * SPANS * SPAN_WORDS, run);
#for w in part.weights
sums[{{ loop.index0 }}u * ROWS + row] = add_run(sums[{{ loop.index0 }}u * ROWS + row], {{ w }}_run, inputs);
#endfor
#endcall
#endmacro

#for part in parts
#set id = loop.index0
fn part_{{ id }}(lines: Lines, tile: u32, thread: u32) {
    let output = OUTPUTS * tile + thread % OUTPUTS;
    let weight_row = weight_row_{{ id }}(lines, output);
    var sums: array<f32, 2u * ROWS>;
    var squares: array<vec4<f32>, ROWS>;
    #if tile_outputs == 16
    for (var span = thread / OUTPUTS; span < SPANS; span += SPLITS) {
        let first_word = (operand_row(lines, 0u) * SPANS + span) * SPAN_WORDS;
        #call repeat("run", 16)
        {{ add_runs(part) }}
        #endcall
        #if eps
        #call repeat("row", tile_rows)
        let end = first_word + (row * SPANS + 1u) * SPAN_WORDS;
        squares[row] += (floats(end - 4u) + floats(end - 3u)) + (floats(end - 2u) + floats(end - 1u));
        #endcall
        #endif
    }
    #else
    for (var nth = thread / OUTPUTS; nth < rolled(16u * SPANS); nth += SPLITS) {
        let span = nth / 16u;
        let run = nth % 16u;
        let first_word = (operand_row(lines, 0u) * SPANS + span) * SPAN_WORDS;
        {{ add_runs(part) }}
        #if eps
        #call repeat("row", tile_rows)
        squares[row].x += floats(first_word + (row * SPANS + 1u) * SPAN_WORDS - 4u + run / 4u)[run % 4u];
        #endcall
        #endif
    }
    #endif
    #call repeat("nth", tile_rows * (part.weights | length))
    partial_sums[nth * THREADS + thread] = sums[nth];
    #endcall
    #if eps
    if thread % OUTPUTS == 0u {
        #call repeat("row", tile_rows)
        partial_squares[row * SPLITS + thread / OUTPUTS] = (squares[row].x + squares[row].y) + (squares[row].z + squares[row].w);
        #endcall
    }
    #endif
    workgroupBarrier();

    let row = thread / OUTPUTS;
    if row < ROWS {
        var total = vec3(0.0);
        for (var split = 0u; split < {{ "bound" if tile_outputs == 16 else "rolled" }}(SPLITS); split++) {
            let nth = row * THREADS + OUTPUTS * split + thread % OUTPUTS;
            total.x += partial_sums[nth];
            #if part.weights | length == 2
            total.y += partial_sums[ROWS * THREADS + nth];
            #endif
            #if eps
            total.z += partial_squares[row * SPLITS + split];
            #endif
        }
        #if eps
        total *= inverseSqrt(fma(total.z, 1.0 / {{ columns }}.0, {{ eps }}));
        #endif
        results[thread] = total.xy;
    }
    workgroupBarrier();
    finish_{{ id }}(at_{{ id }}(lines, row, output, thread), row < ROWS);
}
#endfor

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    #include "parts.wgsl"
}
