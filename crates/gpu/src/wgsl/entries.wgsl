// Loads what attention reads. A page is 64 positions, and `nth` counts fours of channels through it.

const KEY_FOURS = {{ key_dim // 4 }}u;
const VALUE_FOURS = {{ value_dim // 4 }}u;

fn query_at(row: u32, head: u32, channel: u32) -> f32 { return {{ scale }} * {{ q }}(at_of(row, head * {{ key_dim }}u + channel)); }

#if sinks
struct Page { row: u32, first: u32, last: u32 }

fn page_at(row: u32, log_head: u32, page: u32) -> Page { return Page(row, page * PAGE_ROWS, seen_by(row).y); }

fn key_four(page: Page, nth: u32) -> Four {
    let position = min(page.first + nth / KEY_FOURS, page.last);
    let index = index_of(page.row);
    let recent = recent_count(index);
    #if stride
    if position >= recent {
        #if chosen
        let entry = number({{ chosen }}(at_of(page.row, position - recent)), (index + 1u) / {{ stride }}u);
        #else
        let entry = position - recent;
        #endif
        return {{ compressed }}[latent_slot(page.row, 0u, {{ stride }}u, entry) * KEY_FOURS + nth % KEY_FOURS];
    }
    #endif
    return {{ keys }}[latent_slot(page.row, {{ list }}u, 1u, index + 1u - recent + position) * KEY_FOURS + nth % KEY_FOURS];
}

fn value_four(page: Page, nth: u32) -> Four { return key_four(page, nth); }
#else
// Its first entry.
alias Page = u32;

fn page_at(row: u32, log_head: u32, page: u32) -> Page { return (page_of(row, {{ list }}u, page) * {{ log_heads }}u + log_head) * PAGE_ROWS; }
fn key_four(page: Page, nth: u32) -> Four { return {{ keys }}[page * KEY_FOURS + nth]; }
fn value_four(page: Page, nth: u32) -> Four { return {{ values }}[page * VALUE_FOURS + nth]; }
#endif
