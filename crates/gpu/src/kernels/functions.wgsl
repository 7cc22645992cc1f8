// Functions of one number. Arguments of `exp` are bounded, since fast-math compilers assume finite results.

const LOG2_E = 1.442695;

fn identity(x: f32) -> f32 { return x; }

fn sigmoid(x: f32) -> f32 { return 1.0 / (1.0 + exp(min(-x, 80.0))); }

fn silu(x: f32) -> f32 { return x / (1.0 + exp(min(-x, 80.0))); }

fn squared_relu(x: f32) -> f32 { return max(x, 0.0) * max(x, 0.0); }

// A GPU's own `tanh` may overflow, and is coarse near zero.
fn fine_tanh(x: f32) -> f32 {
    let near = clamp(x, -0.25, 0.25);
    let square = near * near;
    let series = near * (1.0 + square * (-1.0 / 3.0 + square * (2.0 / 15.0 - square * (17.0 / 315.0))));
    return select(2.0 * sigmoid(2.0 * x) - 1.0, series, x == near);
}

fn gelu_tanh(x: f32) -> f32 {
    let near = clamp(x, -20.0, 20.0);
    return x * sigmoid(1.5957691 * near * (1.0 + 0.044715 * near * near));
}

// Abramowitz and Stegun's 7.1.26, which is within 1.5e-7 of the error function.
fn gelu(x: f32) -> f32 {
    let z = min(abs(x), 20.0) * 0.70710678;
    let t = 1.0 / (1.0 + 0.3275911 * z);
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let beyond = 0.5 * series * exp(-z * z);
    return x * select(1.0 - beyond, beyond, x < 0.0);
}

// `log` is coarse near 1, so ln(1 + t) is taken as twice the inverse tanh of t / (2 + t).
fn softplus(x: f32) -> f32 {
    let t = exp(-abs(x));
    let z = t / (2.0 + t);
    var series = 1.0 / 15.0;
    #for odd in [13, 11, 9, 7, 5, 3, 1]
    series = fma(series, z * z, 1.0 / {{ odd }}.0);
    #endfor
    return max(x, 0.0) + 2.0 * z * series;
}

// An integer that orders as `x` does. The two zeros are equal, and a NaN is below everything.
fn ordered(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    let size = bits & 0x7fffffffu;
    return select(select(0x80000000u + size, 0x80000000u - size, bits != size), 0u, size > 0x7f800000u);
}

// A whole number that a value holds, kept below `end` so that it is safe as an index.
fn number(x: f32, end: u32) -> u32 { return min(u32(max(x, 0.0)), end - 1u); }
