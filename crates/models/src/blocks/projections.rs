//! The four matrices of attention.

use hf2q_graph::{Value, Weight};

use crate::Error;
use crate::heads::Heads;
use crate::origin::Transform::{self, Keep};
use crate::spec::TensorRole::{AttnK, AttnOut, AttnQ, AttnV};
use crate::tensors::{Linear, Tensors};

/// Queries, keys and values as one matrix, as llama.cpp's `--fuse-qkv` writes them.
pub const FUSED_QKV: &str = "attn_qkv";

pub struct Projections<W> {
    q: Linear<W>,
    k: Linear<W>,
    v: Linear<W>,
    pub out: Linear<W>,
}

/// How a family's matrices differ from the plainest.
#[derive(Clone, Copy)]
pub struct Variation {
    /// The order of the rows of queries and keys.
    pub order: Transform,
    /// Whether each head's query is followed by a gate of the same size.
    pub gated: bool,
    /// Whether queries, keys and values have biases, if there is only a config to say so.
    pub biased: bool,
    pub biased_output: bool,
    /// The matrices of queries, keys and values in a checkpoint, and then the output matrix.
    pub inputs: [&'static str; 3],
    pub output: &'static str,
}

impl Variation {
    pub const PLAIN: Variation = Variation {
        order: Keep,
        gated: false,
        biased: false,
        biased_output: false,
        inputs: ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        output: "self_attn.o_proj",
    };
}

impl<W> Projections<W> {
    #[rustfmt::skip]
    pub fn describe(t: &mut Tensors<W>, d: usize, heads: Heads, variation: Variation) -> Result<Self, Error> {
        let Variation { order, gated, biased, biased_output, inputs, output } = variation;
        let o = heads.q * heads.dim;
        let kv = heads.kv * heads.dim;
        let q = if gated { 2 * o } else { o };
        let [q, k, v] = t.linears(FUSED_QKV, biased, [
            t.spec(inputs[0], "attn_q", [q, d],  AttnQ).reordered(0, order),
            t.spec(inputs[1], "attn_k", [kv, d], AttnK).reordered(0, order),
            t.spec(inputs[2], "attn_v", [kv, d], AttnV),
        ])?;
        let out = t.linear(output, "attn_output", [d, o], AttnOut, Keep, biased_output)?;
        Ok(Projections { q, k, v, out })
    }

    /// For a checkpoint whose tensor `source` holds queries, keys and values. So does the GGUF file.
    pub fn describe_fused(t: &mut Tensors<W>, source: &str, d: usize, heads: Heads) -> Result<Self, Error> {
        let o = heads.q * heads.dim;
        let kv = heads.kv * heads.dim;
        let all = t.spec(source, FUSED_QKV, [o + 2 * kv, d], AttnV);
        let [q, k, v] = t.claim_split(all, [o, kv, kv])?.map(Linear::unbiased);
        let out = t.linear(Variation::PLAIN.output, "attn_output", [d, o], AttnOut, Keep, false)?;
        Ok(Projections { q, k, v, out })
    }
}

impl Projections<Weight> {
    /// The queries, keys and values, not yet cut into heads.
    pub fn apply<'g>(&self, h: Value<'g>) -> (Value<'g>, Value<'g>, Value<'g>) {
        (self.q.apply(h), self.k.apply(h), self.v.apply(h))
    }
}
