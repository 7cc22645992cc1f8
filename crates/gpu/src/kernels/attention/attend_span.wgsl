// Attention in f32 over one span of one row, for four query heads that share a key head. The four
// are the lanes of each vector. `map.wgsl` merges the spans.
//
// A block's keys are fetched while the last block's values are summed, and its values while it is scored.
#include "spans.wgsl"
#include "entries.wgsl"

const GROUP = {{ heads // kv_heads }}u;
const CHUNKS = (GROUP + 3u) / 4u;
// This many threads share an entry's key, and each holds the queries of its own channels.
const LANES = {{ lanes }}u;
#set own_fours = (key_dim // 4 + lanes - 1) // lanes
#set key_turns = block * lanes // threads
// For the values, a thread takes four channels of every `SLICES`th entry.
const SLICES = {{ slices }}u;
#set value_turns = block // slices
// A line has the lanes' sums for one head and entry. The padding spreads lines over the banks.
const LINE = LANES + 4u;

// The queries at first, then each block's lines, and in the end the threads' sums of values.
var<workgroup> passed: array<f32, max(4u * BLOCK * LINE, 16u * THREADS)>;
// Head after head.
var<workgroup> scores: array<f32, 4u * BLOCK>;
// Entry after entry, and then what the earlier blocks' shares fade by.
var<workgroup> shares: array<f32, 4u * BLOCK + 4u>;

{{ cache_fours() }}

fn passed_four(nth: u32) -> vec4<f32> { return vec4({% for i in range(4) %}passed[4u * nth + {{ i }}u], {% endfor %}); }
fn score_four(nth: u32) -> vec4<f32> { return vec4({% for i in range(4) %}scores[4u * nth + {{ i }}u], {% endfor %}); }
fn share_four(nth: u32) -> vec4<f32> { return vec4({% for i in range(4) %}shares[4u * nth + {{ i }}u], {% endfor %}); }

fn pass_four(nth: u32, four: vec4<f32>) {
    #for i in range(4)
    passed[4u * nth + {{ i }}u] = four[{{ i }}];
    #endfor
}

// An entry's place in its page. One that the row does not see may hold anything, so the nearest seen one stands in.
fn entry_of(seen: vec2<u32>, block: u32, nth: u32) -> u32 { return clamp(block * BLOCK + nth, seen.x, seen.y) % PAGE_ROWS; }

#macro fetch_keys(block)
page = page_at(row, kv_head, {{ block }} * BLOCK / PAGE_ROWS, thread);
#call repeat("nth", key_turns * own_fours)
let entry = entry_of(seen, {{ block }}, nth / {{ own_fours }}u * (THREADS / LANES) + thread / LANES);
keys[nth] = key_four(page, entry * KEY_FOURS + min(nth % {{ own_fours }}u * LANES + lane, KEY_FOURS - 1u));
#endcall
#endmacro

#macro fetch_values(block)
#call repeat("turn", value_turns)
values[turn] = value_four(page, entry_of(seen, {{ block }}, turn * SLICES + slice) * VALUE_FOURS + thread % VALUE_FOURS);
#endcall
#endmacro

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let group = id + vec3(0u, first_across, 0u);
    let row = group.x;
    let seen = seen_by(row);
    let spans = spans_of(seen);
    if group.z >= spans.y { return; }
    let kv_head = group.y / CHUNKS;
    let first_head = kv_head * GROUP + group.y % CHUNKS * 4u;
    let heads = min(4u, (kv_head + 1u) * GROUP - first_head);
    let first_block = seen.x / BLOCK + group.z * spans.x;
    let last_block = min(first_block + spans.x - 1u, seen.y / BLOCK);
    let lane = thread % LANES;
    let slice = thread / VALUE_FOURS % SLICES;

    var page: u32;
    var keys: array<Four, {{ key_turns * own_fours }}>;
    var values: array<Four, {{ value_turns }}>;
    {{ fetch_keys("first_block") }}
    {{ fetch_values("first_block") }}
    #call repeat("turn", (16 * own_fours * lanes + threads - 1) // threads)
    let cell = turn * THREADS + thread;
    let channel = cell / 4u;
    let query = query_at(row, first_head + min(cell % 4u, heads - 1u), min(channel, 4u * KEY_FOURS - 1u));
    passed[cell] = select(0.0, query, channel < 4u * KEY_FOURS);
    #endcall
    workgroupBarrier();
    var queries: array<vec4<f32>, {{ 4 * own_fours }}>;
    #call repeat("nth", 4 * own_fours)
    queries[nth] = passed_four(4u * (nth / 4u * LANES + lane) + nth % 4u);
    #endcall
    workgroupBarrier();

    // A thread that scores takes one head, and one place in each block.
    let is_scoring = thread < 4u * BLOCK;
    let own_head = thread / BLOCK;
    var highest = UNSEEN;
    var total = 0.0;
    var sums: array<vec4<f32>, 4>;
    for (var block = first_block; block <= last_block; block++) {
        #call repeat("turn", key_turns)
        var score = vec4(0.0);
        #call repeat("four", own_fours)
        let key = widen(keys[turn * {{ own_fours }}u + four]);
        #for i in range(4)
        score = fma(queries[4u * four + {{ i }}u], vec4(key[{{ i }}]), score);
        #endfor
        #endcall
        #for head in range(4)
        passed[({{ head }}u * BLOCK + turn * (THREADS / LANES) + thread / LANES) * LINE + lane] = score[{{ head }}];
        #endfor
        #endcall
        workgroupBarrier();
        if block < last_block {
            {{ fetch_keys("(block + 1u)") }}
        }

        var own_score = UNSEEN;
        if is_scoring {
            var fours = vec4(0.0);
            #call repeat("nth", lanes // 4)
            fours += passed_four(thread * (LINE / 4u) + nth);
            #endcall
            let position = block * BLOCK + thread % BLOCK;
            #if relative_bias
            fours.x += bias_at(row, first_head + min(own_head, heads - 1u), position);
            #endif
            own_score = select(UNSEEN, (fours.x + fours.y) + (fours.z + fours.w), position >= seen.x && position <= seen.y);
            scores[thread] = own_score;
        }
        workgroupBarrier();
        if is_scoring {
            var peaks = vec4(highest);
            #call repeat("nth", block // 4)
            peaks = max(peaks, score_four(own_head * (BLOCK / 4u) + nth));
            #endcall
            let raised = max(max(peaks.x, peaks.y), max(peaks.z, peaks.w));
            let share = exp2(own_score - raised);
            let fade = exp2(highest - raised);
            highest = raised;
            total = fma(total, fade, share);
            shares[4u * (thread % BLOCK) + own_head] = share;
            if thread % BLOCK == 0u { shares[4u * BLOCK + own_head] = fade; }
        }
        workgroupBarrier();

        let fades = share_four(BLOCK);
        #for i in range(4)
        sums[{{ i }}] *= fades;
        #endfor
        #call repeat("turn", value_turns)
        let share = share_four(turn * SLICES + slice);
        let value = widen(values[turn]);
        #for i in range(4)
        sums[{{ i }}] = fma(share, vec4(value[{{ i }}]), sums[{{ i }}]);
        #endfor
        #endcall
        if block < last_block {
            {{ fetch_values("(block + 1u)") }}
        }
    }

    #for head in range(4)
    pass_four({{ head }}u * THREADS + thread, vec4({% for i in range(4) %}sums[{{ i }}][{{ head }}], {% endfor %}));
    #endfor
    if is_scoring { scores[thread] = total; }
    workgroupBarrier();
    if thread % BLOCK == 0u && own_head < heads {
        var totals = vec4(0.0);
        #call repeat("nth", block // 4)
        totals += score_four(own_head * (BLOCK / 4u) + nth);
        #endcall
        let first = partial_at(row, first_head + own_head, group.z);
        {{ partials }}[first] = highest;
        {{ partials }}[first + 1u] = (totals.x + totals.y) + (totals.z + totals.w);
    }
    for (var cell = thread; cell < rolled(heads * VALUE_FOURS); cell += THREADS) {
        var four = vec4(0.0);
        #call repeat("nth", slices)
        four += passed_four(cell / VALUE_FOURS * THREADS + nth * VALUE_FOURS + cell % VALUE_FOURS);
        #endcall
        let first = partial_at(row, first_head + cell / VALUE_FOURS, group.z) + 2u + 4u * (cell % VALUE_FOURS);
        #for i in range(4)
        {{ partials }}[first + {{ i }}u] = four[{{ i }}];
        #endfor
    }
}
