// Where a kernel's values go: to memory, to KV caches, and into the operands of the next matmuls.

// For each operand: each cell's value times its gain, and the value's square.
var<workgroup> prepared: array<vec2<f32>, {{ ([1] + epilogues | map(attribute="operands") | map("length") | list) | max }}u * THREADS>;

#for epilogue in epilogues
#set id = loop.index0
#for operand in epilogue.operands
// Writes the 16 prepared values from `at` as one run of the layout that `matvec.wgsl` reads.
fn write_run_{{ id }}_{{ loop.index0 }}(at: At) {
    let first = {{ loop.index0 }}u * THREADS + at.cell;
    let line = at.row * {{ epilogue.width // operand.columns }}u + at.column / {{ operand.columns }}u;
    let column = at.column % {{ operand.columns }}u;
    let run = column / 16u % 16u;
    let span = 4u * (line * {{ operand.spans }}u + column / 256u) * {{ operand.span_words }}u;
    var squares = 0.0;
    var peak = 0.0;
    #call repeat("i", 16)
    squares = exact(squares + prepared[first + i].y);
    peak = max(peak, abs(prepared[first + i].x));
    #endcall
    {{ operand.name }}[span + {{ 4 * operand.span_words - 16 }}u + run] = bitcast<u32>(squares);
    #if operand.int8
    let four_at = span + run / 4u * 24u;
    let gain = 127.0 / max(peak, 1e-30);
    var sum = 0;
    #call repeat("word", 4)
    let i = first + 4u * word;
    // Adding 3 × 2^22 rounds to an integer, and leaves it in the low bits.
    let four = vec4(prepared[i].x, prepared[i + 1u].x, prepared[i + 2u].x, prepared[i + 3u].x);
    let codes = pack4xU8(bitcast<vec4<u32>>(fma(four, vec4(gain), vec4(12582912.0))));
    sum += dot4I8Packed(codes, 0x01010101u);
    {{ operand.name }}[four_at + run % 4u * 4u + word] = codes;
    #endcall
    let scale = peak / 127.0;
    let line_at = four_at + 16u + run % 4u * 2u;
    {{ operand.name }}[line_at] = bitcast<u32>(scale);
    {{ operand.name }}[line_at + 1u] = bitcast<u32>(scale * f32(sum));
    #elif operand.has_sums
    let four_at = span + run / 4u * 68u;
    var sum = 0.0;
    #call repeat("i", 16)
    {{ operand.name }}[four_at + run % 4u * 16u + i] = bitcast<u32>(prepared[first + i].x);
    sum = exact(sum + prepared[first + i].x);
    #endcall
    {{ operand.name }}[four_at + 64u + run % 4u] = bitcast<u32>(sum);
    #else
    #call repeat("i", 16)
    {{ operand.name }}[span + 16u * run + i] = bitcast<u32>(prepared[first + i].x);
    #endcall
    #endif
}
#endfor

// Any value at all, for a place beyond the last row or column. An even column stands in for an even
// one, so that rope finds its partner's cell inside the workgroup.
fn value_{{ id }}(at: At) -> f32 {
    let column = select(at.column % {{ [2, epilogue.width] | min }}u, at.column, at.column < {{ epilogue.width }}u);
    return {{ epilogue.value }}(At(min(at.row, row_count() - 1u), column, at.cell));
}

fn append_{{ id }}(at: At, value: f32) {
    #for cache in epilogue.appends
    if (index_of(at.row) + 1u) % {{ cache.stride }}u == 0u {
        let slot = slot_of(at.row, {{ cache.list }}u);
        let page = slot / PAGE_ROWS * {{ cache.heads }}u + at.column / {{ cache.dim }}u;
        let entry = page * {{ cache.page_entries }}u + slot % PAGE_ROWS / {{ cache.stride }}u;
        let place = entry * {{ cache.dim }}u + at.column % {{ cache.dim }}u;
        #if cache.kv == "q8"
        if at.column % 4u == 0u {
            let first = at.column - at.column % {{ cache.dim }}u;
            var peak = 1e-30;
            for (var i = 0u; i < rolled({{ cache.dim }}u); i++) { peak = max(peak, abs(value_{{ id }}(moved(at, first + i)))); }
            peak = min(peak, LARGEST_F16);
            var four = vec4(value);
            #for i in range(1, 4)
            four[{{ i }}] = value_{{ id }}(moved(at, at.column + {{ i }}u));
            #endfor
            {{ store_cache(cache.name, "place / 4u + entry", "pack4xI8(vec4<i32>(round(clamp(four, vec4(-peak), vec4(peak)) * (127.0 / peak))))") }}
            if at.column == first { {{ store_cache(cache.name, "(place + " ~ cache.dim ~ "u) / 4u + entry", "bitcast<u32>(peak)") }} }
        }
        #elif cache.kv == "f16"
        if at.column % 2u == 0u {
            let pair = vec2(value, value_{{ id }}(moved(at, at.column + 1u)));
            {{ store_cache(cache.name, "place / 2u", "pack2x16float(clamp(pair, vec2(-LARGEST_F16), vec2(LARGEST_F16)))") }}
        }
        #else
        {{ store_cache(cache.name, "place", "bitcast<u32>(value)") }}
        #endif
    }
    #endfor
}

#if epilogue.in_fours
// The values of four columns from a multiple of four on.
fn four_{{ id }}(at: At) -> vec4<f32> {
    let row = min(at.row, row_count() - 1u);
    let first = 4u * min(at.column / 4u, {{ epilogue.width // 4 - 1 }}u);
    return vec4({% for i in range(4) %}{{ epilogue.value }}(At(row, first + {{ i }}u, at.cell + {{ i }}u)), {% endfor %});
}

fn write_four_{{ id }}(at: At, four: vec4<f32>) {
    if at.row >= row_count() || at.column >= {{ epilogue.width }}u { return; }
    #if epilogue.store
    {{ epilogue.store }}[at.row * {{ epilogue.width // 4 }}u + at.column / 4u] = four;
    #endif
    #for i in range(4 if epilogue.appends else 0)
    append_{{ id }}(At(at.row, at.column / 4u * 4u + {{ i }}u, at.cell + {{ i }}u), four[{{ i }}]);
    #endfor
}
#else
fn write_{{ id }}(at: At, value: f32) {
    if at.row >= row_count() || at.column >= {{ epilogue.width }}u { return; }
    #if epilogue.store
    {{ epilogue.store }}[at.row * {{ epilogue.width }}u + at.column] = value;
    #endif
    append_{{ id }}(at, value);
}

// Every thread calls this together. Those that hold no value say so.
fn finish_{{ id }}(at: At, has_value: bool) {
    let inside = has_value && at.row < row_count() && at.column < {{ epilogue.width }}u;
    var value = 0.0;
    if inside {
        value = value_{{ id }}(at);
        write_{{ id }}(at, value);
    }
    #for operand in epilogue.operands
    #if operand.gain
    prepared[{{ loop.index0 }}u * THREADS + at.cell] = value * vec2({{ operand.gain }}[at.column % {{ operand.columns }}u], value);
    #else
    prepared[{{ loop.index0 }}u * THREADS + at.cell] = vec2(value, 0.0);
    #endif
    #endfor
    #if epilogue.operands
    workgroupBarrier();
    if inside && at.cell % 16u == 0u {
        #for operand in epilogue.operands
        write_run_{{ id }}_{{ loop.index0 }}(at);
        #endfor
    }
    #endif
}
#endif
#endfor
