//! Runs a round of drafting: scores the last one, asks the controller, and calls the drafters.
//! Invariant: trying a drafter that does not seem to gain takes about a hundredth of the time at most.

use std::collections::HashMap;
use std::iter::zip;
use std::time::Duration;

use super::controller::{Bid, Round, backlog_passes, passes};
use super::costs::Costs;
use super::drafter::{DecodingRequest, DraftEffort, Drafter, Offer};
use super::odds::{self, HitRates, Odds};
use crate::decode::sampler::SamplerScratch;
use crate::{MAX_BLOCK, Speculate, Speculation};

/// The share of a step that each step adds to what may be spent on probes, and the most that is saved up.
const PROBING: f64 = 0.01;
const MOST_SAVED: f64 = 4.0;
const FIRST_WAIT: usize = 8;
const LONGEST_WAIT: usize = 256;
/// After this many steps with drafts comes one without, since costs are measured against those.
const PLAIN_EVERY: usize = 48;

/// A drafter, and its record over all requests.
struct Standing {
    drafter: Box<dyn Drafter>,
    hit_rates: HitRates,
    /// What a pass costs, in steps, and how often that was measured.
    pass: f64,
    timings: usize,
}

/// One drafter's record with one request.
#[derive(Clone, Default)]
struct DraftRecord {
    hit_rates: HitRates,
    /// Its last drafts, where in the text they start, and the run before them.
    drafts: Vec<u32>,
    start: usize,
    run: usize,
    /// The steps since it drafted, and the probes since it was chosen for its own sake.
    idle: usize,
    probes: u32,
}

pub(crate) struct Speculator {
    /// Those that cost nothing come last.
    standings: Vec<Standing>,
    records: HashMap<u64, Vec<DraftRecord>>,
    settings: Speculation,
    costs: Costs,
    /// The steps' worth of time that probes may take.
    allowance: f64,
    /// The request whose prompt a drafter prefills only to be tried, and the steps that such prefill has yet to earn.
    on_trial: Option<u64>,
    debt: f64,
    since_plain: usize,
}

impl Speculator {
    /// Each drafter comes with a guess at what its pass costs, in steps of the model.
    pub fn new(drafters: Vec<(Box<dyn Drafter>, f64)>, settings: Speculation) -> Self {
        let standing =
            |(drafter, pass)| Standing { drafter, hit_rates: HitRates::default(), pass, timings: 0 };
        Self {
            standings: drafters.into_iter().map(standing).collect(),
            records: HashMap::new(),
            settings,
            costs: Costs::default(),
            allowance: 0.0,
            on_trial: None,
            debt: 0.0,
            since_plain: 0,
        }
    }

    fn may_decline(&self) -> bool {
        self.settings.mode == Speculate::Auto && self.settings.block.is_none()
    }

    /// Only these requests are still running.
    pub fn retain(&mut self, numbers: &[u64]) {
        self.records.retain(|number, _| numbers.contains(number));
        for standing in &mut self.standings {
            standing.drafter.retain(numbers);
        }
    }

    /// The model has prefilled this much of a prompt. A drafter that has not been gaining follows it only now and then.
    pub fn follow(&mut self, number: u64, tokens: &[u32]) {
        let may_decline = self.may_decline();
        let is_owed = self.on_trial == Some(number) || (self.allowance > 1.0 && self.debt <= 0.0);
        for Standing { drafter, hit_rates, pass, .. } in &mut self.standings {
            let odds = Odds { effort: drafter.effort(), overall: hit_rates, own: &HitRates::default() };
            let bid = Bid { odds, offer: Offer { most: MAX_BLOCK - 1, backlog: 0 }, run: 0, pass: *pass };
            let gains = Round::plain(1).choose(&[bid], MAX_BLOCK - 1, may_decline, &self.costs).is_some();
            if !gains && !is_owed {
                continue;
            }
            match drafter.follow(number, tokens) {
                Ok(prefilled @ 1..) if !gains => {
                    self.on_trial = Some(number);
                    self.debt += *pass * backlog_passes(prefilled);
                }
                Err(error) => tracing::debug!("the drafter did not prefill a prompt: {error}"),
                _ => {}
            }
        }
    }

    /// A step with no prompt in it took this long.
    pub fn record_step(&mut self, requests: usize, rows: usize, took: Duration) {
        if (1..=MAX_BLOCK).contains(&rows) {
            self.costs.record(rows, took);
        }
        self.since_plain = if rows > requests { self.since_plain + 1 } else { 0 };
        let repaid = self.debt.min(PROBING);
        self.debt -= repaid;
        self.allowance = (self.allowance + PROBING - repaid).clamp(-MOST_SAVED, MOST_SAVED);
    }

    /// Gives the requests their drafts, for a step of at most `rows` rows.
    pub fn draft(
        &mut self,
        requests: &mut [DecodingRequest],
        rows: usize,
        clock: &dyn Fn() -> Duration,
        scratch: &mut SamplerScratch,
    ) {
        for request in requests.iter() {
            self.score(request);
        }
        // A drafter that costs nothing always guesses, so it is scored even while it is not used.
        for nth in 0..self.standings.len() {
            if self.standings[nth].drafter.effort() == DraftEffort::Free {
                self.call(nth, &mut requests.iter_mut().collect::<Vec<_>>(), clock, scratch);
                for request in requests.iter_mut() {
                    request.drafts.clear();
                }
            }
        }
        let needs_plain = self.may_decline() && (!self.costs.is_settled() || self.since_plain >= PLAIN_EVERY);
        let rows = if needs_plain { 0 } else { rows.min(MAX_BLOCK) };
        let mut round = Round::plain(requests.len());
        let count = requests.len();
        let mut chosen = Vec::new();
        for (nth, request) in requests.iter_mut().enumerate() {
            // The requests after this one keep half of their even share.
            let spare = rows.saturating_sub(round.rows);
            let choice = self.choose(request, &mut round, spare.min((2 * spare).div_ceil(count - nth + 1)));
            request.room = choice.map_or(0, |(_, drafts)| drafts);
            chosen.push(choice.map(|(drafter, _)| drafter));
        }
        for nth in 0..self.standings.len() {
            let served = zip(requests.iter_mut(), &chosen).filter(|(_, chosen)| **chosen == Some(nth));
            let mut served: Vec<_> = served.map(|(request, _)| request).collect();
            if self.standings[nth].drafter.effort() == DraftEffort::Free {
                for request in served.iter_mut() {
                    request.drafts.extend(&self.records[&request.number][nth].drafts[..request.room]);
                }
            } else if !served.is_empty() {
                self.call(nth, &mut served, clock, scratch);
            }
        }
    }

