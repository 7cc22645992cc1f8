//! The tensor description: one table of source name, GGUF name, shape, role and transform.
//!
//! Invariant: every row has a tensor of its shape, and every tensor has a row or a reason to be skipped.

use std::collections::HashSet;

use hf2q_graph::{Value, Weight};

use crate::Error;
use crate::origin::{Assembly, EXPERT, Origin, Part, Transform};
use crate::row::{Role, Row};
use crate::stores::Store;

/// A matrix, and its bias if it has one.
pub struct Linear<W> {
    weight: W,
    bias: Option<W>,
}

impl Linear<Weight> {
    pub fn apply<'g>(&self, x: Value<'g>) -> Value<'g> {
        x.matmul(&self.weight).bias(self.bias.as_ref())
    }
}

/// Where in the model the rows being described are.
#[derive(Clone, Default)]
struct Place {
    layer: Option<usize>,
    source_prefix: String,
    prefix: String,
}

/// Collects a family's rows. Names are given without `.weight` or `.bias`, except to [`Tensors::exact_row`].
pub struct Tensors<'a, W> {
    store: &'a dyn Store<Weight = W>,
    rows: Vec<Row>,
    skipped: Vec<String>,
    aliases: Vec<(&'static str, &'static str)>,
    place: Place,
}

impl<'a, W> Tensors<'a, W> {
    pub fn new(store: &'a dyn Store<Weight = W>) -> Self {
        Tensors { store, rows: Vec::new(), skipped: Vec::new(), aliases: Vec::new(), place: Place::default() }
    }

    pub fn weight<const N: usize>(
        &mut self,
        source: &str,
        name: &str,
        shape: [usize; N],
        role: Role,
    ) -> Result<W, Error> {
        self.claim(self.row(source, name, shape, role))
    }

    /// A tensor whose two names are given in full.
    pub fn exact<const N: usize>(
        &mut self,
        source: &str,
        name: &str,
        shape: [usize; N],
        role: Role,
    ) -> Result<W, Error> {
        self.claim(self.exact_row(source, name, &shape, role))
    }

    /// A weight that the model uses if it is there.
    pub fn optional<const N: usize>(
        &mut self,
        source: &str,
        name: &str,
        shape: [usize; N],
        role: Role,
    ) -> Result<Option<W>, Error> {
        self.claim_if_there(self.row(source, name, shape, role), false)
    }

    /// The tensors decide whether there is a bias. `biased` decides when there is only a config.
    pub fn linear(
        &mut self,
        source: &str,
        name: &str,
        shape: [usize; 2],
        role: Role,
        transform: Transform,
        biased: bool,
    ) -> Result<Linear<W>, Error> {
        let row = self.row(source, name, shape, role).reordered(0, transform);
        let bias = row.bias();
        Ok(Linear { weight: self.claim(row)?, bias: self.claim_if_there(bias, biased)? })
    }

