// The gated delta rule, a chunk of rows at a time, so that its rows wait for each other once and not each in turn.
//
// Every row first reads the matrix as it was before the chunk. What the chunk's earlier rows would have added is
// their changes, times their keys' products with its own key or query, times the decay between. So the changes follow
// from a small triangular system, and the matrix takes them all together.
#include "head_columns.wgsl"

// A thread has a slice of two columns, so that each key that it reads serves twice. Its slice's number is also its
// own row of the chunk.
#set chunk = 8
const CHUNK = SLICES;
#set turns = (own + 1) // 2
// The padding spreads lines over the banks.
const LINE = FOURS + 1u;
const FIRST_QUERY = CHUNK * LINE + 1u;

// The keys as they came, and then the queries.
var<workgroup> lines: array<vec4<f32>, 2u * FIRST_QUERY>;
var<workgroup> decays: array<f32, CHUNK>;
// Each thread's share of the squares of its row's key and query.
var<workgroup> squares: array<vec2<f32>, THREADS>;
// Product `(a, b)` is of query `a` and key `b` if `b <= a`, and otherwise of their keys. Two threads take half each.
var<workgroup> half_products: array<f32, THREADS>;
// Each thread's share of what each row's key, and then its query, recall from its two columns.
var<workgroup> exchange: array<vec4<f32>, CHUNK * THREADS>;
var<workgroup> first_changes: array<vec2<f32>, THREADS>;
// How much of each row's change is in a later row's change, in its result, and in the matrix after the chunk.
var<workgroup> in_changes: array<f32, CHUNK * CHUNK>;
var<workgroup> in_results: array<f32, CHUNK * CHUNK>;
var<workgroup> in_matrix: array<f32, CHUNK>;

fn product(a: u32, b: u32) -> f32 { return half_products[a * CHUNK + b] + half_products[THREADS / 2u + a * CHUNK + b]; }

// The decay over the rows from `first` to `last`.
fn decay_over(first: u32, last: u32) -> f32 {
    var decay = 1.0;
    #call repeat("nth", chunk)
    decay *= select(1.0, decays[nth], first <= nth && nth <= last);
    #endcall
    return decay;
}

// A thread's share of its own row. Its `alpha` is that of the row which its lane numbers.
struct Inputs { keys: array<vec4<f32>, {{ turns }}>, queries: array<vec4<f32>, {{ turns }}>, values: vec2<f32>, alpha: f32, beta: f32 }

fn inputs_of(segment: Segment, done: u32, head: u32, column: u32, thread: u32) -> Inputs {
    let rows = segment.first_row + min(done + vec2(thread / LANES, thread % CHUNK), vec2(segment.rows - 1u));
    var inputs: Inputs;
    #call repeat("turn", turns)
    inputs.keys[turn] = four_of(rows.x, KEY_HEADS + key_head_of(head), turn * LANES + thread % LANES);
    inputs.queries[turn] = four_of(rows.x, key_head_of(head), turn * LANES + thread % LANES);
    #endcall
    inputs.values = vec2(value_of(rows.x, head, column), value_of(rows.x, head, column + LANES));
    inputs.alpha = alpha_of(rows.y, head);
    inputs.beta = beta_of(rows.x, head);
    return inputs;
}

fn share_lines(inputs: Inputs, thread: u32) {
    var sums = vec2(0.0);
    #call repeat("turn", turns)
    let four = turn * LANES + thread % LANES;
    if four < FOURS {
        lines[thread / LANES * LINE + four] = inputs.keys[turn];
        lines[FIRST_QUERY + thread / LANES * LINE + four] = inputs.queries[turn];
    }
    sums += vec2(dot(inputs.keys[turn], inputs.keys[turn]), dot(inputs.queries[turn], inputs.queries[turn]));
    #endcall
    squares[thread] = sums;
}

fn multiply_lines(thread: u32) {
    let a = thread / CHUNK % CHUNK;
    let b = thread % CHUNK;
    let first = vec2(a * LINE + select(0u, FIRST_QUERY, b <= a), b * LINE) + thread / (THREADS / 2u) * (FOURS / 2u);
    var sums = vec4(0.0);
    #call repeat("nth", 4 * own)
    sums = fma(lines[first.x + nth], lines[first.y + nth], sums);
    #endcall
    half_products[thread] = (sums.x + sums.y) + (sums.z + sums.w);
}

