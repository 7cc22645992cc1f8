//! Sizes the chunks of a prompt by the clock, since a row's cost depends on the device, the model and the depth.

use std::time::Duration;

use crate::STEP_ROWS;

/// A prompt's rows may add this many usual steps to the streams' wait.
const PATIENCE: u32 = 4;
pub const FIRST_PACE: usize = 8;
const SLOWEST_PACE: usize = 2;
/// After this many steps with prompts in them, the streams get one alone, to time it again.
const STALE: usize = 64;
/// With no stream waiting, this only bounds how long a newcomer does.
const IDLE_PATIENCE: Duration = Duration::from_millis(200);

/// What the latest step with a prompt in it showed. A row costs no more at a lesser depth, so a prompt that
/// is little further on need not start slowly.
#[derive(Clone, Copy)]
struct Precedent {
    pace: usize,
    depth: usize,
    usual: Duration,
}

#[derive(Default)]
pub struct ChunkedPrefill {
    /// A step of the streams alone.
    usual: Option<Duration>,
    precedent: Option<Precedent>,
    mixed_steps: usize,
    is_odd_step: bool,
}

impl ChunkedPrefill {
    /// True on every other call.
    pub fn take_turn(&mut self) -> bool {
        self.is_odd_step ^= true;
        !self.is_odd_step
    }

    /// The rows of prompts that the next step may hold beside streams, if its leader has this pace and depth.
    pub fn allow(&self, pace: usize, depth: usize) -> usize {
        let Some(usual) = self.usual else { return 0 };
        match self.precedent {
            _ if self.mixed_steps >= STALE => 0,
            Some(precedent) if depth <= precedent.depth + STEP_ROWS => {
                let share = usual.div_duration_f64(precedent.usual).min(1.0);
                pace.max((precedent.pace as f64 * share) as usize)
            }
            _ => pace,
        }
    }

    /// How long other work may take before the next step.
    pub fn patience(&self, has_streams: bool) -> Duration {
        if has_streams { self.usual.unwrap_or_default() * 2 } else { IDLE_PATIENCE }
    }

    /// Learns from a step that had streams in it. `lead` is the pace and the depth of the prompt which led it.
    pub fn record(&mut self, took: Duration, prompt_rows: usize, lead: Option<(&mut usize, usize)>) {
        match (self.usual, lead) {
            _ if prompt_rows == 0 => {
                // A step that the system held up must not license long ones.
                self.usual = Some(self.usual.map_or(took, |usual| took.min(usual * 3 / 2)));
                self.mixed_steps = 0;
            }
            (Some(usual), Some((pace, depth))) => {
                let added = took.saturating_sub(usual).max(took / 16).max(Duration::from_nanos(1));
                let fitting = prompt_rows as f64 * (usual * PATIENCE).div_duration_f64(added);
                *pace = (fitting as usize).clamp(SLOWEST_PACE, STEP_ROWS.min(2 * prompt_rows.max(*pace)));
                self.precedent = Some(Precedent { pace: (*pace).min(2 * prompt_rows), depth, usual });
                self.mixed_steps += 1;
            }
            _ => {}
        }
    }
}
