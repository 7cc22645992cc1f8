// What the kernels of the delta rule and of the scan share. A workgroup takes 32 columns of one head's matrix through one
// sequence's rows. Eight threads share a column, and hold it in registers.

const KEY_DIM = {{ key_dim }}u;
const VALUE_DIM = {{ value_dim }}u;
const KEY_HEADS = {{ key_heads }}u;
const VALUE_HEADS = {{ value_heads }}u;
const COLUMNS = 32u;
const SLICES = 8u;
// A thread has a slice of `EACH` columns, which are `LANES` apart.
const LANES = THREADS / SLICES;
const EACH = COLUMNS / LANES;
const BLOCKS = (VALUE_DIM + COLUMNS - 1u) / COLUMNS;
// The fours of a column that a thread holds.
const OWN = {{ own }}u;
const FOURS = SLICES * OWN;

var<private> held: array<vec4<f32>, EACH * OWN>;

fn key_head_of(head: u32) -> u32 { return head / {{ neighbours }}u % KEY_HEADS; }

// Four channels of a query or a key, with zeros past its end.
fn four_of(row: u32, head: u32, nth: u32) -> vec4<f32> {
    let channels = 4u * nth + vec4(0u, 1u, 2u, 3u);
    let at = {{ first_key }}u + head * KEY_DIM + min(channels, vec4(KEY_DIM - 1u));
    let four = vec4({{ qkv }}(at_of(row, at.x)), {{ qkv }}(at_of(row, at.y)), {{ qkv }}(at_of(row, at.z)), {{ qkv }}(at_of(row, at.w)));
    return select(vec4(0.0), four, channels < vec4(KEY_DIM));
}

fn value_of(row: u32, head: u32, column: u32) -> f32 {
    return {{ qkv }}(at_of(row, {{ first_value }}u + head * VALUE_DIM + min(column, VALUE_DIM - 1u)));
}

fn alpha_of(row: u32, head: u32) -> f32 { return {{ alpha }}(at_of(row, head)); }
#if beta
fn beta_of(row: u32, head: u32) -> f32 { return {{ beta }}(at_of(row, head)); }
#endif
fn time_of(alpha: f32, head: u32) -> f32 { return softplus(alpha + {{ decay_bias }}[head]); }
fn decay_of(alpha: f32, head: u32) -> f32 { return exp({{ decay_rate }}[head] * time_of(alpha, head)); }

fn put_result(row: u32, head: u32, column: u32, value: f32) {
    if column < VALUE_DIM { {{ result }}[(row * VALUE_HEADS + head) * VALUE_DIM + column] = value; }
}

// A slot of the recurrent state is head after head, and in each head key channel after key channel.
#for name, copy in [["load_columns", "held[nth][i] = " ~ state ~ "[place]"], ["store_columns", state ~ "[place] = held[nth][i]"]]
fn {{ name }}(slot: u32, head: u32, first_column: u32, first_four: u32) {
    #call repeat("nth", 256 // threads * own)
    let column = first_column + nth / OWN * LANES;
    #call repeat("i", 4)
    let channel = 4u * (first_four + nth % OWN) + i;
    let place = ((slot * VALUE_HEADS + head) * KEY_DIM + channel) * VALUE_DIM + column;
    if (VALUE_DIM % COLUMNS == 0u || column < VALUE_DIM) && (KEY_DIM == 4u * FOURS || channel < KEY_DIM) { {{ copy }}; }
    #endcall
    #endcall
}
#endfor
