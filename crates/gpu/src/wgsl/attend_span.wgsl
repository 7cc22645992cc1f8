// Attention in f32 over one span of one row, for four query heads that share a key head. The four
// are the lanes of each vector. `map.wgsl` merges the spans.
#include "spans.wgsl"
#include "entries.wgsl"

const GROUP = {{ heads // log_heads }}u;
const CHUNKS = (GROUP + 3u) / 4u;
// For the values, a thread takes four channels of every `SLICES`th entry.
const SLICES = {{ slices }}u;

var<workgroup> queries: array<vec4<f32>, 4u * KEY_FOURS>;
var<workgroup> partial_scores: array<vec4<f32>, THREADS>;
var<workgroup> shares: array<vec4<f32>, PAGE_ROWS>;
var<workgroup> peaks: array<vec4<f32>, 8>;
var<workgroup> totals: array<vec4<f32>, SLICES>;
var<workgroup> outputs: array<vec4<f32>, 4u * THREADS>;

{{ log_fours() }}

#set key_turns = (key_dim + 15) // 16
#set value_turns = page_rows // slices

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let group = id + vec3(0u, first_across, 0u);
    let row = group.x;
    let seen = seen_by(row);
    let spans = spans_of(seen);
    if group.z >= spans.y { return; }
    let log_head = group.y / CHUNKS;
    let first_head = log_head * GROUP + group.y % CHUNKS * 4u;
    let heads = min(4u, (log_head + 1u) * GROUP - first_head);
    for (var channel = thread; channel < 4u * KEY_FOURS; channel += THREADS) {
        let own = first_head + min(vec4(0u, 1u, 2u, 3u), vec4(heads - 1u));
        queries[channel] = vec4(query_at(row, own.x, channel), query_at(row, own.y, channel), query_at(row, own.z, channel), query_at(row, own.w, channel));
    }

    let slice = thread / VALUE_FOURS;
    var highest = vec4(UNSEEN);
    var total = vec4(0.0);
    var sums: array<vec4<f32>, 4>;
    let first_page = seen.x / PAGE_ROWS + group.z * spans.x;
    for (var page = first_page; page < min(first_page + spans.x, seen.y / PAGE_ROWS + 1u); page++) {
        // Entries that the row does not see may hold anything, so the nearest seen one stands in.
        let first_index = page * PAGE_ROWS;
        let low = max(seen.x, first_index) - first_index;
        let high = min(seen.y - first_index, PAGE_ROWS - 1u);
        let entries = page_at(row, log_head, page, thread);
        var own_keys: array<Four, {{ key_turns }}>;
        var own_values: array<Four, {{ value_turns }}>;
        #call repeat("turn", key_turns)
        let four = min(4u * turn + thread % 4u, KEY_FOURS - 1u);
        own_keys[turn] = key_four(entries, clamp(thread / 4u, low, high) * KEY_FOURS + four);
        #endcall
        #call repeat("turn", value_turns)
        let entry = clamp(turn * SLICES + slice, low, high);
        own_values[turn] = value_four(entries, entry * VALUE_FOURS + thread % VALUE_FOURS);
        #endcall
        workgroupBarrier();

        var score = vec4(0.0);
        #call repeat("turn", key_turns)
        let four = 4u * turn + thread % 4u;
        if four < KEY_FOURS {
            let key = widen(own_keys[turn]);
            #for i in range(4)
            score = fma(queries[4u * four + {{ i }}u], vec4(key[{{ i }}]), score);
            #endfor
        }
        #endcall
        partial_scores[thread % 4u * PAGE_ROWS + thread / 4u] = score;
        workgroupBarrier();
        if thread < PAGE_ROWS {
            score = (partial_scores[thread] + partial_scores[thread + PAGE_ROWS])
                + (partial_scores[thread + 2u * PAGE_ROWS] + partial_scores[thread + 3u * PAGE_ROWS]);
            score = select(vec4(UNSEEN), score, thread >= low && thread <= high);
            shares[thread] = score;
        }
        workgroupBarrier();
        if thread < 8u {
            var peak = highest;
            #call repeat("i", page_rows // 8)
            peak = max(peak, shares[8u * i + thread]);
            #endcall
            peaks[thread] = peak;
        }
        workgroupBarrier();
        let before = highest;
        #call repeat("i", 8)
        highest = max(highest, peaks[i]);
        #endcall
        if thread < PAGE_ROWS { shares[thread] = exp2(score - highest); }
        workgroupBarrier();

        let fade = exp2(before - highest);
        total *= fade;
        #for i in range(4)
        sums[{{ i }}] *= fade;
        #endfor
        #call repeat("turn", value_turns)
        let share = shares[turn * SLICES + slice % SLICES];
        let value = widen(own_values[turn]);
        total += share;
        #for i in range(4)
        sums[{{ i }}] = fma(share, vec4(value[{{ i }}]), sums[{{ i }}]);
        #endfor
        #endcall
    }

    #for i in range(4)
    outputs[{{ i }}u * THREADS + thread] = sums[{{ i }}];
    #endfor
    if thread % VALUE_FOURS == 0u && slice < SLICES { totals[slice] = total; }
    workgroupBarrier();
    for (var cell = thread; cell < 4u * VALUE_FOURS + 2u; cell += THREADS) {
        var result = select(vec4(0.0), highest, cell == 0u);
        let channel = max(cell, 2u) - 2u;
        for (var nth = 0u; nth < SLICES && cell > 0u; nth++) {
            result += select(outputs[channel % 4u * THREADS + nth * VALUE_FOURS + channel / 4u], totals[nth], cell == 1u);
        }
        for (var head = 0u; head < heads; head++) {
            {{ partials }}[partial_at(row, first_head + head, group.z) + cell] = result[head];
        }
    }
}
