// Attention for a wide step, on matrix units. A workgroup takes a tile of lines that see the same log
// head, and each of its four subgroups one matrix of those lines, a page of entries at a time. The lines
// are one head of a sequence's rows or, in latent attention, one row's heads.
//
// A large head is cut into slabs. A workgroup scores by every slab of the keys, and makes one of the values.
// A head is padded to whole matrices: a query with zeros, and an entry with its own last channels.
// A matrix of sums cannot be scaled row by row, so a first pass finds each line's highest score.
#include "spans.wgsl"
#include "entries.wgsl"

alias Four = vec4<f16>;

const SUBGROUP = THREADS / 4u;
const TILE = 4u * MATRIX;
const KEY_SLAB = {{ key_slab }}u;
const VALUE_SLAB = {{ value_slab }}u;
const VALUE_SLABS = {{ (value_dim + value_slab - 1) // value_slab }}u;
// The threads that share a line of scores.
const SHARING = SUBGROUP / MATRIX;
const SCORE_STRIDE = PAGE_ROWS + 4u;
const SHARE_STRIDE = PAGE_ROWS + 8u;
const ENTRY_STRIDE = max(KEY_SLAB, VALUE_SLAB) + 8u;

// The queries, and then a page's keys or values.
var<workgroup> entries: array<Packed, PAGE_ROWS * ENTRY_STRIDE / PACK>;
// Results go out through this too.
var<workgroup> scores: array<f32, TILE * SCORE_STRIDE>;
var<workgroup> shares: array<Packed, TILE * SHARE_STRIDE / PACK>;
var<workgroup> exchange: array<f32, THREADS>;
{{ putter("entries") }}
{{ putter("shares") }}

// The first line, and the number of lines.
struct Tile { row: u32, head: u32, lines: u32 }

#if sinks
fn tile_of(group: vec3<u32>) -> Tile {
    let head = group.y / VALUE_SLABS * TILE;
    return Tile(group.x, head, min(TILE, {{ heads }}u - head));
}
#else
fn tile_of(group: vec3<u32>) -> Tile { return Tile(query_tile(group.z).x, group.y / VALUE_SLABS, query_tile(group.z).y); }
#endif

// A line's row and head. Lines past the end repeat the last.
fn line_at(tile: Tile, line: u32) -> vec2<u32> {
    return vec2(tile.row, tile.head) + min(line, tile.lines - 1u) * vec2({{ "0u, 1u" if sinks else "1u, 0u" }});
}

#set per_page = page_rows // matrix
#set key_slabs = (key_dim + key_slab - 1) // key_slab

// A slab of a page is fetched into registers well before it is put where matrices are loaded from.
#macro fetch(side, page, slab)
#set dim, length = [key_dim, key_slab] if side == "key" else [value_dim, value_slab]
{
    let entries = page_at(tile.row, tile.head / {{ heads // log_heads }}u, {{ page }}, thread);
    #call repeat("turn", page_rows * length // 4 // threads)
    #set fours = length // 4
    #if length == dim
    fetched[turn] = {{ side }}_four(entries, turn * THREADS + thread);
    #elif threads % fours == 0 and dim % length == 0
    let entry = turn * (THREADS / {{ fours }}u) + thread / {{ fours }}u;
    fetched[turn] = {{ side }}_four(entries, entry * {{ dim // 4 }}u + ({{ slab }}) * {{ fours }}u + thread % {{ fours }}u);
    #else
    let nth = turn * THREADS + thread;
    let four = min(({{ slab }}) * {{ fours }}u + nth % {{ fours }}u, {{ dim // 4 - 1 }}u);
    fetched[turn] = {{ side }}_four(entries, nth / {{ fours }}u * {{ dim // 4 }}u + four);
    #endif
    #endcall
}
#endmacro

#macro put(length)
#call repeat("turn", page_rows * length // 4 // threads)
let nth = 4u * (turn * THREADS + thread);
put_entries(nth / {{ length }}u * ENTRY_STRIDE + nth % {{ length }}u, fetched[turn]);
#endcall
workgroupBarrier();
#endmacro

// Scores a page whose first slab has been fetched. `fetch_next` runs once its last has been put.
#macro score_page(fetch_next)
var page_scores: array<Sums, {{ per_page }}>;
#call repeat("slab", key_slabs)
{{ put(key_slab) }}
#if key_slabs > 1
if slab + 1u < {{ key_slabs }}u { {{ fetch("key", "page", "slab + 1u") }} } else
#endif
{{ fetch_next }}
#call repeat("block", per_page)
if slab == 0u { page_scores[block] = Sums(); }
#call repeat("i", key_slab // matrix)
let block_keys = coopLoad<Right>(&entries[(block * ENTRY_STRIDE + i) * MATRIX / PACK], ENTRY_STRIDE / PACK);
page_scores[block] = coopMultiplyAdd(queries[slab * KEY_SLAB / MATRIX + i], block_keys, page_scores[block]);
#endcall
if slab + 1u == {{ key_slabs }}u { coopStoreT(page_scores[block], &scores[first_line * SCORE_STRIDE + block * MATRIX], SCORE_STRIDE); }
#endcall
workgroupBarrier();
#endcall
#endmacro

// Four of a line's scores, from an entry of the page on.
fn seen_scores(line: u32, entry: u32, page: u32, seen: vec2<u32>) -> vec4<f32> {
    let nth = line * SCORE_STRIDE + entry;
    let positions = page * PAGE_ROWS + entry + vec4(0u, 1u, 2u, 3u);
    let four = vec4(scores[nth], scores[nth + 1u], scores[nth + 2u], scores[nth + 3u]);
    return select(vec4(UNSEEN), four, (positions >= seen.xxxx) & (positions <= seen.yyyy));
}

#set own_fours = page_rows * matrix // threads

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
) {
    let group = id + vec3(0u, first_across, 0u);
    let thread = subgroup * SUBGROUP + lane;
    let tile = tile_of(group);
    let value_slab = group.y % VALUE_SLABS;
    let first_line = subgroup * MATRIX;
    let line = thread / SHARING;
    let own = line_at(tile, line);
    let seen = seen_by(own.x);
    let first_page = seen_by(tile.row).x / PAGE_ROWS;
    let last_page = seen_by(line_at(tile, TILE).x).y / PAGE_ROWS;

    var fetched: array<Four, PAGE_ROWS * max(KEY_SLAB, VALUE_SLAB) / 4u / THREADS>;
    {{ fetch("key", "first_page", "0u") }}
    var queries: array<Left, {{ key_slabs * key_slab // matrix }}>;
    #call repeat("slab", key_slabs)
    #call repeat("turn", matrix * key_slab // threads)
    let nth = 4u * (turn * THREADS + thread);
    let at = line_at(tile, nth / KEY_SLAB);
    let channel = slab * KEY_SLAB + nth % KEY_SLAB;
    let first = min(channel, 4u * KEY_FOURS - 4u);
    var four = vec4(query_at(at.x, at.y, first), query_at(at.x, at.y, first + 1u), query_at(at.x, at.y, first + 2u), query_at(at.x, at.y, first + 3u));
    four = select(vec4(0.0), four, channel == first);
    put_entries(nth / KEY_SLAB * ENTRY_STRIDE + nth % KEY_SLAB, Four(clamp(four, vec4(-LARGEST_F16), vec4(LARGEST_F16))));
    #endcall
    workgroupBarrier();
    #call repeat("i", key_slab // matrix)
    queries[slab * KEY_SLAB / MATRIX + i] = coopLoadT<Left>(&entries[(first_line * ENTRY_STRIDE + i * MATRIX) / PACK], ENTRY_STRIDE / PACK);
    #endcall
    workgroupBarrier();
    #endcall

    var peaks = vec4(UNSEEN);
    for (var page = first_page; page <= last_page; page++) {
        {{ score_page(fetch("key", "select(page + 1u, first_page, page == last_page)", "0u")) }}
        #call repeat("turn", own_fours)
        peaks = max(peaks, seen_scores(line, 4u * (turn * SHARING + lane % SHARING), page, seen));
        #endcall
    }
    var highest = max(max(peaks.x, peaks.y), max(peaks.z, peaks.w));
    exchange[thread] = highest;
    workgroupBarrier();
    for (var i = 0u; i < SHARING; i++) { highest = max(highest, exchange[line * SHARING + i]); }

    // The largest share is 2^14, so that small ones keep their precision in f16.
    var total = sink_share(own.y, highest - 14.0) / f32(SHARING);
    var sums: array<Sums, VALUE_SLAB / MATRIX>;
    for (var page = first_page; page <= last_page; page++) {
        {{ score_page(fetch("value", "page", "value_slab")) }}
        #call repeat("turn", own_fours)
        let entry = 4u * (turn * SHARING + lane % SHARING);
        let four = Four(exp2(seen_scores(line, entry, page, seen) - highest + 14.0));
        put_shares(line * SHARE_STRIDE + entry, four);
        total += dot(vec4<f32>(four), vec4(1.0));
        #endcall
        {{ put(value_slab) }}
        {{ fetch("key", "min(page + 1u, last_page)", "0u") }}
        #call repeat("block", per_page)
        let block_shares = coopLoadT<Left>(&shares[(first_line * SHARE_STRIDE + block * MATRIX) / PACK], SHARE_STRIDE / PACK);
        #call repeat("i", value_slab // matrix)
        let block_values = coopLoadT<Right>(&entries[(block * ENTRY_STRIDE + i) * MATRIX / PACK], ENTRY_STRIDE / PACK);
        sums[i] = coopMultiplyAdd(block_shares, block_values, sums[i]);
        #endcall
        #endcall
        workgroupBarrier();
    }
    exchange[thread] = total;

    #for first in range(0, value_slab, page_rows)
    #set length = [page_rows, value_slab - first] | min
    #call repeat("i", length // matrix)
    coopStoreT(sums[{{ first // matrix }}u + i], &scores[first_line * SCORE_STRIDE + i * MATRIX], SCORE_STRIDE);
    #endcall
    workgroupBarrier();
    for (var cell = thread; cell < tile.lines * {{ length }}u; cell += THREADS) {
        let nth = cell / {{ length }}u;
        var sum = 0.0;
        for (var i = 0u; i < SHARING; i++) { sum += exchange[nth * SHARING + i]; }
        let at = line_at(tile, nth);
        let channel = value_slab * VALUE_SLAB + {{ first }}u + cell % {{ length }}u;
        if channel < 4u * VALUE_FOURS {
            {{ result }}[(at.x * {{ heads }}u + at.y) * 4u * VALUE_FOURS + channel] = scores[nth * SCORE_STRIDE + cell % {{ length }}u] / sum;
        }
    }
    workgroupBarrier();
    #endfor
}
