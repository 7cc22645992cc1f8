// A span is one block. A byte is a fraction whose digits in base 3 belong to five runs, but for the
// last run, which has four bytes to itself.
{{ fetcher(weight, ["select(2u, run % 2u, run < 10u)"]) }}

fn decode_{{ w }}(f: Fetched_{{ w }}, run: u32) -> Run {
    let digit = select(run - min(run, 10u), run / 2u, run < 10u);
    let power = select(81u, (0x1b090301u >> (digit % 4u * 8u)) & 0xffu, digit < 4u);
    let powers = select(vec4(power), vec4(1u, 3u, 9u, 27u), run == 15u);
    let bytes = select(f.a, f.rest.xxxx, run == 15u);
    let spaced = vec4(0x00ff00ffu);
    let even = (((bytes & spaced) * powers) & spaced) * 3u;
    let odd = ((((bytes >> vec4(8u)) & spaced) * powers) & spaced) * 3u;
    let scale = half_of(f.rest, 2u);
    return Run(((even >> vec4(8u)) & spaced) | (odd & ~spaced), scale, scale);
}
