// mxfp4, whose span is codes and then exponents, and nvfp4, whose span is scales and then codes.
{{ fetcher(weight, ["run / 2u"] if weight.ty == "mxfp4" else ["1u + run / 2u", "0u"]) }}

fn decode_{{ w }}(f: Fetched_{{ w }}, run: u32) -> Run {
    #if weight.ty == "mxfp4"
    let codes = f.a >> vec4(run % 2u * 4u);
    let scale = 0.5 * bitcast<f32>(byte_of(f.rest, run / 2u) << 23u);
    #else
    let codes = select(f.a.xy, f.a.zw, run % 2u == 1u).xyxy >> vec4(0u, 0u, 4u, 4u);
    let byte = byte_of(f.b, run);
    let scale = select(0.5 * e4m3(byte & 0x7fu).x, 0.0, byte == 0x7fu);
    #endif
    // Twice each magnitude: 0 to 4 are themselves, and 5, 6 and 7 are 6, 8 and 12.
    let ones = vec4(0x01010101u);
    let excess = codes & (((codes >> vec4(2u)) & ones) * 3u);
    let size = (codes & (ones * 7u)) + excess + (excess & (excess << vec4(1u)));
    let negative = size & (((codes >> vec4(3u)) & ones) * 15u);
    return Run((ones * 128u + size - 2u * negative) ^ (ones * 128u), scale, 0.0);
}
