// Finds each row's first maximum in two rounds: among shares of its values, and then among their winners.

// A candidate is a merit and an index.
fn better(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> { return select(a, b, b.x > a.x || (b.x == a.x && b.y < a.y)); }

{{ reducer("best_of", "vec2<u32>", "better") }}

const SHARES = {{ shares }}u;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    var best = vec2(0u);
    #if choices
    if thread < SHARES { best = {{ winners }}[group.x * SHARES + thread]; }
    best = best_of(thread, best);
    // A row of nothing but NaN and minus infinity has no maximum.
    if thread == 0u { {{ choices }}[group.x] = select(0xffffffffu, best.y, best.x > 0x00800000u); }
    #else
    for (var column = group.y * THREADS + thread; column < {{ width }}u; column += SHARES * THREADS) {
        best = better(best, vec2(ordered({{ x }}(at_of(group.x, column))), column));
    }
    best = best_of(thread, best);
    if thread == 0u { {{ winners }}[group.x * SHARES + group.y] = best; }
    #endif
}
