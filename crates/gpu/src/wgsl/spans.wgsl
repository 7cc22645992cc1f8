// Which entries a row sees, and how attention splits them. It depends on the row's own index alone.

// Below any score, in base 2.
const UNSEEN = -1e30;

fn first_seen(index: u32) -> u32 { return {{ "index + 1u - min(index + 1u, " ~ window ~ "u)" if window else "0u" }}; }

#if most_spans
const MOST_SPANS = {{ most_spans }}u;

// The pages in each span, and the number of spans.
fn spans_of(index: u32) -> vec2<u32> {
    let pages = index / PAGE_ROWS + 1u - first_seen(index) / PAGE_ROWS;
    let each = divide_up(pages, MOST_SPANS);
    return vec2(each, divide_up(pages, each));
}

// A span's result for a head: its highest score, its sum of shares, and then its weighted values.
fn partial_at(row: u32, head: u32, span: u32) -> u32 {
    return ((row * {{ heads }}u + head) * MOST_SPANS + span) * {{ value_dim + 2 }}u;
}
#endif
