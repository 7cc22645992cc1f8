// Reads a weight that `repacked.rs` packed. A place's `first` is its tile's first word, and its `lane` the row in that tile.

fn place_{{ w }}(row: u32, span: u32) -> Place {
    return Place((row / 16u * {{ spans }}u + span) * {{ weight.span_bytes }}u, row % 16u);
}

fn word_{{ w }}(at: Place, nth: u32) -> vec4<u32> { return {{ w }}[at.first + 16u * nth + at.lane]; }

fn rest_{{ w }}(at: Place) -> vec4<u32> {
    let end = at.first + {{ weight.span_bytes // 16 * 16 }}u;
    return vec4(
        #for i in range(4)
        #if weight.span_bytes % 16 >= 4 * i + 4
        {{ w }}[end + {{ 4 * i }}u + at.lane / 4u][at.lane % 4u],
        #elif weight.span_bytes % 16 > 4 * i
        {{ w }}[end + {{ 4 * i }}u + at.lane / 8u][at.lane / 2u % 4u] >> (at.lane % 2u * 16u),
        #else
        0u,
        #endif
        #endfor
    );
}
