// A thread for each value of an epilogue. A row is cut into runs, and no workgroup straddles two.
#if partials
#include "spans.wgsl"

// Merges the spans of attention, several at a time so that their loads overlap.
fn source(at: At) -> f32 {
    #set together = 16 if most_spans > 32 else [8, most_spans] | min
    let head = at.column / {{ value_dim }}u;
    let spans = spans_of(seen_by(at.row)).y;
    var highest = UNSEEN;
    // Of the shares, and of the weighted values.
    var sums = vec2(0.0);
    for (var done = 0u; done < spans; done += {{ together }}u) {
        var found: array<vec3<f32>, {{ together }}>;
        var raised = highest;
        #call repeat("nth", together)
        let first = partial_at(at.row, head, min(done + nth, spans - 1u));
        found[nth] = vec3({{ partials }}[first], {{ partials }}[first + 1u], {{ partials }}[first + 2u + at.column % {{ value_dim }}u]);
        raised = max(raised, found[nth].x);
        #endcall
        sums *= exp2(highest - raised);
        highest = raised;
        #call repeat("nth", together)
        sums = fma(vec2(select(0.0, exp2(found[nth].x - highest), done + nth < spans)), found[nth].yz, sums);
        #endcall
    }
    return sums.y / (sums.x + exact(sink_share(head, highest)));
}
#elif history
#include "history.wgsl"
#elif hadamard
#include "hadamard.wgsl"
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
    #elif hadamard
    turn(at);
    #endif
    finish_0(at, in_run < CUT);
}
