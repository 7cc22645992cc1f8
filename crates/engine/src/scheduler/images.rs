//! Encodes the images that prefill has reached, for as long between two steps as decode can wait.

use std::sync::Arc;

use super::Scheduler;
use super::slot::Slot;
use crate::request::events::{Event, Failure};
use crate::stepper::Stepper;
use crate::vision::{Encoder, Picture};

/// A request whose prefill has stopped at an image.
struct AwaitedImage<'a> {
    picture: Arc<Picture>,
    slot: &'a mut Slot,
}

impl<M: Stepper> Scheduler<M> {
    pub fn with_encoder(self, encoder: Option<Encoder>) -> Self {
        Self { encoder, ..self }
    }

    /// One image at a time: the one that has begun, or else that of the oldest request.
    pub(super) fn encode_images(&mut self) -> Result<(), String> {
        let is_decoding = self.is_decoding();
        let patience = self.chunked_prefill.patience(is_decoding);
        let Some(encoder) = &mut self.encoder else { return Ok(()) };
        let mut awaited = Vec::new();
        for slot in self.running.iter_mut().filter(|slot| slot.restoring.is_none()) {
            let len = slot.sequence.len();
            slot.job.images.release(len);
            let Some(picture) = slot.job.images.awaited(len).cloned() else { continue };
            match encoder.remembered(&picture) {
                Some(rows) => slot.job.images.hold(len, rows),
                None => awaited.push(AwaitedImage { picture, slot }),
            }
        }
        let begun = awaited.iter().find(|image| encoder.has_begun(&image.picture));
        let Some(next) = begun.or(awaited.first()) else {
            encoder.rest();
            return Ok(());
        };

        let chosen = next.picture.clone();
        let encoded = if !is_decoding && encoder.takes_at_once(&chosen) {
            encoder.encode(&chosen).map(Some)
        } else {
            encoder.advance(&chosen, patience)
        };
        for AwaitedImage { picture, slot } in awaited {
            if !picture.is_same(&chosen) {
                continue;
            }
            match &encoded {
                Ok(None) => {}
                Ok(Some(rows)) => slot.job.images.hold(slot.sequence.len(), rows.clone()),
                Err(error) => slot.job.end(Event::Failed(Failure::Step(error.to_string()))),
            }
        }
        match encoded {
            Err(error) if self.model.is_lost() => Err(error.to_string()),
            _ => Ok(()),
        }
    }
}
