// iq1_s and iq1_m. A span is one block: the low bytes of indices, their high bits with the shifts, and
// the scales. An entry is eight levels of 0, 1 or 2. Codes count eighths, so that a shift is part of them.
{{ fetcher(weight, ["run / 8u", "2u"]) }}

fn decode_{{ w }}(f: Fetched_{{ w }}, run: u32) -> Run {
    #if weight.ty == "iq1_s"
    let group = short_of(f.b, run / 2u);
    let high = split(group >> (run % 2u * 6u), 3u).xy;
    let is_lowered = vec2(group >> 15u);
    let multiple = (group >> 12u) & 7u;
    let unit = half_of(f.rest, 0u);
    #else
    let fields = split(byte_of(f.b, run), 4u).xy;
    let high = fields & vec2(7u);
    let is_lowered = fields >> vec2(3u);
    let multiple = (short_of(f.rest, run / 4u) >> (run % 4u * 3u)) & 7u;
    // The unit is in the top four bits of each 16.
    let tops = (f.rest.xxyy >> vec4(12u, 24u, 4u, 16u)) & vec4(0xfu, 0xf0u, 0xf00u, 0xf000u);
    let unit = unpack2x16float(tops.x | tops.y | tops.z | tops.w).x;
    #endif
    let indices = split(short_of(f.a, run % 8u), 8u).xy | (high << vec2(8u));
    let entries = vec2({{ weight.codebook }}[indices.x], {{ weight.codebook }}[indices.y]);
    let levels = (entries.xxyy >> vec4(0u, 4u, 0u, 4u)) & vec4(0x0f0f0f0fu);
    let scale = unit * f32(2u * multiple + 1u) * 0.125;
    return Run(8u * levels + ((vec2(1u) - is_lowered) * 0x02020202u).xxyy, scale, 9.0 * scale);
}
