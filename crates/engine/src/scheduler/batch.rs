//! Chooses the rows of a step, and finds the pages for them, preempting requests if it must.

use hf2q_state::OutOfPages;

use super::Scheduler;
use super::chunked_prefill::in_whole_tiles;
use super::slot::Slot;
use crate::STEP_ROWS;
use crate::request::events::{Event, Failure};
use crate::stepper::Stepper;

impl<M: Stepper> Scheduler<M> {
    /// Every decoding request gets one row, and prompts share what is left. Returns the index of the leader: the
    /// prompt with the first claim on those rows.
    pub(super) fn schedule_rows(&mut self) -> Option<usize> {
        let mut decode_rows = 0;
        for slot in &mut self.running {
            slot.step.is_decode = slot.is_decoding();
            slot.step.rows = usize::from(slot.step.is_decode);
            slot.step.snapshot_point = slot.next_snapshot_point();
            decode_rows += slot.step.rows;
        }

        let prompts = self.prefill_order();
        let leader = *prompts.first()?;
        let mut spare_rows = self.prefill_budget(&self.running[leader], decode_rows);
        let mut spare_outputs = self.model.outputs() - decode_rows;
        if let Some(image_rows) = self.running[leader].indivisible_rows()
            && (1..image_rows).contains(&spare_rows)
        {
            // The image cannot be cut to the budget. Decoding requests that leave it no room sit this step out.
            self.limit_decode_rows(STEP_ROWS - image_rows);
            spare_rows = image_rows;
        }
        for index in prompts {
            let slot = &mut self.running[index];
            slot.step.rows = match slot.indivisible_rows() {
                Some(image_rows) if image_rows <= spare_rows => image_rows,
                Some(_) => 0,
                None => slot.longest_chunk(spare_outputs).min(spare_rows),
            };
            spare_rows -= slot.step.rows;
            spare_outputs -= slot.outputs();
        }
        Some(leader)
    }

    /// Steps take turns to put the oldest prompt first and the shortest, so that neither starves.
    fn prefill_order(&mut self) -> Vec<usize> {
        let indices = 0..self.running.len();
        let mut prompts: Vec<usize> = indices.filter(|&index| self.running[index].can_prefill()).collect();
        self.shortest_first = !self.shortest_first;
        if self.shortest_first {
            prompts.sort_by_key(|&index| self.running[index].uncomputed());
        }
        prompts
    }

    /// The prompt tokens that this step may hold.
    fn prefill_budget(&self, leader: &Slot, decode_rows: usize) -> usize {
        if decode_rows == 0 {
            return self.model.rows();
        }
        let budget = if self.model.streams_experts() {
            self.chunked_prefill.budget_in_turns()
        } else {
            self.chunked_prefill.budget(leader.chunk_size, leader.sequence.len())
        };
        in_whole_tiles(budget.min(STEP_ROWS - decode_rows), decode_rows)
    }

    fn limit_decode_rows(&mut self, most: usize) {
        for slot in self.running.iter_mut().filter(|slot| slot.step.is_decode).skip(most) {
            slot.step.rows = 0;
        }
    }

    /// Finds pages for the step: free ones, then the prefix cache's, then those of the newest requests.
    pub(super) fn reserve_pages(&mut self) {
        let mut index = 0;
        while index < self.running.len() {
            match self.reserve_pages_of(index) {
                Ok(()) => index += 1,
                Err(lack) => self.preempt_newest(&lack),
            }
        }
    }

    fn reserve_pages_of(&mut self, index: usize) -> Result<(), OutOfPages> {
        let slot = &mut self.running[index];
        if slot.step.rows == 0 {
            return Ok(());
        }
        self.cache.reserve(&mut slot.sequence, slot.step.rows)
    }

    /// Puts the newest request back in the queue. If it ran alone, no wait would give it the pages, so it fails.
    fn preempt_newest(&mut self, lack: &OutOfPages) {
        let Some(mut newest) = self.running.pop() else { return };
        newest.snapshot(&mut self.cache);
        if self.running.is_empty() {
            newest.job.end(Event::Failed(Failure::Step(lack.to_string())));
        }
        self.waiting.insert(newest.number, newest.job);
        self.preemptions += 1;
    }
}
