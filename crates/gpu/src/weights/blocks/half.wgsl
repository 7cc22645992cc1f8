// f16 and bf16.
{{ fetcher(weight, ["2u * run", "2u * run + 1u"]) }}

fn widen_{{ w }}(pairs: vec2<u32>) -> vec4<f32> {
    #if weight.ty == "f16"
    return vec4(unpack2x16float(pairs.x), unpack2x16float(pairs.y));
    #else
    return bitcast<vec4<f32>>(vec4(pairs.x << 16u, pairs.x & 0xffff0000u, pairs.y << 16u, pairs.y & 0xffff0000u));
    #endif
}

fn decode_{{ w }}(f: Fetched_{{ w }}, run: u32) -> mat4x4<f32> {
    return mat4x4(widen_{{ w }}(f.a.xy), widen_{{ w }}(f.a.zw), widen_{{ w }}(f.b.xy), widen_{{ w }}(f.b.zw));
}
