// How `matvec.wgsl` takes the misses of a small step, which nothing has fetched. A workgroup either takes its sums
// from the host, or copies its own tile to the expert's slot and goes on as for a hit. It does that too if the host
// is late, so no wait is endless. `host/mailbox.rs` describes the cells, and `admit.wgsl` writes the orders.
#set m = misses

const PARTS = {{ m.parts }}u;
const LINE_CELLS = 4u * SPANS * SPAN_WORDS;

var<workgroup> late_threads: atomic<u32>;
var<workgroup> agreed_late: u32;

fn stamp() -> u32 { return {{ m.orders }}[{{ m.stamp_at }}] + {{ m.first_weight }}u; }
fn order_of(pick: u32) -> u32 { return {{ m.orders }}[{{ m.orders_at }}u + pick]; }
fn host_parts(pick: u32) -> u32 { return order_of(pick) & 0x7fu; }
fn line_of(pick: u32) -> u32 { return operand_row(Lines(pick, 1u, 0u), 0u); }
fn post(cell: u32, value: u32, own_stamp: u32) { {{ m.requests }}[cell] = vec2(value, value ^ own_stamp); }
// Only an atomic load is sure to pass a core's own cache.
fn answer(cell: u32) -> vec2<u32> { return vec2(atomicLoad(&{{ m.answers }}[2u * cell]), atomicLoad(&{{ m.answers }}[2u * cell + 1u])); }

// Each pick's first workgroup writes a part of the request.
fn ask_host(pick: u32, thread: u32) {
    if {{ m.orders }}[{{ m.asks_at }}] == 0u { return; }
    let own_stamp = stamp();
    if pick == 0u {
        let picks = row_count() * CHOSEN;
        let bank = {{ parts[0].index }}[0] - 1u;
        if thread == 0u { post({{ m.head_at }}u, (bank / EXPERTS) | ({{ m.weights }}u << 16u) | (picks << 20u), own_stamp); }
        for (var nth = thread; nth < picks; nth += THREADS) {
            post({{ m.picks_at }}u + nth, expert_of(nth) | (host_parts(nth) << 10u) | (line_of(nth) << 17u), own_stamp);
        }
    }
    if {{ "pick % CHOSEN == 0u" if runs == 1 else "host_parts(pick) > 0u" }} {
        let first = line_of(pick) * LINE_CELLS;
        for (var nth = first + thread; nth < first + LINE_CELLS; nth += THREADS) {
            post({{ m.lines_at }}u + nth, {{ operand }}[nth / 4u][nth % 4u], own_stamp);
        }
    }
}

// A request that left after the copies' reads would queue behind them, and the host would start late.
fn let_request_pass(thread: u32) {
    if {{ m.orders }}[{{ m.asks_at }}] == 0u { return; }
    for (var look = 0u; look < 4u && thread == 0u; look++) {
        let head = {{ m.requests }}[{{ m.head_at }}];
        if (head.x ^ head.y) == stamp() { break; }
    }
    workgroupBarrier();
}

#for part in parts
#set id = loop.index0
#set tiles = part.outputs // tile_outputs
// Whether the host's sums came in time. They are then in `results`.
fn await_{{ id }}(pick: u32, tile: u32, thread: u32) -> bool {
    if thread == 0u { atomicStore(&late_threads, 0u); }
    workgroupBarrier();
    if thread < OUTPUTS {
        let own_stamp = stamp();
        let output = pick * {{ part.outputs }}u + tile * OUTPUTS + thread;
        var sums = vec2(0u);
        var has_sums = false;
        for (var poll = 0u; poll < {{ m.polls }}u && !has_sums; poll++) {
            #for home in part.homes
            let cell_{{ loop.index0 }} = answer({{ home.first_answer }}u + output);
            sums[{{ loop.index0 }}] = cell_{{ loop.index0 }}.x;
            #endfor
            has_sums = true{% for _ in part.homes %} && (cell_{{ loop.index0 }}.x ^ cell_{{ loop.index0 }}.y) == own_stamp{% endfor %};
        }
        results[thread] = bitcast<vec2<f32>>(sums);
        if !has_sums { atomicStore(&late_threads, 1u); }
    }
    workgroupBarrier();
    if thread == 0u {
        agreed_late = atomicLoad(&late_threads);
        if agreed_late != 0u {
            // The step's other layers do without the host.
            {{ m.orders }}[{{ m.share_at }}] = 0u;
            post({{ m.late_at }}u, 0u, stamp());
        }
    }
    return workgroupUniformLoad(&agreed_late) == 0u;
}

// Whether the host has given this tile's sums. Otherwise its weights are now in their slot.
fn bring_{{ id }}(lines: Lines, tile: u32, thread: u32) -> bool {
    let pick = lines.first;
    #if loop.first
    if tile == 0u { ask_host(pick, thread); }
    #endif
    if order_of(pick) == 0u { return false; }
    let slot = {{ part.index }}[{{ index_head }}u + lines.expert];
    #if m.tenants and loop.first
    if tile == 0u && thread == 0u { {{ m.tenants }}[2u * slot] &= 0x7fffffffu; }
    #endif
    if tile * PARTS < host_parts(pick) * {{ tiles }}u {
        if await_{{ id }}(pick, tile, thread) { return true; }
    }
    let_request_pass(thread);
    let words = {{ part.homes[0].tile_words }}u;
    let source = (lines.expert * {{ tiles }}u + tile) * words;
    let destination = (slot * {{ tiles }}u + tile) * words;
    // Several loads are in flight together, since each takes microseconds.
    for (var first = thread; first < words; first += 3u * THREADS) {
        #for home in part.homes
        #set w = loop.index0
        #for i in range(3)
        var word_{{ w }}_{{ i }} = vec4(0u);
        if first + {{ i }}u * THREADS < words { word_{{ w }}_{{ i }} = {{ home.name }}[source + first + {{ i }}u * THREADS]; }
        #endfor
        #endfor
        #for slots in part.weights
        #set w = loop.index0
        #for i in range(3)
        if first + {{ i }}u * THREADS < words { {{ slots }}[destination + first + {{ i }}u * THREADS] = word_{{ w }}_{{ i }}; }
        #endfor
        #endfor
    }
    storageBarrier();
    workgroupBarrier();
    return false;
}
#endfor
