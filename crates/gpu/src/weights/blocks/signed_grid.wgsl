// The iq2 and iq3 types. A span is one block: indices into a codebook of magnitudes, signs, scales and,
// last, the unit. An entry of iq3 is four bytes, and one of iq2 is eight.
{{ fetcher(weight, {
    "iq2_xxs": ["run / 4u"],
    "iq2_xs": ["run / 4u"],
    "iq2_s": ["run / 8u", "2u + run / 8u", "4u"],
    "iq3_xxs": ["run / 4u", "4u + run / 8u"],
    "iq3_s": ["run / 4u", "4u + run / 8u"],
}[weight.ty]) }}

fn decode_{{ w }}(f: Fetched_{{ w }}, run: u32) -> Run {
    let unit = half_of(f.rest, {{ weight.span_bytes % 16 // 2 - 1 }}u);
    #if weight.ty == "iq2_xxs"
    let group = select(f.a.xy, f.a.zw, run % 4u >= 2u);
    let indices = split(group.x >> (run % 2u * 16u), 8u).xy;
    let signs = with_parity(split(group.y >> (run % 2u * 14u), 7u).xy);
    let multiple = group.y >> 28u;
    #elif weight.ty == "iq2_xs"
    let fields = vec2(f.a[run % 4u] & 0xffffu, f.a[run % 4u] >> 16u);
    let indices = fields & vec2(511u);
    let signs = with_parity(fields >> vec2(9u));
    let multiple = nibble_of(f.rest, run);
    #elif weight.ty == "iq2_s"
    let indices = (split(short_of(f.a, run % 8u), 8u) | (split(nibble_of(f.c, run), 2u) << vec4(8u))).xy;
    let signs = short_of(f.b, run % 8u);
    let multiple = nibble_of(f.c, 16u + run);
    #elif weight.ty == "iq3_xxs"
    let group = f.b[run / 2u % 4u];
    let indices = split(f.a[run % 4u], 8u);
    let signs = with_parity(split(group >> (run % 2u * 14u), 7u).xy);
    let multiple = group >> 28u;
    #else
    let indices = split(f.a[run % 4u], 8u) | (split(nibble_of(f.rest, run), 1u) << vec4(8u));
    let signs = short_of(f.b, run % 8u);
    let multiple = (f.rest.z >> (run / 2u * 4u)) & 15u;
    #endif

    #if "iq2" in weight.ty
    let sizes = vec4({{ weight.codebook }}[indices.x], {{ weight.codebook }}[indices.y]);
    #else
    let sizes = vec4({% for i in range(4) %}{{ weight.codebook }}[indices[{{ i }}]], {% endfor %});
    #endif
    let negative = spread(signs);
    let scale = unit * f32(2u * multiple + 1u) * {{ {"iq3_s": "1.0", "iq3_xxs": "0.25"}[weight.ty] | default("0.125") }};
    #if weight.ty == "iq3_s"
    // Its sizes are odd, so negating one flips all but its lowest bit.
    return Run(sizes ^ (negative * 254u), scale, 0.0);
    #else
    // No size is zero, so negating a byte never carries into the next.
    return Run((sizes ^ (negative * 255u)) + negative, scale, 0.0);
    #endif
}
