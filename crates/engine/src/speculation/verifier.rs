//! The model as the scheduler steps it: a step commits nothing, and may be kept in part.
//! A KV cache is cut by not counting its later rows. A recurrent state is replayed from its journal.

use std::iter::zip;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use hf2q_graph::{Batch, BlockTable, Buffers, Drawn, Draws, Graph, Journal, Plan, PlanLimits, State, Tap};
use hf2q_state::PagePool;

use crate::MAX_BLOCK;
use crate::stepper::Stepper;
use crate::vision::PromptImages;
use crate::{Error, Feed, Runner};

const LIMITS: PlanLimits = PlanLimits { rows: MAX_BLOCK, outputs: MAX_BLOCK, sequences: MAX_BLOCK };

pub(crate) struct Verifier {
    pub(super) runner: Runner,
    pub(super) rewinder: Option<Rewinder>,
    /// Where a chain's first state is.
    pub(super) state_tap: Option<Tap>,
    /// The state as the prefix cache sees it.
    pub(super) saved: Arc<dyn State>,
}

pub(super) struct Rewinder {
    /// The model again, for steps with drafts. A journal of a prompt's rows would take too much memory.
    journaling: Box<dyn Plan>,
    has_run: bool,
    entries: Vec<(Tap, usize)>,
    replay: Box<dyn Plan>,
    batch: Batch,
    rows: Vec<f32>,
}

impl Rewinder {
    /// What it takes beside the model.
    pub fn bytes((graph, journal): &(Graph, Journal)) -> u64 {
        let rows: usize = journal.entries.iter().map(|(_, width)| 4 * MAX_BLOCK * width).sum();
        Buffers::unfused_bytes(graph, LIMITS)
            + Buffers::unfused_bytes(&journal.replay, LIMITS)
            + 2 * rows as u64
    }

    pub fn new(runner: &Runner, (graph, journal): &(Graph, Journal)) -> Result<Self, Error> {
        Ok(Self {
            journaling: runner.plan_beside(graph, LIMITS)?,
            has_run: false,
            entries: journal.entries.clone(),
            replay: runner.plan_beside(&journal.replay, LIMITS)?,
            batch: Batch::default(),
            rows: Vec::new(),
        })
    }

    fn rewind(&mut self, step: &Batch, kept: &[usize]) -> Result<(), Error> {
        let width = self.entries.iter().map(|(_, width)| width).sum::<usize>();
        let mut first = 0;
        self.rows.resize(step.tokens().len() * width, 0.0);
        let cut = || zip(step.segments(), kept).filter(|(segment, kept)| **kept < segment.rows.len());
        for &(tap, own) in &self.entries {
            let values = self.journaling.tap(tap)?;
            for row in cut().flat_map(|(segment, kept)| segment.rows.clone().take(*kept)) {
                self.rows[row * width + first..][..own].copy_from_slice(&values[row * own..][..own]);
            }
            first += own;
        }
        self.batch.clear();
        for (segment, &kept) in cut() {
            let block_table =
                BlockTable { pages: step.pages_of(segment), window_pages: &[], slots: segment.slots };
            self.batch.begin_with_block_table(segment.first_index, block_table);
            for row in segment.rows.clone().take(kept) {
                self.batch.push_ready(&self.rows[row * width..][..width], 0, false);
            }
        }
        Ok(self.replay.run(&self.batch).map(drop)?)
    }
}

impl Verifier {
    pub fn runner(&self) -> &Runner {
        &self.runner
    }
}

impl Stepper for Verifier {
    fn pool(&self) -> &PagePool {
        self.runner.pool()
    }

    fn state(&self) -> Arc<dyn State> {
        self.saved.clone()
    }

    fn rows(&self) -> usize {
        self.runner.limits().rows
    }

    fn outputs(&self) -> usize {
        self.runner.limits().outputs
    }

    fn leaves_cores_idle(&self) -> bool {
        self.runner.device().leaves_cores_idle()
    }

    fn streams_experts(&self) -> bool {
        let device = self.runner.device();
        device.expert_cache().is_some() && !device.uses_host_memory()
    }

    fn is_lost(&self) -> bool {
        self.runner.device().is_lost() || self.runner.model().check_files().is_err()
    }

    fn clock(&self) -> Duration {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        START.elapsed()
    }

    fn attempt(
        &mut self,
        feeds: &mut [Feed],
        images: &[&PromptImages],
        draws: Draws,
        has_drafts: bool,
    ) -> Result<Drawn<'_>, Error> {
        let model = self.runner.model().clone();
        let (mut plan, batch) = self.runner.prepare_with_images(feeds, images)?;
        if let Some(rewinder) = &mut self.rewinder {
            rewinder.has_run = has_drafts;
            if has_drafts {
                plan = rewinder.journaling.as_mut();
            }
        }
        let drawn = plan.run_drawing(batch, draws)?;
        // Before any token is sent, and before any row is cached.
        model.check_files()?;
        Ok(drawn)
    }

    fn drafter_states(&mut self) -> Result<&[f32], Error> {
        match (self.state_tap, &mut self.rewinder) {
            (None, _) => Ok(&[]),
            (Some(tap), Some(rewinder)) if rewinder.has_run => Ok(rewinder.journaling.tap(tap)?),
            (Some(tap), _) => self.runner.tap(tap),
        }
    }

    fn rewind(&mut self, kept: &[usize]) -> Result<(), Error> {
        self.rewinder.as_mut().map_or(Ok(()), |rewinder| rewinder.rewind(self.runner.last_step(), kept))
    }
}
