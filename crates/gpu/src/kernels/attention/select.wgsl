// Scores a latent cache's entries for a row, and chooses the best. A narrow step does the two in turn,
// so that many workgroups score a row. In a wide step a workgroup does both, for several rows.
#include "scan.wgsl"

const HEADS = {{ heads }}u;
const FOURS = {{ dim // 4 }}u;
const MOST = {{ most }}u;
const TILE = 64u;

{{ cache_fours() }}
{{ four_loader("cache", cache, "FOURS") }}

#if scores and heads <= 8 and heads * dim <= 2048
// Tiles of heads would be mostly empty. So four threads share an entry, and each takes every head.
var<workgroup> queries: array<vec4<f32>, HEADS * FOURS>;
var<workgroup> partial_scores: array<f32, HEADS * THREADS>;
var<private> held_row = 0xffffffffu;

fn score_tile(row: u32, first_merit: u32, first_entry: u32, entries: u32, thread: u32) {
    if row != held_row {
        held_row = row;
        for (var four = thread; four < HEADS * FOURS; four += THREADS) {
            queries[four] = vec4({% for i in range(4) %}{{ q }}(at_of(row, 4u * four + {{ i }}u)), {% endfor %});
        }
    }
    workgroupBarrier();
    let slot = latent_slot(row, 0u, {{ stride }}u, min(first_entry + thread / 4u, entries - 1u));
    var sums = array<f32, HEADS>();
    for (var four = thread % 4u; four < FOURS; four += 4u) {
        let key = widen(cache_four(slot * FOURS + four));
        #for head in range(heads)
        sums[{{ head }}] += dot(queries[{{ head }}u * FOURS + four], key);
        #endfor
    }
    #for head in range(heads)
    partial_scores[{{ head }}u * THREADS + thread] = sums[{{ head }}];
    #endfor
    workgroupBarrier();
    if thread < TILE && first_entry + thread < entries {
        var score = 0.0;
        for (var head = 0u; head < bound(HEADS); head++) {
            let first = head * THREADS + 4u * thread;
            let sum = (partial_scores[first] + partial_scores[first + 1u]) + (partial_scores[first + 2u] + partial_scores[first + 3u]);
            score = fma({{ shares }}(at_of(row, head)), max(sum, 0.0), score);
        }
        {{ merits }}[first_merit + first_entry + thread] = ordered(score);
    }
}
#elif scores
// For each of eight fours, each head or entry of the tile.
var<workgroup> query_tiles: array<vec4<f32>, 8u * TILE>;
var<workgroup> entry_tiles: array<vec4<f32>, 8u * TILE>;
var<workgroup> partial_scores: array<f32, 16u * TILE>;

// A thread takes four heads of every 64, by four entries.
fn score_tile(row: u32, first_merit: u32, first_entry: u32, entries: u32, thread: u32) {
    let line = thread / 4u;
    let slot = latent_slot(row, 0u, {{ stride }}u, min(first_entry + line, entries - 1u));
    var totals = vec4(0.0);
    for (var first_head = 0u; first_head < HEADS; first_head += TILE) {
        var sums = array<vec4<f32>, 4>();
        for (var first_four = 0u; first_four < rolled(FOURS); first_four += 8u) {
            for (var nth = thread % 4u; nth < 8u; nth += 4u) {
                let four = min(first_four + nth, FOURS - 1u);
                let at = 4u * (min(first_head + line, HEADS - 1u) * FOURS + four);
                let query = vec4({{ q }}(at_of(row, at)), {{ q }}(at_of(row, at + 1u)), {{ q }}(at_of(row, at + 2u)), {{ q }}(at_of(row, at + 3u)));
                query_tiles[nth * TILE + line] = select(vec4(0.0), query, first_four + nth < FOURS);
                entry_tiles[nth * TILE + line] = widen(cache_four(slot * FOURS + four));
            }
            workgroupBarrier();
            #call repeat("four", 8)
            let first = four * TILE + thread % 16u;
            let keys = mat4x4(entry_tiles[first], entry_tiles[first + 16u], entry_tiles[first + 32u], entry_tiles[first + 48u]);
            #call repeat("i", 4)
            sums[i] += query_tiles[four * TILE + 16u * i + thread / 16u] * keys;
            #endcall
            #endcall
            workgroupBarrier();
        }
        #call repeat("i", 4)
        let head = first_head + 16u * i + thread / 16u;
        if head < HEADS { totals = fma(vec4({{ shares }}(at_of(row, head))), max(sums[i], vec4(0.0)), totals); }
        #endcall
    }
    #for j in range(4)
    partial_scores[thread / 16u * TILE + {{ 16 * j }}u + thread % 16u] = totals[{{ j }}];
    #endfor
    workgroupBarrier();
    if thread < TILE && first_entry + thread < entries {
        var score = 0.0;
        for (var i = 0u; i < bound(16u); i++) { score += partial_scores[i * TILE + thread]; }
        {{ merits }}[first_merit + first_entry + thread] = ordered(score);
    }
}
#endif

#if result
var<workgroup> bins: array<atomic<u32>, THREADS>;
var<workgroup> narrowed: vec2<u32>;

fn choose(row: u32, first_merit: u32, entries: u32, thread: u32) {
    // The lowest merit that is chosen, found a byte at a time, and how many that match it are wanted.
    var bar = vec2(0u, MOST);
    for (var byte = rolled(4u); byte > 0u; byte--) {
        let shift = 8u * (byte - 1u);
        atomicStore(&bins[thread], 0u);
        workgroupBarrier();
        for (var entry = thread; entry < entries; entry += THREADS) {
            let beyond = ({{ merits }}[first_merit + entry] ^ bar.x) >> shift;
            if beyond < 256u { atomicAdd(&bins[255u - beyond], 1u); }
        }
        workgroupBarrier();
        let own = atomicLoad(&bins[thread]);
        let above = counts_before(thread, vec2(own, 0u)).x;
        if above < bar.y && bar.y <= above + own { narrowed = vec2(bar.x | ((255u - thread) << shift), bar.y - above); }
        workgroupBarrier();
        bar = narrowed;
    }

    let each = divide_up(entries, THREADS);
    let end = min((thread + 1u) * each, entries);
    // Of merits above the bar, and on it.
    var counts = vec2(0u);
    for (var entry = thread * each; entry < end; entry++) {
        let merit = {{ merits }}[first_merit + entry];
        counts += vec2(u32(merit > bar.x), u32(merit == bar.x));
    }
    counts = counts_before(thread, counts);
    for (var entry = thread * each; entry < end; entry++) {
        let merit = {{ merits }}[first_merit + entry];
        if merit > bar.x || (merit == bar.x && counts.y < bar.y) { {{ result }}[row * MOST + counts.x + min(counts.y, bar.y)] = f32(entry); }
        counts += vec2(u32(merit > bar.x), u32(merit == bar.x));
    }
}
#endif

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let first_merit = group.x * {{ most_entries }}u;
    for (var row = group.x; row < row_count(); row += {{ lines }}u) {
        let entries = (index_of(row) + 1u) / {{ stride }}u;
        if entries <= MOST {
            #if result
            for (var nth = thread; nth < MOST; nth += THREADS) { {{ result }}[row * MOST + nth] = select(-1.0, f32(nth), nth < entries); }
            #endif
            continue;
        }
        #if scores
        for (var first = group.z * TILE; first < entries; first += {{ layers }}u * TILE) { score_tile(row, first_merit, first, entries, thread); }
        #endif
        #if result
        storageBarrier();
        choose(row, first_merit, entries, thread);
        storageBarrier();
        #endif
    }
}
