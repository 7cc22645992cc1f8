//! Chooses each request's drafter and how many drafts it gets, for the most tokens a second from the whole step:
//! `(requests + expected accepted drafts) / (the step's cost + the drafters')`.

use super::costs::Costs;
use super::drafter::{DraftEffort, Offer};
use super::odds::Odds;

/// A gain smaller than this is within the error of the figures.
const LEAST_GAIN: f64 = 1.04;
/// A backlog is prefilled once, and repays over this many steps.
const REPAYMENT: f64 = 32.0;
/// The rows of a backlog that cost as much as a pass of one.
const ROWS_A_PASS: f64 = 4.0;

/// One drafter's offer to one request.
pub(super) struct Bid<'a> {
    pub odds: Odds<'a>,
    pub offer: Offer,
    pub run: usize,
    /// What a pass of the drafter costs, in steps.
    pub pass: f64,
}

impl Bid<'_> {
    pub fn backlog_cost(&self) -> f64 {
        self.pass * backlog_passes(self.offer.backlog)
    }

    pub fn cost(&self, drafts: usize, costs: &Costs) -> f64 {
        self.pass * passes(self.odds.effort, drafts, costs)
    }

    fn expected(&self, drafts: usize) -> f64 {
        let survival = (self.run..self.run + drafts).scan(1.0, |all_pass, run| {
            *all_pass *= self.odds.chance(run);
            Some(*all_pass)
        });
        survival.sum()
    }
}

pub(super) fn passes(effort: DraftEffort, drafts: usize, costs: &Costs) -> f64 {
    match effort {
        DraftEffort::Free => 0.0,
        DraftEffort::Chain => drafts as f64,
        DraftEffort::Block => costs.of(drafts + 1),
    }
}

/// The first token is computed by the first pass.
pub(super) fn backlog_passes(backlog: usize) -> f64 {
    backlog.saturating_sub(1) as f64 / ROWS_A_PASS
}

/// The step that is being put together.
#[derive(Clone, Copy)]
pub(super) struct Round {
    pub rows: usize,
    tokens: f64,
    drafting: f64,
}

impl Round {
    pub fn plain(requests: usize) -> Self {
        Self { rows: requests, tokens: requests as f64, drafting: 0.0 }
    }

    pub fn with(self, bid: &Bid, drafts: usize, costs: &Costs) -> Self {
        Self {
            rows: self.rows + drafts,
            tokens: self.tokens + bid.expected(drafts),
            drafting: self.drafting + bid.cost(drafts, costs) + bid.backlog_cost() / REPAYMENT,
        }
    }

    fn speed(self, costs: &Costs) -> f64 {
        self.tokens / (costs.of(self.rows) + self.drafting)
    }

    /// The best bid and its number of drafts, up to `most`. If it `may_decline`, only one that gains.
    pub fn choose(
        self,
        bids: &[Bid],
        most: usize,
        may_decline: bool,
        costs: &Costs,
    ) -> Option<(usize, usize)> {
        let options = bids
            .iter()
            .enumerate()
            .flat_map(|(nth, bid)| (1..=most.min(bid.offer.most)).map(move |drafts| (nth, drafts)));
        let speeds =
            options.map(|(nth, drafts)| (self.with(&bids[nth], drafts, costs).speed(costs), (nth, drafts)));
        let (speed, best) = speeds.max_by(|a, b| a.0.total_cmp(&b.0))?;
        // One request's gain is a smaller share of a fuller step.
        let least = self.speed(costs) * (1.0 + (LEAST_GAIN - 1.0) / self.tokens);
        (!may_decline || speed > least).then_some(best)
    }
}
