//! The tensor description: one table of source name, GGUF name, shape, role and transform.
//!
//! Invariant: every spec has a tensor of its shape, and every tensor has a spec or a reason to be skipped.

use std::collections::HashSet;

use hf2q_graph::{Value, Weight};

use crate::Error;
use crate::origin::{Assembly, EXPERT, Origin, SourcePart, Transform};
use crate::spec::{TensorRole, WeightSpec};
use crate::stores::TensorStore;

/// A matrix, and its bias if it has one.
pub struct Linear<W> {
    weight: W,
    bias: Option<W>,
}

impl<W> Linear<W> {
    pub fn unbiased(weight: W) -> Self {
        Linear { weight, bias: None }
    }

    pub fn biased(weight: W, bias: W) -> Self {
        Linear { weight, bias: Some(bias) }
    }
}

impl Linear<Weight> {
    pub fn apply<'g>(&self, x: Value<'g>) -> Value<'g> {
        x.matmul(&self.weight).bias(self.bias.as_ref())
    }
}

/// Where in the model the specs being described are.
#[derive(Clone, Default)]
struct NameScope {
    layer: Option<usize>,
    source_prefix: String,
    prefix: String,
}

/// Collects a family's specs. Names are given without `.weight` or `.bias`, except to [`Tensors::exact_spec`].
pub struct Tensors<'a, W> {
    store: &'a dyn TensorStore<Weight = W>,
    specs: Vec<WeightSpec>,
    skipped: Vec<String>,
    aliases: Vec<(&'static str, &'static str)>,
    place: NameScope,
}

impl<'a, W> Tensors<'a, W> {
    pub fn new(store: &'a dyn TensorStore<Weight = W>) -> Self {
        Tensors {
            store,
            specs: Vec::new(),
            skipped: Vec::new(),
            aliases: Vec::new(),
            place: NameScope::default(),
        }
    }

    pub fn weight<const N: usize>(
        &mut self,
        source: &str,
        name: &str,
        shape: [usize; N],
        role: TensorRole,
    ) -> Result<W, Error> {
        self.claim(self.spec(source, name, shape, role))
    }

    /// A tensor whose two names are given in full.
    pub fn exact<const N: usize>(
        &mut self,
        source: &str,
        name: &str,
        shape: [usize; N],
        role: TensorRole,
    ) -> Result<W, Error> {
        self.claim(self.exact_spec(source, name, &shape, role))
    }

    /// The tensors decide whether there is a bias. `biased` decides when there is only a config.
    pub fn linear(
        &mut self,
        source: &str,
        name: &str,
        shape: [usize; 2],
        role: TensorRole,
        transform: Transform,
        biased: bool,
    ) -> Result<Linear<W>, Error> {
        let spec = self.spec(source, name, shape, role).reordered(0, transform);
        let bias = spec.bias();
        Ok(Linear { weight: self.claim(spec)?, bias: self.claim_if_there(bias, biased)? })
    }

    /// As [`Tensors::linear`], for matrices of one input that a GGUF file may hold as one under the name `fused`.
    pub fn linears<const N: usize>(
        &mut self,
        fused: &str,
        biased: bool,
        specs: [WeightSpec; N],
    ) -> Result<[Linear<W>; N], Error> {
        let bias_specs = specs.each_ref().map(WeightSpec::bias);
        let weights = self.claim_joined(specs, fused, false)?;
        let mut biases = Vec::new();
        if let Some(parts) = self.claim_fused(&bias_specs, &format!("{fused}.bias"), false)? {
            biases.extend(parts.map(Some));
        } else {
            for spec in bias_specs {
                biases.push(self.claim_if_there(spec, biased)?);
            }
        }
        let mut biases = biases.into_iter();
        Ok(weights.map(|weight| Linear { weight, bias: biases.next().flatten() }))
    }

    /// A vector that conversion computes from the config, and that loading reads back, if there is one.
    pub fn computed(
        &mut self,
        name: &str,
        len: usize,
        values: Option<&[f32]>,
    ) -> Result<Option<Vec<f32>>, Error> {
        let mut spec = self.spec("", name, [len], TensorRole::Constant);
        let values = self.store.values(&spec)?.or(values.map(<[f32]>::to_vec));
        if let Some(values) = &values {
            spec.origin = Origin::Computed(values.clone());
            self.specs.push(spec);
        }
        Ok(values)
    }

