// Matmuls of a few rows, as in decode. A workgroup computes `OUTPUTS` outputs for each of `ROWS` rows.
//
// Invariant: an output's terms are added in one fixed order. So it has the same bits however the work is shared
// among threads, and whatever `ROWS` and `THREADS` are.
//
// A weight's row is cut up in three sizes:
// - A run is 16 values.
// - A link is `LINK` consecutive runs: four, or fewer in a thin matrix.
// - A chain is a partial sum. Chain `c` takes links `c`, `c + CHAINS`, `c + 2 * CHAINS` and so on.
//
// The order of the sum:
// 1. Each chain adds its runs, from first to last.
// 2. A thin matrix has many chains, which are now reduced to eight.
// 3. Each four neighbouring chains are added, from first to last. Such a sum is called a four.
// 4. If the number of fours is even, four `i` of the first half is added to four `i` of the second.
// 5. The remaining sums are added, from first to last.
//
// A thread works on `EACH` outputs. Of each it takes `JOINED` chains, which is one chain or a whole four. If
// `ROUNDS` is 2 it takes a second four as well, and does step 4 itself.
//
// The operand is the matmul's input. Each of its spans of 256 values holds:
// - Four groups of four runs. In int8, a group is the codes, then each run's scale and sum. In f32, it is the values,
//   and then each run's sum on a GPU without int8 dot products.
// - Each run's sum of squares, from which a fused RMS norm is applied to the result.
#include "weights.wgsl"
#include "lines.wgsl"

#set signed = weights | selectattr("has_signed_codes") | map(attribute="name") | list
#set quantized = weights | rejectattr("is_float") | map(attribute="name") | list
const ROWS = TILE_ROWS;
const SPANS = {{ spans }}u;
const SPAN_WORDS = {{ span_words }}u;
const OUTPUTS = {{ tile_outputs }}u;
const CHAINS = {{ chains }}u;
const EACH = {{ each }}u;
const JOINED = {{ joined }}u;
const LANES = OUTPUTS / EACH;
const ROUNDS = {{ rounds }}u;
const SPLITS = CHAINS / JOINED / ROUNDS;
const LINK = {{ link }}u;
const LINKS = 16u / LINK * SPANS;
// A thread may take its chains one after another, which needs fewer registers and less code.
#set passes = joined if in_passes else 1
#set taken = joined // passes
#set turns = (16 // link * spans + chains - 1) // chains
const TAKEN = {{ taken }}u;
const FOUR_WORDS = (SPAN_WORDS - 4u) / 4u;
// A line has each thread's sum for one of its rows and outputs. The padding spreads lines over the banks.
const LINE = LANES * (SPLITS + 1u);

var<workgroup> partial_sums: array<f32, ROWS * EACH * LINE>;
// Each thread's own sums from its first round, for a weight and its twin.
var<workgroup> first_sums: array<f32, 2u * ROWS * EACH * THREADS>;
var<workgroup> partial_squares: array<f32, 16u * ROWS>;
var<workgroup> results: array<vec2<f32>, ROWS * OUTPUTS>;

fn source(at: At) -> f32 { return results[at.cell].x; }
fn twin(at: At) -> f32 { return results[at.cell].y; }

fn floats(nth: u32) -> vec4<f32> { return bitcast<vec4<f32>>({{ operand }}[nth]); }

#if is_staged
// What each split needs of the operand in a turn, row after row. An odd length spreads splits over the banks.
#set staged_words = (6 if taken == 1 else 25) if int8 else 17
const STAGED_WORDS = {{ staged_words }}u;
const STAGED_ROW = SPLITS * STAGED_WORDS;
#set staged_each = (tile_rows * chains // joined // rounds * staged_words + threads - 1) // threads
var<workgroup> staged: array<vec4<u32>, ROWS * STAGED_ROW>;
#endif
#set words = "staged" if is_staged else operand

var<private> nth_round = 0u;

// A thread's split times `LANES`, plus its lane. Neighbouring threads must read neighbouring bytes. Those are other
// rows' in repacked weights. In a file they are the four links of a span, whose inputs the next threads then share.
fn share_of(thread: u32) -> u32 {
    return {{ "(thread / (4u * LANES) * 4u + thread % 4u) * LANES + thread / 4u % LANES" if along_rows else "thread" }};
}

