//! Settles which drafters a model gets and the memory that they take, and then plans them all.
//! Invariant: under `auto`, a model that runs without drafts also runs, with as many drafters as fit.

use std::sync::Arc;

use hf2q_graph::{Buffers, Graph, Journal, Tap};
use hf2q_models::drafters::{DraftStyle, Drafting};

use super::Speculator;
use super::drafter::Drafter;
use super::head::Head;
use super::lookup::Lookup;
use super::saved::Saved;
use super::small_model::{SmallModel, check_tokens};
use super::verifier::{Rewinder, Verifier};
use crate::model::NamedDrafter;
use crate::{Cache, Compute, Error, MemoryPlan, Model, Runner, Size, Workload};
use crate::{MAX_BLOCK, Speculate, Speculation};

/// A draft model's buffers, and the share of the memory that its state may take.
const DRAFT_BUFFERS: u64 = 512 << 20;
const DRAFT_SHARE: u64 = 16;
/// What a drafter's pass costs beside reading its weights, in steps of the model.
const PASS_OVERHEAD: f64 = 0.03;

#[derive(Clone)]
pub(crate) struct SpeculationPlan {
    plain: Model,
    /// With the work of filling its drafter's KV caches, and room for all of the below.
    model: Model,
    workload: Workload,
    settings: Speculation,
    head: Option<Drafting>,
    small: Option<(Model, Compute)>,
    journal: Option<(Graph, Journal)>,
}

impl SpeculationPlan {
    /// The fullest one that the settings allow and the memory holds, with its plan.
    pub fn choose(
        model: &Model,
        compute: &Compute,
        workload: &Workload,
        settings: Speculation,
    ) -> Result<(Self, MemoryPlan), Error> {
        if let Some(block) = settings.block.filter(|block| !(2..=MAX_BLOCK).contains(block)) {
            return Err(Error::BlockSize(block));
        }
        let planned = |settings, with_network| {
            let speculation = Self::new(model, compute, workload, settings, with_network)?;
            Runner::plan(&speculation.model, compute, &speculation.workload).map(|plan| (speculation, plan))
        };
        match planned(settings, true) {
            Err(error) if is_optional(model, settings) => {
                tracing::debug!("trying without a drafter: {error}");
                planned(settings, false).or_else(|_| planned(Speculation::OFF, false))
            }
            // Nor may a drafter that nobody asked for be why experts leave the device.
            Ok((speculation, plan)) if plan.expert_cache > 0 && is_optional(model, settings) => {
                let holds_all = |(_, plan): &(Self, MemoryPlan)| plan.expert_cache == 0;
                let mut plainer =
                    [settings, Speculation::OFF].into_iter().flat_map(|own| planned(own, false));
                Ok(plainer.find(holds_all).unwrap_or((speculation, plan)))
            }
            fullest => fullest,
        }
    }

    fn new(
        plain: &Model,
        compute: &Compute,
        workload: &Workload,
        settings: Speculation,
        with_network: bool,
    ) -> Result<Self, Error> {
        let mut head = None;
        let mut small = None;
        if with_network && !matches!(settings.mode, Speculate::Off | Speculate::Ngram) && !plain.embeds() {
            match plain.draft() {
                Some(NamedDrafter::Model(draft)) => small = Some(Model::clone(draft)),
                _ => head = compute.drafting(plain)?,
            }
            let found = head.as_ref().map(kind).or(small.as_ref().map(|_| Speculate::Draft));
            if settings.mode != Speculate::Auto && found != Some(settings.mode) {
                return Err(Error::NoDrafter { wanted: settings.mode, found });
            }
        }
        // A head that nobody asked for must not push part of the model off its device.
        head.take_if(|head| {
            let bytes = head.target.weight_bytes() + own_bytes(head);
            is_optional(plain, settings) && bytes > compute.memory() / 5 * 4
        });
        let model = head.as_ref().map_or_else(|| plain.clone(), |head| plain.with_graph(head.target.clone()));
        let workload =
            Workload { taps: head.as_ref().and_then(state_tap).into_iter().collect(), ..workload.clone() };
        let may_rewind = settings.mode != Speculate::Off;
        let journal = may_rewind.then(|| model.graph().with_taps(&workload.taps).journaled()).flatten();
        let small = small.map(|draft| place_draft(draft, compute, &workload)).transpose()?;
        let buffers = |graph| Buffers::unfused_bytes(graph, Head::LIMITS);
        let reserved =
            head.as_ref().map_or(0, |head| own_bytes(head) + head.graphs().map(buffers).sum::<u64>())
                + journal.as_ref().map_or(0, Rewinder::bytes)
                + small.as_ref().map_or(0, |(.., bytes)| *bytes);
        let small = small.map(|(draft, compute, _)| (draft, compute));
        Ok(Self {
            plain: plain.clone(),
            model: model.reserving(reserved),
            workload,
            settings,
            head,
            small,
            journal,
        })
    }

