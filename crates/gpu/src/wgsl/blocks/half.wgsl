// f16 and bf16.
struct Fetched_{{ w }} { first: vec4<u32>, second: vec4<u32> }

fn fetch_{{ w }}(at: Place, run: u32) -> Fetched_{{ w }} {
    return Fetched_{{ w }}({{ w }}[word(at, 2u * run)], {{ w }}[word(at, 2u * run + 1u)]);
}

fn widen_{{ w }}(pairs: vec2<u32>) -> vec4<f32> {
    #if weight.ty == "f16"
    return vec4(unpack2x16float(pairs.x), unpack2x16float(pairs.y));
    #else
    return bitcast<vec4<f32>>(vec4(pairs.x << 16u, pairs.x & 0xffff0000u, pairs.y << 16u, pairs.y & 0xffff0000u));
    #endif
}

fn decode_{{ w }}(f: Fetched_{{ w }}, run: u32) -> mat4x4<f32> {
    return mat4x4(widen_{{ w }}(f.first.xy), widen_{{ w }}(f.first.zw), widen_{{ w }}(f.second.xy), widen_{{ w }}(f.second.zw));
}
