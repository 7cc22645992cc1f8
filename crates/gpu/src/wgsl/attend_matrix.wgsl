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

// Queries come in through `shares`, and results go out through `scores`.
var<workgroup> scores: array<f32, TILE * SCORE_STRIDE>;
var<workgroup> shares: array<f16, TILE * SHARE_STRIDE>;
var<workgroup> exchange: array<f32, THREADS>;

#set per_page = page_rows // matrix

#macro score_page()
let first_entry = (page_of(tile.x, page) * {{ log_heads }}u + group.y / {{ heads // log_heads }}u) * PAGE_ROWS;
#call repeat("block", per_page)
var block_scores = Sums();
#for i in range(key_dim // matrix)
block_scores = coopMultiplyAdd(
    query_{{ i }},
    coopLoad<Right>(&{{ keys }}[(first_entry + block * MATRIX) * KEY_DIM + {{ i }}u * MATRIX], KEY_DIM),
    block_scores,
);
#endfor
coopStoreT(block_scores, &scores[first_line * SCORE_STRIDE + block * MATRIX], SCORE_STRIDE);
#endcall
workgroupBarrier();
#endmacro

#macro own_score()
let entry = turn * SHARING + lane % SHARING;
let seen = page * PAGE_ROWS + entry;
let score = select(UNSEEN, scores[line * SCORE_STRIDE + entry], seen >= first_seen(index) && seen <= index);
#endmacro

#set own_entries = page_rows * matrix * 4 // threads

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

    #for first in range(0, key_dim, page_rows)
    #set length = [page_rows, key_dim - first] | min
    for (var cell = thread; cell < TILE * {{ length }}u; cell += THREADS) {
        let row = tile.x + min(cell / {{ length }}u, tile.y - 1u);
        let value = {{ scale }} * {{ q }}[(row * {{ heads }}u + group.y) * KEY_DIM + {{ first }}u + cell % {{ length }}u];
        shares[cell / {{ length }}u * SHARE_STRIDE + cell % {{ length }}u] = f16(clamp(value, -LARGEST_F16, LARGEST_F16));
    }
    workgroupBarrier();
    #for channel in range(0, length, matrix)
    let query_{{ (first + channel) // matrix }} = coopLoadT<Left>(&shares[first_line * SHARE_STRIDE + {{ channel }}u], SHARE_STRIDE);
    #endfor
    workgroupBarrier();
    #endfor

    var highest = UNSEEN;
    for (var page = first_page; page <= last_page; page++) {
        {{ score_page() }}
        #call repeat("turn", own_entries)
        {{ own_score() }}
        highest = max(highest, score);
        #endcall
        workgroupBarrier();
    }
    exchange[thread] = highest;
    workgroupBarrier();
    for (var i = 0u; i < SHARING; i++) { highest = max(highest, exchange[line * SHARING + i]); }

    var total = 0.0;
    #for i in range(value_dim // matrix)
    var sums_{{ i }}: Sums;
    #endfor
    for (var page = first_page; page <= last_page; page++) {
        {{ score_page() }}
        #call repeat("turn", own_entries)
        {{ own_score() }}
        // The largest share is 2^14, so that small ones keep their precision in f16.
        let share = f16(exp2(score - highest + 14.0));
        shares[line * SHARE_STRIDE + entry] = share;
        total += f32(share);
        #endcall
        workgroupBarrier();
        #call repeat("block", per_page)
        let block_shares = coopLoadT<Left>(&shares[first_line * SHARE_STRIDE + block * MATRIX], SHARE_STRIDE);
        #for i in range(value_dim // matrix)
        sums_{{ i }} = coopMultiplyAdd(
            block_shares,
            coopLoadT<Right>(&{{ values }}[(first_entry + block * MATRIX) * VALUE_DIM + {{ i }}u * MATRIX], VALUE_DIM),
            sums_{{ i }},
        );
        #endfor
        #endcall
    }
    exchange[thread] = total;

    #for first in range(0, value_dim, page_rows)
    #set length = [page_rows, value_dim - first] | min
    #for channel in range(0, length, matrix)
    coopStoreT(sums_{{ (first + channel) // matrix }}, &scores[first_line * SCORE_STRIDE + {{ channel }}u], SCORE_STRIDE);
    #endfor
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
