// Loads what attention reads. A page is 64 positions, and `nth` counts fours of channels through it, or
// eights where the `unit` is 8.

const KEY_FOURS = {{ key_dim // (unit or 4) }}u;
const VALUE_FOURS = {{ value_dim // (unit or 4) }}u;

fn query_at(row: u32, head: u32, channel: u32) -> f32 { return {{ scale }} * {{ q }}(at_of(row, head * {{ key_dim }}u + channel)); }

#if relative_bias
// What the score of the key at `position` gains, in base 2.
fn bias_at(row: u32, head: u32, position: u32) -> f32 {
    let column = clamp(i32(position) - i32(index_of(row)) + {{ bias_columns // 2 }}, 0, {{ bias_columns - 1 }});
    return LOG2_E * {{ relative_bias }}[head * {{ bias_columns }}u + u32(column)];
}
#endif

{{ four_loader("stored_key", keys, "KEY_FOURS") }}
#if compressed
{{ four_loader("compressed", compressed, "KEY_FOURS") }}
#elif values
{{ four_loader("stored_value", values, "VALUE_FOURS") }}
#endif

#if latent
// The slot of each entry of the page that was last asked for. Those of compressed entries are marked.
const COMPRESSED = 1u << 31u;
var<workgroup> slots: array<u32, PAGE_ROWS>;
var<private> mapped_page = 0xffffffffu;

fn slot_at(row: u32, position: u32) -> u32 {
    let index = index_of(row);
    let recent = recent_count(index);
    #if stride
    if position >= recent {
        #if chosen
        let entry = number({{ chosen }}(at_of(row, position - recent)), (index + 1u) / {{ stride }}u);
        #else
        let entry = position - recent;
        #endif
        return COMPRESSED | latent_slot(row, 0u, {{ stride }}u, entry);
    }
    #endif
    return latent_slot(row, {{ list }}u, 1u, index + 1u - recent + position);
}

// Every thread calls this together, with a barrier since it last loaded from a page.
fn page_at(row: u32, kv_head: u32, page: u32, thread: u32) -> u32 {
    if page != mapped_page {
        mapped_page = page;
        for (var entry = thread; entry < PAGE_ROWS; entry += THREADS) {
            slots[entry] = slot_at(row, min(page * PAGE_ROWS + entry, seen_by(row).y));
        }
        workgroupBarrier();
    }
    return 0u;
}

// Loading from both KV caches costs less than a branch, which would make each load wait for the last.
fn key_four(page: u32, nth: u32) -> Four {
    let slot = slots[nth / KEY_FOURS];
    let place = slot % COMPRESSED * KEY_FOURS + nth % KEY_FOURS;
    #if stride
    let is_compressed = slot >= COMPRESSED;
    return select(stored_key_four(select(place, 0u, is_compressed)), compressed_four(select(0u, place, is_compressed)), is_compressed);
    #else
    return stored_key_four(place);
    #endif
}

fn value_four(page: u32, nth: u32) -> Four { return key_four(page, nth); }
#elif block_stride
// Where each entry is, for two pages of positions: one page's values are fetched after the next one has been asked for.
var<workgroup> slots: array<u32, 2u * PAGE_ROWS>;
var<private> mapped_page = 0xffffffffu;

fn slot_at(row: u32, kv_head: u32, position: u32) -> u32 {
    let ended = (index_of(row) + 1u) / {{ block_stride }}u;
    let nth = position / {{ block_stride }}u;
    var block = ended;
    if nth < min(ended, {{ most_blocks }}u) { block = number({{ block_numbers }}(at_of(row, nth)), ended); }
    let entry = block * {{ block_stride }}u + position % {{ block_stride }}u;
    return (page_of(row, {{ list }}u, entry / PAGE_ROWS) * {{ kv_heads }}u + kv_head) * PAGE_ROWS + entry % PAGE_ROWS;
}

// Every thread calls this together. A page stands for the first of its slots.
fn page_at(row: u32, kv_head: u32, page: u32, thread: u32) -> u32 {
    let first = page % 2u * PAGE_ROWS;
    if page != mapped_page {
        mapped_page = page;
        for (var entry = thread; entry < PAGE_ROWS; entry += THREADS) {
            slots[first + entry] = slot_at(row, kv_head, min(page * PAGE_ROWS + entry, seen_by(row).y));
        }
        workgroupBarrier();
    }
    return first;
}

fn key_four(page: u32, nth: u32) -> Four { return stored_key_four(slots[page + nth / KEY_FOURS] * KEY_FOURS + nth % KEY_FOURS); }
fn value_four(page: u32, nth: u32) -> Four { return stored_value_four(slots[page + nth / VALUE_FOURS] * VALUE_FOURS + nth % VALUE_FOURS); }
#else
// A page stands for its first entry.
fn page_at(row: u32, kv_head: u32, page: u32, thread: u32) -> u32 { return (page_of(row, {{ list }}u, page) * {{ kv_heads }}u + kv_head) * PAGE_ROWS; }
fn key_four(page: u32, nth: u32) -> Four { return stored_key_four(page * KEY_FOURS + nth); }
#if keys_are_values
fn value_four(page: u32, nth: u32) -> Four { return key_four(page, nth / VALUE_FOURS * KEY_FOURS + nth % VALUE_FOURS); }
#else
fn value_four(page: u32, nth: u32) -> Four { return stored_value_four(page * VALUE_FOURS + nth); }
#endif
#endif
