// The gated delta rule. A workgroup takes 32 columns of one head's matrix through one sequence's rows.
// Eight threads share a column and hold it in registers, so a row costs one exchange of sums.

const KEY_DIM = {{ key_dim }}u;
const VALUE_DIM = {{ value_dim }}u;
const KEY_HEADS = {{ key_heads }}u;
const VALUE_HEADS = {{ value_heads }}u;
const COLUMNS = 32u;
const SLICES = THREADS / COLUMNS;
const BLOCKS = (VALUE_DIM + COLUMNS - 1u) / COLUMNS;
// The fours of a column that a thread holds.
#set own = (key_dim + 31) // 32
const OWN = {{ own }}u;
const FOURS = SLICES * OWN;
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

// Four channels of a query or a key, with zeros past its end.
fn four_of(row: u32, head: u32, nth: u32) -> vec4<f32> {
    let channels = 4u * nth + vec4(0u, 1u, 2u, 3u);
    let at = head * KEY_DIM + min(channels, vec4(KEY_DIM - 1u));
    let four = vec4({{ qkv }}(at_of(row, at.x)), {{ qkv }}(at_of(row, at.y)), {{ qkv }}(at_of(row, at.z)), {{ qkv }}(at_of(row, at.w)));
    return select(vec4(0.0), four, channels < vec4(KEY_DIM));
}

fn load_chunk(first_row: u32, count: u32, head: u32, first_column: u32, thread: u32) {
    let line = thread / 16u;
    let row = first_row + line;
    var raw_gates = vec2(0.0);
    if line < count {
        raw_gates = vec2({{ alpha }}(at_of(row, head)) + {{ decay_bias }}[head], {{ beta }}(at_of(row, head)));
        var sums = vec3(0.0);
        for (var nth = thread % 16u; nth < FOURS; nth += 16u) {
            let q = four_of(row, head % KEY_HEADS, nth);
            let k = four_of(row, KEY_HEADS + head % KEY_HEADS, nth);
            queries[line * FOURS + nth] = q;
            keys[line * FOURS + nth] = k;
            sums += vec3(dot(q, q), dot(k, k), dot(q, k));
        }
        products[thread] = sums;
        for (var i = thread % 16u; i < COLUMNS; i += 16u) {
            let column = 2u * KEY_HEADS * KEY_DIM + head * VALUE_DIM + min(first_column + i, VALUE_DIM - 1u);
            values[line * COLUMNS + i] = {{ qkv }}(at_of(row, column));
        }
    }
    workgroupBarrier();
    if line < count && thread % 16u == 0u {
        var sums = vec3(0.0);
        for (var i = 0u; i < bound(16u); i++) { sums += products[thread + i]; }
        let scales = inverseSqrt(sums.xy + {{ eps }});
        let decay = exp({{ decay_rate }}[head] * softplus(raw_gates.x));
        gates[line] = Gates(decay, sigmoid(raw_gates.y), scales.y, scales.x * inverseSqrt(f32(KEY_DIM)), sums.z);
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let segment = nth_segment(group.x);
    let head = group.y / BLOCKS;
    let first_column = group.y % BLOCKS * COLUMNS;
    let column = first_column + thread % COLUMNS;
    let first_four = thread / COLUMNS * OWN;
    // A slot of the fold is head after head, and in each head key channel after key channel.
    let firsts = (vec2(segment.old_slot, segment.new_slot) * VALUE_HEADS + head) * KEY_DIM * VALUE_DIM + column;

    var held: array<vec4<f32>, OWN>;
    if index_of(segment.first_row) > 0u && column < VALUE_DIM {
        #call repeat("nth", own)
        let channel = 4u * (first_four + nth);
        #for i in range(4)
        if KEY_DIM == 4u * FOURS || channel + {{ i }}u < KEY_DIM { held[nth][{{ i }}] = {{ fold }}[firsts.x + (channel + {{ i }}u) * VALUE_DIM]; }
        #endfor
        #endcall
    }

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
            if thread < COLUMNS && column < VALUE_DIM {
                let place = ((segment.first_row + done + line) * VALUE_HEADS + head) * VALUE_DIM + column;
                {{ result }}[place] = gate.query_scale * fma(gate.overlap, change, recalled.y);
            }
        }
        workgroupBarrier();
    }

    if column >= VALUE_DIM { return; }
    #call repeat("nth", own)
    let channel = 4u * (first_four + nth);
    #for i in range(4)
    if KEY_DIM == 4u * FOURS || channel + {{ i }}u < KEY_DIM { {{ fold }}[firsts.y + (channel + {{ i }}u) * VALUE_DIM] = held[nth][{{ i }}]; }
    #endfor
    #endcall
}
