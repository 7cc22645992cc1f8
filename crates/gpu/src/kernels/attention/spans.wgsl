// Which entries a row sees, and how attention splits them. It depends on the row's own index alone.
//
// A row sees a range of positions. In a plain KV cache they are the entries' indices. In latent attention
// they count from 0: through the window, and then through the compressed entries that the row takes. With chosen
// blocks they count through those, and then through the block that has not ended.

// Below any score, in base 2.
const UNSEEN = -1e30;

#if latent
fn recent_count(index: u32) -> u32 { return min(index + 1u, {{ window }}u); }

// The first position and the last.
fn seen_by(row: u32) -> vec2<u32> {
    let index = index_of(row);
    #if stride
    let ended = (index + 1u) / {{ stride }}u;
    return vec2(0u, recent_count(index) + {{ "min(ended, " ~ most_chosen ~ "u)" if most_chosen else "ended" }} - 1u);
    #else
    return vec2(0u, recent_count(index) - 1u);
    #endif
}
#else
fn seen_by(row: u32) -> vec2<u32> {
    #if sees_whole
    let segment = segment_of(row);
    return vec2(0u, index_of(segment.first_row) + segment.rows - 1u);
    #elif reach is not none
    let segment = segment_of(row);
    let index = index_of(row);
    return vec2(index - min(index, {{ reach }}u), min(index + {{ reach }}u, index_of(segment.first_row) + segment.rows - 1u));
    #elif block_stride
    let end = index_of(row) + 1u;
    return vec2(0u, min(end / {{ block_stride }}u, {{ most_blocks }}u) * {{ block_stride }}u + end % {{ block_stride }}u - 1u);
    #elif window
    let end = index_of(row) + 1u;
    return vec2(end - min(end, {{ window }}u), row_word(row, 7u));
    #else
    return {{ "vec2(min(index_of(row), 1u), index_of(row))" if past_first else "vec2(0u, row_word(row, 10u))" }};
    #endif
}
#endif

// What a head's sink adds to the sum of shares, where a score of `unit` has a share of 1.
#if sinks
fn sink_share(head: u32, unit: f32) -> f32 { return exp2(min({{ sinks }}[head] * LOG2_E - unit, 120.0)); }
#else
fn sink_share(head: u32, unit: f32) -> f32 { return 0.0; }
#endif

// The positions that a kernel takes at a time.
const BLOCK = {{ block }}u;

#if most_spans
const MOST_SPANS = {{ most_spans }}u;

// The blocks of positions in each span, and the number of spans.
fn spans_of(seen: vec2<u32>) -> vec2<u32> {
    let blocks = seen.y / BLOCK + 1u - seen.x / BLOCK;
    // Beyond 32, spans of one block would cost more to merge than they save.
    let each = max(divide_up(blocks, MOST_SPANS), min(divide_up(blocks, 32u), 2u));
    return vec2(each, divide_up(blocks, each));
}

// A span's result for a head: its highest score, its sum of shares, and then its weighted values.
fn partial_at(row: u32, head: u32, span: u32) -> u32 {
    return ((row * {{ heads }}u + head) * MOST_SPANS + span) * {{ value_dim + 2 }}u;
}
#endif
