// The gated delta rule, row by row. A row costs one exchange of sums, and has the same bits however rows are cut into steps.
#include "head_columns.wgsl"

// The rows that are loaded at a time, by 16 threads each.
const CHUNK = min(16u, 512u / FOURS);

// Queries and keys stay as they came, and `overlap` is their product.
struct Gates { decay: f32, strength: f32, key_scale: f32, query_scale: f32, overlap: f32 }

var<workgroup> queries: array<vec4<f32>, CHUNK * FOURS>;
var<workgroup> keys: array<vec4<f32>, CHUNK * FOURS>;
var<workgroup> values: array<f32, CHUNK * COLUMNS>;
var<workgroup> products: array<vec3<f32>, THREADS>;
var<workgroup> gates: array<Gates, CHUNK>;
var<workgroup> exchange: array<vec2<f32>, 2u * THREADS>;

fn load_chunk(first_row: u32, count: u32, head: u32, first_column: u32, thread: u32) {
    let line = thread / 16u;
    let row = first_row + line;
    var raw_gates = vec2(0.0);
    if line < count {
        raw_gates = vec2(alpha_of(row, head), beta_of(row, head));
        var sums = vec3(0.0);
        for (var nth = thread % 16u; nth < FOURS; nth += 16u) {
            let q = four_of(row, key_head_of(head), nth);
            let k = four_of(row, KEY_HEADS + key_head_of(head), nth);
            queries[line * FOURS + nth] = q;
            keys[line * FOURS + nth] = k;
            sums += vec3(dot(q, q), dot(k, k), dot(q, k));
        }
        products[thread] = sums;
        for (var i = thread % 16u; i < COLUMNS; i += 16u) { values[line * COLUMNS + i] = value_of(row, head, first_column + i); }
    }
    workgroupBarrier();
    if line < count && thread % 16u == 0u {
        var sums = vec3(0.0);
        for (var i = 0u; i < bound(16u); i++) { sums += products[thread + i]; }
        let scales = inverseSqrt(sums.xy + {{ eps }});
        gates[line] = Gates(decay_of(raw_gates.x, head), sigmoid(raw_gates.y), scales.y, scales.x * inverseSqrt(f32(KEY_DIM)), sums.z);
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let segment = nth_segment(group.x);
    let head = group.y / BLOCKS;
    let first_column = group.y % BLOCKS * COLUMNS;
    let column = first_column + thread % COLUMNS;
    let first_four = thread / COLUMNS * OWN;
    if index_of(segment.first_row) > 0u { load_columns(segment.old_slot, head, column, first_four); }

    for (var done = 0u; done < segment.rows; done += CHUNK) {
        let count = min(CHUNK, segment.rows - done);
        load_chunk(segment.first_row + done, count, head, first_column, thread);
        for (var line = 0u; line < count; line++) {
            var key: array<vec4<f32>, OWN>;
            var by_key = vec4(0.0);
            var by_query = vec4(0.0);
            #call repeat("nth", own)
            key[nth] = keys[line * FOURS + first_four + nth];
            by_key = fma(held[nth], key[nth], by_key);
            by_query = fma(held[nth], queries[line * FOURS + first_four + nth], by_query);
            #endcall
            exchange[line % 2u * THREADS + thread] = vec2(dot(by_key, vec4(1.0)), dot(by_query, vec4(1.0)));
            workgroupBarrier();

            var recalled = vec2(0.0);
            #call repeat("slice", threads // 32)
            recalled += exchange[line % 2u * THREADS + slice * COLUMNS + thread % COLUMNS];
            #endcall
            let gate = gates[line];
            recalled *= gate.decay;
            let change = gate.strength * gate.key_scale * (values[line * COLUMNS + thread % COLUMNS] - gate.key_scale * recalled.x);
            #call repeat("nth", own)
            held[nth] = fma(key[nth], vec4(change), held[nth] * gate.decay);
            #endcall
            if thread < COLUMNS { put_result(segment.first_row + done + line, head, column, gate.query_scale * fma(gate.overlap, change, recalled.y)); }
        }
        workgroupBarrier();
    }

    store_columns(segment.new_slot, head, column, first_four);
}
