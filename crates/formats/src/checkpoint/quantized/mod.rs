//! Finds the quantized matrices among a checkpoint's stored tensors, and hides their parts.
//!
//! Each matrix is recognised by its own names, types and shapes, since most checkpoints mix layouts.

mod layouts;
mod matrix;
mod plane;
mod settings;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

pub(super) use settings::QuantSettings;

use super::raw::Raw;
use super::{Element, Storage, Tensor, unreadable};
use crate::Error;
use layouts::LayoutFault;

/// How the names end of the tensors with which an engine quantizes activations and caches.
const RUN_TIME_SCALES: [&str; 16] = [
    ".input_scale",
    ".input_global_scale",
    ".input_scale_ub",
    ".input_zero_point",
    ".output_scale",
    ".output_zero_point",
    "activation_scale",
    ".qscale_act",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".q_zero_point",
    ".k_zero_point",
    ".v_zero_point",
    ".prob_output_scale",
];

const REMEDY: &str = "Convert the model's original checkpoint";

/// The tensors of a checkpoint, from which a layout takes its parts.
struct Parts<'a>(&'a mut BTreeMap<String, Tensor>);

impl Parts<'_> {
    fn peek(&self, name: &str) -> Option<&Raw> {
        self.0.get(name)?.decoder.stored()
    }

    fn take(&mut self, name: &str) -> Option<Raw> {
        let raw = self.peek(name).filter(|raw| raw.len() > 0)?.clone();
        self.0.remove(name);
        Some(raw)
    }

    fn need(&mut self, name: &str) -> Result<Raw, LayoutFault> {
        self.take(name).ok_or_else(|| LayoutFault::Missing(name.to_owned()))
    }
}

/// Replaces the parts of each quantized matrix with one tensor.
pub(super) fn assemble(
    folder: &Path,
    settings: &QuantSettings,
    tensors: &mut BTreeMap<String, Tensor>,
) -> Result<(), Error> {
    // A config may keep the settings of a quantization that its weights no longer have.
    let is_wide = |tensor: &Tensor| {
        use Element::*;
        matches!(tensor.storage, Storage::Plain(F64 | F32 | F16 | BF16 | I64 | Bool))
    };
    if let Some(what) = settings.unsupported()
        && !tensors.values().all(is_wide)
    {
        return Err(unreadable(folder, format!("it is quantized with {what}. {REMEDY}")));
    }

    for name in tensors.keys().cloned().collect::<Vec<_>>() {
        let Some(&Tensor { shard, order, .. }) = tensors.get(&name) else { continue };
        let matrix = layouts::recognise(&name, &mut Parts(tensors), settings).map_err(|fault| {
            let reason = match fault {
                LayoutFault::Missing(part) => {
                    format!("`{name}` is quantized, but `{part}` is missing. Download it again")
                }
                LayoutFault::Misfit(cause) => {
                    format!("the parts of `{name}` do not fit together: {cause}. {REMEDY}")
                }
                LayoutFault::Layout(layout) => format!("`{name}` is packed for {layout}. {REMEDY}"),
                LayoutFault::File(error) => return error,
            };
            unreadable(folder, reason)
        });
        if let Some(matrix) = matrix? {
            let name = matrix.name.clone();
            let shape = matrix.shape.clone();
            let storage = matrix.storage();
            tensors.insert(name, Tensor { shape, storage, shard, order, decoder: Arc::new(matrix) });
        }
    }
    if !settings.is_empty() || !tensors.values().all(is_wide) {
        tensors.retain(|name, _| !RUN_TIME_SCALES.iter().any(|ending| name.ends_with(ending)));
    }
    Ok(())
}
