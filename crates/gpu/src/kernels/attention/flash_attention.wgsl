// Flash attention on matrix units. A line is one query head of one row. A workgroup takes a tile of lines that see
// the same KV head, a block of entries at a time. In decoding it takes one span of one row, and `map.wgsl` merges those.
//
// A subgroup holds the queries and the sums of a matrix's lines, or `SPLIT` subgroups share out their channels.
// A head is padded to whole matrices: a query with zeros, and an entry with its own last channels.
//
// WGSL cannot scale a matrix row by row without storing it. So a line's shares are measured from a base that stays
// as it is until a score would overflow f16, which is rare after the first block.
#include "spans.wgsl"
#include "entries.wgsl"

// What a thread loads of an entry at once: `unit` channels.
alias Four = {{ "vec4<u32>" if unit == 8 else "vec4<f16>" }};

const SUBGROUP = {{ subgroup }}u;
const SUBGROUPS = THREADS / SUBGROUP;
const SPLIT = {{ split }}u;
#set tile = threads // subgroup // split * matrix
const TILE = {{ tile }}u;
const GROUP = {{ heads // kv_heads }}u;
// The workgroups that a run of the step's rows takes for each KV head.
const PARTS = {{ parts }}u;
// The channels that a subgroup takes.
const OWN_KEYS = {{ own_keys }}u;
const OWN_VALUES = {{ own_values }}u;
// The threads that share a line of scores, and the fours of it that each takes. Any more threads repeat their work.
#set sharing = [threads // tile, block // 4] | min
#set own_fours = block // 4 // sharing
const SHARING = {{ sharing }}u;
// The paddings spread lines over the banks.
const ENTRY_LINE = SPLIT * max(OWN_KEYS, OWN_VALUES) + 8u;
const SCORE_LINE = BLOCK + {{ score_padding }}u;
const QUERY_LINE = 24u;
// As powers of 2: a line's highest share when its base is set, and the most that any share may be.
const FIRST_SHARE = 6.0;
const LARGEST_SHARE = 15.5;

// The queries at first, and then a block's keys or values.
var<workgroup> entries: array<Packed, max(BLOCK * ENTRY_LINE, SUBGROUPS * MATRIX * QUERY_LINE) / PACK>;
// What each subgroup's channels add to its lines' scores. Its sums pass through here too.
var<workgroup> scores: array<f32, SUBGROUPS * MATRIX * SCORE_LINE>;
var<workgroup> shares: array<Packed, TILE * SCORE_LINE / PACK>;
// What each line's sums must be multiplied by.
var<workgroup> factors: array<f32, TILE>;
{{ putter("entries") }}
{{ putter("shares") }}

// Lines are counted from the first head of `row`.
struct Tile { row: u32, kv_head: u32, first: u32, end: u32 }

fn tile_of(group: vec3<u32>) -> Tile {
    let rows = {{ "vec2(group.x, 1u)" if latent or partials or block_stride else "query_tile(group.z)" }};
    return Tile(rows.x, group.y / PARTS, group.y % PARTS * TILE, rows.y * GROUP);
}

// A line's row and head. Lines past the end repeat the last.
fn line_at(tile: Tile, line: u32) -> vec2<u32> {
    let nth = min(tile.first + line, tile.end - 1u);
    return vec2(tile.row + nth / GROUP, tile.kv_head * GROUP + nth % GROUP);
}

fn page_of_block(tile: Tile, block: u32, thread: u32) -> u32 { return page_at(tile.row, tile.kv_head, block * BLOCK / PAGE_ROWS, thread); }

fn score_four(nth: u32) -> vec4<f32> { return vec4({% for i in range(4) %}scores[4u * nth + {{ i }}u], {% endfor %}); }

#set key_fours, value_fours = [split * own_keys // unit, split * own_values // unit]
// The fours that a thread takes of 16 channels of a subgroup's lines.
#set piece_turns = 4 * matrix // subgroup

// A block is fetched into registers well before it is put where matrices are loaded from.
#macro fetch(side, nth_block, page)
#set dim, fours = [key_dim, key_fours] if side == "key" else [value_dim, value_fours]
#call repeat("turn", (block * fours + threads - 1) // threads)
let nth = min(turn * THREADS + thread, BLOCK * {{ fours }}u - 1u);
#if unit * fours == dim
let four = nth;
#else
let four = nth / {{ fours }}u * {{ dim // unit }}u + min(nth % {{ fours }}u, {{ dim // unit - 1 }}u);
#endif
fetched[turn] = {{ side }}_four({{ page }}, {{ nth_block }} * BLOCK % PAGE_ROWS * {{ dim // unit }}u + four);
#endcall
#endmacro

#macro put(fours)
#call repeat("turn", (block * fours + threads - 1) // threads)
let nth = min(turn * THREADS + thread, BLOCK * {{ fours }}u - 1u);
let at = nth / {{ fours }}u * ENTRY_LINE + nth % {{ fours }}u * {{ unit }}u;
#if unit == 8
put_entries(at, bitcast<vec4<f16>>(fetched[turn].xy));
put_entries(at + 4u, bitcast<vec4<f16>>(fetched[turn].zw));
#else
put_entries(at, fetched[turn]);
#endif
#endcall
#endmacro

// All the loads come first, so that they overlap.
#macro load_queries()
var query_fours: array<vec4<f16>, {{ own_keys // 16 * piece_turns }}>;
#call repeat("job", own_keys // 16 * piece_turns)
let nth = job % {{ piece_turns }}u * SUBGROUP + lane;
let at = line_at(tile, first_line + nth / 4u);
let wanted = nth_split * (OWN_KEYS / 4u) + job / {{ piece_turns }}u * 4u + nth % 4u;
let first = 4u * min(wanted, {{ key_dim // 4 - 1 }}u);
let four = vec4({% for i in range(4) %}query_at(at.x, at.y, first + {{ i }}u), {% endfor %});
query_fours[job] = vec4<f16>(select(vec4(0.0), clamp(four, vec4(-LARGEST_F16), vec4(LARGEST_F16)), 4u * wanted == first));
#endcall
#call repeat("piece", own_keys // 16)
#call repeat("turn", piece_turns)
let nth = turn * SUBGROUP + lane;
put_entries((subgroup * MATRIX + nth / 4u) * QUERY_LINE + nth % 4u * 4u, query_fours[piece * {{ piece_turns }}u + turn]);
#endcall
subgroupBarrier();
#call repeat("j", 16 // matrix)
queries[piece * (16u / MATRIX) + j] = coopLoadT<Left>(&entries[(subgroup * QUERY_LINE + j) * MATRIX / PACK], QUERY_LINE / PACK);
#endcall
subgroupBarrier();
#endcall
#endmacro

#macro score_block()
var block_scores: array<Sums, BLOCK / MATRIX>;
#call repeat("k", own_keys // matrix)
#call repeat("j", block // matrix)
let keys = coopLoad<Right>(&entries[((j * ENTRY_LINE + k) * MATRIX + nth_split * OWN_KEYS) / PACK], ENTRY_LINE / PACK);
if k == 0u { block_scores[j] = Sums(); }
block_scores[j] = coopMultiplyAdd(queries[k], keys, block_scores[j]);
#endcall
#endcall
#call repeat("j", block // matrix)
coopStoreT(block_scores[j], &scores[first_score + j * MATRIX], SCORE_LINE);
#endcall
#endmacro

#macro add_values()
#call repeat("k", block // matrix)
let block_shares = coopLoadT<Left>(&shares[(first_line * SCORE_LINE + k * MATRIX) / PACK], SCORE_LINE / PACK);
#call repeat("j", own_values // matrix)
let values = coopLoadT<Right>(&entries[((k * ENTRY_LINE + j) * MATRIX + nth_split * OWN_VALUES) / PACK], ENTRY_LINE / PACK);
sums[j] = coopMultiplyAdd(block_shares, values, sums[j]);
#endcall
#endcall
#endmacro

// Stores the subgroup's sums, 16 channels at a time, and calls the body with each `four` of them times its line's
// factor. What the body leaves in their `cell` goes back to the matrices, if `is_kept`.
#macro each_four(is_kept)
#set body = caller()
#call repeat("piece", own_values // 16)
#call repeat("j", 16 // matrix)
coopStoreT(sums[piece * (16u / MATRIX) + j], &scores[first_score + j * MATRIX], SCORE_LINE);
#endcall
subgroupBarrier();
#call repeat("turn", piece_turns)
let nth = turn * SUBGROUP + lane;
let line = first_line + nth / 4u;
let channel = nth_split * OWN_VALUES + piece * 16u + nth % 4u * 4u;
let cell = (first_score + nth / 4u * SCORE_LINE) / 4u + nth % 4u;
let four = score_four(cell) * factors[line];
{{ body }}
#endcall
subgroupBarrier();
#if is_kept
#call repeat("j", 16 // matrix)
sums[piece * (16u / MATRIX) + j] = coopLoadT<Sums>(&scores[first_score + j * MATRIX], SCORE_LINE);
#endcall
subgroupBarrier();
#endif
#endcall
#endmacro

// Joins the values of the threads that share a line. `join` has a question mark for another's.
#macro across_line(name, join)
#for bit in [1, 2, 4, 8] if bit < sharing
{{ name }} = {{ join | replace("?", "subgroupShuffleXor(" ~ name ~ ", " ~ bit ~ "u)") }};
#endfor
#endmacro

// A line's scores are measured from `base`, which starts above an unseen one, so that its share is zero.
// `total` is the sum of this thread's shares.
var<private> base = UNSEEN / 2.0;
var<private> total = 0.0;

// Turns the thread's scores into shares, and returns their sum. The line's factor is below 1 if its base had to rise.
fn share_out(block: u32, seen: vec2<u32>, thread: u32{{ ", at: vec2<u32>" if relative_bias else "" }}) -> f32 {
    let line = thread / (THREADS / TILE);
    var own: array<vec4<f32>, {{ own_fours }}>;
    #call repeat("turn", own_fours)
    let first = (line / MATRIX * SPLIT * MATRIX + line % MATRIX) * (SCORE_LINE / 4u) + turn * SHARING + thread % SHARING;
    own[turn] = {% for nth in range(split) %}{{ " + " if nth else "" }}score_four(first + {{ nth }}u * MATRIX * SCORE_LINE / 4u){% endfor %};
    #if relative_bias
    let position = block * BLOCK + 4u * (turn * SHARING + thread % SHARING);
    own[turn] += vec4({% for i in range(4) %}bias_at(at.x, at.y, position + {{ i }}u), {% endfor %});
    #endif
    #endcall
    if block * BLOCK < seen.x || (block + 1u) * BLOCK - 1u > seen.y {
        #call repeat("turn", own_fours)
        let positions = block * BLOCK + 4u * (turn * SHARING + thread % SHARING) + vec4(0u, 1u, 2u, 3u);
        own[turn] = select(vec4(UNSEEN), own[turn], (positions >= seen.xxxx) & (positions <= seen.yyyy));
        #endcall
    }
    var peaks = own[0];
    #call repeat("turn", own_fours)
    peaks = max(peaks, own[turn]);
    #endcall
    var peak = max(max(peaks.x, peaks.y), max(peaks.z, peaks.w));
    {{ across_line("peak", "max(peak, ?)") }}
    var fade = 1.0;
    if peak - base > LARGEST_SHARE {
        // Sums that are still zero need no fading.
        if base > UNSEEN / 4.0 { fade = exp2(base - (peak - FIRST_SHARE)); }
        base = peak - FIRST_SHARE;
    }
    factors[line] = fade;
    total *= fade;

    var totals = vec4(0.0);
    #call repeat("turn", own_fours)
    let four = exp2(own[turn] - base);
    put_shares(line * SCORE_LINE + 4u * (turn * SHARING + thread % SHARING), vec4<f16>(four));
    totals += four;
    #endcall
    return (totals.x + totals.y) + (totals.z + totals.w);
}

// Every subgroup looks at every line, and so all take the same barriers.
fn any_base_rose(lane: u32) -> bool {
    var least = 1.0;
    #call repeat("turn", (tile + subgroup - 1) // subgroup)
    least = min(least, factors[(turn * SUBGROUP + lane) % TILE]);
    #endcall
    return subgroupAny(least < 1.0);
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(subgroup_id) subgroup_id: u32,
    @builtin(subgroup_invocation_id) lane_id: u32,
    {{ probe_parameter() }}
) {
    {{ answer_probe() }}
    let tile = tile_of(id + vec3(0u, first_across, 0u));
    if tile.first >= tile.end { return; }
    // The remainders tell a compiler the ranges.
    let subgroup = subgroup_id % SUBGROUPS;
    let lane = lane_id % SUBGROUP;
    let thread = subgroup * SUBGROUP + lane;
    let first_line = subgroup / SPLIT * MATRIX;
    let nth_split = subgroup % SPLIT;
    let first_score = subgroup * MATRIX * SCORE_LINE;
    let own_line = thread / (THREADS / TILE);
    let own = line_at(tile, own_line);
    let seen = seen_by(own.x);
    #if partials
    let spans = spans_of(seen);
    if id.z >= spans.y { return; }
    var block = seen.x / BLOCK + id.z * spans.x;
    let last_block = min(block + spans.x - 1u, seen.y / BLOCK);
    #else
    var block = seen_by(line_at(tile, 0u).x).x / BLOCK;
    let last_block = seen_by(line_at(tile, TILE - 1u).x).y / BLOCK;
    #endif

    var fetched: array<Four, {{ (block * ([key_fours, value_fours] | max) + threads - 1) // threads }}>;
    var queries: array<Left, OWN_KEYS / MATRIX>;
    {{ load_queries() }}
    var sums: array<Sums, OWN_VALUES / MATRIX>;
    loop {
        var page = page_of_block(tile, block, thread);
        {{ fetch("key", "block", "page") }}
        // Fading is outside this loop, where it would make a compiler copy the sums for each block.
        for (; block <= last_block; block++) {
            let next = min(block + 1u, last_block);
            workgroupBarrier();
            let next_page = page_of_block(tile, next, thread);
            {{ put(key_fours) }}
            // A latent cache's keys are its values too.
            {{ fetch("key", "next", "next_page") if keys_are_values else fetch("value", "block", "page") }}
            page = next_page;
            workgroupBarrier();
            {{ score_block() }}
            workgroupBarrier();
            #if not keys_are_values
            {{ put(value_fours) }}
            {{ fetch("key", "next", "page") }}
            #endif
            let block_total = share_out(block, seen, thread{{ ", own" if relative_bias else "" }});
            workgroupBarrier();
            if any_base_rose(lane) { break; }
            total += block_total;
            {{ add_values() }}
        }
        if block > last_block { break; }

        // The sums fade, and the block is taken again.
        #call each_four(true)
        #for i in range(4)
        scores[4u * cell + {{ i }}u] = four[{{ i }}];
        #endfor
        #endcall
    }

    {{ across_line("total", "total + ?") }}
    #if partials
    // The last block left every factor at 1.
    {{ partials }}[partial_at(own.x, own.y, id.z)] = base;
    {{ partials }}[partial_at(own.x, own.y, id.z) + 1u] = total;
    #else
    workgroupBarrier();
    factors[own_line] = 1.0 / (total + sink_share(own.y, base));
    workgroupBarrier();
    #endif
    #call each_four(false)
    if tile.first + line < tile.end && channel < {{ value_dim }}u {
        let at = line_at(tile, line);
        #if partials
        #for i in range(4)
        {{ partials }}[partial_at(at.x, at.y, id.z) + {{ 2 + i }}u + channel] = four[{{ i }}];
        #endfor
        #else
        {{ result }}[((at.x * {{ heads }}u + at.y) * {{ value_dim }}u + channel) / 4u] = four;
        #endif
    }
    #endcall
}
