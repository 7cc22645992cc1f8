{{ fetcher(weight, ["4u * run", "4u * run + 1u", "4u * run + 2u", "4u * run + 3u"]) }}

fn decode_{{ w }}(f: Fetched_{{ w }}, run: u32) -> mat4x4<f32> {
    return mat4x4(bitcast<vec4<f32>>(f.a), bitcast<vec4<f32>>(f.b), bitcast<vec4<f32>>(f.c), bitcast<vec4<f32>>(f.d));
}
