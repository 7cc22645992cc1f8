//! How far a sweep has come, as it is kept in the store after each layer.

use hf2q_graph::ValueId;

use crate::balance::Balance;
use crate::layer_rounding::Sparse;
use crate::layers::Carried;
use crate::{Result, WorkStore};

/// No tensor has this name.
const STATE_NAME: &str = "the rows between two layers";

fn balance_name(layer: usize) -> String {
    format!("the balance of layer {layer}")
}

#[derive(Default)]
pub struct SweepState {
    pub layers_done: usize,
    /// For each chunk, what the next layer takes.
    pub carried: Vec<Carried>,
    pub balance: Balance,
    pub sparse: Vec<Sparse>,
}

/// The first line of the state's file. The carried values follow it.
#[derive(serde::Serialize, serde::Deserialize)]
struct StateHeader {
    layer: usize,
    sparse: Vec<Sparse>,
    /// For each chunk, its values' numbers and lengths.
    values: Vec<Vec<(usize, usize)>>,
}

impl SweepState {
    pub fn new(chunks: usize) -> Self {
        Self { carried: vec![Carried::new(); chunks], ..Self::default() }
    }

    /// `None` if any of it is missing or damaged.
    pub fn load(store: &WorkStore) -> Option<Self> {
        let bytes = store.get(STATE_NAME)?;
        let line_end = bytes.iter().position(|byte| *byte == b'\n')?;
        let header: StateHeader = serde_json::from_slice(&bytes[..line_end]).ok()?;
        let mut rest = &bytes[line_end + 1..];
        let mut carried = Vec::new();
        for lengths in header.values {
            let mut chunk = Carried::new();
            for (id, len) in lengths {
                let rows = rest.split_off(..len.checked_mul(size_of::<f32>())?)?;
                chunk.insert(ValueId(id), bytemuck::pod_collect_to_vec(rows));
            }
            carried.push(chunk);
        }
        let mut balance = Balance::new();
        for layer in 0..header.layer {
            let of_layer: Balance = serde_json::from_slice(&store.get(&balance_name(layer))?).ok()?;
            balance.extend(of_layer);
        }
        Some(Self { layers_done: header.layer, carried, balance, sparse: header.sparse })
    }

    /// Notes that `carried` has passed another layer, whose tensors are in the store, and saves the state.
    pub fn finish_layer(&mut self, balance: Balance, sparse: Vec<Sparse>, store: &WorkStore) -> Result<()> {
        store.keep(&balance_name(self.layers_done), &serde_json::to_vec(&balance).unwrap_or_default())?;
        self.balance.extend(balance);
        self.sparse.extend(sparse);
        self.layers_done += 1;

        let lengths = |chunk: &Carried| chunk.iter().map(|(id, rows)| (id.0, rows.len())).collect();
        let values = self.carried.iter().map(lengths).collect();
        let header = StateHeader { layer: self.layers_done, sparse: self.sparse.clone(), values };
        let mut bytes = serde_json::to_vec(&header).unwrap_or_default();
        bytes.push(b'\n');
        for rows in self.carried.iter().flat_map(Carried::values) {
            bytes.extend(bytemuck::cast_slice(rows));
        }
        store.keep(STATE_NAME, &bytes)
    }
}
