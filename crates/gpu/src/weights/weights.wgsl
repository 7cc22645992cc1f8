// Reads weights. A span is 256 values of a row, and a run is 16. `repacked.wgsl` or `in_place.wgsl` gives a span's
// 16-byte words, and the `rest` of its bytes as if they were one more.
// Each file in `blocks` gives `fetch`, which only loads, and `decode`, which only computes. `any_bits`
// takes something from each load.

// Where a span of a row is.
struct Place { first: u32, lane: u32 }

// A run of a quantized type: each value is `scale * code - offset`, and the codes are signed bytes.
// A run of a float type is a `mat4x4` of its values.
struct Run { codes: vec4<u32>, scale: f32, offset: f32 }

fn nibbles(bytes: vec4<u32>, shift: u32) -> vec4<u32> { return (bytes >> vec4(shift)) & vec4(0x0f0f0f0fu); }

// Fields of a word, by their size and their place.
fn short_of(word: vec4<u32>, nth: u32) -> u32 { return (word[nth / 2u] >> (nth % 2u * 16u)) & 0xffffu; }
fn byte_of(word: vec4<u32>, nth: u32) -> u32 { return (word[nth / 4u] >> (nth % 4u * 8u)) & 0xffu; }
fn nibble_of(word: vec4<u32>, nth: u32) -> u32 { return (word[nth / 8u] >> (nth % 8u * 4u)) & 15u; }
fn half_of(word: vec4<u32>, nth: u32) -> f32 { return unpack2x16float(short_of(word, nth)).x; }

// The four lowest fields of `size` bits.
fn split(bits: u32, size: u32) -> vec4<u32> { return (vec4(bits) >> (size * vec4(0u, 1u, 2u, 3u))) & vec4((1u << size) - 1u); }

// The low 16 bits, each as the lowest bit of a byte.
fn spread(bits: u32) -> vec4<u32> { return (split(bits, 4u) * 0x00204081u) & vec4(0x01010101u); }

// Sixteen signs from two sevens: each eighth makes the count of its byte even.
fn with_parity(sevens: vec2<u32>) -> u32 {
    let bytes = sevens | ((countOneBits(sevens) & vec2(1u)) << vec2(7u));
    return bytes.x | (bytes.y << 8u);
}

// The E4M3 numbers in bytes 0 and 2. Their bits, moved, are f16 numbers that are 256 times smaller.
fn e4m3(bytes: u32) -> vec2<f32> {
    return unpack2x16float(((bytes & 0x00800080u) << 8u) | ((bytes & 0x007f007fu) << 7u)) * 256.0;
}

// Defines `fetch`, which loads these words as `a`, `b` and so on.
#macro fetcher(weight, words)
#set w = weight.name
struct Fetched_{{ w }} {
    #for _ in words
    {{ "abcd"[loop.index0] }}: vec4<u32>,
    #endfor
    rest: vec4<u32>,
}

fn fetch_{{ w }}(at: Place, run: u32) -> Fetched_{{ w }} {
    return Fetched_{{ w }}({% for nth in words %}word_{{ w }}(at, {{ nth }}), {% endfor %}rest_{{ w }}(at));
}

fn any_bits_{{ w }}(f: Fetched_{{ w }}) -> u32 { return {% for _ in words %}f.{{ "abcd"[loop.index0] }}.x | {% endfor %}f.rest.x; }
#endmacro

#for weight in weights
#set w = weight.name
#include "in_place.wgsl" if weight.in_place else "repacked.wgsl"
#include weight.snippet

fn values_{{ w }}(fetched: Fetched_{{ w }}, run: u32) -> mat4x4<f32> {
    let decoded = decode_{{ w }}(fetched, run);
    #if weight.is_float
    return decoded;
    #else
    let scale = vec4(decoded.scale);
    let offset = vec4(-decoded.offset);
    return mat4x4(
        #for i in range(4)
        fma(vec4<f32>(unpack4xI8(decoded.codes[{{ i }}])), scale, offset),
        #endfor
    );
    #endif
}
#endfor
