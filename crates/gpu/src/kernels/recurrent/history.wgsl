// The convolution and the compressor. Each looks back at earlier rows, the last of which its recurrent state holds.
// A row of the recurrent state is a row of each input.

const DEPTH = {{ history.depth }}u;
const WIDTH = {{ epilogues[0].width }}u;
const INPUT_WIDTH = {{ history.input_width }}u;
const STATE_WIDTH = {{ history.inputs | length }}u * INPUT_WIDTH;

// The input from `back` rows before `row`, or zero before the sequence's start.
fn earlier(row: u32, back: u32, column: u32) -> f32 {
    let segment = segment_of(row);
    let own = row - segment.first_row;
    if back <= own {
        #if history.inputs | length == 2
        if column >= INPUT_WIDTH { return {{ history.inputs[1] }}(at_of(row - back, column - INPUT_WIDTH)); }
        #endif
        return {{ history.inputs[0] }}(at_of(row - back, column));
    }
    if back > index_of(row) { return 0.0; }
    return {{ history.state }}[(segment.old_slot * DEPTH + DEPTH + own - back) * STATE_WIDTH + column];
}

// A segment's last row writes the new recurrent state. Each layer of workgroups takes a share of it.
fn remember(at: At, layer: u32) {
    let segment = segment_of(at.row);
    if at.row + 1u != segment.first_row + segment.rows { return; }
    for (var nth = layer * WIDTH + at.column; nth < DEPTH * STATE_WIDTH; nth += {{ history.layers }}u * WIDTH) {
        {{ history.state }}[segment.new_slot * DEPTH * STATE_WIDTH + nth] = earlier(at.row, DEPTH - 1u - nth / STATE_WIDTH, nth % STATE_WIDTH);
    }
}

#if history.taps
fn source(at: At) -> f32 {
    var sum = {{ history.bias ~ "[at.column]" if history.bias else "0.0" }};
    #call repeat("tap", history.depth + 1)
    sum = fma({{ history.taps }}[at.column * (DEPTH + 1u) + tap], earlier(at.row, DEPTH - tap, at.column), sum);
    #endcall
    return {{ "silu(sum)" if history.silu else "sum" }};
}
#else
const STRIDE = {{ history.stride }}u;

fn source(at: At) -> f32 {
    let length = index_of(at.row) + 1u;
    if length % STRIDE != 0u { return 0.0; }
    // A running softmax: the highest score, the sum of shares and the weighted sum.
    var highest = -1e30;
    var sums = vec2(0.0);
    for (var back = 0u; back < min(length, DEPTH + 1u); back++) {
        let column = (DEPTH - back) / STRIDE * WIDTH + at.column;
        let score = earlier(at.row, back, INPUT_WIDTH + column);
        let raised = max(highest, score);
        sums = fma(sums, vec2(exp(highest - raised)), exp(score - raised) * vec2(1.0, earlier(at.row, back, column)));
        highest = raised;
    }
    return sums.y / sums.x;
}
#endif
