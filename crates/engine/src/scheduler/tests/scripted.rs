//! A model whose logits depend on all that it reads of a sequence's pages, window and recurrent state, so that a lost,
//! repeated or misplaced row changes the output. Its clock counts rows.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use hf2q_formats::gguf::Metadata;
use hf2q_graph::{Draw, Drawn, Draws, KvCacheShape, KvType, Mask, PAGE_ROWS, State, StateLayout, UnitKind};
use hf2q_state::{PagePool, Room};
use hf2q_text::Tokenizer;

use crate::stepper::Stepper;
use crate::{Error, Feed, STEP_ROWS};

const TOKENS: [&str; 8] = ["a", "b", "c", "Ã", "©", "<|next|>", "</s>", "[PAD7]"];
pub const END: u32 = 6;
/// It is never sampled, and a step that reads it fails.
pub const POISON: u32 = 7;
pub const CONTEXT: usize = 10 * PAGE_ROWS;
/// What a step costs beside its rows, in rows.
pub const STEP_COST: u64 = 10;

pub fn tokenizer() -> Tokenizer {
    let mut metadata = Metadata::default();
    metadata.set("tokenizer.ggml.model", "gpt2");
    metadata.set("tokenizer.ggml.pre", "gpt-2");
    metadata.set("tokenizer.ggml.tokens", TOKENS.map(String::from).to_vec());
    metadata.set("tokenizer.ggml.token_type", vec![1, 1, 1, 1, 1, 3, 3, 5]);
    metadata.set("tokenizer.ggml.merges", Vec::<String>::new());
    Tokenizer::from_metadata(&metadata).unwrap()
}

/// Makes the logits that follow a history, given a hash of all that was read.
pub type Script = fn(&[u32], u64) -> [f32; 8];

/// Padding is likeliest, and the end is rare.
pub fn scrambled(_: &[u32], hash: u64) -> [f32; 8] {
    let mut logits = hash.to_le_bytes().map(|byte| f32::from(byte) / 32.0);
    logits[END as usize] = 1.0;
    logits[POISON as usize] = 50.0;
    logits
}

/// Each token follows the one before it: `abcé`, a control token, and the end.
pub fn counting(history: &[u32], _: u64) -> [f32; 8] {
    std::array::from_fn(
        |id| if id as u32 == (history[history.len() - 1] + 1) % (END + 1) { 99.0 } else { 0.0 },
    )
}

pub fn cycling(history: &[u32], _: u64) -> [f32; 8] {
    counting(&[history.len() as u32 % 2], 0)
}

pub fn scripted_fault() -> Error {
    hf2q_graph::Error::ForeignState.into()
}

fn mix(hash: u64, word: u32) -> u64 {
    (hash ^ u64::from(word)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(23)
}

#[derive(Clone, Copy, Debug)]
pub struct ScriptedShape {
    pub window: Option<usize>,
    pub is_recurrent: bool,
    pub pages: usize,
    pub slots: usize,
    pub snapshots: usize,
}

pub const DENSE: ScriptedShape =
    ScriptedShape { window: None, is_recurrent: false, pages: 40, slots: 4, snapshots: 16 };
pub const SHAPES: [ScriptedShape; 4] = [
    DENSE,
    ScriptedShape { is_recurrent: true, ..DENSE },
    ScriptedShape { window: Some(70), ..DENSE },
    ScriptedShape { window: Some(9), is_recurrent: true, ..DENSE },
];

/// Every unit is a page of words.
struct ScriptedState(StateLayout, Mutex<[Vec<[u32; PAGE_ROWS]>; 3]>);

impl State for ScriptedState {
    fn layout(&self) -> &StateLayout {
        &self.0
    }

    fn arrangement(&self) -> &'static str {
        "scripted"
    }

    fn save(&self, kind: UnitKind, unit: u32) -> Result<Vec<u8>, hf2q_graph::Error> {
        Ok(self.1.lock().unwrap()[kind as usize][unit as usize].map(u32::to_le_bytes).concat())
    }

    fn load(&self, kind: UnitKind, unit: u32, bytes: &[u8]) -> Result<(), hf2q_graph::Error> {
        self.1.lock().unwrap()[kind as usize][unit as usize] =
            std::array::from_fn(|at| u32::from_le_bytes(bytes.as_chunks().0[at]));
        Ok(())
    }
}

