// Makes a wide step's operand: run after run, and in each run row after row. A workgroup takes a row.
// The row is scaled to fit f16, and the factor that undoes this also applies a fused norm.
#include "reduce.wgsl"

const WIDTH = {{ width }}u;
const FOURS = {{ (width + 3) // 4 }}u;

#macro four(name, first)
#if element == "f32"
select(vec4(0.0), vec4(
    #for i in range(4)
    {{ name }}[{{ first }} + min(4u * nth + {{ i }}u, WIDTH - 1u)],
    #endfor
), 4u * nth + vec4(0u, 1u, 2u, 3u) < vec4(WIDTH))
#else
{{ name }}[{{ first }} / 4u + nth]
#endif
#endmacro

fn input(row: u32, nth: u32) -> vec4<f32> { return {{ four(x, "row * WIDTH") }}; }

fn gain(nth: u32) -> vec4<f32> { return {{ four(gain, "0u") if gain else "vec4(1.0)" }}; }

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = group.x;
    var squares = 0.0;
    var peaks = vec4(1e-30);
    for (var nth = thread; nth < FOURS; nth += THREADS) {
        let values = input(row, nth);
        squares += dot(values, values);
        peaks = max(peaks, abs(values * gain(nth)));
    }
    let extent = sum_and_peak(thread, vec2(squares, max(max(peaks.x, peaks.y), max(peaks.z, peaks.w))));
    let unit = {{ "extent.y / 16384.0" if half else "1.0" }};
    if thread == 0u {
        {{ factors }}[row] = unit{{ " * inverseSqrt(extent.x / f32(WIDTH) + " ~ eps ~ ")" if eps else "" }};
    }
    for (var nth = thread; nth < FOURS; nth += THREADS) {
        let values = input(row, nth) * gain(nth) * (1.0 / unit);
        let place = 4u * (nth / 4u * {{ operand_rows }}u + row) + nth % 4u;
        #if half
        {{ operand }}[place] = vec2(pack2x16float(values.xz), pack2x16float(values.yw));
        #else
        {{ operand }}[place] = values;
        #endif
    }
}
