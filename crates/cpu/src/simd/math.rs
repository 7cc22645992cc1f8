//! Functions built from the primitives, with a fixed order of operations.

use std::f32::consts::{FRAC_2_SQRT_PI, LOG2_E, SQRT_2};

use hf2q_graph::Activation;

use super::{LANES, Simd, load_part};

/// Within 2 ulp. It is exactly 0 below -88, so that a masked score of minus infinity has no weight.
#[inline(always)]
pub fn exp<S: Simd>(s: S, x: S::F32) -> S::F32 {
    // ln 2 in two parts, the first with few enough bits that multiples of it are exact.
    const LN_2: [f32; 2] = [0.693_359_4, -2.121_944_4e-4];
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    let x = s.min(s.splat(88.0), s.max(s.splat(-88.0), x));
    let power = s.round(s.mul(x, s.splat(LOG2_E)));
    let mut rest = x;
    for part in LN_2 {
        rest = s.mul_add(s.to_f32(power), s.splat(-part), rest);
    }
    let mut series = s.splat(1.0 / 5040.0);
    for coefficient in TAYLOR {
        series = s.mul_add(series, rest, s.splat(coefficient));
    }
    s.mul(series, s.as_f32(s.shift_left(s.int_add(power, s.int_splat(127)), 23)))
}

#[inline(always)]
pub fn activate<S: Simd>(s: S, activation: Activation, x: S::F32) -> S::F32 {
    // All but three are `numerator / (1 + exp(exponent))`.
    let minus_x = s.sub(s.splat(0.0), x);
    let (numerator, exponent) = match activation {
        Activation::Identity => return x,
        Activation::Gelu => return gelu(s, x),
        Activation::SquaredRelu => {
            let positive = s.max(s.splat(0.0), x);
            return s.mul(positive, positive);
        }
        Activation::Silu => (x, minus_x),
        Activation::Sigmoid => (s.splat(1.0), minus_x),
        Activation::Tanh => (s.splat(2.0), s.add(minus_x, minus_x)),
        Activation::GeluTanh => {
            const SLOPE: f32 = SQRT_2 * FRAC_2_SQRT_PI;
            (x, s.mul(minus_x, s.mul_add(s.mul(x, x), s.splat(0.044715 * SLOPE), s.splat(SLOPE))))
        }
    };
    let quotient = s.div(numerator, s.add(s.splat(1.0), exp(s, exponent)));
    if activation == Activation::Tanh { s.sub(quotient, s.splat(1.0)) } else { quotient }
}

/// By formula 7.1.26 of Abramowitz and Stegun, which has the error function within 1.5e-7.
#[inline(always)]
fn gelu<S: Simd>(s: S, x: S::F32) -> S::F32 {
    const SERIES: [f32; 5] = [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6];
    let size = s.max(s.sub(s.splat(0.0), x), x);
    let t = s.div(s.splat(1.0), s.mul_add(size, s.splat(0.327_591_1 / SQRT_2), s.splat(1.0)));
    let mut series = s.splat(0.0);
    for coefficient in SERIES {
        series = s.mul(s.add(series, s.splat(coefficient)), t);
    }
    let minus_half = s.mul(size, s.splat(-0.5));
    let tails = s.mul(series, exp(s, s.mul(minus_half, size)));
    s.mul_add(minus_half, tails, s.max(s.splat(0.0), x))
}

/// `ln(1 + exp(x))`, for the few numbers that are not worth a vector.
pub fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

#[inline(always)]
pub fn sum<S: Simd>(s: S, values: &[f32]) -> f32 {
    let mut sums = s.splat(0.0);
    for values in values.chunks(LANES) {
        sums = s.add(sums, load_part(s, values));
    }
    s.sum_lanes(sums)
}

#[inline(always)]
pub fn sum_of_squares<S: Simd>(s: S, values: &[f32]) -> f32 {
    let mut squares = s.splat(0.0);
    for values in values.chunks(LANES) {
        let x = load_part(s, values);
        squares = s.mul_add(x, x, squares);
    }
    s.sum_lanes(squares)
}

#[cfg(test)]
mod tests {
    use hf2q_quant::Isa;

    use super::*;
    use crate::simd::{IsaDispatch, Kernel};

    struct Exp<'a>(&'a mut [f32; LANES]);

    impl Kernel for Exp<'_> {
        #[inline(always)]
        fn run<S: Simd>(self, s: S) {
            *self.0 = s.store(exp(s, s.load(self.0)));
        }
    }

    #[test]
    fn exp_is_within_two_ulp_and_zero_when_masked() {
        for dispatch in Isa::ALL.map(|isa| IsaDispatch::best(Some(isa))) {
            let exp = |x| {
                let mut lanes = [x; LANES];
                dispatch.run(Exp(&mut lanes));
                lanes[LANES - 1]
            };
            for x in (-8700..8800).map(|hundredths| hundredths as f32 / 100.0) {
                let want = f64::from(x).exp() as f32;
                assert!(exp(x).to_bits().abs_diff(want.to_bits()) <= 2, "{dispatch:?}: exp({x})");
            }
            assert_eq!([exp(0.0), exp(f32::NEG_INFINITY)], [1.0, 0.0]);
            assert!(exp(f32::NAN).is_nan());
        }
    }
}
