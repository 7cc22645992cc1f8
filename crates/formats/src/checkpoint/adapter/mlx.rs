//! What `mlx_lm.lora` saves: LoRA or DoRA matrices, or whole tensors. The merge is `mlx_lm.fuse --dequantize`'s.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use serde_json::Value as Json;

use super::base::{Base, EMBEDDING, bare, misfit, refused};
use super::merge::{Merged, Update};
use crate::checkpoint::raw::Raw;
use crate::checkpoint::{Checkpoint, Files, Tensor, read_shard};
use crate::{Error, json};

const WEIGHTS: &str = "adapters.safetensors";
const REMEDY: &str = "Merge it with `mlx_lm.fuse`, and convert the result";

/// One module's matrices, under mlx-lm's names for them.
#[derive(Default)]
struct MlxMatrices {
    a: Option<Raw>,
    b: Option<Raw>,
    magnitude: Option<Raw>,
}

pub struct MlxAdapter {
    folder: PathBuf,
    path: PathBuf,
    base: Option<String>,
    scale: f32,
    /// By module.
    updates: BTreeMap<String, MlxMatrices>,
    trained: Checkpoint,
}

pub(super) fn is_its_config(config: &Json) -> bool {
    let has = |key: &str| config.get(key).is_some();
    !has("peft_type") && (has("lora_parameters") || has("fine_tune_type"))
}

impl MlxAdapter {
    pub(super) fn open(files: &dyn Files, config: &Json) -> Result<MlxAdapter, Error> {
        let folder = files.path();
        let refuse = |cause: String| refused(folder, format!("{cause}. {REMEDY}"));
        let kind = config["fine_tune_type"].as_str().unwrap_or("lora");
        let scale = match kind {
            "full" => Some(0.0),
            "lora" | "dora" => json::number(&config["lora_parameters"]["scale"]),
            other => return Err(refuse(format!("mlx-lm's `fine_tune_type` is {other:?}"))),
        };
        let scale = scale.ok_or_else(|| refuse("mlx-lm's `lora_parameters` have no `scale`".into()))? as f32;
        let lacks =
            || refused(folder, format!("it has no {WEIGHTS}, which mlx-lm saves. Put it into that folder"));
        let file = files.open(WEIGHTS)?.ok_or_else(lacks)?;

        let mut updates = BTreeMap::<String, MlxMatrices>::new();
        let mut trained = Checkpoint { folder: folder.to_owned(), ..Checkpoint::default() };
        for (name, raw) in read_shard(&file, WEIGHTS)?.tensors {
            let (module, part) = name.rsplit_once('.').unwrap_or_default();
            if !raw.element.is_float() || part == "scales" || part == "biases" {
                return Err(refuse(format!("mlx-lm has trained `{name}`, a part of a quantized matrix")));
            }
            if kind == "full" {
                trained.tensors.insert(name, Tensor::of(raw, 0, 0));
                continue;
            }
            let update = updates.entry(module.to_owned()).or_default();
            match part {
                "lora_a" => update.a = Some(raw),
                "lora_b" => update.b = Some(raw),
                "m" => update.magnitude = Some(raw),
                _ => return Err(refuse(format!("it has a tensor `{name}`, which mlx-lm's {kind} lacks"))),
            }
        }
        if updates.is_empty() && trained.tensors.is_empty() {
            return Err(refused(folder, format!("its {WEIGHTS} has no tensors. Save it again")));
        }
        let base = config["model"].as_str().filter(|name| !name.is_empty()).map(str::to_owned);
        Ok(MlxAdapter {
            folder: folder.to_owned(),
            path: file.path().to_owned(),
            base,
            scale,
            updates,
            trained,
        })
    }

    pub(super) fn base(&self) -> Option<&str> {
        self.base.as_deref()
    }

    /// The tensors that were trained whole, in mlx-lm's layout.
    pub fn trained(&self) -> &Checkpoint {
        &self.trained
    }

    /// The name of each module or tensor that it changes.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.updates.keys().chain(self.trained.tensors.keys()).map(String::as_str)
    }

    /// `trained` is [`MlxAdapter::trained`] in the base's layout. From the module of a stack of experts and a
    /// number, `expert` gives the name of that expert's matrix in the base.
    pub fn merged_into(
        &self,
        base: Checkpoint,
        trained: &Checkpoint,
        expert: impl Fn(&str, usize) -> Option<String>,
    ) -> Result<Checkpoint, Error> {
        let mut base = Base::new(base);
        for (name, tensor) in &trained.tensors {
            let target = self.find(&mut base, name)?;
            if tensor.shape != target.shape {
                return Err(self
                    .misfit(format!("`{name}` is {:?}, but {:?} in the base", tensor.shape, target.shape)));
            }
            *target = Tensor { shard: target.shard, order: target.order, ..tensor.clone() };
        }
        for (module, parts) in &self.updates {
            let (Some(a), Some(b)) = (&parts.a, &parts.b) else {
                return Err(refused(
                    &self.folder,
                    format!("`{module}` lacks `lora_a` or `lora_b`. Save it again"),
                ));
            };
            let name = format!("{module}.weight");
            match (&a.shape[..], &b.shape[..], &parts.magnitude) {
                ([_, _], [_, _], lengths) if bare(&name) == EMBEDDING => {
                    self.update(&mut base, &name, [a.clone(), b.clone()], lengths)?
                }
                ([_, _], [_, _], lengths) => {
                    self.update(&mut base, &name, [b.transposed(), a.transposed()], lengths)?
                }
                ([experts @ (1..), _, _], [same, _, _], None) if experts == same => {
                    for index in 0..*experts {
                        let unknown = || self.misfit(format!("the base has no experts `{module}`"));
                        let name = expert(module, index).ok_or_else(unknown)?;
                        self.update(&mut base, &name, [b.matrix(index), a.matrix(index)], &None)?;
                    }
                }
                _ => {
                    let shapes = format!("{:?} and {:?}", a.shape, b.shape);
                    return Err(refused(
                        &self.folder,
                        format!("the matrices of `{module}` are {shapes}. {REMEDY}"),
                    ));
                }
            }
        }
        Ok(base.finish(&self.path))
    }

    fn update(
        &self,
        base: &mut Base,
        name: &str,
        [left, right]: [Raw; 2],
        lengths: &Option<Raw>,
    ) -> Result<(), Error> {
        let target = self.find(base, name)?;
        let update =
            Update { left, right, scale: self.scale, lengths: lengths.clone(), is_rounded_first: true };
        if !update.fits(target) {
            let size = [update.left.height(), update.right.width()];
            return Err(self.misfit(format!(
                "the update of `{name}` is {size:?}, but the base's is {:?}",
                target.shape
            )));
        }
        target.decoder = Arc::new(Merged::new(target.clone(), update));
        Ok(())
    }

    fn find<'b>(&self, base: &'b mut Base, name: &str) -> Result<&'b mut Tensor, Error> {
        base.find(name).ok_or_else(|| self.misfit(format!("the base has no tensor `{name}`")))
    }

    fn misfit(&self, cause: String) -> Error {
        misfit(&self.folder, self.base(), cause)
    }
}
