//! Functions built from the primitives, with a fixed order of operations.

use hf2q_graph::Activation;

use super::{LANES, Simd};

/// Within 2 ulp. It is exactly 0 below -88, so that a masked score of minus infinity has no weight.
#[inline(always)]
pub fn exp<S: Simd>(s: S, x: S::F32) -> S::F32 {
    // ln 2 in two parts, the first with few enough bits that multiples of it are exact.
    const LN_2: [f32; 2] = [0.693_359_4, -2.121_944_4e-4];
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    let x = s.min(s.splat(88.0), s.max(s.splat(-88.0), x));
    let power = s.round(s.mul(x, s.splat(std::f32::consts::LOG2_E)));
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

/// `activation(gate) * up`.
#[inline(always)]
pub fn gated<S: Simd>(s: S, activation: Activation, gate: S::F32, up: S::F32) -> S::F32 {
    match activation {
        Activation::Silu => s.mul(s.div(gate, s.add(s.splat(1.0), exp(s, s.sub(s.splat(0.0), gate)))), up),
        _ => unimplemented!("{activation:?}"),
    }
}

#[inline(always)]
pub fn sum_lanes<S: Simd>(s: S, lanes: S::F32) -> f32 {
    fold_halves(s.store(lanes), |a, b| a + b)
}

#[inline(always)]
pub fn max_lanes<S: Simd>(s: S, lanes: S::F32) -> f32 {
    fold_halves(s.store(lanes), |a, b| if a > b { a } else { b })
}

#[inline(always)]
fn fold_halves(mut values: [f32; LANES], combine: impl Fn(f32, f32) -> f32) -> f32 {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            values[lane] = combine(values[lane], values[lane + half]);
        }
    }
    values[0]
}

#[cfg(test)]
mod tests {
    use hf2q_quant::Isa;

    use super::*;
    use crate::simd::{Dispatch, Kernel};

    struct Exp<'a>(&'a mut [f32; LANES]);

    impl Kernel for Exp<'_> {
        #[inline(always)]
        fn run<S: Simd>(self, s: S) {
            *self.0 = s.store(exp(s, s.load(self.0)));
        }
    }

    #[test]
    fn exp_is_within_two_ulp_and_zero_when_masked() {
        for dispatch in Isa::ALL.map(|isa| Dispatch::best(Some(isa))) {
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