fn recall(thread: u32) {
    #call repeat("row", chunk)
    var recalled = vec4(0.0);
    #call repeat("nth", own)
    let key = lines[row * LINE + thread / LANES * OWN + nth];
    let query = lines[FIRST_QUERY + row * LINE + thread / LANES * OWN + nth];
    #for i in range(4)
    recalled = fma(vec2(held[nth][{{ i }}], held[OWN + nth][{{ i }}]).xyxy, vec2(key[{{ i }}], query[{{ i }}]).xxyy, recalled);
    #endfor
    #endcall
    exchange[row * THREADS + thread] = recalled;
    #endcall
}

// Solves for the changes, and adds them to the matrix. Returns what they add to the thread's own results.
fn change_matrix(thread: u32) -> vec2<f32> {
    let whole_decay = decays[0] * in_matrix[0];
    #call repeat("nth", 2 * own)
    held[nth] *= whole_decay;
    #endcall
    var changes: array<vec2<f32>, CHUNK>;
    var added = vec2(0.0);
    #call repeat("row", chunk)
    var change = first_changes[row * LANES + thread % LANES];
    #call repeat("earlier", chunk - 1)
    if earlier < row { change = fma(vec2(-in_changes[row * CHUNK + earlier]), changes[earlier], change); }
    #endcall
    changes[row] = change;
    added = fma(vec2(in_results[thread / LANES * CHUNK + row]), change, added);
    let kept = change * in_matrix[row];
    #call repeat("nth", own)
    let key = lines[row * LINE + thread / LANES * OWN + nth];
    held[nth] = fma(key, kept.xxxx, held[nth]);
    held[OWN + nth] = fma(key, kept.yyyy, held[OWN + nth]);
    #endcall
    #endcall
    return added;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let segment = nth_segment(group.x);
    let head = group.y / BLOCKS;
    let lane = thread % LANES;
    let column = group.y % BLOCKS * COLUMNS + lane;
    let own_row = thread / LANES;
    if index_of(segment.first_row) > 0u { load_columns(segment.old_slot, head, column, own_row * OWN); }

    var next = inputs_of(segment, 0u, head, column, thread);
    for (var done = 0u; done < segment.rows; done += CHUNK) {
        let own = next;
        share_lines(own, thread);
        workgroupBarrier();
        // The branch also keeps a compiler from putting these loads off.
        if done + CHUNK < segment.rows { next = inputs_of(segment, done + CHUNK, head, column, thread); }
        // A row past the end neither decays the matrix nor changes it.
        let is_row = done + own_row < segment.rows;
        let own_decay = select(1.0, decay_of(own.alpha, head), done + thread % CHUNK < segment.rows);
        let strength = select(0.0, sigmoid(own.beta), is_row);
        multiply_lines(thread);
        recall(thread);
        if thread < CHUNK { decays[thread] = own_decay; }
        workgroupBarrier();

        var recalled = vec4(0.0);
        var sums = vec2(0.0);
        #call repeat("slice", chunk)
        recalled += exchange[own_row * THREADS + slice * LANES + lane];
        sums += squares[own_row * LANES + 2u * slice] + squares[own_row * LANES + 2u * slice + 1u];
        #endcall
        recalled *= decay_over(0u, own_row);
        let scales = inverseSqrt(sums + {{ eps }});
        first_changes[thread] = strength * scales.x * (own.values - scales.x * recalled.xy);
        let other = lane % CHUNK;
        let decay = decay_over(other + 1u, own_row);
        if lane < CHUNK {
            in_changes[own_row * CHUNK + other] = strength * scales.x * scales.x * decay * product(other, own_row);
            in_results[own_row * CHUNK + other] = select(0.0, decay * product(own_row, other), other <= own_row);
            if own_row == CHUNK - 1u { in_matrix[other] = decay; }
        }
        workgroupBarrier();

        let results = (recalled.zw + change_matrix(thread)) * (scales.y * inverseSqrt(f32(KEY_DIM)));
        if is_row {
            put_result(segment.first_row + done + own_row, head, column, results.x);
            put_result(segment.first_row + done + own_row, head, column + LANES, results.y);
        }
        workgroupBarrier();
    }
    store_columns(segment.new_slot, head, column, own_row * OWN);
}
