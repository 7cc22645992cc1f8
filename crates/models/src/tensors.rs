//! The tensor description: one table of source name, GGUF name, shape, role and transform.
//!
//! Invariant: every row has a tensor of its shape, and every tensor has a row or a reason to be skipped.

use std::collections::HashSet;

use hf2q_graph::{Value, Weight};

use crate::Error;

/// What a tensor is for. A quantization recipe sees nothing else of the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Embedding,
    Output,
    AttnQ,
    AttnK,
    AttnV,
    AttnOut,
    FfnGate,
    FfnUp,
    FfnDown,
    Norm,
    Bias,
    /// Numbers that follow from the config, and were not trained.
    Constant,
}

/// How a GGUF tensor's rows, or a vector's elements, come from the checkpoint's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transform {
    Keep,
    /// Interleaves the two halves of each head of this size, so that the rope turns neighbours.
    PairHalves(usize),
}

impl Transform {
    /// The checkpoint's row that becomes this one.
    pub fn source_row(self, row: usize) -> usize {
        match self {
            Transform::Keep => row,
            Transform::PairHalves(head) => row - row % head + row % 2 * (head / 2) + row % head / 2,
        }
    }

    /// Rows move only within runs of this many.
    pub fn period(self) -> usize {
        match self {
            Transform::Keep => 1,
            Transform::PairHalves(head) => head,
        }
    }
}

/// Where conversion gets a tensor's values.
#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    Checkpoint { name: String, transform: Transform },
    Computed(Vec<f32>),
}

impl Origin {
    pub fn transform(&self) -> Transform {
        if let Origin::Checkpoint { transform, .. } = self { *transform } else { Transform::Keep }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    /// The name in a GGUF file.
    pub name: String,
    pub origin: Origin,
    /// Outermost axis first: a matrix is `[outputs, inputs]`.
    pub shape: Vec<usize>,
    pub role: Role,
    /// The layer that holds it, if one does.
    pub layer: Option<usize>,
}

/// Where a description's tensors are looked up.
pub trait Store {
    type Weight;

    /// The row's name in this store.
    fn name_of<'r>(&self, row: &'r Row) -> Option<&'r str>;
    /// Whether the store has a tensor that may be absent. `expected` is what the config says.
    fn has(&self, row: &Row, expected: bool) -> bool;
    /// Checks a row against its tensor.
    fn bind(&self, row: &Row) -> Result<Self::Weight, Error>;
    /// The values of a computed row, if the store keeps them.
    fn values(&self, _row: &Row) -> Result<Option<Vec<f32>>, Error> {
        Ok(None)
    }
    fn names(&self) -> Vec<&str>;
}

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

/// Collects a family's rows. Names are given without `.weight` or `.bias`.
pub struct Tensors<'a, W> {
    store: &'a dyn Store<Weight = W>,
    rows: Vec<Row>,
    skipped: Vec<&'static str>,
    /// The layer being described, with the prefixes of its source names and its GGUF names.
    layer: Option<(usize, [String; 2])>,
}

impl<'a, W> Tensors<'a, W> {
    pub fn new(store: &'a dyn Store<Weight = W>) -> Self {
        Tensors { store, rows: Vec::new(), skipped: Vec::new(), layer: None }
    }

    pub fn weight<const N: usize>(
        &mut self,
        source: &str,
        name: &str,
        shape: [usize; N],
        role: Role,
    ) -> Result<W, Error> {
        self.claim(self.row([source, name], "weight", &shape, role, Transform::Keep))
    }

    /// A weight that the model uses if it is there.
    pub fn optional(
        &mut self,
        source: &str,
        name: &str,
        shape: [usize; 2],
        role: Role,
    ) -> Result<Option<W>, Error> {
        self.claim_if_there(self.row([source, name], "weight", &shape, role, Transform::Keep), false)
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
        let weight = self.claim(self.row([source, name], "weight", &shape, role, transform))?;
        let bias = self
            .claim_if_there(self.row([source, name], "bias", &shape[..1], Role::Bias, transform), biased)?;
        Ok(Linear { weight, bias })
    }

    /// A vector that conversion computes from the config, and that loading reads back, if there is one.
    pub fn computed(
        &mut self,
        name: &str,
        len: usize,
        values: Option<&[f32]>,
    ) -> Result<Option<Vec<f32>>, Error> {
        let mut row = self.row(["", name], "weight", &[len], Role::Constant, Transform::Keep);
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
        let mut layers = Vec::new();
        for index in 0..count {
            self.layer = Some((index, [source, name].map(|prefix| format!("{prefix}.{index}."))));
            layers.push(layer(self)?);
        }
        self.layer = None;
        Ok(layers)
    }

    /// Leaves out the tensors whose names end with `ending`.
    pub fn skip(&mut self, ending: &'static str) {
        self.skipped.push(ending);
    }

    /// The rows, unless the store has a tensor that none of them claims.
    pub fn finish(self) -> Result<Vec<Row>, Error> {
        let claimed: HashSet<_> = self.rows.iter().filter_map(|row| self.store.name_of(row)).collect();
        let mut names = self.store.names();
        names.retain(|name| {
            !claimed.contains(name) && !self.skipped.iter().any(|ending| name.ends_with(ending))
        });
        match names.first() {
            Some(name) => Err(Error::UnclaimedTensor { name: (*name).to_owned(), count: names.len() }),
            None => Ok(self.rows),
        }
    }

    fn row(&self, stems: [&str; 2], suffix: &str, shape: &[usize], role: Role, transform: Transform) -> Row {
        let prefix = |side: usize| self.layer.as_ref().map_or("", |(_, prefixes)| &prefixes[side]);
        let [source, name] = [0, 1].map(|side| format!("{}{}.{suffix}", prefix(side), stems[side]));
        let layer = self.layer.as_ref().map(|(index, _)| *index);
        Row {
            name,
            origin: Origin::Checkpoint { name: source, transform },
            shape: shape.to_vec(),
            role,
            layer,
        }
    }

    fn claim(&mut self, row: Row) -> Result<W, Error> {
        let weight = self.store.bind(&row)?;
        self.rows.push(row);
        Ok(weight)
    }

    fn claim_if_there(&mut self, row: Row, expected: bool) -> Result<Option<W>, Error> {
        self.store.has(&row, expected).then(|| self.claim(row)).transpose()
    }
}
