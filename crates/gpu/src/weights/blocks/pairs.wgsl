// q2_k, q3_k and tq2_0. A span is one block, in which each byte of codes has two bits of four runs.
// Before the codes, q2_k has its scales and minimums, and q3_k its third bits.
#set codes = {"tq2_0": 0, "q2_k": 1, "q3_k": 2}[weight.ty] ~ "u + run / 8u * 2u + run % 2u"
{{ fetcher(weight, {"tq2_0": [codes], "q2_k": [codes, "0u"], "q3_k": [codes, "run % 2u"]}[weight.ty]) }}

fn decode_{{ w }}(f: Fetched_{{ w }}, run: u32) -> Run {
    let pairs = (f.a >> vec4(run % 8u / 2u * 2u)) & vec4(0x03030303u);
    #if weight.ty == "tq2_0"
    return Run(pairs, half_of(f.rest, 0u), half_of(f.rest, 0u));
    #elif weight.ty == "q2_k"
    let multiples = byte_of(f.b, run);
    let line = unpack2x16float(f.rest.x) * vec2(f32(multiples & 15u), f32(multiples >> 4u));
    return Run(pairs, line.x, line.y);
    #else
    let thirds = ((f.b >> vec4(run / 2u)) & vec4(0x01010101u)) << vec4(2u);
    let low = (byte_of(f.rest, run % 8u) >> (run / 8u * 4u)) & 15u;
    let high = (f.rest.z >> (run % 4u * 8u + run / 4u * 2u)) & 3u;
    let scale = half_of(f.rest, 6u) * (f32(low | (high << 4u)) - 32.0);
    return Run(pairs | thirds, scale, 4.0 * scale);
    #endif
}