// A split's first link in a turn of a pass of this round. It may be past the row's end.
fn link_of(split: u32, turn: u32, nth_pass: u32) -> u32 { return turn * CHAINS + (nth_round * SPLITS + split) * JOINED + nth_pass; }
fn span_of(link: u32) -> u32 { return min(link / (16u / LINK), SPANS - 1u); }
fn run_of(link: u32) -> u32 { return link % (16u / LINK) * LINK; }

// Where the four runs that hold a link start in the operand.
fn four_at(lines: Lines, row: u32, link: u32) -> u32 {
    return ((operand_row(lines, 0u) + row) * SPANS + span_of(link)) * SPAN_WORDS + run_of(link) / 4u * FOUR_WORDS;
}

// `first` is the first word of four runs, and `nth` says which of them.
#if int8
struct Inputs { codes: vec4<u32>, scale: f32, sum: f32 }

fn inputs_of(first: u32, nth: u32) -> Inputs {
    let lines = bitcast<vec4<f32>>({{ words }}[first + 4u + nth / 2u]);
    let line = select(lines.xy, lines.zw, nth % 2u == 1u);
    return Inputs({{ words }}[first + nth], line.x, line.y);
}

fn add_codes(sum: f32, w: Run, x: Inputs) -> f32 {
    let whole = dot4I8Packed(w.codes.x, x.codes.x) + dot4I8Packed(w.codes.y, x.codes.y)
        + dot4I8Packed(w.codes.z, x.codes.z) + dot4I8Packed(w.codes.w, x.codes.w);
    return fma(w.scale * x.scale, f32(whole), fma(-w.offset, x.sum, sum));
}
#else
struct Inputs { values: mat4x4<f32>, sum: f32 }

fn inputs_of(first: u32, nth: u32) -> Inputs {
    let values = mat4x4({% for i in range(4) %}bitcast<vec4<f32>>({{ words }}[first + 4u * nth + {{ i }}u]), {% endfor %});
    return Inputs(values, {{ "bitcast<f32>(" ~ words ~ "[first + 16u][nth])" if quantized else "0.0" }});
}

