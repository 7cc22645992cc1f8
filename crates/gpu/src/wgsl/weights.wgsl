// Reads the weights that `weights.rs` packs. A span is 256 values of a row, and a run is 16.
// Each file in `blocks` gives `fetch`, which only loads, and `decode`, which only computes.

// A span's first word in its tile of 16 rows, and the row in that tile.
struct Place { first: u32, lane: u32 }

fn word(at: Place, nth: u32) -> u32 { return at.first + 16u * nth + at.lane; }

// A run of a quantized type: each value is `scale * code - offset`, and the codes are signed bytes.
// A run of a float type is a `mat4x4` of its values.
struct Run { codes: vec4<u32>, scale: f32, offset: f32 }

fn nibbles(bytes: vec4<u32>, shift: u32) -> vec4<u32> { return (bytes >> vec4(shift)) & vec4(0x0f0f0f0fu); }

fn half_of(halves: vec4<u32>, nth: u32) -> f32 { return unpack2x16float(halves[nth / 2u] >> (nth % 2u * 16u)).x; }

#for weight in weights
#set w = weight.name
#include "blocks/" ~ weight.snippet

fn place_{{ w }}(row: u32, span: u32) -> Place {
    return Place((row / 16u * {{ spans }}u + span) * {{ weight.tile_words }}u, row % 16u);
}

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
