//! Gives decoding requests their drafts. A step with prefill in it has none, since its rows are already well spent.

use std::time::{Duration, Instant};

use super::Scheduler;
use super::slot::Slot;
use crate::speculation::{DecodingRequest, Speculator};
use crate::stepper::Stepper;
use crate::{MAX_BLOCK, STEP_ROWS};

impl<M: Stepper> Scheduler<M> {
    pub fn with_speculator(self, speculator: Option<Speculator>) -> Self {
        Self { speculator, ..self }
    }

    pub(super) fn draft(&mut self) {
        let grammar_wait = self.grammar_wait();
        let Some(speculator) = &mut self.speculator else { return };
        let numbers: Vec<u64> = self.running.iter().map(|slot| slot.number).collect();
        speculator.retain(&numbers);

        // A request that waits for its grammar does not keep the others from their drafts.
        let active: Vec<&mut Slot> = self.running.iter_mut().filter(|slot| !slot.job.awaits_mask()).collect();
        let rows = self.model.outputs().min(MAX_BLOCK);
        let has_spare_rows = (1..rows).contains(&active.len());
        if !has_spare_rows || !active.iter().all(|slot| slot.is_decoding()) {
            return;
        }
        let mut requests = Vec::new();
        for Slot { number, job, sequence, hidden_state, step, .. } in active {
            // Drafts take only pages that no running request holds.
            let wanted = job.room_for_drafts().min(rows - 1);
            let room = if self.cache.reserve(sequence, 1 + wanted).is_ok() { wanted } else { 0 };
            let drafts = &mut step.drafts;
            requests.push(DecodingRequest {
                number: *number,
                job,
                sequence,
                state: hidden_state,
                room,
                drafts,
            });
        }
        speculator.draft(&mut requests, rows, &|| self.model.clock(), &mut self.scratch);

        let deadline = Instant::now() + grammar_wait;
        for Slot { job, step, .. } in &mut self.running {
            if !step.drafts.is_empty() {
                job.constraint.screen(&mut step.drafts, deadline);
                step.rows += step.drafts.len();
            }
        }
    }

    /// Tells the drafters of the step that has just run.
    pub(super) fn brief_drafters(&mut self, took: Duration) {
        let Some(speculator) = &mut self.speculator else { return };
        let members: Vec<&Slot> = self.running.iter().filter(|slot| slot.step.rows > 0).collect();
        if members.is_empty() {
            return;
        }
        if members.iter().all(|slot| slot.step.is_decode) {
            let rows = members.iter().map(|slot| slot.step.rows).sum();
            speculator.record_step(members.len(), rows, took);
        }
        for slot in members {
            if slot.step.is_decode || slot.job.is_over() || slot.job.room_for_drafts() == 0 {
                continue;
            }
            // A drafter prefills little at a time, since others may be decoding. None is, beside a longer step.
            for _ in 0..slot.step.rows.div_ceil(STEP_ROWS) {
                speculator.follow(slot.number, &slot.job.tokens[..slot.sequence.len()]);
            }
        }
    }
}
