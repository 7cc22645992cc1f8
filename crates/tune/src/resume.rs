//! What a sweep keeps in the store after each layer.

use hf2q_graph::ValueId;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::balance::Balance;
use crate::layer_rounding::Sparse;
use crate::layers::Carried;
use crate::{Result, WorkStore};

/// No tensor has this name.
const STATE_NAME: &str = "the gradients between two layers";

fn balance_name(layer: usize) -> String {
    format!("the balance of layer {layer}")
}

/// The first line of a file of rows, which follow it.
#[derive(Serialize, Deserialize)]
struct RowsHeader<T> {
    notes: T,
    /// For each chunk, its values' numbers and lengths.
    values: Vec<Vec<(usize, usize)>>,
}

pub fn keep_rows(store: &WorkStore, name: &str, notes: impl Serialize, chunks: &[Carried]) -> Result<()> {
    let lengths = |chunk: &Carried| chunk.iter().map(|(id, rows)| (id.0, rows.len())).collect();
    let header = RowsHeader { notes, values: chunks.iter().map(lengths).collect() };
    let mut line = serde_json::to_vec(&header).unwrap_or_default();
    line.push(b'\n');
    let rows = chunks.iter().flat_map(Carried::values).map(|rows| bytemuck::cast_slice(rows));
    store.keep(name, &[&line[..]].into_iter().chain(rows).collect::<Vec<_>>().concat())
}

/// `None` if the file is missing or damaged.
pub fn load_rows<T: DeserializeOwned>(store: &WorkStore, name: &str) -> Option<(T, Vec<Carried>)> {
    let bytes = store.get(name)?;
    let line_end = bytes.iter().position(|byte| *byte == b'\n')?;
    let header: RowsHeader<T> = serde_json::from_slice(&bytes[..line_end]).ok()?;
    let mut rest = &bytes[line_end + 1..];
    let mut chunks = Vec::new();
    for lengths in header.values {
        let mut chunk = Carried::new();
        for (id, len) in lengths {
            let rows = rest.split_off(..len.checked_mul(size_of::<f32>())?)?;
            chunk.insert(ValueId(id), bytemuck::pod_collect_to_vec(rows));
        }
        chunks.push(chunk);
    }
    Some((header.notes, chunks))
}

/// How far the way back from the head has come.
pub struct SweepState {
    pub layers_left: usize,
    /// For each chunk, those of what leaves the last layer that is left.
    pub gradients: Vec<Carried>,
    pub balance: Balance,
    pub sparse: Vec<Sparse>,
}

impl SweepState {
    pub fn new(layers: usize, chunks: usize) -> Self {
        let gradients = vec![Carried::new(); chunks];
        Self { layers_left: layers, gradients, balance: Balance::new(), sparse: Vec::new() }
    }

    /// `None` if any of it is missing or damaged.
    pub fn load(store: &WorkStore, layers: usize) -> Option<Self> {
        let ((layers_left, sparse), gradients) = load_rows(store, STATE_NAME)?;
        let mut balance = Balance::new();
        for layer in layers_left..layers {
            let of_layer: Balance = serde_json::from_slice(&store.get(&balance_name(layer))?).ok()?;
            balance.extend(of_layer);
        }
        Some(Self { layers_left, gradients, balance, sparse })
    }

    /// Notes that the gradients have passed another layer, whose tensors are in the store, and saves the state.
    pub fn finish_layer(&mut self, balance: Balance, sparse: Vec<Sparse>, store: &WorkStore) -> Result<()> {
        self.layers_left -= 1;
        store.keep(&balance_name(self.layers_left), &serde_json::to_vec(&balance).unwrap_or_default())?;
        self.balance.extend(balance);
        self.sparse.splice(..0, sparse);
        keep_rows(store, STATE_NAME, (self.layers_left, &self.sparse), &self.gradients)
    }
}
