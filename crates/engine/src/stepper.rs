//! The boundary between the scheduler and a model, behind which tests put a scripted one.

use std::sync::Arc;
use std::time::Duration;

use hf2q_graph::{Drawn, Draws, State};
use hf2q_state::PagePool;

use crate::vision::PromptImages;
use crate::{Error, Feed};

/// What the scheduler needs of a model.
pub(crate) trait Stepper {
    /// It has room for at least one sequence of the whole context.
    fn pool(&self) -> &PagePool;

    fn state(&self) -> Arc<dyn State>;

    /// The most rows in a step, which is at least [`STEP_ROWS`](crate::STEP_ROWS).
    fn rows(&self) -> usize;

    /// The most rows of logits from a step.
    fn outputs(&self) -> usize;

    /// Whether requests may be sampled on several threads.
    fn leaves_cores_idle(&self) -> bool;

    /// Whether a few prompt tokens cost nearly as much as hundreds, since they bring most experts over the bus.
    fn streams_experts(&self) -> bool;

    fn is_lost(&self) -> bool;

    /// The time since some fixed moment.
    fn clock(&self) -> Duration;

    /// Runs a step, and lets no sequence grow. `images` has each feed's prompt images. Only one that `has_drafts` can be rewound.
    fn attempt(
        &mut self,
        feeds: &mut [Feed],
        images: &[&PromptImages],
        draws: Draws,
        has_drafts: bool,
    ) -> Result<Drawn<'_>, Error>;

    /// What a drafter reads of the model, for each output row of the last step. Most need nothing.
    fn drafter_states(&mut self) -> Result<&[f32], Error>;

    /// Makes the state what it would be had each feed of the last step ended after so many rows.
    fn rewind(&mut self, kept: &[usize]) -> Result<(), Error>;
}
