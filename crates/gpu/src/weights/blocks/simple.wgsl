// q4_0, q4_1, q5_0 and q5_1. A span is its blocks' scales (with their minimums), fifth bits and nibbles.
#set has_minimum = weight.ty in ["q4_1", "q5_1"]
#set has_fifths = weight.ty in ["q5_0", "q5_1"]
#set fifths_at = 2 if has_minimum else 1
struct Fetched_{{ w }} { scales: vec4<u32>, fifths: u32, nibbles: vec4<u32> }

fn fetch_{{ w }}(at: Place, run: u32) -> Fetched_{{ w }} {
    return Fetched_{{ w }}(
        word_{{ w }}(at, {{ "run / 8u" if has_minimum else "0u" }}),
        #if has_fifths
        word_{{ w }}(at, {{ fifths_at }}u + run / 8u)[run / 2u % 4u],
        #else
        0u,
        #endif
        word_{{ w }}(at, {{ fifths_at + (2 if has_fifths else 0) }}u + run / 2u),
    );
}

fn any_bits_{{ w }}(f: Fetched_{{ w }}) -> u32 { return f.scales.x | f.fifths | f.nibbles.x; }

fn decode_{{ w }}(f: Fetched_{{ w }}, run: u32) -> Run {
    let codes = nibbles(f.nibbles, run % 2u * 4u) | (spread(f.fifths >> (run % 2u * 16u)) << vec4(4u));
    #if has_minimum
    let line = unpack2x16float(f.scales[run / 2u % 4u]);
    return Run(codes, line.x, -line.y);
    #else
    let scale = half_of(f.scales, run / 2u);
    return Run(codes, scale, {{ 16 if has_fifths else 8 }}.0 * scale);
    #endif
}
