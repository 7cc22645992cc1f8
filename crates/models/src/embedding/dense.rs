//! sentence-transformers' `Dense` modules, which change the pooled vector.

use hf2q_formats::json;
use hf2q_graph::{Activation, Graph, Weight};

use super::modules::Modules;
use crate::Error;
use crate::keys::{Keys, MAX_WIDTH};
use crate::origin::Transform::Keep;
use crate::spec::TensorRole::Matrix;
use crate::tensors::{Linear, Tensors};

/// llama.cpp numbers them as EmbeddingGemma's folders are.
const NAMES: [&str; 2] = ["dense_2", "dense_3"];
const ACTIVATIONS: [(&str, Activation); 3] =
    [("identity", Activation::Identity), ("tanh", Activation::Tanh), ("gelu", Activation::Gelu)];

pub struct Dense {
    /// In a checkpoint.
    folder: String,
    name: &'static str,
    shape: [usize; 2],
    biased: bool,
    activation: Activation,
}

impl Dense {
    /// Those of an embedder, in their order.
    pub fn read(k: &mut Keys) -> Result<Vec<Dense>, Error> {
        let listed = Modules::read(k)?.dense;
        if listed.len() > NAMES.len() {
            return Err(Error::unsupported(format!("{} `Dense` modules", listed.len())));
        }
        let mut width = k.recorded("embedding_length").unwrap_or(0);
        let mut all = Vec::new();
        for (nth, name) in NAMES.into_iter().enumerate() {
            let [inputs_key, outputs_key, activation_key] =
                ["feat_in", "feat_out", "activation"].map(|end| format!("{name}_{end}"));
            k.pass_over("", &inputs_key);
            k.pass_over("", &outputs_key);
            let (folder, outputs, biased, activation) =
                match (k.stored_shape(&format!("{name}.weight")), listed.get(nth)) {
                    (Some(shape), _) => {
                        let activation = k.gguf_only(&activation_key)?.unwrap_or("identity".to_owned());
                        (String::new(), shape.first().copied().unwrap_or(0), false, activation)
                    }
                    (None, Some((folder, settings))) => {
                        let outputs = json::whole(&settings["out_features"]).unwrap_or(0) as usize;
                        let class = settings["activation_function"].as_str().unwrap_or("Tanh");
                        let activation = class.rsplit('.').next().unwrap_or_default().to_lowercase();
                        (folder.clone(), outputs, json::flag(&settings["bias"]).unwrap_or(true), activation)
                    }
                    (None, None) => continue,
                };
            if !(1..=MAX_WIDTH).contains(&outputs) {
                return Err(Error::unsupported(format!("a `Dense` module of {outputs} outputs")));
            }
            let Some(&(_, known)) = ACTIVATIONS.iter().find(|(known, _)| *known == activation) else {
                return Err(Error::unsupported(format!(
                    "a `Dense` module with the activation {activation:?}"
                )));
            };
            if known != Activation::Identity {
                k.record(&activation_key, activation);
            }
            let shape = [k.record(&outputs_key, outputs), k.record(&inputs_key, width)];
            all.push(Dense { folder, name, shape, biased, activation: known });
            width = outputs;
        }
        Ok(all)
    }

    pub fn describe<W>(all: &[Dense], t: &mut Tensors<W>) -> Result<Vec<Linear<W>>, Error> {
        let linear = |dense: &Dense| {
            t.linear(&format!("{}/linear", dense.folder), dense.name, dense.shape, Matrix, Keep, dense.biased)
        };
        all.iter().map(linear).collect()
    }

    /// `None` if there are none.
    pub fn graph(all: &[Dense], weights: &[Linear<Weight>]) -> Option<Graph> {
        let inputs = all.first()?.shape[1];
        Some(Graph::build(|g| {
            let mut x = g.input(inputs);
            for (dense, linear) in all.iter().zip(weights) {
                x = linear.apply(x).activate(dense.activation);
            }
            x
        }))
    }
}
