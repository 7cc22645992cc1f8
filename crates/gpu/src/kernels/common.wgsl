// The start of every kernel. Lines that begin with a hash, and double braces, are Jinja.
#if matrix
enable f16;
enable wgpu_cooperative_matrix;
// Matrices need only a subgroup to take a branch together, which naga cannot tell.
diagnostic(off, derivative_uniformity);
alias Left = coop_mat{{ matrix }}x{{ matrix }}<f16, A>;
alias Right = coop_mat{{ matrix }}x{{ matrix }}<f16, B>;
alias Sums = coop_mat{{ matrix }}x{{ matrix }}<f32, C>;
const MATRIX = {{ matrix }}u;
// An element of an array that matrices are loaded from, and the values in it.
alias Packed = {{ "vec4<f16>" if packed_tiles else "f16" }};
const PACK = {{ 4 if packed_tiles else 1 }}u;
#endif

#for binding in bindings
@group(0) @binding({{ (first_binding or 0) + loop.index0 }}) {{ "@volatile " if binding.is_volatile else "" }}var<storage, {{ binding.access }}> {{ binding.name }}: array<{{ binding.element }}>;
#endfor

// Keys or values that are too large for one buffer are in pieces of `length` elements.
#for split in split_caches
#if split.is_written
fn {{ split.name }}(nth: u32, word: u32) {
#else
fn {{ split.name }}(nth: u32) -> {{ split.element }} {
#endif
    #for piece in split.pieces
    #set element = piece ~ "[nth - " ~ loop.index0 * split.length ~ "u]"
    {{ "" if loop.last else "if nth < " ~ loop.index * split.length ~ "u" }} {
        {{ element ~ " = word; return;" if split.is_written else "return " ~ element ~ ";" }}
    }
    #endfor
}
#endfor

#macro load_cache(cache, nth)
{{ cache ~ "(" ~ nth ~ ")" if "split" in cache else cache ~ "[" ~ nth ~ "]" }}
#endmacro

#macro store_cache(cache, nth, word)
{{ cache ~ "(" ~ nth ~ ", " ~ word ~ ")" if "split" in cache else cache ~ "[" ~ nth ~ "] = " ~ word }};
#endmacro

#if is_half
const first_across = 0u;
#elif is_divisible
// Where this dispatch starts in the second dimension of the kernel's grid.
var<immediate> first_across: u32;
#endif

const THREADS = {{ threads }}u;
const PAGE_ROWS = {{ page_rows }}u;
const LARGEST_F16 = 65504.0;

// The step, as `step.rs` lays it out.
fn row_count() -> u32 { return batch[{{ count_at }}]; }
fn output_row(nth: u32) -> u32 { return batch[batch[2] + nth]; }
fn query_tile(nth: u32) -> vec2<u32> { return vec2(batch[batch[3] + 2u * nth], batch[batch[3] + 2u * nth + 1u]); }
fn row_word(row: u32, nth: u32) -> u32 { return batch[8u + 11u * row + nth]; }
fn index_of(row: u32) -> u32 { return row_word(row, 0u); }
fn position_of(row: u32) -> u32 { return row_word(row, 8u); }
fn token_type_of(row: u32) -> u32 { return row_word(row, 9u); }
fn turn_of(row: u32, nth: u32) -> vec2<f32> {
    let at = row_word(row, 1u) + 2u * nth;
    return bitcast<vec2<f32>>(vec2(batch[at], batch[at + 1u]));
}
// `list` is 1 for a KV cache with a window, and otherwise 0.
fn page_of(row: u32, list: u32, nth: u32) -> u32 { return batch[row_word(row, 2u + 2u * list) + nth]; }
fn slot_of(row: u32, list: u32) -> u32 { return row_word(row, 3u + 2u * list); }

// One sequence's rows, and the slots of its recurrent states.
struct Segment { first_row: u32, rows: u32, old_slot: u32, new_slot: u32 }

fn nth_segment(nth: u32) -> Segment {
    let at = batch[4] + 4u * nth;
    return Segment(batch[at], batch[at + 1u], batch[at + 2u], batch[at + 3u]);
}
fn segment_of(row: u32) -> Segment { return nth_segment(row_word(row, 6u)); }

// Where an entry of a latent cache is, as `KvCacheShape::slot` has it.
fn latent_slot(row: u32, list: u32, stride: u32, entry: u32) -> u32 {
    let last = (entry + 1u) * stride - 1u;
    return page_of(row, list, last / PAGE_ROWS) * divide_up(PAGE_ROWS, stride) + last % PAGE_ROWS / stride;
}

fn divide_up(count: u32, each: u32) -> u32 { return (count + each - 1u) / each; }

// No compiler can know that this is zero.
fn hidden_zero() -> u32 { return batch[0] >> 31u; }

// The bound of a loop that must stay a loop, hidden behind that zero. A small kernel spends
// longer fetching straight code than running it.
fn rolled(count: u32) -> u32 { return count + hidden_zero(); }

// `x` itself, behind the same zero, so that no compiler fuses or reorders what made it with what uses it.
fn exact(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) | hidden_zero()); }
fn exact4(x: vec4<f32>) -> vec4<f32> { return bitcast<vec4<f32>>(bitcast<vec4<u32>>(x) | vec4(hidden_zero())); }

