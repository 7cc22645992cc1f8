//! Encodes the images that prompts have reached, for as long between two steps as the streams can wait.

use super::{Scheduler, Slot, Stepper};
use crate::request::events::{Event, Failure};
use crate::vision::Encoder;

impl<M: Stepper> Scheduler<M> {
    pub fn with_encoder(self, encoder: Option<Encoder>) -> Self {
        Self { encoder, ..self }
    }

    /// One image at a time: the one that has begun, or else that of the oldest request.
    pub(super) fn look(&mut self) -> Result<(), String> {
        let Some(encoder) = &mut self.encoder else { return Ok(()) };
        let patience = self.chunked_prefill.patience(self.running.iter().any(Slot::is_decoding));
        let mut waiting = Vec::new();
        for Slot { job, sequence, .. } in self.running.iter_mut().filter(|slot| slot.restoring.is_none()) {
            job.images.release(sequence.len());
            let Some(picture) = job.images.awaited(sequence.len()).cloned() else { continue };
            match encoder.remembered(&picture) {
                Some(rows) => job.images.hold(sequence.len(), rows),
                None => waiting.push((picture, sequence.len(), job)),
            }
        }
        let next = waiting.iter().find(|(picture, ..)| encoder.has_begun(picture)).or(waiting.first());
        let Some(chosen) = next.map(|(picture, ..)| picture.clone()) else {
            encoder.rest();
            return Ok(());
        };
        let outcome = encoder.advance(&chosen, patience);
        for (_, len, job) in waiting.into_iter().filter(|(picture, ..)| picture.is_same(&chosen)) {
            match &outcome {
                Ok(None) => {}
                Ok(Some(rows)) => job.images.hold(len, rows.clone()),
                Err(error) => job.end(Event::Failed(Failure::Step(error.to_string()))),
            }
        }
        outcome.err().filter(|_| self.model.is_lost()).map_or(Ok(()), |error| Err(error.to_string()))
    }
}
