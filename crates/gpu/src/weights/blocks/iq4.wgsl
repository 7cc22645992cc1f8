// iq4_nl, whose span is scales and then nibbles, and iq4_xs, whose span is nibbles, the unit and the scales.
// The codebook gives the levels of two nibbles at once.
{{ fetcher(weight, ["1u + run / 2u", "0u"] if weight.ty == "iq4_nl" else ["run / 2u"]) }}

fn entries_{{ w }}(at: vec4<u32>) -> vec4<u32> { return vec4({% for i in range(4) %}{{ weight.codebook }}[at[{{ i }}]], {% endfor %}); }

fn decode_{{ w }}(f: Fetched_{{ w }}, run: u32) -> Run {
    let group = run / 2u;
    let own = nibbles(f.a, run % 2u * 4u);
    let pairs = own | (own >> vec4(4u));
    let codes = entries_{{ w }}(pairs & vec4(0xffu)) | (entries_{{ w }}((pairs >> vec4(16u)) & vec4(0xffu)) << vec4(16u));
    #if weight.ty == "iq4_nl"
    return Run(codes, half_of(f.b, group), 0.0);
    #else
    let multiple = nibble_of(f.rest, 8u + group) | (((f.rest.x >> (16u + 2u * group)) & 3u) << 4u);
    return Run(codes, half_of(f.rest, 0u) * (f32(multiple) - 32.0), 0.0);
    #endif
}
