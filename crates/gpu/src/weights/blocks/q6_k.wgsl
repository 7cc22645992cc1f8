// A span is one block: nibbles, bit pairs, scales and their unit.
#set words = ["run / 8u * 4u + run % 4u", "8u + run / 8u * 2u + run % 2u"]
#if weight.in_place
// In a file the word of scales takes five loads, and two scales take one.
struct Fetched_{{ w }} { a: vec4<u32>, b: vec4<u32>, scales: u32, rest: vec4<u32> }

fn fetch_{{ w }}(at: Place, run: u32) -> Fetched_{{ w }} {
    let scales = unit_{{ w }}(address_{{ w }}(at, 0u, 192u + run / 2u * 2u));
    return Fetched_{{ w }}(word_{{ w }}(at, {{ words[0] }}), word_{{ w }}(at, {{ words[1] }}), scales, rest_{{ w }}(at));
}

fn any_bits_{{ w }}(f: Fetched_{{ w }}) -> u32 { return f.a.x | f.b.x | f.scales | f.rest.x; }
#else
{{ fetcher(weight, words + ["12u"]) }}
#endif

fn decode_{{ w }}(f: Fetched_{{ w }}, run: u32) -> Run {
    let pairs = ((f.b >> vec4(run % 8u / 2u * 2u)) << vec4(4u)) & vec4(0x30303030u);
    let multiple = bitcast<i32>({{ "f.scales << (24u - run % 2u * 8u)" if weight.in_place else "f.c[run / 4u] << (24u - run % 4u * 8u)" }}) >> 24u;
    let scale = half_of(f.rest, 0u) * f32(multiple);
    return Run(nibbles(f.a, run % 8u / 4u * 4u) | pairs, scale, 32.0 * scale);
}
