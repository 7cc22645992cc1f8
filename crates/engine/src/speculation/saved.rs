//! Lets runs with different drafters, or with none, share a saved prefix cache.
//!
//! A unit is the model's bytes. A drafter's may follow, and then 8 bytes that name it and [`MARK`]. A drafter that
//! does not find its own gets zeros, which cost it some acceptance and change no token.

use std::sync::Arc;

use hf2q_graph::{Error, Graph, Part, State, StateLayout};

/// It ends in a version.
const MARK: &[u8; 8] = b"hf2qdr\x01\x00";

pub(super) struct Saved {
    whole: Arc<dyn State>,
    /// Without the drafter's logs and folds, which come last.
    layout: StateLayout,
    drafter: Option<u64>,
}

impl Saved {
    pub fn new(whole: Arc<dyn State>, model: &Graph, drafter: u64) -> Self {
        let layout = StateLayout {
            logs: model.logs().to_vec(),
            folds: model.folds().to_vec(),
            ..whole.layout().clone()
        };
        Self { drafter: (layout != *whole.layout()).then_some(drafter), whole, layout }
    }
}

impl State for Saved {
    fn layout(&self) -> &StateLayout {
        &self.layout
    }

    fn arrangement(&self) -> &'static str {
        self.whole.arrangement()
    }

    fn save(&self, part: Part, unit: u32) -> Result<Vec<u8>, Error> {
        let mut bytes = self.whole.save(part, unit)?;
        bytes.extend(self.drafter.iter().flat_map(|drafter| [drafter.to_le_bytes(), *MARK]).flatten());
        Ok(bytes)
    }

    fn load(&self, part: Part, unit: u32, bytes: &[u8]) -> Result<(), Error> {
        let own = self.layout.unit_bytes(part) as usize;
        let named =
            bytes.strip_suffix(MARK).and_then(<[u8]>::split_last_chunk).filter(|(rest, _)| rest.len() >= own);
        let (bytes, drafter) =
            named.map_or((bytes, None), |(rest, name)| (rest, Some(u64::from_le_bytes(*name))));
        if drafter == self.drafter {
            return self.whole.load(part, unit, bytes);
        }
        let mut padded = bytes.get(..own).ok_or(Error::ForeignState)?.to_vec();
        padded.resize(self.whole.layout().unit_bytes(part) as usize, 0);
        self.whole.load(part, unit, &padded)
    }

    fn copy(&self, part: Part, from: u32, to: u32) -> Result<(), Error> {
        self.whole.copy(part, from, to)
    }
}
