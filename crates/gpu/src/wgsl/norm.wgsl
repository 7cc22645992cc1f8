// A norm that no product absorbs. A workgroup takes one head of one row.
#include "reduce.wgsl"

const LENGTH = {{ length }}u;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let first = group.x * {{ width }}u + group.y * LENGTH;
    var squares = 0.0;
    for (var i = thread; i < LENGTH; i += THREADS) {
        squares = fma({{ x }}[first + i], {{ x }}[first + i], squares);
    }
    let scale = inverseSqrt(sum_and_peak(thread, vec2(squares, 0.0)).x / f32(LENGTH) + {{ eps }});
    for (var i = thread; i < LENGTH; i += THREADS) {
        {{ result }}[first + i] = {{ x }}[first + i] * scale * {{ gain }}[i];
    }
}
