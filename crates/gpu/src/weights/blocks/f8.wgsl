{{ fetcher(weight, ["run"]) }}

fn decode_{{ w }}(f: Fetched_{{ w }}, run: u32) -> mat4x4<f32> {
    return mat4x4(
        #for i in range(4)
        vec4(e4m3(f.a[{{ i }}]), e4m3(f.a[{{ i }}] >> 8u)).xzyw,
        #endfor
    );
}
