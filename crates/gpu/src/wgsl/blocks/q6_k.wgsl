// A span is one block: nibbles, bit pairs and scales. The tile's 16 units follow its whole words.
struct Fetched_{{ w }} { nibbles: vec4<u32>, pairs: vec4<u32>, scales: vec4<u32>, units: u32 }

fn fetch_{{ w }}(at: Place, run: u32) -> Fetched_{{ w }} {
    return Fetched_{{ w }}(
        {{ w }}[word(at, run / 8u * 4u + run % 4u)],
        {{ w }}[word(at, 8u + run / 8u * 2u + run % 2u)],
        {{ w }}[word(at, 12u)],
        {{ w }}[at.first + 13u * 16u + at.lane / 8u][at.lane / 2u % 4u] >> (at.lane % 2u * 16u),
    );
}

fn decode_{{ w }}(f: Fetched_{{ w }}, run: u32) -> Run {
    let pairs = ((f.pairs >> vec4(run % 8u / 2u * 2u)) << vec4(4u)) & vec4(0x30303030u);
    let multiple = bitcast<i32>(f.scales[run / 4u] << (24u - run % 4u * 8u)) >> 24u;
    let scale = unpack2x16float(f.units).x * f32(multiple);
    return Run(nibbles(f.nibbles, run % 8u / 4u * 4u) | pairs, scale, 32.0 * scale);
}
