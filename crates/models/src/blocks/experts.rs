//! Routed experts: their settings, their layouts in checkpoints, and their weighted sum.

use hf2q_graph::{Activation, Route, Score, Value, Weight};

use super::mlp::Gating;
use crate::Error;
use crate::keys::Keys;
use crate::origin::{EXPERT, SourcePart};
use crate::spec::TensorRole::{FfnDown, FfnGate, FfnUp};
use crate::tensors::Tensors;

const MAX_EXPERTS: usize = 1 << 12;
const MAX_EXPERT_WIDTH: usize = 1 << 16;

#[derive(Clone, Copy, Debug)]
pub struct Mixture {
    pub experts: usize,
    /// How many of them a token uses.
    pub chosen: usize,
    pub width: usize,
}

impl Mixture {
    /// `names` are the three settings' in `config.json`.
    pub fn read(k: &mut Keys, names: [&str; 3]) -> Result<Mixture, Error> {
        let [experts, chosen] = Self::counts(k, [names[0], names[1]])?;
        // The oldest files have only the width of all the chosen experts together.
        let implied = k.gguf_only::<usize>("feed_forward_length").ok().flatten().map(|all| all / chosen);
        let width = k.count(names[2], "expert_feed_forward_length", implied, MAX_EXPERT_WIDTH)?;
        Ok(Mixture { experts, chosen, width })
    }

    /// How many experts there are, and how many a token uses.
    pub fn counts(k: &mut Keys, names: [&str; 2]) -> Result<[usize; 2], Error> {
        // transformers saves every family's count under this name.
        k.respell(names[0], "num_local_experts");
        let experts = k.count(names[0], "expert_count", None, MAX_EXPERTS)?;
        Ok([experts, k.count(names[1], "expert_used_count", None, experts)?])
    }

    /// Records how the router scores, and refuses a model that says otherwise.
    pub fn require_score(k: &mut Keys, score: Score) -> Result<(), Error> {
        const KEYS: (&str, &str) = ("scoring_func", "expert_gating_func");
        let (name, number) = match score {
            Score::Softmax => ("softmax", 1),
            Score::Sigmoid => ("sigmoid", 2),
            Score::SqrtSoftplus => ("sqrtsoftplus", 4),
        };
        if let Some(other) =
            k.config_only::<String>(KEYS.0)?.filter(|given| !given.eq_ignore_ascii_case(name))
        {
            return Err(Error::unsupported(format!("a router that scores by {other:?}")));
        }
        match k.gguf_only(KEYS.1)?.unwrap_or(number) {
            given if given == k.record::<usize>(KEYS.1, number) => Ok(()),
            given => Err(k.invalid(KEYS.0, KEYS.1, given, format!("{number}, for {name}"))),
        }
    }
}

