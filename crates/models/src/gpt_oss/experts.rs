//! gpt-oss's experts in a checkpoint. The publisher interleaves the gate's outputs with those of the up projection, and
//! mlx-lm keeps them apart.

use hf2q_formats::checkpoint::Checkpoint;
use serde_json::Value as Json;

use super::MODEL_TYPE;
use crate::Error;
use crate::blocks::{Experts, Mixture};
use crate::spec::TensorRole::{Bias, FfnDown, FfnGate, FfnUp};
use crate::tensors::Tensors;

/// MXFP4 experts are `[outputs, inputs]`. Plain ones are the other way round, and are transposed here.
pub fn with_usual_experts(config: &Json, checkpoint: Checkpoint) -> Checkpoint {
    if config["model_type"] != MODEL_TYPE && config["architectures"][0] != "GptOssForCausalLM" {
        return checkpoint;
    }
    let hidden = hf2q_formats::json::whole(&config["hidden_size"]).map(|size| size as usize);
    // The published matrices are square, so the storage must decide as well as the shape.
    let is_transposed = |name: &str, [rows, columns]: [usize; 2]| match name.rsplit_once("mlp.experts.") {
        Some((_, "gate_up_proj")) => Some(rows) == hidden,
        Some((_, "down_proj")) => Some(columns) == hidden,
        _ => false,
    };
    let plain = checkpoint.tensors().iter().filter(|(_, tensor)| tensor.float_type().is_some());
    let plain: Vec<String> = plain.map(|(name, _)| name.clone()).collect();
    checkpoint.transposed(|name, shape| is_transposed(name, shape) && plain.iter().any(|own| own == name))
}

pub fn describe<W>(t: &mut Tensors<W>, mixture: Mixture, d: usize) -> Result<Experts<W>, Error> {
    let Mixture { experts, width: f, .. } = mixture;
    let is_apart = t.has_source(&t.part("mlp.experts.gate_proj.weight", &[experts, f, d]));
    // `nth` is its place in each interleaved pair.
    let mut claim = |matrix: &str, [outputs, inputs]: [usize; 2], role, nth: Option<usize>| {
        let own = format!("mlp.experts.{matrix}_proj");
        let sources = match nth {
            _ if is_apart => [format!("{own}.weight"), format!("{own}.bias")],
            Some(_) => ["mlp.experts.gate_up_proj".into(), "mlp.experts.gate_up_proj_bias".into()],
            None => [own.clone(), format!("{own}_bias")],
        };
        let name = format!("ffn_{matrix}_exps");
        let mut weight =
            t.exact_spec(&sources[0], &format!("{name}.weight"), &[experts, outputs, inputs], role);
        let mut bias = t.exact_spec(&sources[1], &format!("{name}.bias"), &[experts, outputs], Bias);
        if !is_apart && let Some(nth) = nth {
            weight = weight.every_other_output(nth);
            bias = bias.every_other_output(nth);
        }
        Ok::<_, Error>((t.claim(weight)?, t.claim(bias)?))
    };
    let (gate, gate_bias) = claim("gate", [f, d], FfnGate, Some(0))?;
    let (up, up_bias) = claim("up", [f, d], FfnUp, Some(1))?;
    let (down, down_bias) = claim("down", [d, f], FfnDown, None)?;
    Ok(Experts::biased([gate, up, down], [gate_bias, up_bias, down_bias], f))
}
