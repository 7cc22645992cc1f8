// A span is its blocks' scales, then their codes.
{{ fetcher(weight, ["0u", "1u + run"]) }}

fn decode_{{ w }}(f: Fetched_{{ w }}, run: u32) -> Run { return Run(f.b, half_of(f.a, run / 2u), 0.0); }
