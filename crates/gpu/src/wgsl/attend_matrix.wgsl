// Attention for a wide step, on matrix units. A workgroup takes one head of a tile of one sequence's
// rows, and each of its four subgroups one matrix of those rows, a page of entries at a time.
//
// A matrix of sums cannot be scaled row by row, so a first pass finds each row's highest score.
#include "spans.wgsl"

const SUBGROUP = THREADS / 4u;
const TILE = 4u * MATRIX;
const KEY_DIM = {{ key_dim }}u;
const VALUE_DIM = {{ value_dim }}u;
// The threads that share a row of scores.
const SHARING = SUBGROUP / MATRIX;
const SCORE_STRIDE = PAGE_ROWS + 4u;
const SHARE_STRIDE = PAGE_ROWS + 8u;
const ENTRY_STRIDE = max(KEY_DIM, VALUE_DIM) + 8u;

// The queries, and then a page's keys or values.
var<workgroup> entries: array<Packed, PAGE_ROWS * ENTRY_STRIDE / PACK>;
// Results go out through this too.
var<workgroup> scores: array<f32, TILE * SCORE_STRIDE>;
var<workgroup> shares: array<Packed, TILE * SHARE_STRIDE / PACK>;
var<workgroup> exchange: array<f32, THREADS>;
{{ putter("entries") }}
{{ putter("shares") }}

#set per_page = page_rows // matrix

