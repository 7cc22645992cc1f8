// q4_k and q5_k. A span is one block: its header, fifth bits and nibbles.
#set has_fifths = weight.ty == "q5_k"
struct Fetched_{{ w }} { header: vec4<u32>, fifths: vec4<u32>, nibbles: vec4<u32> }

fn fetch_{{ w }}(at: Place, run: u32) -> Fetched_{{ w }} {
    return Fetched_{{ w }}(
        word_{{ w }}(at, 0u),
        {{ "word_" ~ w ~ "(at, 1u + run % 2u)" if has_fifths else "vec4(0u)" }},
        word_{{ w }}(at, {{ 3 if has_fifths else 1 }}u + run / 4u * 2u + run % 2u),
    );
}

fn any_bits_{{ w }}(f: Fetched_{{ w }}) -> u32 { return f.header.x | f.fifths.x | f.nibbles.x; }

fn decode_{{ w }}(f: Fetched_{{ w }}, run: u32) -> Run {
    let group = run / 2u;
    // The scales and the offsets of four groups, a byte each.
    let early = f.header.yz & vec2(0x3f3f3f3fu);
    let late = (vec2(f.header.w, f.header.w >> 4u) & vec2(0x0f0f0f0fu)) | ((f.header.yz >> vec2(2u)) & vec2(0x30303030u));
    let multiples = (select(early, late, group >= 4u) >> vec2(group % 4u * 8u)) & vec2(0xffu);
    let line = unpack2x16float(f.header.x) * vec2<f32>(multiples);
    let fifths = ((f.fifths >> vec4(group)) & vec4(0x01010101u)) << vec4(4u);
    return Run(nibbles(f.nibbles, group % 2u * 4u) | fifths, line.x, line.y);
}
