// Mamba-2's selective scan. `B` is the key, `C` the query and `x` the value. A row's update needs no sum across
// threads, so they meet only once for each chunk of rows, to add up its results.
#include "head_columns.wgsl"

// Each thread fetches, and later finishes, one column of one of a chunk's rows.
const CHUNK = THREADS / COLUMNS;
#set turns = (own + 3) // 4

var<workgroup> keys: array<vec4<f32>, CHUNK * FOURS>;
var<workgroup> queries: array<vec4<f32>, CHUNK * FOURS>;
// The value times its time step, and the decay.
var<workgroup> changes: array<vec2<f32>, THREADS>;
var<workgroup> parts: array<f32, CHUNK * THREADS>;

struct Fetched { keys: array<vec4<f32>, {{ turns }}>, queries: array<vec4<f32>, {{ turns }}>, value: f32, alpha: f32 }

fn fetch(row: u32, head: u32, column: u32, lane: u32) -> Fetched {
    var fetched: Fetched;
    #for turn in range(turns)
    fetched.keys[{{ turn }}] = four_of(row, key_head_of(head), {{ turn }}u * COLUMNS + lane);
    fetched.queries[{{ turn }}] = four_of(row, KEY_HEADS + key_head_of(head), {{ turn }}u * COLUMNS + lane);
    #endfor
    fetched.value = value_of(row, head, column);
    fetched.alpha = alpha_of(row, head);
    return fetched;
}

fn advance(line: u32, thread: u32) {
    let change = changes[line * COLUMNS + thread % COLUMNS];
    let first = line * FOURS + thread / COLUMNS * OWN;
    var sums = vec4(0.0);
    #call repeat("nth", own)
    held[nth] = fma(held[nth], vec4(change.y), keys[first + nth] * change.x);
    sums = fma(held[nth], queries[first + nth], sums);
    #endcall
    parts[line * THREADS + thread] = (sums.x + sums.y) + (sums.z + sums.w);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let segment = nth_segment(group.x);
    let head = group.y / BLOCKS;
    let lane = thread % COLUMNS;
    let column = group.y % BLOCKS * COLUMNS + lane;
    // This is also the slice of the column that the thread holds.
    let own_line = thread / COLUMNS;
    let last = segment.rows - 1u;
    var fetched = fetch(segment.first_row + min(own_line, last), head, column, lane);
    if index_of(segment.first_row) > 0u { load_columns(segment.old_slot, head, column, own_line * OWN); }

    for (var done = 0u; done <= last; done += CHUNK) {
        let has_row = done + own_line <= last;
        let value = fetched.value;
        #for turn in range(turns)
        if {{ turn }}u * COLUMNS + lane < FOURS {
            keys[own_line * FOURS + {{ turn }}u * COLUMNS + lane] = fetched.keys[{{ turn }}];
            queries[own_line * FOURS + {{ turn }}u * COLUMNS + lane] = fetched.queries[{{ turn }}];
        }
        #endfor
        // A line past the last row changes nothing.
        changes[thread] = select(vec2(0.0, 1.0), vec2(value * time_of(fetched.alpha, head), decay_of(fetched.alpha, head)), has_row);
        workgroupBarrier();
        // The next chunk loads while this one is computed.
        if done + CHUNK <= last { fetched = fetch(segment.first_row + min(done + CHUNK + own_line, last), head, column, lane); }
        #if has_prompts
        #call repeat("line", threads // 32)
        advance(line, thread);
        #endcall
        #else
        for (var line = 0u; line < min(CHUNK, segment.rows - done); line++) { advance(line, thread); }
        #endif
        workgroupBarrier();
        if has_row {
            var sum = exact({{ skip }}[head] * value);
            #call repeat("slice", threads // 32)
            sum += parts[own_line * THREADS + slice * COLUMNS + lane];
            #endcall
            put_result(segment.first_row + done + own_line, head, column, sum);
        }
    }

    store_columns(segment.new_slot, head, column, own_line * OWN);
}
