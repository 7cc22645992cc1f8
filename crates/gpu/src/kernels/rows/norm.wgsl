// Norms that no matmul absorbs, side by side. A workgroup measures one head of one row, and finishes
// `turns` values of it for each thread.
#include "reduce.wgsl"

// The head's mean, and what scales it.
var<private> measure: vec2<f32>;

#for part in parts
#set id = loop.index0
#set shares = (part.length + part.turns * threads - 1) // (part.turns * threads)
fn source_{{ id }}(at: At) -> f32 {
    return ({{ part.x }}(at) - measure.x) * measure.y * {{ part.gain }}[at.column % {{ part.gains }}u];
}

fn part_{{ id }}(row: u32, tile: u32, thread: u32) {
    let length = {{ part.length }}u;
    let first = tile / {{ shares }}u * length;
    #set whole_turns = (part.length + threads - 1) // threads
    var mean = 0.0;
    #if part.is_centred
    for (var i = thread; i < length; i += THREADS) { mean += {{ part.x }}(at_of(row, first + i)); }
    mean = sum_and_peak(thread, vec2(mean, 0.0)).x / f32(length);
    #endif
    var squares = 0.0;
    #call repeat("turn", whole_turns)
    let i = turn * THREADS + thread;
    let x = select(0.0, {{ part.x }}(at_of(row, first + min(i, length - 1u))) - mean, i < length);
    squares = fma(x, x, squares);
    #endcall
    measure = vec2(mean, inverseSqrt(sum_and_peak(thread, vec2(squares, 0.0)).x / f32(length) + {{ part.eps }}));
    for (var turn = 0u; turn < {{ part.turns }}u; turn++) {
        let i = (tile % {{ shares }}u * {{ part.turns }}u + turn) * THREADS + thread;
        finish_{{ id }}(At(row, first + i, thread), i < length);
    }
}
#endfor

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    #for part in parts
    if group.y < {{ part.end_tile }}u {
        part_{{ loop.index0 }}(group.x, group.y - {{ part.first_tile }}u, thread);
        return;
    }
    #endfor
}
