// Makes a tiled operand: `operand_depth` columns of each line, and then their next. A workgroup takes a line.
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

fn put(line: u32, nth: u32, values: vec4<f32>) {
    let each = {{ operand_depth // 4 }}u;
    let place = each * (nth / each * {{ operand_rows }}u + line) + nth % each;
    {{ operand }}[place] = {{ "vec2(pack2x16float(values.xz), pack2x16float(values.yw))" if half else "values" }};
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let line = group.x * RUNS + group.y;
    var squares = 0.0;
    var peaks = vec4(1e-30);
    #set turns = (width + 4 * threads - 1) // (4 * threads)
    // A line that fits in registers is read once.
    #set is_held = turns <= 20
    #if is_held
    var held: array<vec4<f32>, {{ turns }}>;
    #call repeat("turn", turns)
    let nth = min(turn * THREADS + thread, FOURS - 1u);
    let values = select(vec4(0.0), input(line, nth), turn * THREADS + thread < FOURS);
    squares += dot(values, values);
    held[turn] = values * gain(nth);
    peaks = max(peaks, abs(held[turn]));
    #endcall
    #else
    for (var nth = thread; nth < FOURS; nth += THREADS) {
        let values = input(line, nth);
        squares += dot(values, values);
        peaks = max(peaks, abs(values * gain(nth)));
    }
    #endif
    let extent = sum_and_peak(thread, vec2(squares, max(max(peaks.x, peaks.y), max(peaks.z, peaks.w))));
    let unit = {{ "extent.y / 16384.0" if half else "1.0" }};
    if thread == 0u {
        {{ factors }}[line] = unit{{ " * inverseSqrt(extent.x / f32(WIDTH) + " ~ eps ~ ")" if eps else "" }};
    }
    #if is_held
    #call repeat("turn", turns)
    if turn * THREADS + thread < FOURS { put(line, turn * THREADS + thread, held[turn] * (1.0 / unit)); }
    #endcall
    #else
    for (var nth = thread; nth < FOURS; nth += THREADS) { put(line, nth, input(line, nth) * gain(nth) * (1.0 / unit)); }
    #endif
}
