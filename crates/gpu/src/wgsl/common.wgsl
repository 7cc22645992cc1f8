// The start of every kernel. Lines that begin with a hash, and double braces, are Jinja.
#if matrix
enable f16;
enable wgpu_cooperative_matrix;
alias Left = coop_mat{{ matrix }}x{{ matrix }}<f16, A>;
alias Right = coop_mat{{ matrix }}x{{ matrix }}<f16, B>;
alias Sums = coop_mat{{ matrix }}x{{ matrix }}<f32, C>;
const MATRIX = {{ matrix }}u;
// An element of an array that matrices are loaded from, and the values in it.
alias Packed = {{ "vec4<f16>" if packed_tiles else "f16" }};
const PACK = {{ 4 if packed_tiles else 1 }}u;
#endif

#for binding in bindings
@group(0) @binding({{ loop.index0 }}) var<storage, {{ binding.access }}> {{ binding.name }}: array<{{ binding.element }}>;
#endfor

const THREADS = {{ threads }}u;
const PAGE_ROWS = {{ page_rows }}u;
const LARGEST_F16 = 65504.0;

// The step, as `step.rs` lays it out.
fn row_count() -> u32 { return batch[{{ count_at }}]; }
fn output_row(nth: u32) -> u32 { return batch[batch[2] + nth]; }
fn query_tile(nth: u32) -> vec2<u32> { return vec2(batch[batch[3] + 2u * nth], batch[batch[3] + 2u * nth + 1u]); }
fn index_of(row: u32) -> u32 { return batch[4u + 4u * row]; }
fn page_of(row: u32, nth: u32) -> u32 { return batch[batch[5u + 4u * row] + nth]; }
fn slot_of(row: u32) -> u32 { return batch[6u + 4u * row]; }
fn turn_of(row: u32, nth: u32) -> vec2<f32> {
    let at = batch[7u + 4u * row] + 2u * nth;
    return bitcast<vec2<f32>>(vec2(batch[at], batch[at + 1u]));
}

fn divide_up(count: u32, each: u32) -> u32 { return (count + each - 1u) / each; }

// The bound keeps the exponential finite, which fast-math compilers assume.
fn silu(x: f32) -> f32 { return x / (1.0 + exp(min(-x, 80.0))); }

// A loop's bound. Where loops should stay loops, it hides behind a zero from the step.
fn bound(count: u32) -> u32 { return count{{ "" if unroll else " + (batch[0] >> 31u)" }}; }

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

// Hands a workgroup to the part whose tiles hold it.
#macro each_part(first_row, rest)
#for part in parts
if group.y < {{ part.end_tile }}u {
    part_{{ loop.index0 }}({{ first_row }}, group.y - {{ part.first_tile }}u, {{ rest }});
    return;
}
#endfor
#endmacro