/// How a family stores its experts. The other ways are read too.
pub struct ExpertLayout {
    /// The module that holds them in a checkpoint.
    pub source: &'static str,
    /// The names of one expert's gate, up and down matrices.
    pub matrices: [&'static str; 3],
    /// The names of all the gate and up matrices in one tensor, and of all the down matrices.
    pub stacks: [&'static str; 2],
    /// Whether the publisher packs them into those.
    pub packed: bool,
    /// Whether conversion writes gate and up as one tensor.
    pub fused: bool,
}

impl ExpertLayout {
    pub const MATRICES: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];
    pub const NUMBERED_MATRICES: [&str; 3] = ["w1", "w3", "w2"];
    pub const USUAL: Self = Self {
        source: "mlp.experts",
        matrices: Self::MATRICES,
        stacks: ["gate_up_proj", "down_proj"],
        packed: false,
        fused: false,
    };
    pub const MIXTRAL: Self =
        Self { source: "block_sparse_moe.experts", matrices: Self::NUMBERED_MATRICES, ..Self::USUAL };

    /// Where one expert's gate, up and down matrices are.
    fn parts<W>(&self, t: &Tensors<W>, m: Mixture, d: usize) -> [SourcePart; 3] {
        let source = self.source;
        let f = m.width;
        let apart = |matrix: usize, shape: [usize; 2]| {
            t.part(&format!("{source}.{EXPERT}.{}.weight", self.matrices[matrix]), &shape)
        };
        let packed = |suffix: &str| {
            let gate_up = t.part(&format!("{source}.{}{suffix}", self.stacks[0]), &[m.experts, 2 * f, d]);
            let down = t.part(&format!("{source}.{}{suffix}", self.stacks[1]), &[m.experts, d, f]);
            let half = |rows| SourcePart { rows, stride: 2 * f, ..gate_up.clone() };
            [half(0..f), half(f..2 * f), SourcePart { rows: 0..d, stride: d, ..down }]
        };
        let apart = [apart(0, [f, d]), apart(1, [f, d]), apart(2, [d, f])];
        let layouts = [apart, packed(""), packed(".weight")];
        let found = layouts.iter().find(|[.., down]| t.has_source(down));
        found.unwrap_or(&layouts[usize::from(self.packed)]).clone()
    }
}

enum GateUp<W> {
    Apart(W, W),
    /// Each expert's gate rows, then its up rows.
    Fused(W),
    /// With no gate, the activation is a squared ReLU.
    UpAlone(W),
}

pub struct Experts<W> {
    gate_up: GateUp<W>,
    down: W,
    /// For the gate, the up projection and the down projection. Each has a row for each expert.
    biases: Option<[W; 3]>,
    width: usize,
}

impl<W> Experts<W> {
    pub fn describe(t: &mut Tensors<W>, layout: &ExpertLayout, m: Mixture, d: usize) -> Result<Self, Error> {
        let [gate, up, down] = layout.parts(t, m, d);
        let f = m.width;
        let spec = |name, [rows, columns]: [usize; 2], role, parts| {
            t.spec("", name, [m.experts, rows, columns], role).stacked_from(parts)
        };
        let fused = spec("ffn_gate_up_exps", [2 * f, d], FfnGate, vec![gate.clone(), up.clone()]);
        let gate = spec("ffn_gate_exps", [f, d], FfnGate, vec![gate]);
        let up = spec("ffn_up_exps", [f, d], FfnUp, vec![up]);
        let down = spec("ffn_down_exps", [d, f], FfnDown, vec![down]);
        let gate_up = if t.has_form(&fused, layout.fused) {
            GateUp::Fused(t.claim(fused)?)
        } else {
            GateUp::Apart(t.claim(gate)?, t.claim(up)?)
        };
        Ok(Experts { gate_up, down: t.claim(down)?, biases: None, width: f })
    }

    /// Experts with no gate, which lie one by one in `module`.
    pub fn ungated(t: &mut Tensors<W>, module: &str, m: Mixture, d: usize) -> Result<Self, Error> {
        let mut claim = |matrix: &str, name, [rows, columns]: [usize; 2], role| {
            let part = t.part(&format!("{module}.{EXPERT}.{matrix}.weight"), &[rows, columns]);
            t.claim(t.spec("", name, [m.experts, rows, columns], role).stacked_from(vec![part]))
        };
        let up = claim("up_proj", "ffn_up_exps", [m.width, d], FfnUp)?;
        let down = claim("down_proj", "ffn_down_exps", [d, m.width], FfnDown)?;
        Ok(Experts { gate_up: GateUp::UpAlone(up), down, biases: None, width: m.width })
    }

    /// From the gate, up and down matrices and their biases, which a family has claimed itself.
    pub fn biased([gate, up, down]: [W; 3], biases: [W; 3], width: usize) -> Self {
        Experts { gate_up: GateUp::Apart(gate, up), down, biases: Some(biases), width }
    }
}

impl Experts<Weight> {
    pub fn apply<'g>(&self, h: Value<'g>, route: Route<'g>, gating: Gating) -> Value<'g> {
        let biased =
            |x: Value<'g>, nth: usize| x.expert_bias(route, self.biases.as_ref().map(|all| &all[nth]));
        let gate = |gate, up| gating.apply(biased(gate, 0), biased(up, 1));
        let gated = match &self.gate_up {
            GateUp::Apart(gates, ups) => gate(h.routed_matmul(route, gates), h.routed_matmul(route, ups)),
            GateUp::Fused(both) => {
                let both = h.routed_matmul(route, both);
                gate(both.slice(0..self.width), both.slice(self.width..2 * self.width))
            }
            GateUp::UpAlone(ups) => h.routed_matmul(route, ups).activate(Activation::SquaredRelu),
        };
        biased(gated.routed_matmul(route, &self.down), 2).combine(route)
    }
}
