//! The tensor description: one table of source name, GGUF name, shape, role and transform.
//!
//! Invariant: every row has a tensor of its shape, and every tensor has a row or a reason to be skipped.

use std::collections::HashSet;

use hf2q_graph::{Value, Weight};

use crate::Error;
use crate::origin::{Assembly, Origin, Part, Transform};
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
        let weight = self.claim(self.row(source, name, shape, role).reordered(0, transform))?;
        let bias = self.bias_row(source, name, shape[0]).reordered(0, transform);
        Ok(Linear { weight, bias: self.claim_if_there(bias, biased)? })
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
    pub fn name(&self, name: &str) -> String {
        format!("{}{name}", self.place.prefix)
    }

    /// Whether the store has a tensor that may be absent. `expected` decides when there is only a config.
    pub fn has(&self, row: &Row, expected: bool) -> bool {
        self.store.has(&self.respelled(row.clone()), expected)
    }

    /// Whether to take this one of two forms that a GGUF file may have. Conversion takes it if `preferred`.
    pub fn has_form(&self, row: &Row, preferred: bool) -> bool {
        if self.store.is_gguf() { self.store.has(row, preferred) } else { preferred }
    }

    /// The shape that the checkpoint gives a row's first source, if there is a checkpoint.
    pub fn source_shape(&self, row: &Row) -> Option<&[usize]> {
        self.store.source_shape(&self.respelled(row.clone()).assembly()?.parts[0].tensor_of(0))
    }

    pub fn claim(&mut self, row: Row) -> Result<W, Error> {
        let row = self.respelled(row);
        let weight = self.store.bind(&row)?;
        self.rows.push(row);
        Ok(weight)
    }

    pub fn claim_if_there(&mut self, row: Row, expected: bool) -> Result<Option<W>, Error> {
        self.has(&row, expected).then(|| self.claim(row)).transpose()
    }

    /// Claims a tensor that checkpoints lay out in several ways. `usual` is the one that an error names.
    pub fn claim_any(&mut self, usual: Row, others: impl IntoIterator<Item = Row>) -> Result<W, Error> {
        let other = others.into_iter().find(|row| self.has(row, false));
        self.claim(other.unwrap_or(usual))
    }

    /// The rows, unless the store has a tensor that none of them claims.
    pub fn finish(self) -> Result<Vec<Row>, Error> {
        let claimed: HashSet<_> = self.rows.iter().flat_map(|row| self.store.names_of(row)).collect();
        let mut names = self.store.names();
        names.retain(|name| {
            !claimed.contains(*name) && !self.skipped.iter().any(|fragment| name.contains(fragment))
        });
        match names.first() {
            Some(name) => Err(Error::UnclaimedTensor { name: (*name).to_owned(), count: names.len() }),
            None => Ok(self.rows),
        }
    }

    /// Gives each source the first of its spellings that the checkpoint has.
    fn respelled(&self, row: Row) -> Row {
        row.edit(|assembly| {
            for part in &mut assembly.parts {
                let mut spellings = vec![part.clone()];
                for (usual, other) in &self.aliases {
                    let respell =
                        |part: &Part| Part { tensor: part.tensor.replacen(usual, other, 1), ..part.clone() };
                    let more: Vec<_> =
                        spellings.iter().filter(|part| part.tensor.contains(usual)).map(respell).collect();
                    spellings.extend(more);
                }
                if let Some(found) =
                    spellings.into_iter().find(|part| self.store.source_shape(&part.tensor_of(0)).is_some())
                {
                    *part = found;
                }
            }
        })
    }
}
