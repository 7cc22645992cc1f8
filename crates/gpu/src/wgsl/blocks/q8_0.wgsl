// A span is its blocks' scales, then their codes.
struct Fetched_{{ w }} { scales: vec4<u32>, codes: vec4<u32> }

fn fetch_{{ w }}(at: Place, run: u32) -> Fetched_{{ w }} {
    return Fetched_{{ w }}({{ w }}[word(at, 0u)], {{ w }}[word(at, 1u + run)]);
}

fn decode_{{ w }}(f: Fetched_{{ w }}, run: u32) -> Run { return Run(f.codes, half_of(f.scales, run / 2u), 0.0); }
