// What a kernel does with each value that its `source` function gives: the fused steps, then the writes.

// `cell` is the value's place in the workgroup, where neighbouring columns are neighbours too.
struct At { row: u32, column: u32, cell: u32 }

fn moved(at: At, column: u32) -> At { return At(at.row, column, at.cell + column - at.column); }

// For the next product's operand: each cell's value times its gain, and the value's square.
var<workgroup> prepared: array<vec2<f32>, THREADS>;

#for tail in tails
#set id = loop.index0
fn value_{{ id }}_0(at: At) -> f32 { return source(at); }

#for step in tail.steps
#set before = "value_" ~ id ~ "_" ~ loop.index0
fn value_{{ id }}_{{ loop.index }}(at: At) -> f32 {
    let value = {{ before }}(at);
    #if step.kind == "bias"
    return value + {{ step.other }}[at.column];
    #elif step.kind == "add"
    return value + {{ step.other }}[at.row * {{ tail.width }}u + at.column];
    #elif step.kind == "gate"
    return value * {{ step.activation }}({{ step.other }}[at.row * {{ tail.width }}u + at.column]);
    #elif step.kind == "rope"
    let channel = at.column % {{ step.head_dim }}u;
    if channel >= {{ 2 * step.pairs }}u { return value; }
    let apart = {{ step.apart }}u;
    let is_second = channel / apart % 2u == 1u;
    let pair = channel / (2u * apart) * apart + channel % apart;
    let turn = turn_of(at.row, {{ step.first_turn }}u + pair);
    let partner = {{ before }}(moved(at, select(at.column + apart, at.column - apart, is_second)));
    return fma(value, turn.x, partner * select(-turn.y, turn.y, is_second));
    #endif
}
#endfor

#if tail.operand
#set operand = tail.operand
// Writes the 16 prepared values from `at` as one run of the layout that `matvec.wgsl` reads.
fn write_run_{{ id }}(at: At) {
    let run = at.column / 16u % 16u;
    let span = 4u * (at.row * {{ operand.spans }}u + at.column / 256u) * {{ operand.span_words }}u;
    var squares = 0.0;
    var peak = 0.0;
    #call repeat("i", 16)
    squares += prepared[at.cell + i].y;
    peak = max(peak, abs(prepared[at.cell + i].x));
    #endcall
    {{ operand.name }}[span + {{ 4 * operand.span_words - 16 }}u + run] = bitcast<u32>(squares);
    #if operand.int8
    let gain = 127.0 / max(peak, 1e-30);
    var sum = 0;
    #call repeat("word", 4)
    let i = at.cell + 4u * word;
    let codes = vec4<i32>(round(gain * vec4(prepared[i].x, prepared[i + 1u].x, prepared[i + 2u].x, prepared[i + 3u].x)));
    sum += codes.x + codes.y + codes.z + codes.w;
    {{ operand.name }}[span + 4u * run + word] = pack4xI8(codes);
    #endcall
    let scale = peak / 127.0;
    {{ operand.name }}[span + 64u + 2u * run] = bitcast<u32>(scale);
    {{ operand.name }}[span + 65u + 2u * run] = bitcast<u32>(scale * f32(sum));
    #else
    #call repeat("i", 16)
    {{ operand.name }}[span + 16u * run + i] = bitcast<u32>(prepared[at.cell + i].x);
    #endcall
    #endif
}
#endif

// Any value at all, for a place beyond the last row or column. An even column stands in for an even
// one, so that rope finds its partner's cell inside the workgroup.
fn value_{{ id }}(at: At) -> f32 {
    let column = select(at.column % {{ [2, tail.width] | min }}u, at.column, at.column < {{ tail.width }}u);
    return value_{{ id }}_{{ tail.steps | length }}(At(min(at.row, row_count() - 1u), column, at.cell));
}

fn write_{{ id }}(at: At, value: f32) {
    if at.row >= row_count() || at.column >= {{ tail.width }}u { return; }
    #if tail.store
    {{ tail.store }}[at.row * {{ tail.width }}u + at.column] = value;
    #endif
    #for log in tail.appends
    {
        let slot = slot_of(at.row);
        let entry = (slot / PAGE_ROWS * {{ log.heads }}u + at.column / {{ log.dim }}u) * PAGE_ROWS + slot % PAGE_ROWS;
        let place = entry * {{ log.dim }}u + at.column % {{ log.dim }}u;
        #if log.half
        if at.column % 2u == 0u {
            let pair = vec2(value, value_{{ id }}(moved(at, at.column + 1u)));
            {{ log.name }}[place / 2u] = pack2x16float(clamp(pair, vec2(-LARGEST_F16), vec2(LARGEST_F16)));
        }
        #else
        {{ log.name }}[place] = bitcast<u32>(value);
        #endif
    }
    #endfor
}

// Every thread calls this together. Those that hold no value say so.
fn finish_{{ id }}(at: At, has_value: bool) {
    let inside = has_value && at.column < {{ tail.width }}u;
    var value = 0.0;
    if inside {
        value = value_{{ id }}(at);
        write_{{ id }}(at, value);
    }
    #if tail.operand
    #if tail.operand.gain
    prepared[at.cell] = value * vec2({{ tail.operand.gain }}[min(at.column, {{ tail.width - 1 }}u)], value);
    #else
    prepared[at.cell] = vec2(value, 0.0);
    #endif
    workgroupBarrier();
    if inside && at.column % 16u == 0u { write_run_{{ id }}(at); }
    #endif
}
#endfor