pub struct Scripted {
    pub pool: PagePool,
    store: Arc<ScriptedState>,
    logits: Vec<f32>,
    choices: Vec<u32>,
    /// Of each feed in the last step: its new slot, and its recurrent state after each row.
    journal: Vec<(u32, Vec<u32>)>,
    /// Of each output row.
    indices: Vec<f32>,
    pub fails_to_rewind: bool,
    /// What others add to the clock.
    pub waited: Arc<Mutex<Duration>>,
    script: Script,
    /// Each step's rows, by sequence.
    pub steps: Vec<Vec<usize>>,
    /// Whether poison takes the whole device with it.
    pub is_fragile: bool,
    is_lost: bool,
    pub step_rows: usize,
    pub streams_experts: bool,
}

impl Scripted {
    pub fn new(shape: ScriptedShape, script: Script) -> Self {
        let room = Room { sequences: shape.slots, step_rows: STEP_ROWS, snapshots: shape.snapshots };
        let cache = KvCacheShape::new(1, 1, 0);
        let layout = StateLayout {
            kv_caches: [cache]
                .into_iter()
                .chain(shape.window.map(|_| KvCacheShape { window: shape.window, ..cache }))
                .collect(),
            kv_type: KvType::F32,
            pages: shape.pages,
            window_pages: shape.window.map_or(0, |window| room.window_pages(window)),
            recurrent_states: vec![PAGE_ROWS; usize::from(shape.is_recurrent)],
            recurrent_slots: room.recurrent_slots(),
        };
        let units = UnitKind::ALL.map(|kind| vec![[u32::MAX; PAGE_ROWS]; layout.units(kind)]);
        let pool = PagePool::of(&layout);
        let store = Arc::new(ScriptedState(layout, Mutex::new(units)));
        Self {
            pool,
            store,
            logits: Vec::new(),
            choices: Vec::new(),
            journal: Vec::new(),
            indices: Vec::new(),
            fails_to_rewind: false,
            waited: Arc::default(),
            script,
            steps: Vec::new(),
            is_fragile: false,
            is_lost: false,
            step_rows: STEP_ROWS,
            streams_experts: false,
        }
    }

    pub fn rows(&self) -> usize {
        self.steps.iter().flatten().sum()
    }

    /// Commits nothing.
    fn compute(&mut self, feeds: &mut [Feed]) -> Result<(), Error> {
        let rows: Vec<_> = feeds.iter().map(|feed| feed.tokens.len()).collect();
        assert!((1..=self.step_rows).contains(&rows.iter().sum()) && !rows.contains(&0));
        assert!(feeds.iter().map(|feed| feed.outputs).sum::<usize>() <= self.outputs());
        self.steps.push(rows);
        if self.is_lost || feeds.iter().any(|feed| feed.tokens.contains(&POISON)) {
            self.is_lost = self.is_fragile;
            return Err(scripted_fault());
        }
        self.logits.clear();
        self.journal.clear();
        self.indices.clear();
        let layout = &self.store.0;
        let [pages, windows, recurrent_states] = &mut *self.store.1.lock().unwrap();
        for Feed { sequence, tokens, outputs } in feeds {
            let first = sequence.len();
            let end = sequence.len() + tokens.len();
            let block_table = sequence.block_table();
            assert!(end <= CONTEXT);
            let is_recurrent = !layout.recurrent_states.is_empty();
            let mut recurrent = if is_recurrent && first > 0 {
                recurrent_states[block_table.slots.from as usize][0]
            } else {
                0
            };
            let mut after_each = Vec::new();
            for (index, &token) in (first..).zip(*tokens) {
                pages[block_table.pages[index / PAGE_ROWS] as usize][index % PAGE_ROWS] = token;
                if layout.window().is_some() {
                    windows[block_table.window_pages[index / PAGE_ROWS] as usize][index % PAGE_ROWS] = token;
                }
                recurrent = if is_recurrent { mix(recurrent.into(), token + 1) as u32 } else { 0 };
                after_each.push(recurrent);
                if end - index <= *outputs {
                    self.indices.push(index as f32);
                    let history: Vec<_> = (0..=index)
                        .map(|at| pages[block_table.pages[at / PAGE_ROWS] as usize][at % PAGE_ROWS])
                        .collect();
                    let seen = layout
                        .window()
                        .map_or(0..0, |window| Mask::Window(window).first_seen(index)..index + 1);
                    let recent = seen
                        .map(|at| windows[block_table.window_pages[at / PAGE_ROWS] as usize][at % PAGE_ROWS]);
                    let hash = history.iter().copied().chain(recent).chain([recurrent]).fold(1, mix);
                    self.logits.extend((self.script)(&history, hash));
                }
            }
            self.journal.push((block_table.slots.to, after_each));
            if is_recurrent {
                recurrent_states[block_table.slots.to as usize][0] = recurrent;
            }
        }
        Ok(())
    }
}

