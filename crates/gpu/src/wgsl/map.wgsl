// A thread for each value of a tail. A row is cut into runs, and no workgroup straddles two.
#if partials
#include "spans.wgsl"

// Merges the spans of attention.
fn source(at: At) -> f32 {
    let head = at.column / {{ value_dim }}u;
    let spans = spans_of(seen_by(at.row)).y;
    var highest = UNSEEN;
    for (var span = 0u; span < spans; span++) {
        highest = max(highest, {{ partials }}[partial_at(at.row, head, span)]);
    }
    var sums = vec2(sink_share(head, highest), 0.0);
    for (var span = 0u; span < spans; span++) {
        let first = partial_at(at.row, head, span);
        let own = vec2({{ partials }}[first + 1u], {{ partials }}[first + 2u + at.column % {{ value_dim }}u]);
        sums = fma(vec2(exp2({{ partials }}[first] - highest)), own, sums);
    }
    return sums.y / sums.x;
}
#elif history
#include "history.wgsl"
#endif

const CUT = {{ cut }}u;
const ACROSS = (CUT + THREADS - 1u) / THREADS;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let in_run = group.y % ACROSS * THREADS + thread;
    let at = At(group.x, group.y / ACROSS * CUT + in_run, thread);
    #if history
    if in_run < CUT { remember(at, group.z); }
    if group.z > 0u { return; }
    #endif
    finish_0(at, in_run < CUT);
}