// A page is fetched into registers well before it is put where matrices are loaded from.
#macro fetch(buffer, dim, page)
{
    let first = (page_of(tile.x, {{ page }}) * {{ log_heads }}u + group.y / {{ heads // log_heads }}u) * {{ page_rows * dim // 4 }}u;
    #call repeat("turn", page_rows * dim // 4 // threads)
    fetched[turn] = {{ buffer }}[first + turn * THREADS + thread];
    #endcall
}
#endmacro

#macro put(dim)
#call repeat("turn", page_rows * dim // 4 // threads)
let nth = 4u * (turn * THREADS + thread);
put_entries(nth / {{ dim }}u * ENTRY_STRIDE + nth % {{ dim }}u, fetched[turn]);
#endcall
workgroupBarrier();
#endmacro

#macro score_page()
#call repeat("block", per_page)
var block_scores = Sums();
#call repeat("i", key_dim // matrix)
let block_keys = coopLoad<Right>(&entries[(block * ENTRY_STRIDE + i) * MATRIX / PACK], ENTRY_STRIDE / PACK);
block_scores = coopMultiplyAdd(queries[i], block_keys, block_scores);
#endcall
coopStoreT(block_scores, &scores[first_line * SCORE_STRIDE + block * MATRIX], SCORE_STRIDE);
#endcall
workgroupBarrier();
#endmacro

// Four of a line's scores, from an entry of the page at `first_index` on.
fn seen_scores(line: u32, entry: u32, first_index: u32, index: u32) -> vec4<f32> {
    let nth = line * SCORE_STRIDE + entry;
    let seen = first_index + entry + vec4(0u, 1u, 2u, 3u);
    let four = vec4(scores[nth], scores[nth + 1u], scores[nth + 2u], scores[nth + 3u]);
    return select(vec4(UNSEEN), four, (seen >= vec4(first_seen(index))) & (seen <= vec4(index)));
}

#set own_fours = page_rows * matrix // threads

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
) {
    let thread = subgroup * SUBGROUP + lane;
    // Its first row and its number of rows. Lines past the end repeat the last row.
    let tile = query_tile(group.z);
    let first_line = subgroup * MATRIX;
    let line = thread / SHARING;
    let index = index_of(tile.x) + min(line, tile.y - 1u);
    let first_page = first_seen(index_of(tile.x)) / PAGE_ROWS;
    let last_page = (index_of(tile.x) + tile.y - 1u) / PAGE_ROWS;

    var fetched: array<vec4<f16>, PAGE_ROWS * max(KEY_DIM, VALUE_DIM) / 4u / THREADS>;
    {{ fetch(keys, key_dim, "first_page") }}
    #call repeat("turn", matrix * key_dim // threads)
    let nth = 4u * (turn * THREADS + thread);
    let first = ((tile.x + min(nth / KEY_DIM, tile.y - 1u)) * {{ heads }}u + group.y) * KEY_DIM + nth % KEY_DIM;
    let four = {{ scale }} * vec4({{ q }}[first], {{ q }}[first + 1u], {{ q }}[first + 2u], {{ q }}[first + 3u]);
    put_entries(nth / KEY_DIM * ENTRY_STRIDE + nth % KEY_DIM, vec4<f16>(clamp(four, vec4(-LARGEST_F16), vec4(LARGEST_F16))));
    #endcall
    workgroupBarrier();
    var queries: array<Left, KEY_DIM / MATRIX>;
    #call repeat("i", key_dim // matrix)
    queries[i] = coopLoadT<Left>(&entries[(first_line * ENTRY_STRIDE + i * MATRIX) / PACK], ENTRY_STRIDE / PACK);
    #endcall
    workgroupBarrier();

    var peaks = vec4(UNSEEN);
    for (var page = first_page; page <= last_page; page++) {
        {{ put(key_dim) }}
        {{ fetch(keys, key_dim, "select(page + 1u, first_page, page == last_page)") }}
        {{ score_page() }}
        #call repeat("turn", own_fours)
        peaks = max(peaks, seen_scores(line, 4u * (turn * SHARING + lane % SHARING), page * PAGE_ROWS, index));
        #endcall
    }
    var highest = max(max(peaks.x, peaks.y), max(peaks.z, peaks.w));
    exchange[thread] = highest;
    workgroupBarrier();
    for (var i = 0u; i < SHARING; i++) { highest = max(highest, exchange[line * SHARING + i]); }

    var total = 0.0;
    var sums: array<Sums, VALUE_DIM / MATRIX>;
    for (var page = first_page; page <= last_page; page++) {
        {{ put(key_dim) }}
        {{ fetch(values, value_dim, "page") }}
        {{ score_page() }}
        #call repeat("turn", own_fours)
        let entry = 4u * (turn * SHARING + lane % SHARING);
        // The largest share is 2^14, so that small ones keep their precision in f16.
        let four = vec4<f16>(exp2(seen_scores(line, entry, page * PAGE_ROWS, index) - highest + 14.0));
        put_shares(line * SHARE_STRIDE + entry, four);
        total += dot(vec4<f32>(four), vec4(1.0));
        #endcall
        {{ put(value_dim) }}
        {{ fetch(keys, key_dim, "min(page + 1u, last_page)") }}
        #call repeat("block", per_page)
        let block_shares = coopLoadT<Left>(&shares[(first_line * SHARE_STRIDE + block * MATRIX) / PACK], SHARE_STRIDE / PACK);
        #call repeat("i", value_dim // matrix)
        let block_values = coopLoadT<Right>(&entries[(block * ENTRY_STRIDE + i) * MATRIX / PACK], ENTRY_STRIDE / PACK);
        sums[i] = coopMultiplyAdd(block_shares, block_values, sums[i]);
        #endcall
        #endcall
        workgroupBarrier();
    }
    exchange[thread] = total;

    #for first in range(0, value_dim, page_rows)
    #set length = [page_rows, value_dim - first] | min
    #call repeat("i", length // matrix)
    coopStoreT(sums[{{ first // matrix }}u + i], &scores[first_line * SCORE_STRIDE + i * MATRIX], SCORE_STRIDE);
    #endcall
    workgroupBarrier();
    for (var cell = thread; cell < tile.y * {{ length }}u; cell += THREADS) {
        let nth = cell / {{ length }}u;
        var sum = 0.0;
        for (var i = 0u; i < SHARING; i++) { sum += exchange[nth * SHARING + i]; }
        let place = ((tile.x + nth) * {{ heads }}u + group.y) * VALUE_DIM + {{ first }}u + cell % {{ length }}u;
        {{ result }}[place] = scores[nth * SCORE_STRIDE + cell % {{ length }}u] / sum;
    }
    workgroupBarrier();
    #endfor
}