impl Stepper for Scripted {
    fn pool(&self) -> &PagePool {
        &self.pool
    }

    fn state(&self) -> Arc<dyn State> {
        self.store.clone()
    }

    fn rows(&self) -> usize {
        self.step_rows
    }

    fn outputs(&self) -> usize {
        8
    }

    fn leaves_cores_idle(&self) -> bool {
        true
    }

    fn streams_experts(&self) -> bool {
        self.streams_experts
    }

    fn is_lost(&self) -> bool {
        self.is_lost
    }

    fn clock(&self) -> Duration {
        Duration::from_millis(self.rows() as u64 + STEP_COST * self.steps.len() as u64)
            + *self.waited.lock().unwrap()
    }

    /// It chooses greedy rows itself, as a GPU would.
    fn attempt(
        &mut self,
        feeds: &mut [Feed],
        _: &[&crate::vision::PromptImages],
        draws: Draws,
        has_drafts: bool,
    ) -> Result<Drawn<'_>, Error> {
        self.compute(feeds)?;
        self.journal.retain(|_| has_drafts);
        let all = std::mem::take(&mut self.logits);
        let mut undecided = Vec::new();
        assert_eq!(all.len(), 8 * draws.rows.len());
        let choose = |(logits, draw): (&[f32], &Option<Draw>)| match draw {
            Some(draw) if draw.temperature == 0.0 => {
                let mut allowed = logits[..draws.banned[0] as usize].to_vec();
                for &end in draws.ends.iter().filter(|_| !draw.may_end) {
                    allowed[end as usize] = f32::NEG_INFINITY;
                }
                hf2q_graph::first_maximum(&allowed)
            }
            _ => {
                undecided.extend_from_slice(logits);
                Drawn::UNDECIDED
            }
        };
        self.choices = all.chunks(8).zip(draws.rows).map(choose).collect();
        self.logits = undecided;
        Ok(Drawn::new(&self.choices, &self.logits, 8))
    }

    fn drafter_states(&mut self) -> Result<&[f32], Error> {
        Ok(&self.indices)
    }

    fn rewind(&mut self, kept: &[usize]) -> Result<(), Error> {
        assert_eq!(kept.len(), self.journal.len());
        if std::mem::take(&mut self.fails_to_rewind) {
            return Err(scripted_fault());
        }
        if self.store.0.recurrent_states.is_empty() {
            return Ok(());
        }
        let recurrent_states = &mut self.store.1.lock().unwrap()[UnitKind::Recurrent as usize];
        for ((slot, values), kept) in self.journal.iter().zip(kept) {
            recurrent_states[*slot as usize][0] = values[kept - 1];
        }
        Ok(())
    }
}