    /// Fails if a draft model's tokens are not the model's.
    pub fn check_tokens(&self, tokenizer: &hf2q_text::Tokenizer) -> Result<(), Error> {
        self.small.as_ref().map_or(Ok(()), |(draft, _)| check_tokens(tokenizer, &draft.tokenizer()?))
    }

    pub fn build(&self, compute: &Compute) -> Result<(Verifier, Option<Speculator>), Error> {
        let runner = Runner::new(&self.model, compute, &self.workload)?;
        let saved = Arc::new(Saved::new(runner.state().clone(), self.plain.graph()));
        let (rewinder, speculator) = match self.plan_drafters(&runner) {
            Err(error) if is_optional(&self.plain, self.settings) => {
                tracing::warn!("decoding without drafts, since {error}");
                (None, None)
            }
            planned => planned?,
        };
        Ok((
            Verifier { runner, rewinder, state_tap: self.head.as_ref().and_then(state_tap), saved },
            speculator,
        ))
    }

    fn plan_drafters(&self, runner: &Runner) -> Result<(Option<Rewinder>, Option<Speculator>), Error> {
        let pass = |graph: &Graph| {
            PASS_OVERHEAD + graph.weight_bytes() as f64 / self.plain.graph().weight_bytes() as f64
        };
        let mut drafters = Vec::<(Box<dyn Drafter>, f64)>::new();
        let mut kinds = Vec::new();
        if let Some(head) = &self.head {
            drafters.push((Box::new(Head::new(head, runner, &[])?), pass(&head.draft)));
            kinds.push(kind(head));
        }
        if let Some((draft, compute)) = &self.small {
            let runner = Runner::new(draft, compute, &draft_workload(&self.workload))?;
            drafters.push((Box::new(SmallModel::new(runner, self.workload.sequences)), pass(draft.graph())));
            kinds.push(Speculate::Draft);
        }
        if matches!(self.settings.mode, Speculate::Auto | Speculate::Ngram) {
            drafters.push((Box::new(Lookup), 0.0));
            kinds.push(Speculate::Ngram);
        }
        if drafters.is_empty() {
            return Ok((None, None));
        }
        tracing::info!(
            "drafting with {}",
            kinds.iter().map(Speculate::to_string).collect::<Vec<_>>().join(" and ")
        );
        let rewinder = self.journal.as_ref().map(|journal| Rewinder::new(runner, journal)).transpose()?;
        Ok((rewinder, Some(Speculator::new(drafters, self.settings))))
    }
}

/// Whether the user has asked for no drafter by name.
fn is_optional(model: &Model, settings: Speculation) -> bool {
    settings.mode == Speculate::Auto && model.draft().is_none()
}

pub(super) fn kind(head: &Drafting) -> Speculate {
    if matches!(head.style, DraftStyle::Block(_)) { Speculate::DFlash } else { Speculate::Mtp }
}

pub(super) fn state_tap(head: &Drafting) -> Option<Tap> {
    if let DraftStyle::Chain { state, .. } = head.style { Some(state) } else { None }
}

/// The weights that only its own steps read.
fn own_bytes(head: &Drafting) -> u64 {
    let target = head.target.with_taps(&[]);
    let shared: std::collections::HashSet<u64> = target.weights().map(|weight| weight.identity()).collect();
    head.graphs()
        .flat_map(Graph::weights)
        .filter(|weight| !shared.contains(&weight.identity()))
        .map(|weight| weight.bytes().len() as u64)
        .sum()
}

/// Its snapshots hold the marks that its sequences go back to.
fn draft_workload(target: &Workload) -> Workload {
    Workload { cache: Cache::Modest, ..Workload::generation(target.sequences) }
}

/// The settings under which a draft model is planned, and what it then takes.
fn place_draft(draft: Model, compute: &Compute, workload: &Workload) -> Result<(Model, Compute, u64), Error> {
    let most = draft.graph().weight_bytes() + DRAFT_BUFFERS + compute.memory() / DRAFT_SHARE;
    let mut own = compute.within(Size(most));
    let workload = draft_workload(workload);
    let asked = own.settings.context.take();
    own.settings.context =
        Some(Runner::plan(&draft, &own, &workload)?.context.min(asked.unwrap_or(usize::MAX)));
    let bytes = Runner::plan(&draft, &own, &workload)?.total();
    Ok((draft, own, bytes))
}