    /// A vector that conversion fills with `value`. A GGUF file has it as it has any weight.
    pub fn filled(&mut self, name: &str, len: usize, value: f32) -> Result<W, Error> {
        let spec = self.spec("", name, [len], TensorRole::Constant);
        self.claim(WeightSpec { origin: Origin::Computed(vec![value; len]), ..spec })
    }

    /// Describes `count` layers, whose names start with `source.N.` and `name.N.`.
    pub fn repeat<T>(
        &mut self,
        count: usize,
        source: &str,
        name: &str,
        mut layer: impl FnMut(&mut Self) -> Result<T, Error>,
    ) -> Result<Vec<T>, Error> {
        (0..count).map(|index| self.within(index, &format!("{source}.{index}"), name, &mut layer)).collect()
    }

    /// Describes tensors of one layer, whose names start with `source.` and `name.LAYER.`.
    pub fn within<T>(
        &mut self,
        layer: usize,
        source: &str,
        name: &str,
        describe: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let place = NameScope {
            layer: Some(layer),
            source_prefix: format!("{source}."),
            prefix: format!("{name}.{layer}."),
        };
        let outer = std::mem::replace(&mut self.place, place);
        let described = describe(self);
        self.place = outer;
        described
    }

    /// The layer being described.
    pub fn layer(&self) -> usize {
        self.place.layer.unwrap_or(0)
    }

    /// Leaves out the tensors whose names hold `fragment`.
    pub fn skip(&mut self, fragment: impl Into<String>) {
        self.skipped.push(fragment.into());
    }

    /// A source name may have `other` in place of its first `usual`. Aliases combine, in their order.
    pub fn alias(&mut self, usual: &'static str, other: &'static str) {
        self.aliases.push((usual, other));
    }

    /// A spec that is not claimed yet, and may still be transformed.
    pub fn spec<const N: usize>(
        &self,
        source: &str,
        name: &str,
        shape: [usize; N],
        role: TensorRole,
    ) -> WeightSpec {
        self.exact_spec(&format!("{source}.weight"), &format!("{name}.weight"), &shape, role)
    }

    pub fn bias_spec(&self, source: &str, name: &str, len: usize) -> WeightSpec {
        self.exact_spec(&format!("{source}.bias"), &format!("{name}.bias"), &[len], TensorRole::Bias)
    }

    pub fn exact_spec(&self, source: &str, name: &str, shape: &[usize], role: TensorRole) -> WeightSpec {
        let part = self.part(source, shape);
        let origin = Origin::Checkpoint { name: part.tensor.clone(), assembly: Assembly::of(vec![part]) };
        WeightSpec { name: self.name(name), origin, shape: shape.to_vec(), role, layer: self.place.layer }
    }

    /// A whole source tensor of this layer.
    pub fn part(&self, source: &str, shape: &[usize]) -> SourcePart {
        SourcePart::whole(format!("{}{source}", self.place.source_prefix), shape)
    }

    /// A GGUF name in this layer.
    fn name(&self, name: &str) -> String {
        format!("{}{name}", self.place.prefix)
    }

    /// Whether the store has a tensor that may be absent. `expected` decides when there is only a config.
    pub fn has(&self, spec: &WeightSpec, expected: bool) -> bool {
        self.store.has(&self.respelled(spec.clone()), expected)
    }

    /// Whether to take this one of two forms that a GGUF file may have. Conversion takes it if `preferred`,
    /// unless it joins matrices that each have a scale, for which one tensor has no room.
    pub fn has_form(&self, spec: &WeightSpec, preferred: bool) -> bool {
        if self.store.is_gguf() {
            return self.store.has(spec, preferred);
        }
        preferred && !self.store.has_scaled_blocks(&self.respelled(spec.clone()))
    }

    /// Whether there is a checkpoint, and it has this tensor.
    pub fn has_source(&self, part: &SourcePart) -> bool {
        self.spelling_of(part).is_some()
    }

    /// Leaves out a buffer whose values follow from the config, and refuses a checkpoint that has others.
    pub fn require_buffer(&mut self, source: &str, values: &[u64]) -> Result<(), Error> {
        let Some(name) = self.spelling_of(&self.part(source, &[values.len()])) else { return Ok(()) };
        let found = self.store.source_values(&name)?.unwrap_or_default();
        if !found.into_iter().eq(values.iter().map(|&value| value as f32)) {
            return Err(Error::unsupported(format!(
                "a `{name}` other than the one that its config leads to"
            )));
        }
        self.skip(name);
        Ok(())
    }

