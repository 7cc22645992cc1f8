//! DFlash 2's convolutions along a block: one before attention or the network, and one after it. The input decides
//! the taps of both.

use hf2q_graph::{Value, Weight};

use crate::Error;
use crate::keys::{Keys, MAX_WIDTH};
use crate::spec::TensorRole::{Matrix, Precise};
use crate::tensors::Tensors;

const MAX_TAPS: usize = 64;

#[derive(Clone, Copy, Debug)]
pub struct ConvShape {
    taps: usize,
    /// Of channels whose taps change together.
    groups: usize,
}

pub struct ConvPair<W> {
    taps: W,
    changes: W,
}

impl ConvShape {
    pub fn read(k: &mut Keys, hidden: usize) -> Result<Self, Error> {
        const GROUP: (&str, &str) = ("dflash_config.conv_group_size", "conv_group_size");
        let taps = k.count("dflash_config.conv_kernel_size", "conv_kernel_size", None, MAX_TAPS)?;
        let group = k.count(GROUP.0, GROUP.1, None, MAX_WIDTH)?;
        if !hidden.is_multiple_of(group) {
            return Err(k.invalid(
                GROUP.0,
                GROUP.1,
                group,
                format!("a divisor of the hidden size, {hidden}"),
            ));
        }
        Ok(Self { taps, groups: hidden / group })
    }

    #[rustfmt::skip]
    pub fn describe<W>(self, t: &mut Tensors<W>, source: &str, name: &str, d: usize) -> Result<ConvPair<W>, Error> {
        let Self { taps, groups } = self;
        Ok(ConvPair {
            taps:    t.exact(&format!("{source}.base_kernel"),        &format!("{name}_base"), [2, taps, d], Precise)?,
            changes: t.weight(&format!("{source}.kernel_projection"), &format!("{name}_proj"), [2 * taps * groups, d], Matrix)?,
        })
    }
}

/// `part` of `h`, between the two convolutions if there are any.
pub fn around<'g>(
    pair: Option<&ConvPair<Weight>>,
    h: Value<'g>,
    part: impl FnOnce(Value<'g>) -> Value<'g>,
) -> Value<'g> {
    let Some(pair) = pair else { return part(h) };
    let changes = h.matmul(&pair.changes);
    let convolve = |x: Value<'g>, side: usize| {
        let half = |whole: usize| side * whole / 2..(side + 1) * whole / 2;
        x.step_conv(&pair.taps.slice(half(pair.taps.rows())), changes.slice(half(changes.width())))
    };
    convolve(part(convolve(h, 0)), 1)
}
