//! Gives the requests their drafts. A step that reads a prompt has none, since its rows are already well spent.

use std::time::Duration;

use super::{Scheduler, Slot, Stepper};
use crate::speculation::{DecodingRequest, Speculator};
use crate::{MAX_BLOCK, STEP_ROWS};

impl<M: Stepper> Scheduler<M> {
    pub fn with_speculator(self, speculator: Option<Speculator>) -> Self {
        Self { speculator, ..self }
    }

    pub(super) fn draft(&mut self) {
        let Some(speculator) = &mut self.speculator else { return };
        speculator.retain(&self.running.iter().map(|slot| slot.number).collect::<Vec<_>>());
        let rows = self.model.outputs().min(MAX_BLOCK);
        if !(1..rows).contains(&self.running.len()) || !self.running.iter().all(Slot::is_decoding) {
            return;
        }
        let mut requests = Vec::new();
        for Slot { number, job, sequence, state, drafts, .. } in &mut self.running {
            // Drafts take only pages that no running request holds.
            let wanted = job.room_for_drafts().min(rows - 1);
            let room = if self.cache.reserve(sequence, 1 + wanted).is_ok() { wanted } else { 0 };
            requests.push(DecodingRequest { number: *number, job, sequence, state, room, drafts });
        }
        speculator.draft(&mut requests, rows, &|| self.model.clock(), &mut self.scratch);
        for Slot { job, drafts, rows, .. } in self.running.iter_mut().filter(|slot| !slot.drafts.is_empty()) {
            job.constraint.screen(drafts);
            *rows += drafts.len();
        }
    }

    /// Tells the drafters of the step that has just run.
    pub(super) fn brief_drafters(&mut self, were_decoding: &[bool], took: Duration) {
        let Some(speculator) = &mut self.speculator else { return };
        let rows = |streaming| {
            self.running
                .iter()
                .zip(were_decoding)
                .filter(move |(slot, was)| slot.rows > 0 && **was == streaming)
        };
        if rows(false).next().is_none() {
            speculator.record_step(rows(true).count(), rows(true).map(|(slot, _)| slot.rows).sum(), took);
        }
        for (slot, _) in rows(false).filter(|(slot, _)| !slot.job.is_over() && slot.job.room_for_drafts() > 0)
        {
            // A drafter reads little at a time, since requests may be waiting. None is beside a longer step.
            for _ in 0..slot.rows.div_ceil(STEP_ROWS) {
                speculator.follow(slot.number, &slot.job.tokens[..slot.sequence.len()]);
            }
        }
    }
}