    /// Compares each drafter's last drafts with what the model then chose. Those after a miss are not seen.
    fn score(&mut self, request: &DecodingRequest) {
        let records = self
            .records
            .entry(request.number)
            .or_insert_with(|| vec![DraftRecord::default(); self.standings.len()]);
        for (standing, record) in zip(&mut self.standings, records) {
            record.idle += 1;
            for (run, (draft, &token)) in
                (record.run..).zip(zip(record.drafts.drain(..), &request.job.tokens[record.start..]))
            {
                odds::count(&mut standing.hit_rates, &mut record.hit_rates, run, draft == token);
                if draft != token {
                    break;
                } else if standing.drafter.effort() != DraftEffort::Free {
                    self.allowance += 1.0;
                }
            }
        }
    }

    fn choose(
        &mut self,
        request: &DecodingRequest,
        round: &mut Round,
        most: usize,
    ) -> Option<(usize, usize)> {
        let may_decline = self.may_decline();
        let costs = &self.costs;
        let records = self.records.get_mut(&request.number)?;
        let bid = |nth: usize| {
            let Standing { drafter, hit_rates, pass, .. } = &self.standings[nth];
            let record = &records[nth];
            let odds = Odds { effort: drafter.effort(), overall: hit_rates, own: &record.hit_rates };
            let (offer, run) = match drafter.effort() {
                DraftEffort::Free => (Offer { most: record.drafts.len(), backlog: 0 }, record.run),
                // One draft shows what a network and a further row are worth, for the least that can be lost.
                _ if may_decline && hit_rates.is_empty() => {
                    let offer = drafter.offer(request);
                    (Offer { most: offer.most.min(1), ..offer }, 0)
                }
                _ => (drafter.offer(request), 0),
            };
            Bid { odds, offer, run, pass: *pass }
        };
        let bids: Vec<Bid> = (0..records.len()).map(bid).collect();
        let price = |bid: &Bid, drafts| {
            costs.of(round.rows + drafts) - costs.of(round.rows)
                + bid.cost(drafts, costs)
                + bid.backlog_cost()
        };
        let is_due = |nth: &usize| {
            let bid = &bids[*nth];
            let DraftRecord { idle, probes, .. } = &records[*nth];
            let can = bid.odds.effort != DraftEffort::Free && most.min(bid.offer.most) > 0;
            can && *idle >= LONGEST_WAIT.min(FIRST_WAIT << probes.min(&8)) && price(bid, 1) <= self.allowance
        };
        let probed = if may_decline { (0..bids.len()).find(is_due) } else { None };
        let (nth, drafts) = match (self.settings.block, probed) {
            (Some(block), _) => {
                let offers = bids.iter().map(|bid| bid.offer.most.min(most).min(block.saturating_sub(1)));
                offers.enumerate().find(|(_, drafts)| *drafts > 0)?
            }
            (None, Some(nth)) => (nth, 1),
            (None, None) => round.choose(&bids, most, may_decline, costs)?,
        };
        if bids[nth].odds.effort != DraftEffort::Free {
            self.allowance -= price(&bids[nth], drafts);
        }
        *round = round.with(&bids[nth], drafts, costs);
        let record = &mut records[nth];
        record.idle = 0;
        record.probes = if probed.is_some() { record.probes + 1 } else { 0 };
        Some((nth, drafts))
    }

    /// A drafter that fails costs only its drafts. If its device is lost, the model's step will say so.
    fn call(
        &mut self,
        nth: usize,
        requests: &mut [&mut DecodingRequest],
        clock: &dyn Fn() -> Duration,
        scratch: &mut SamplerScratch,
    ) {
        let start = clock();
        let Standing { drafter, pass, timings, .. } = &mut self.standings[nth];
        let backlog: f64 =
            requests.iter().map(|request| backlog_passes(drafter.offer(request).backlog)).sum();
        if let Err(error) = drafter.draft(requests, self.settings.block.is_none(), scratch) {
            tracing::debug!("a step has no drafts: {error}");
        }
        let work = requests
            .iter()
            .map(|request| passes(drafter.effort(), request.drafts.len(), &self.costs))
            .sum::<f64>()
            + backlog;
        if work > 0.0
            && let Some(took) = self.costs.in_steps(clock() - start)
        {
            *timings += 1;
            // Its first pass is often slow, and one that was held up must not end its use.
            *pass += ((took / work).min(2.0 * *pass) - *pass) / (*timings).min(8) as f64;
        }
        for request in requests {
            let Some(record) = self.records.get_mut(&request.number).map(|records| &mut records[nth]) else {
                continue;
            };
            record.drafts.clone_from(request.drafts);
            record.start = request.job.tokens.len();
            record.run = drafter.run(request);
        }
    }
}