    /// As [`Tensors::linear`], for matrices of one input that a GGUF file may hold as one under the name `fused`.
    pub fn linears<const N: usize>(
        &mut self,
        fused: &str,
        biased: bool,
        rows: [Row; N],
    ) -> Result<[Linear<W>; N], Error> {
        let bias_rows = rows.each_ref().map(Row::bias);
        let weights = self.claim_joined(rows, fused, false)?;
        let mut biases = Vec::new();
        if let Some(parts) = self.claim_fused(&bias_rows, &format!("{fused}.bias"), false)? {
            biases.extend(parts.map(Some));
        } else {
            for row in bias_rows {
                biases.push(self.claim_if_there(row, biased)?);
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
        let mut row = self.row("", name, [len], Role::Constant);
        let values = self.store.values(&row)?.or(values.map(<[f32]>::to_vec));
        if let Some(values) = &values {
            row.origin = Origin::Computed(values.clone());
            self.rows.push(row);
        }
        Ok(values)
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
        let place = Place {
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

    /// A row that is not claimed yet, and may still be transformed.
    pub fn row<const N: usize>(&self, source: &str, name: &str, shape: [usize; N], role: Role) -> Row {
        self.exact_row(&format!("{source}.weight"), &format!("{name}.weight"), &shape, role)
    }

    pub fn bias_row(&self, source: &str, name: &str, len: usize) -> Row {
        self.exact_row(&format!("{source}.bias"), &format!("{name}.bias"), &[len], Role::Bias)
    }

    pub fn exact_row(&self, source: &str, name: &str, shape: &[usize], role: Role) -> Row {
        let part = self.part(source, shape);
        let origin = Origin::Checkpoint { name: part.tensor.clone(), assembly: Assembly::of(vec![part]) };
        Row { name: self.name(name), origin, shape: shape.to_vec(), role, layer: self.place.layer }
    }

    /// A whole source tensor of this layer.
    pub fn part(&self, source: &str, shape: &[usize]) -> Part {
        Part::whole(format!("{}{source}", self.place.source_prefix), shape)
    }

    /// A GGUF name in this layer.
    fn name(&self, name: &str) -> String {
        format!("{}{name}", self.place.prefix)
    }

    /// Whether the store has a tensor that may be absent. `expected` decides when there is only a config.
    pub fn has(&self, row: &Row, expected: bool) -> bool {
        self.store.has(&self.respelled(row.clone()), expected)
    }

    /// Whether to take this one of two forms that a GGUF file may have. Conversion takes it if `preferred`,
    /// unless it joins matrices that each have a scale, for which one tensor has no room.
    pub fn has_form(&self, row: &Row, preferred: bool) -> bool {
        if self.store.is_gguf() {
            return self.store.has(row, preferred);
        }
        preferred && !self.store.has_scaled_blocks(&self.respelled(row.clone()))
    }

    /// Whether there is a checkpoint, and it has this tensor.
    pub fn has_source(&self, part: &Part) -> bool {
        self.spelling_of(part).is_some()
    }

    pub fn claim(&mut self, row: Row) -> Result<W, Error> {
        let row = self.respelled(row);
        let mut weight = self.store.bind(&row)?;
        // A family that has claimed a matrix's scale applies it itself.
        let (scale, mut in_layer) =
            (row.companion("scale"), self.rows.iter().rev().take_while(|other| other.layer == row.layer));
        if !in_layer.any(|other| Some(&other.name) == scale.as_ref()) {
            weight = self.store.scaled(weight, &row)?;
        }
        self.rows.push(row);
        Ok(weight)
    }

    pub fn claim_if_there(&mut self, row: Row, expected: bool) -> Result<Option<W>, Error> {
        self.has(&row, expected).then(|| self.claim(row)).transpose()
    }

    /// Claims a tensor if it is there, or if it is `required`.
    pub fn claim_or_do_without(&mut self, row: Row, required: bool) -> Result<Option<W>, Error> {
        (required || self.has(&row, false)).then(|| self.claim(row)).transpose()
    }

    /// Claims matrices of one input, which a GGUF file may hold as one under the name `fused`.
    /// Conversion joins them if `fuse`.
    pub fn claim_joined<const N: usize>(
        &mut self,
        rows: [Row; N],
        fused: &str,
        fuse: bool,
    ) -> Result<[W; N], Error> {
        if let Some(parts) = self.claim_fused(&rows, &format!("{fused}.weight"), fuse)? {
            return Ok(parts);
        }
        let apart = rows.into_iter().map(|row| self.claim(row)).collect::<Result<Vec<_>, _>>()?;
        let mut apart = apart.into_iter();
        Ok(std::array::from_fn(|_| apart.next().expect("each row has a weight")))
    }

    /// The parts of the tensor `name`, if the store holds these rows in that form.
    pub fn claim_fused<const N: usize>(
        &mut self,
        rows: &[Row; N],
        name: &str,
        fuse: bool,
    ) -> Result<Option<[W; N]>, Error> {
        let fused = Row::joined(rows, self.name(name));
        if !self.has_form(&fused, fuse) {
            return Ok(None);
        }
        let whole = self.claim(fused)?;
        let mut end = 0;
        Ok(Some(rows.each_ref().map(|row| {
            let start = end;
            end += row.height();
            self.store.slice(&whole, start..end)
        })))
    }

    /// The rows, unless the store has a tensor that none of them claims.
    pub fn finish(self) -> Result<Vec<Row>, Error> {
        self.finish_among(|_| true)
    }

    /// [`Tensors::finish`], for a description of only some of the store's tensors.
    pub fn finish_among(self, is_own: impl Fn(&&str) -> bool) -> Result<Vec<Row>, Error> {
        let claimed: HashSet<_> = self.rows.iter().flat_map(|row| self.store.names_of(row)).collect();
        let mut names = self.store.names();
        names.retain(is_own);
        names.retain(|name| {
            !claimed.contains(*name) && !self.skipped.iter().any(|fragment| name.contains(fragment))
        });
        match names.first() {
            Some(name) => Err(Error::UnclaimedTensor { name: (*name).to_owned(), count: names.len() }),
            None => Ok(self.rows),
        }
    }

    fn respelled(&self, row: Row) -> Row {
        row.edit(|assembly| {
            for part in &mut assembly.parts {
                if let Some(tensor) = self.spelling_of(part) {
                    part.tensor = tensor;
                }
            }
        })
    }

    /// The first of a source's spellings that the checkpoint has.
    fn spelling_of(&self, part: &Part) -> Option<String> {
        let mut spellings = vec![part.tensor.clone()];
        for (usual, other) in &self.aliases {
            let affected = spellings.iter().filter(|name| name.contains(usual));
            spellings.extend(affected.map(|name| name.replacen(usual, other, 1)).collect::<Vec<_>>());
        }
        spellings.into_iter().find(|name| self.store.has_source(&name.replace(EXPERT, "0")))
    }
}
