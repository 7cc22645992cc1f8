// q1_0 and q2_0. A span is its blocks' codes, in the order of their values, and then their scales.
{{ fetcher(weight, ["run / 8u" if weight.ty == "q1_0" else "run / 4u"]) }}

fn decode_{{ w }}(f: Fetched_{{ w }}, run: u32) -> Run {
    #if weight.ty == "q1_0"
    let unit = half_of(f.rest, run / 8u);
    return Run(spread(short_of(f.a, run % 8u)) << vec4(1u), unit, unit);
    #else
    let bytes = (vec4(f.a[run % 4u]) >> vec4(0u, 8u, 16u, 24u)) & vec4(0xffu);
    let halves = bytes | (bytes << vec4(12u));
    let unit = half_of(f.rest, run / 4u);
    return Run((halves | (halves << vec4(6u))) & vec4(0x03030303u), unit, unit);
    #endif
}