    pub fn claim(&mut self, spec: WeightSpec) -> Result<W, Error> {
        let spec = self.respelled(spec);
        let mut weight = self.store.bind(&spec)?;
        // A family that has claimed a matrix's scale applies it itself.
        let scale = spec.companion("scale");
        let mut in_layer = self.specs.iter().rev().take_while(|other| other.layer == spec.layer);
        if !in_layer.any(|other| Some(&other.name) == scale.as_ref()) {
            weight = self.store.scaled(weight, &spec)?;
        }
        self.specs.push(spec);
        Ok(weight)
    }

    pub fn claim_if_there(&mut self, spec: WeightSpec, expected: bool) -> Result<Option<W>, Error> {
        self.has(&spec, expected).then(|| self.claim(spec)).transpose()
    }

    /// Claims a tensor if it is there, or if it is `required`.
    pub fn claim_or_do_without(&mut self, spec: WeightSpec, required: bool) -> Result<Option<W>, Error> {
        (required || self.has(&spec, false)).then(|| self.claim(spec)).transpose()
    }

    /// Claims matrices of one input, which a GGUF file may hold as one under the name `fused`.
    /// Conversion joins them if `fuse`.
    pub fn claim_joined<const N: usize>(
        &mut self,
        specs: [WeightSpec; N],
        fused: &str,
        fuse: bool,
    ) -> Result<[W; N], Error> {
        if let Some(parts) = self.claim_fused(&specs, &format!("{fused}.weight"), fuse)? {
            return Ok(parts);
        }
        let apart = specs.into_iter().map(|spec| self.claim(spec)).collect::<Result<Vec<_>, _>>()?;
        let mut apart = apart.into_iter();
        Ok(std::array::from_fn(|_| apart.next().expect("each spec has a weight")))
    }

    /// The parts of the tensor `name`, if the store holds these specs in that form.
    pub fn claim_fused<const N: usize>(
        &mut self,
        specs: &[WeightSpec; N],
        name: &str,
        fuse: bool,
    ) -> Result<Option<[W; N]>, Error> {
        let fused = WeightSpec::joined(specs, self.name(name));
        if !self.has_form(&fused, fuse) {
            return Ok(None);
        }
        self.claim_split(fused, specs.each_ref().map(WeightSpec::height)).map(Some)
    }

    /// Claims one tensor, and gives its parts of these heights.
    pub fn claim_split<const N: usize>(
        &mut self,
        spec: WeightSpec,
        heights: [usize; N],
    ) -> Result<[W; N], Error> {
        let whole = self.claim(spec)?;
        let mut end = 0;
        Ok(heights.map(|height| {
            end += height;
            self.store.slice(&whole, end - height..end)
        }))
    }

    /// A tensor that another part of the description claims.
    pub fn borrow(&self, spec: WeightSpec) -> Result<W, Error> {
        self.store.bind(&self.respelled(spec))
    }

    /// The specs, unless the store has a tensor that none of them claims.
    pub fn finish(self) -> Result<Vec<WeightSpec>, Error> {
        self.finish_among(|_| true)
    }

    /// [`Tensors::finish`], for a description of only some of the store's tensors.
    pub fn finish_among(self, is_own: impl Fn(&&str) -> bool) -> Result<Vec<WeightSpec>, Error> {
        let claimed: HashSet<_> = self.specs.iter().flat_map(|spec| self.store.names_of(spec)).collect();
        let mut names = self.store.names();
        names.retain(is_own);
        names.retain(|name| {
            !claimed.contains(*name) && !self.skipped.iter().any(|fragment| name.contains(fragment))
        });
        match names.first() {
            Some(name) => Err(Error::UnclaimedTensor { name: (*name).to_owned(), count: names.len() }),
            None => Ok(self.specs),
        }
    }

    fn respelled(&self, spec: WeightSpec) -> WeightSpec {
        spec.edit(|assembly| {
            for part in &mut assembly.parts {
                if let Some(tensor) = self.spelling_of(part) {
                    part.tensor = tensor;
                }
            }
        })
    }

    /// The first of a source's spellings that the checkpoint has.
    fn spelling_of(&self, part: &SourcePart) -> Option<String> {
        let mut spellings = vec![part.tensor.clone()];
        for (usual, other) in &self.aliases {
            let affected = spellings.iter().filter(|name| name.contains(usual));
            spellings.extend(affected.map(|name| name.replacen(usual, other, 1)).collect::<Vec<_>>());
        }
        spellings.into_iter().find(|name| self.store.has_source(&name.replace(EXPERT, "0")))
    }
}
