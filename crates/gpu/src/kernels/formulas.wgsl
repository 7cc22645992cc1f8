// A function for each value that a kernel reads. It loads the value, or computes it from others.

// `cell` is the value's place in the workgroup, where neighbouring columns are neighbours too.
struct At { row: u32, column: u32, cell: u32 }

fn at_of(row: u32, column: u32) -> At { return At(row, column, 0u); }

fn moved(at: At, column: u32) -> At { return At(at.row, column, at.cell + column - at.column); }

// In a narrow step a value has the same bits whether it is computed where it is used or loaded, so taps,
// which decide that, change no result.
#for f in formulas
fn {{ f.name }}(at: At) -> f32 { return {{ "exact" if is_narrow and f.kind != "load" else "" }}({{ f.name }}_at(at)); }

fn {{ f.name }}_at(at: At) -> f32 {
    #if f.kind == "load" and f.in_fours
    // A compiler loads the four once for all its columns.
    let four = {{ f.buffer }}[at.row * {{ f.width // 4 }}u + at.column / 4u];
    return four[at.column % 4u];
    #elif f.kind == "load"
    return {{ f.buffer }}[at.row * {{ f.width }}u + at.column];
    #elif f.kind == "origin"
    return {{ f.function }}(at);
    #elif f.kind == "lookup"
    return {{ f.buffer }}[{{ f.key }}(at.row) % {{ f.rows }}u * {{ f.width }}u + at.column];
    #elif f.kind == "output_rows"
    return {{ f.of[0] }}(at_of(output_row(at.row), at.column));
    #elif f.kind == "bias"
    return {{ f.of[0] }}(at) + {{ f.buffer }}[at.column];
    #elif f.kind == "add"
    return {{ f.of[0] }}(at) + {{ f.of[1] }}(at);
    #elif f.kind == "gate"
    return {{ f.function }}({{ f.of[0] }}(at)) * {{ f.of[1] }}(at);
    #elif f.kind == "clamped_swiglu"
    let gate = min({{ f.of[0] }}(at), {{ f.limit }});
    return gate * sigmoid({{ f.alpha }} * gate) * (clamp({{ f.of[1] }}(at), -{{ f.limit }}, {{ f.limit }}) + 1.0);
    #elif f.kind == "activate"
    return {{ f.function }}({{ f.of[0] }}(at));
    #elif f.kind == "scale"
    return {{ f.of[0] }}(at) * {{ f.buffer }}[0];
    #elif f.kind == "soft_cap"
    return {{ f.cap }} * fine_tanh({{ f.of[0] }}(at) / {{ f.cap }});
    #elif f.kind == "clamp"
    return clamp({{ f.of[0] }}(at), {{ f.low }}, {{ f.high }});
    #elif f.kind == "rotate"
    let line = at.column % {{ f.run }}u;
    var sum = 0.0;
    for (var i = 0u; i < bound({{ f.run }}u); i++) {
        let column = at.column - line + i;
        let x = {{ f.of[0] }}(at_of(at.row, column)){{ " * " ~ f.signs ~ "[column % " ~ f.sign_count ~ "u]" if f.signs else "" }};
        sum += select(x, -x, countOneBits(line & i) % 2u == 1u);
    }
    return sum * {{ f.gain }};
    #elif f.kind == "signed_root"
    let x = {{ f.of[0] }}(at);
    return sign(x) * sqrt(max(abs(x), {{ f.floor }}));
    #elif f.kind == "transpose"
    let cell = at.column / {{ f.size }}u;
    let first = cell % {{ f.lines }}u * {{ f.width // f.lines }}u + cell / {{ f.lines }}u * {{ f.size }}u;
    return {{ f.of[0] }}(at_of(at.row, first + at.column % {{ f.size }}u));
    #elif f.kind == "gated_mean"
    var sum = 0.0;
    for (var i = 0u; i < bound({{ f.runs }}u); i++) {
        let own = at_of(at.row, i * {{ f.width }}u + at.column);
        sum = fma(sigmoid({{ f.of[0] }}(own)), {{ f.of[1] }}(own), sum);
    }
    return sum / {{ f.runs }}.0;
    #elif f.kind == "spread"
    let share = {{ f.of[1] }}(at_of(at.row, at.column / {{ f.each }}u));
    return fma(share, {{ f.of[0] }}(at_of(at.row, at.column % {{ f.each }}u)), {{ f.of[2] ~ "(at)" if f.of | length > 2 else "0.0" }});
    #elif f.kind == "slice" and f.taken % 4 + f.run % 4 + f.first % 4 == 0
    let four = at.column / 4u;
    return {{ f.of[0] }}(at_of(at.row, 4u * (four / {{ f.taken // 4 }}u * {{ f.run // 4 }}u + {{ f.first // 4 }}u + four % {{ f.taken // 4 }}u) + at.column % 4u));
    #elif f.kind == "slice"
    return {{ f.of[0] }}(at_of(at.row, at.column / {{ f.taken }}u * {{ f.run }}u + {{ f.first }}u + at.column % {{ f.taken }}u));
    #elif f.kind == "concat" and f.runs > 1
    // Both sides are loaded, since a branch would make each load wait for the last. Fours stay together if they can.
    #set second_width = f.width // f.runs - f.first_width
    #set together = 1 if f.first_width % 4 + second_width % 4 else 4
    let first = {{ f.first_width // together }}u;
    let second = {{ second_width // together }}u;
    let run = at.column / {{ together }}u / (first + second);
    let nth = at.column / {{ together }}u % (first + second);
    let places = vec2(run * first + min(nth, first - 1u), run * second + max(nth, first) - first);
    let columns = {{ together }}u * places + at.column % {{ together }}u;
    return select({{ f.of[1] }}(at_of(at.row, columns.y)), {{ f.of[0] }}(at_of(at.row, columns.x)), nth < first);
    #elif f.kind == "concat"
    if at.column < {{ f.first_width }}u { return {{ f.of[0] }}(at); }
    return {{ f.of[1] }}(at_of(at.row, at.column - {{ f.first_width }}u));
    #elif f.kind == "mix"
    var sum = 0.0;
    for (var i = 0u; i < bound({{ f.runs }}u); i++) {
        sum = fma({{ f.of[1] }}(at_of(at.row, {{ f.first_share }}u + i)), {{ f.of[0] }}(at_of(at.row, i * {{ f.width }}u + at.column)), sum);
    }
    return sum;
    #elif f.kind == "step_conv"
    let taps = min({{ f.taps }}u, at.row - min(at.row, segment_of(at.row).first_row) + 1u);
    var sum = 0.0;
    for (var i = 0u; i < taps; i++) {
        let change = {{ f.of[1] }}(at_of(at.row, i * {{ f.groups }}u + at.column / {{ f.width // f.groups }}u));
        sum = fma({{ f.buffer }}[i * {{ f.width }}u + at.column] + change, {{ f.of[0] }}(at_of(at.row - i, at.column)), sum);
    }
    return sum;
    #elif f.kind == "expert_scale"
    return {{ f.of[0] }}(at) * {{ f.buffer }}[number({{ f.of[1] }}(at_of(at.row, at.column / {{ f.outputs }}u)), {{ f.experts }}u)];
    #elif f.kind == "expert_bias"
    let expert = number({{ f.of[1] }}(at_of(at.row, at.column / {{ f.outputs }}u)), {{ f.experts }}u);
    return {{ f.of[0] }}(at) + {{ f.buffer }}[expert * {{ f.outputs }}u + at.column % {{ f.outputs }}u];
    #elif f.kind == "hyper_write"
    let each = {{ f.width // f.streams }}u;
    let first_share = {{ f.streams }}u + at.column / each;
    var sum = {{ f.of[2] }}(at_of(at.row, first_share)) * {{ f.of[1] }}(at_of(at.row, at.column % each));
    for (var i = 0u; i < bound({{ f.streams }}u); i++) {
        let share = {{ f.of[2] }}(at_of(at.row, first_share + (i + 1u) * {{ f.streams }}u));
        sum = fma(share, {{ f.of[0] }}(at_of(at.row, i * each + at.column % each)), sum);
    }
    return sum;
    #elif f.kind == "rope"
    let value = {{ f.of[0] }}(at);
    // A channel before the first wraps round to one past the last.
    let channel = at.column % {{ f.head_dim }}u - {{ f.first_channel }}u;
    if channel >= {{ 2 * f.pairs }}u { return value; }
    let apart = {{ f.apart }}u;
    let is_second = channel / apart % 2u == 1u;
    let pair = channel / (2u * apart) * apart + channel % apart;
    let turn = turn_of(at.row, {{ f.first_turn }}u + pair);
    let partner = {{ f.of[0] }}(moved(at, select(at.column + apart, at.column - apart, is_second)));
    return fma(value, turn.x, partner * select(-turn.y, turn.y, is_second));
    #endif
}
#endfor
