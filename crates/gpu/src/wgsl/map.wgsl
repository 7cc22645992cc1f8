// A thread for each value: loads it, gathers it, or merges attention's spans into it, for a tail.
#if partials
#include "spans.wgsl"

fn source(at: At) -> f32 {
    let head = at.column / {{ value_dim }}u;
    let spans = spans_of(index_of(at.row)).y;
    var highest = UNSEEN;
    for (var span = 0u; span < spans; span++) {
        highest = max(highest, {{ partials }}[partial_at(at.row, head, span)]);
    }
    var sums = vec2(0.0);
    for (var span = 0u; span < spans; span++) {
        let first = partial_at(at.row, head, span);
        let own = vec2({{ partials }}[first + 1u], {{ partials }}[first + 2u + at.column % {{ value_dim }}u]);
        sums = fma(vec2(exp2({{ partials }}[first] - highest)), own, sums);
    }
    return sums.y / sums.x;
}
#else
fn source(at: At) -> f32 { return {{ x }}[{{ "output_row(at.row)" if gather else "at.row" }} * {{ tails[0].width }}u + at.column]; }
#endif

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    finish_0(At(group.x, group.y * THREADS + thread, thread), true);
}