// One chain of fused operations, which a fast-math compiler has no reason to reorder.
fn add_values(before: f32, w: mat4x4<f32>, x: Inputs) -> f32 {
    var sum = before;
    #for i in range(16)
    sum = fma(w[{{ i // 4 }}][{{ i % 4 }}], x.values[{{ i // 4 }}][{{ i % 4 }}], sum);
    #endfor
    return sum;
}

// A byte, taken as an f16, is itself times this. Widening that is cheaper than converting an integer, and as exact.
const LEAST_F16 = 0x1p-24f;

fn tiny_four(codes: u32, is_signed: bool) -> vec4<f32> {
    let bytes = select(codes, codes ^ 0x80808080u, is_signed);
    let four = vec4(unpack2x16float(bytes & 0x00ff00ffu), unpack2x16float((bytes >> 8u) & 0x00ff00ffu)).xzyw;
    return select(four, four - 128.0 * LEAST_F16, is_signed);
}

// The scale and the offset are applied once to the run, and not to each of its weights.
fn add_codes(sum: f32, w: Run, x: Inputs, is_signed: bool) -> f32 {
    let codes = mat4x4({% for i in range(4) %}tiny_four(w.codes[{{ i }}], is_signed), {% endfor %});
    return fma(w.scale * (1.0 / LEAST_F16), add_values(0.0, codes, x), fma(-w.offset, x.sum, sum));
}
#endif

// A sixteenth of a row's sum of squares.
fn squares_of(lines: Lines, thread: u32) -> f32 {
    let first = operand_row(lines, min(thread / 16u, ROWS - 1u)) * SPANS;
    var sums = vec4(0.0);
    #call repeat("turn", (spans + 3) // 4)
    let span = 4u * turn + thread % 16u / 4u;
    let squares = floats((first + min(span, SPANS - 1u) + 1u) * SPAN_WORDS - 4u + thread % 4u);
    sums = exact4(sums + select(vec4(0.0), squares, span < SPANS));
    #endcall
    return exact(sums.x + sums.y) + exact(sums.z + sums.w);
}

// Adds `count` terms in turn. `term` has a question mark for their number.
#macro in_turn(term, count)
{{ "exact(" * (count - 1) }}{% for nth in range(count) %}{{ " + " if nth else "" }}{{ term | replace("?", nth ~ "u") }}{{ ")" if nth else "" }}{% endfor %}
#endmacro

#macro fetch_run(w, output, nth)
fetch_{{ w }}(place_{{ w }}(weight_rows[{{ output }}], span_of(link)), run_of(link) + {{ nth }})
#endmacro

// Calls the body with the number of each run of a thread's links. Unless those are `looped_runs` at a time, they
// have all been fetched.
#macro each_run()
#set body = caller()
#if looped_runs
for (var nth_loop = 0u; nth_loop < rolled({{ link // looped_runs }}u); nth_loop++) {
    #call repeat("own_run", looped_runs)
    // The remainder tells a compiler the range.
    let nth = nth_loop % {{ link // looped_runs }}u * {{ looped_runs }}u + own_run;
    {{ body }}
    #endcall
}
#else
#call repeat("nth", taken * link)
{{ body }}
#endcall
#endif
#endmacro

#macro take_turn(part)
let link = link_of(share_of(thread) / LANES, turn, nth_pass);
#for w in part.weights if not looped_runs
var {{ w }}_fetched: array<Fetched_{{ w }}, TAKEN * LINK * EACH>;
#call repeat("nth", taken * link * each)
{{ w }}_fetched[nth] = {{ fetch_run(w, "nth % EACH", "nth / EACH") }};
#endcall
#endfor
#if is_staged
var loaded: array<vec4<u32>, {{ staged_each }}>;
#call repeat("nth", staged_each)
let cell = min(nth * THREADS + thread, ROWS * STAGED_ROW - 1u);
loaded[nth] = {{ operand }}[four_at(lines, cell / STAGED_ROW, link_of(cell / STAGED_WORDS % SPLITS, turn, nth_pass)) + cell % STAGED_WORDS];
#endcall
// A compiler would put off each load until it is used, and so wait for them one by one. To stop that,
// what is staged seems to depend on them all.
var bits = {{ "bitcast<u32>(squares)" if eps else "0u" }};
#for w in part.weights
#call repeat("nth", taken * link * each)
bits |= any_bits_{{ w }}({{ w }}_fetched[nth]);
#endcall
#endfor
loaded[0].x |= bits & hidden_zero();
#if turns * passes * rounds > 1
workgroupBarrier();
#endif
#call repeat("nth", staged_each)
staged[min(nth * THREADS + thread, ROWS * STAGED_ROW - 1u)] = loaded[nth];
#endcall
workgroupBarrier();
#endif

if has_split && (LINKS % CHAINS == 0u || link < LINKS) {
    #call each_run()
    #for w in part.weights
    var {{ w }}_runs: array<{{ "Run" if w in quantized else "mat4x4<f32>" }}, EACH>;
    #call repeat("output", each)
    {{ w }}_runs[output] = decode_{{ w }}({{ fetch_run(w, "output", "nth") if looped_runs else w ~ "_fetched[nth * EACH + output]" }}, run_of(link) + nth);
    #endcall
    #endfor
    #call repeat("row", tile_rows)
    let first = {{ "share_of(thread) / LANES * STAGED_WORDS + row * STAGED_ROW" if is_staged else "four_at(lines, row, link)" }};
    let inputs = inputs_of(first + {{ "nth / 4u * FOUR_WORDS" if taken > 1 else "0u" }}, (run_of(link) + nth) % 4u);
    #call repeat("output", each)
    let own = (row * EACH + output) * TAKEN + {{ "nth / LINK" if taken > 1 else "0u" }};
    #for w in part.weights
    {{ w }}_chains[own] = add_{{ "codes" if w in quantized else "values" }}({{ w }}_chains[own], {{ w }}_runs[output], inputs{{ ", " ~ (w in signed) | lower if w in quantized and not int8 else "" }});
    #endfor
    #endcall
    #endcall
    #endcall
}
#endmacro

#macro take_round(part)
for (var nth_pass = 0u; nth_pass < {{ "rolled" if passes > 1 else "" }}({{ passes }}u); nth_pass++) {
    #for w in part.weights
    // By row, output and chain.
    var {{ w }}_chains = array<f32, ROWS * EACH * TAKEN>();
    #endfor
    for (var turn = 0u; turn < {{ "rolled" if turns > 1 else "" }}({{ turns }}u); turn++) {
        {{ take_turn(part) }}
    }
    #for w in part.weights
    #call repeat("line", tile_rows * each)
    {{ w }}_sums[line] = {{ "exact(" ~ w ~ "_sums[line] + " if passes > 1 else "(" }}{{ in_turn(w ~ "_chains[line * TAKEN + ?]", taken) }});
    #endcall
    #endfor
}
#endmacro

// The sum of four neighbouring chains, for the row and the output that a thread finishes.
fn four_of(thread: u32, nth: u32) -> f32 {
    let first = thread / LANES * LINE + nth * (4u / JOINED) * LANES + thread % LANES;
    return {{ in_turn("partial_sums[first + ? * LANES]", 4 // joined) }};
}

#if misses
#include "misses.wgsl"
#endif

#for part in parts
#set id = loop.index0
fn part_{{ id }}(lines: Lines, tile: u32, thread: u32) {
    #if eps
    let squares = squares_of(lines, thread);
    #endif
    let row = thread / OUTPUTS;
    var totals = vec2(0.0);
    #if misses
    if bring_{{ id }}(lines, tile, thread) {
        #if eps
        if thread < 16u * ROWS { partial_squares[thread] = squares; }
        workgroupBarrier();
        #endif
        if row < ROWS { totals = results[thread]; }
    } else {
    #endif
    var weight_rows: array<u32, EACH>;
    #call repeat("output", each)
    weight_rows[output] = weight_row_{{ id }}(lines, OUTPUTS * tile + output * LANES + share_of(thread) % LANES);
    #endcall
    let has_split = THREADS == LANES * SPLITS || thread < LANES * SPLITS;
    #for w in part.weights
    var {{ w }}_sums: array<f32, ROWS * EACH>;
    #endfor
    #if rounds == 1
    {{ take_round(part) }}
    #else
    for (; nth_round < rolled(ROUNDS); nth_round++) {
        #for w in part.weights
        {{ w }}_sums = array<f32, ROWS * EACH>();
        #endfor
        {{ take_round(part) }}
        #for w in part.weights
        #set first_line = loop.index0 * tile_rows * each
        #call repeat("line", tile_rows * each)
        let own = ({{ first_line }}u + line) * THREADS + thread;
        if nth_round == 0u { first_sums[own] = {{ w }}_sums[line]; } else { {{ w }}_sums[line] = exact(first_sums[own] + {{ w }}_sums[line]); }
        #endcall
        #endfor
    }
    #endif

    #if eps
    if thread < 16u * ROWS { partial_squares[thread] = squares; }
    #endif
    #for w in part.weights
    #if not loop.first
    workgroupBarrier();
    #endif
    if has_split {
        #call repeat("line", tile_rows * each)
        partial_sums[line * LINE + share_of(thread)] = {{ w }}_sums[line];
        #endcall
    }
    workgroupBarrier();
    #set is_thin = link < 4
    #if is_thin
    if thread < 16u * ROWS {
        let first = thread / 16u * LINE + thread % 16u;
        partial_sums[first] = {{ in_turn("partial_sums[first + ? * 16u]", chains * tile_outputs // 16) }};
    }
    workgroupBarrier();
    #endif
    if row < ROWS {
        #set fours = 2 if is_thin else chains // 4
        #set terms = fours if fours % 2 else fours // 2
        for (var nth = 0u; nth < bound({{ terms }}u); nth++) {
            let term = {{ "exact(four_of(thread, nth) + four_of(thread, nth + " ~ terms ~ "u))" if terms < fours // rounds else "four_of(thread, nth)" }};
            totals[{{ loop.index0 }}] = exact(totals[{{ loop.index0 }}] + term);
        }
    }
    #endfor
    #if misses
    }
    #endif
    if row < ROWS {
        #if eps
        totals *= inverseSqrt(fma({{ in_turn("partial_squares[16u * row + ?]", 16) }}, 1.0 / {{ columns }}.0, {{ eps }}));
        #endif
        results[thread] = totals;
    }
    workgroupBarrier();
    finish_{{ id }}(at_{{ id }}(lines, row, OUTPUTS * tile + thread % OUTPUTS, thread), row < ROWS);
}
#endfor

{{ entry() }} {
    #include "parts.wgsl"
}