// The bound of a loop that a GPU's compiler may unroll.
fn bound(count: u32) -> u32 { return {{ "count" if unroll else "rolled(count)" }}; }

// A loop of fixed length, written out in full where that is faster.
#macro repeat(name, count)
#if unroll
#for i in range(count)
{
let {{ name }} = {{ i }}u;
{{ caller() }}
}
#endfor
#else
for (var {{ name }} = 0u; {{ name }} < bound({{ count }}u); {{ name }}++) {
{{ caller() }}
}
#endif
#endmacro

// The head of `main`, for a kernel that may be half of a pair.
#macro entry()
#if is_half
fn main(group: vec3<u32>, thread: u32)
#else
@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32)
#endif
#endmacro

// The last parameter of `main` and its first statement, with which `subgroup_probe.rs` learns a subgroup's size.
#macro probe_parameter()
{{ "@builtin(subgroup_size) lanes: u32," if probe else "" }}
#endmacro

#macro answer_probe()
#if probe
if first_across == 0xffffffffu {
    {{ probe }}[0] = lanes;
    return;
}
#endif
#endmacro

// Defines `put_NAME`, which writes four values from the `nth` on in an array of `Packed`.
#macro putter(name)
fn put_{{ name }}(nth: u32, values: vec4<f16>) {
    #if packed_tiles
    {{ name }}[nth / 4u] = values;
    #else
    #call repeat("i", 4)
    {{ name }}[nth + i] = values[i];
    #endcall
    #endif
}
#endmacro

// Defines `Four`, which is four channels of a KV cache's entry, and `widen`.
#macro cache_fours()
#if kv == "f16"
alias Four = vec2<u32>;
fn widen(four: Four) -> vec4<f32> { return vec4(unpack2x16float(four.x), unpack2x16float(four.y)); }
#else
alias Four = vec4<f32>;
fn widen(four: Four) -> vec4<f32> { return four; }
#endif
#endmacro

// Defines `NAME_four(nth)`, which loads the `nth` four of a KV cache whose entries have this many each.
#macro four_loader(name, cache, fours)
fn {{ name }}_four(nth: u32) -> Four {
    #if kv == "q8"
    let entry = nth / {{ fours }};
    #set peak_at = "entry * (" ~ fours ~ " + 1u) + " ~ fours
    return Four(unpack4x8snorm({{ load_cache(cache, "nth + entry") }}) * bitcast<f32>({{ load_cache(cache, peak_at) }}));
    #else
    return {{ load_cache(cache, "nth") }};
    #endif
}
#endmacro

// Defines `NAME(thread, own)`, which joins every thread's value by `join(a, b)`, in a fixed order.
// All the threads call it together, and there are a multiple of 16.
#macro reducer(name, type, join)
var<workgroup> {{ name }}_each: array<{{ type }}, THREADS>;
var<workgroup> {{ name }}_sixteens: array<{{ type }}, THREADS / 16u>;

fn {{ name }}(thread: u32, own: {{ type }}) -> {{ type }} {
    {{ name }}_each[thread] = own;
    workgroupBarrier();
    if thread < THREADS / 16u {
        var joined = own;
        for (var i = 1u; i < bound(16u); i++) { joined = {{ join }}(joined, {{ name }}_each[i * THREADS / 16u + thread]); }
        {{ name }}_sixteens[thread] = joined;
    }
    workgroupBarrier();
    var joined = {{ name }}_sixteens[0];
    for (var i = 1u; i < bound(THREADS / 16u); i++) { joined = {{ join }}(joined, {{ name }}_sixteens[i]); }
    return joined;
}
#endmacro
