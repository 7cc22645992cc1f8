struct Fetched_{{ w }} { a: vec4<u32>, b: vec4<u32>, c: vec4<u32>, d: vec4<u32> }

fn fetch_{{ w }}(at: Place, run: u32) -> Fetched_{{ w }} {
    let i = 4u * run;
    return Fetched_{{ w }}({{ w }}[word(at, i)], {{ w }}[word(at, i + 1u)], {{ w }}[word(at, i + 2u)], {{ w }}[word(at, i + 3u)]);
}

fn decode_{{ w }}(f: Fetched_{{ w }}, run: u32) -> mat4x4<f32> {
    return mat4x4(bitcast<vec4<f32>>(f.a), bitcast<vec4<f32>>(f.b), bitcast<vec4<f32>>(f.c), bitcast<vec4<f32>>(f.d));
}
