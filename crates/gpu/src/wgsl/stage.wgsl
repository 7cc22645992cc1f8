// Makes a tiled operand: run after run, and in each run line after line. A workgroup takes a line.
// The line is scaled to fit f16, and the factor that undoes this also applies a fused norm.
#include "reduce.wgsl"

const WIDTH = {{ width }}u;
const RUNS = {{ runs }}u;
const FOURS = {{ (width + 3) // 4 }}u;

// `value` is an expression of `column`.
#macro four(value)
var four = vec4(0.0);
#for i in range(4)
if WIDTH % 4u == 0u || 4u * nth + {{ i }}u < WIDTH {
    let column = 4u * nth + {{ i }}u;
    four[{{ i }}] = {{ value }};
}
#endfor
return four;
#endmacro

fn input(line: u32, nth: u32) -> vec4<f32> {
    #if fours
    return {{ fours }}[line * FOURS + nth];
    #else
    {{ four(x ~ "(at_of(line / RUNS, line % RUNS * WIDTH + column))") }}
    #endif
}

fn gain(nth: u32) -> vec4<f32> {
    #if gain and width % 4 == 0
    return {{ gain }}[nth];
    #else
    {{ four(gain ~ "[column]" if gain else "1.0") }}
    #endif
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let line = group.x * RUNS + group.y;
    var squares = 0.0;
    var peaks = vec4(1e-30);
    for (var nth = thread; nth < FOURS; nth += THREADS) {
        let values = input(line, nth);
        squares += dot(values, values);
        peaks = max(peaks, abs(values * gain(nth)));
    }
    let extent = sum_and_peak(thread, vec2(squares, max(max(peaks.x, peaks.y), max(peaks.z, peaks.w))));
    let unit = {{ "extent.y / 16384.0" if half else "1.0" }};
    if thread == 0u {
        {{ factors }}[line] = unit{{ " * inverseSqrt(extent.x / f32(WIDTH) + " ~ eps ~ ")" if eps else "" }};
    }
    for (var nth = thread; nth < FOURS; nth += THREADS) {
        let values = input(line, nth) * gain(nth) * (1.0 / unit);
        let place = 4u * (nth / 4u * {{ operand_rows }}u + line) + nth % 4u;
        #if half
        {{ operand }}[place] = vec2(pack2x16float(values.xz), pack2x16float(values.yw));
        #else
        {{ operand }}[place] = values;
        #endif
    }
}
