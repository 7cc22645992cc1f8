//! Low-rank hyper-connections. They stand in for every norm of the residual.

use hf2q_graph::{Activation, Value, Weight};
use hf2q_quant::BlockType;

use crate::Error;
use crate::blocks::RmsNorm;
use crate::keys::{Keys, MAX_WIDTH};
use crate::origin::Map::PlusOne;
use crate::qwen35::Qwen35;
use crate::spec::TensorRole::{self, Matrix, SharedDown, SharedUp};
use crate::spec::WeightSpec;
use crate::tensors::Tensors;

const MAX_STREAMS: usize = 16;

#[derive(Clone, Copy)]
pub struct Streams {
    pub count: usize,
    /// The width of one.
    pub hidden: usize,
    rank: usize,
    eps: f32,
    fuse: bool,
}

impl Streams {
    pub fn read(k: &mut Keys, base: &Qwen35) -> Result<Self, Error> {
        Ok(Streams {
            count: k.count("hc_count", "hyper_connection.count", Some(4), MAX_STREAMS)?,
            hidden: base.trunk.hidden,
            rank: k.count("hc_lowrank", "hyper_connection.low_rank", Some(320), MAX_WIDTH)?,
            eps: base.trunk.eps,
            fuse: base.fuse,
        })
    }

    pub fn width(self) -> usize {
        self.count * self.hidden
    }

    /// A norm of each stream, with a gain of its own.
    pub fn norm<W>(self, t: &mut Tensors<W>, names: [&str; 2]) -> Result<StreamNorm<W>, Error> {
        Ok(StreamNorm(RmsNorm::claim(t, names, self.width(), PlusOne, self.eps)?, self))
    }

    fn down<W>(self, t: &Tensors<W>, [source, name]: [&str; 2]) -> WeightSpec {
        t.spec(
            &format!("{source}.input_mix_weight_down"),
            &format!("{name}_down"),
            [self.rank, self.width()],
            role(name, SharedDown),
        )
    }
}

/// `llama-quantize` goes by names, and so takes the matrices of the experts' connection for a feed-forward network's.
fn role(name: &str, in_ffn: TensorRole) -> TensorRole {
    if name.ends_with("ffn") { in_ffn } else { Matrix }
}

pub struct StreamNorm<W>(RmsNorm<W>, Streams);

impl StreamNorm<Weight> {
    pub fn apply<'g>(&self, x: Value<'g>) -> Value<'g> {
        let Self(RmsNorm { gain, eps }, streams) = self;
        let gains =
            Weight::encode(gain.name(), BlockType::F32, [streams.count, streams.hidden], &gain.decode());
        x.heads(streams.count).rms_norm(&gains, *eps).heads(1)
    }
}

/// Makes one stream of them all.
pub struct Reader<W> {
    norm: StreamNorm<W>,
    down: W,
    up: W,
    count: usize,
}

impl<W> Reader<W> {
    /// `names` are the module's in a checkpoint, and how its tensors' start in a GGUF file.
    pub fn describe(t: &mut Tensors<W>, s: Streams, names: [&str; 2]) -> Result<Self, Error> {
        let down = t.claim(s.down(t, names))?;
        Self::with_down(t, s, names, down)
    }

    fn with_down(t: &mut Tensors<W>, s: Streams, [source, name]: [&str; 2], down: W) -> Result<Self, Error> {
        let norm = s.norm(t, [&format!("{source}.hc_norm"), &format!("{name}_norm")])?;
        let up = t.weight(
            &format!("{source}.input_mix_weight_up"),
            &format!("{name}_up"),
            [s.width(), s.rank],
            role(name, SharedUp),
        )?;
        Ok(Reader { norm, down, up, count: s.count })
    }
}

impl Reader<Weight> {
    pub fn apply<'g>(&self, x: Value<'g>) -> Value<'g> {
        self.read(self.norm.apply(x))
    }

    fn read<'g>(&self, normed: Value<'g>) -> Value<'g> {
        let low_rank = self.averaged(normed, &self.down).activate(Activation::Silu);
        normed.gated_mean(low_rank.matmul(&self.up), self.count)
    }

    fn averaged<'g>(&self, normed: Value<'g>, weight: &Weight) -> Value<'g> {
        normed.matmul(weight) * (self.count as f32).recip()
    }
}

pub struct Connection<W> {
    reader: Reader<W>,
    inject: W,
}

impl<W> Connection<W> {
    pub fn describe(
        t: &mut Tensors<W>,
        s: Streams,
        names @ [source, name]: [&str; 2],
    ) -> Result<Self, Error> {
        let inject = t.spec(
            &format!("{source}.block_inject_weight"),
            &format!("{name}_inject"),
            [s.count, s.width()],
            Matrix,
        );
        let [down, inject] =
            t.claim_joined([s.down(t, names), inject], &format!("{name}_down_inject"), s.fuse)?;
        Ok(Connection { reader: Reader::with_down(t, s, names, down)?, inject })
    }
}

impl Connection<Weight> {
    /// Runs `part` on what it reads of the streams, and adds a share of the result to each.
    pub fn around<'g>(&self, x: Value<'g>, part: impl FnOnce(Value<'g>) -> Value<'g>) -> Value<'g> {
        let normed = self.reader.norm.apply(x);
        let h = self.reader.read(normed);
        let shares = self.reader.averaged(normed, &self.inject).activate(Activation::Sigmoid) * 2.0;
        part(h).spread(shares, Some(x))
    }
}
