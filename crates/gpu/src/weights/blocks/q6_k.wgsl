// A span is one block: nibbles, bit pairs, scales and their unit.
{{ fetcher(weight, ["run / 8u * 4u + run % 4u", "8u + run / 8u * 2u + run % 2u", "12u"]) }}

fn decode_{{ w }}(f: Fetched_{{ w }}, run: u32) -> Run {
    let pairs = ((f.b >> vec4(run % 8u / 2u * 2u)) << vec4(4u)) & vec4(0x30303030u);
    let multiple = bitcast<i32>(f.c[run / 4u] << (24u - run % 4u * 8u)) >> 24u;
    let scale = half_of(f.rest, 0u) * f32(multiple);
    return Run(nibbles(f.a, run % 8u / 4u * 4u) | pairs, scale, 32.0 * scale);
}
