// The shares of a hyper-connection. A thread takes a row, and keeps its small matrix in registers.

const N = {{ streams }}u;
const EPS = {{ eps }};

fn logit(row: u32, nth: u32) -> f32 { return fma({{ scales }}[min(nth / N, 2u)], {{ logits }}(at_of(row, nth)), {{ base }}[nth]); }

// Divides each line of `carry` by its sum. The strides lead to the next line, and along a line.
#macro normalise(across, along)
#call repeat("line", streams)
var sum = EPS;
#call repeat("i", streams)
sum += carry[line * {{ across }} + i * {{ along }}];
#endcall
let scale = 1.0 / sum;
#call repeat("i", streams)
carry[line * {{ across }} + i * {{ along }}] *= scale;
#endcall
#endcall
#endmacro

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let row = id.x;
    if row >= row_count() { return; }
    let first = row * {{ width }}u;
    #if width > streams
    var carry: array<f32, N * N>;
    #call repeat("line", streams)
    var highest = -3e38;
    #call repeat("i", streams)
    carry[line * N + i] = logit(row, (line + 2u) * N + i);
    highest = max(highest, carry[line * N + i]);
    #endcall
    var total = 0.0;
    #call repeat("i", streams)
    carry[line * N + i] = exp(carry[line * N + i] - highest);
    total += carry[line * N + i];
    #endcall
    #call repeat("i", streams)
    carry[line * N + i] = carry[line * N + i] / total + EPS;
    #endcall
    #endcall
    {{ normalise("1u", "N") }}
    for (var turn = 1u; turn < rolled({{ iterations }}u); turn++) {
        {{ normalise("N", "1u") }}
        {{ normalise("1u", "N") }}
    }
    #call repeat("i", streams * streams)
    {{ result }}[first + 2u * N + i] = carry[i];
    #endcall
    #endif
    #call repeat("i", [width, 2 * streams] | min)
    let share = sigmoid(logit(row, i));
    {{ result }}[first + i] = select(2.0 * share, share + EPS, i < N);
    #endcall
}
