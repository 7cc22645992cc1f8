//! Speculation, with a drafter that knows the answer and is wrong where it is told to be.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use super::*;
use crate::speculation::{DecodingRequest, DraftEffort, Drafter, Lookup, Offer, Speculator};
use crate::{Error, Speculate, Speculation};

/// A first guess. The oracle does not move the scripted clock.
const PASS: f64 = 0.05;

struct Oracle {
    /// Each request's prompt and answer.
    texts: Vec<Vec<u32>>,
    /// How many drafts are right in each round, in turn.
    right: Vec<usize>,
}

impl Drafter for Oracle {
    fn effort(&self) -> DraftEffort {
        DraftEffort::Chain
    }

    fn offer(&self, stream: &DecodingRequest) -> Offer {
        Offer { most: stream.room, backlog: 0 }
    }

    fn draft(
        &mut self,
        streams: &mut [&mut DecodingRequest],
        _: bool,
        _: &mut SamplerScratch,
    ) -> Result<(), Error> {
        self.right.rotate_left(1);
        for DecodingRequest { job, sequence, state, room, drafts, .. } in streams {
            assert!(
                state.is_empty() || *state == [sequence.len() as f32 - 1.0],
                "the state is the last kept row's"
            );
            let rest = self.texts.iter().find_map(|text| text.strip_prefix(&job.tokens[..])).unwrap_or(&[]);
            let draft = |nth: usize| {
                rest.get(nth).map_or(0, |&token| if nth < self.right[0] { token } else { (token + 1) % END })
            };
            drafts.extend((0..*room).map(draft));
        }
        Ok(())
    }
}

fn whole_text(shape: ScriptedShape, script: Script, request: &Request) -> Vec<u32> {
    let Prompt::Tokens(prompt) = &request.prompt else { unreachable!() };
    [&prompt[..], &alone(shape, script, request.clone()).ids].concat()
}

fn drafting(
    shape: ScriptedShape,
    script: Script,
    drafter: impl Drafter + 'static,
    mode: Speculate,
    block: Option<usize>,
) -> Harness {
    let Harness { scheduler, intake } = Harness::new(shape, script);
    let speculator = Speculator::new(vec![(Box::new(drafter), PASS)], Speculation { mode, block });
    Harness { scheduler: scheduler.with_speculator(Some(speculator)), intake }
}

fn with_oracle(
    shape: ScriptedShape,
    script: Script,
    request: &Request,
    right: &[usize],
    block: Option<usize>,
) -> Harness {
    let oracle = Oracle { texts: vec![whole_text(shape, script, request)], right: right.to_vec() };
    drafting(shape, script, oracle, Speculate::Auto, block)
}

fn greedy(prompt: &[u32], max_tokens: usize) -> Request {
    Request {
        sampling: Sampling { temperature: Some(0.0), ..Sampling::default() },
        ..request(prompt, max_tokens)
    }
}

/// Never ends, and never repeats for long.
fn endless(_: &[u32], hash: u64) -> [f32; 8] {
    std::array::from_fn(|id| if id as u64 == hash % 5 { 99.0 } else { 0.0 })
}

#[test]
fn no_length_of_draft_and_no_point_of_rejection_changes_a_token() {
    for (shape, block) in SHAPES.into_iter().flat_map(|shape| (2..=8).map(move |block| (shape, block))) {
        for (script, request) in
            [(endless as Script, greedy(&text(3, 60), 500)), (scrambled, request(&text(4, 60), 150))]
        {
            let mut harness =
                with_oracle(shape, script, &request, &(0..block).collect::<Vec<_>>(), Some(block));
            assert_eq!(
                harness.ask(request.clone()),
                alone(shape, script, request),
                "{shape:?}, blocks of {block}"
            );
            assert!(harness.steps().contains(&vec![block]));
        }
    }
}

#[test]
fn a_summary_counts_the_drafts_and_those_that_were_kept() {
    let request = greedy(&text(3, 9), 31);
    let mut harness = with_oracle(DENSE, endless, &request, &[2], Some(5));
    let events = harness.submit(request);
    harness.drain();
    let Some(Event::Finished(summary)) = events.last() else { panic!("it ends") };
    // Ten steps of three tokens, of which the last has room for two drafts.
    assert_eq!((summary.drafted, summary.accepted), (9 * 4 + 2, 20));
}

#[test]
fn a_reply_ends_inside_a_run_of_accepted_drafts() {
    for (shape, stop, most) in
        SHAPES.into_iter().flat_map(|shape| [(shape, "c", 99), (shape, "", 99), (shape, "", 3)])
    {
        let ended = Request { stop: vec![stop.into()], ..greedy(&[0; 20], most) };
        let oracle =
            Oracle { texts: vec![[&[0; 20][..], &[1, 2, 3, 4, 5, 6, 0, 1, 2]].concat()], right: vec![8] };
        let mut harness = drafting(shape, counting, oracle, Speculate::Auto, Some(8));
        let got = harness.ask(ended.clone());
        assert_eq!(got, alone(shape, counting, ended));
        // Only rows that count have reached the cache.
        let next = greedy(&[&[0; 20][..], &got.ids, &[4; 9]].concat(), 9);
        assert_eq!(harness.ask(next).cached, 20 + got.ids.len() - 1);
    }
}

#[test]
fn a_failed_rewind_costs_only_a_step() {
    let request = greedy(&text(3, 9), 40);
    let mut harness = with_oracle(SHAPES[3], endless, &request, &[2], Some(6));
    harness.scheduler.model.fails_to_rewind = true;
    assert_eq!(harness.ask(request.clone()), alone(SHAPES[3], endless, request));
}

/// The speed on the scripted clock, against plain decoding.
fn speedup(mut harness: Harness, script: Script, request: Request) -> f64 {
    let mut plain = Harness::new(DENSE, script);
    assert_eq!(harness.ask(request.clone()), plain.ask(request));
    plain.scheduler.model.clock().div_duration_f64(harness.scheduler.model.clock())
}

#[test]
fn the_controller_uses_a_good_drafter_and_leaves_a_useless_one() {
    let request = greedy(&text(3, 9), 300);
    let speedup = |right: &[usize]| {
        speedup(with_oracle(DENSE, endless, &request, right, None), endless, request.clone())
    };
    assert!(speedup(&[9]) > 3.5 && speedup(&[0, 1, 2, 3]) > 1.5);
    assert!(speedup(&[0]) > 0.98);
}

#[test]
fn a_drafter_that_has_never_been_tried_gets_one_draft() {
    let request = greedy(&text(3, 9), 60);
    let mut harness = with_oracle(DENSE, endless, &request, &[0], None);
    harness.ask(request);
    assert_eq!(harness.steps()[1..].iter().find(|rows| rows[0] > 1), Some(&vec![2]));
}

/// Is never right, takes its time, and counts the tokens of prompts that it prefills.
#[derive(Clone, Default)]
struct UselessDrafter {
    read: Arc<AtomicUsize>,
    waited: Arc<Mutex<Duration>>,
    /// The last request, and how much of it was read.
    known: (u64, usize),
}

impl Drafter for UselessDrafter {
    fn effort(&self) -> DraftEffort {
        DraftEffort::Chain
    }

    fn offer(&self, stream: &DecodingRequest) -> Offer {
        Offer { most: stream.room, backlog: 0 }
    }

    fn draft(
        &mut self,
        streams: &mut [&mut DecodingRequest],
        _: bool,
        _: &mut SamplerScratch,
    ) -> Result<(), Error> {
        for stream in streams.iter_mut() {
            stream.drafts.push(5);
        }
        *self.waited.lock().unwrap() += Duration::from_millis(scripted::STEP_COST).mul_f64(PASS);
        Ok(())
    }

    fn follow(&mut self, number: u64, tokens: &[u32]) -> Result<usize, Error> {
        let (last, known) = std::mem::replace(&mut self.known, (number, tokens.len()));
        let read = tokens.len() - if last == number { known } else { 0 };
        self.read.fetch_add(read, Ordering::Relaxed);
        Ok(read)
    }
}

#[test]
fn a_useless_drafter_prefills_few_prompts_and_each_of_those_whole() {
    const PROMPT: usize = 400;
    let drafter = UselessDrafter::default();
    let mut harness = drafting(DENSE, endless, drafter.clone(), Speculate::Auto, None);
    harness.scheduler.model.waited = drafter.waited;
    let each = (0..60).map(|seed| {
        harness.ask(greedy(&text(seed, PROMPT), 100));
        drafter.read.swap(0, Ordering::Relaxed)
    });
    let prompts: Vec<usize> = each.filter(|tokens| *tokens > 0).collect();
    assert!(prompts.iter().all(|tokens| *tokens == PROMPT), "{prompts:?}");
    assert!((3..20).contains(&prompts.len()), "it read {} of them", prompts.len());
}

#[test]
fn a_drafter_that_starts_badly_is_tried_again() {
    let request = greedy(&text(3, 9), 500);
    let right: Vec<usize> = (0..500).map(|round| if round < 9 { 0 } else { 9 }).collect();
    assert!(speedup(with_oracle(DENSE, endless, &request, &right, None), endless, request) > 1.3);
}

#[test]
fn lookup_gains_on_a_text_that_repeats_and_backs_off_from_noise() {
    let speedup = |script| {
        speedup(drafting(DENSE, script, Lookup, Speculate::Auto, None), script, greedy(&text(3, 9), 300))
    };
    assert!(speedup(cycling) > 3.0);
    assert!(speedup(endless) > 0.98);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 60, rng_seed: RngSeed::Fixed(12), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn drafts_in_a_cramped_batch_change_no_answer_and_leak_no_unit(
        clients in vec(client(), 1..7),
        (kind, slots, pages) in (0..SHAPES.len(), 1..5usize, 10..24usize),
        (right, block) in (vec(0..8usize, 1..9), prop::option::of(2..9usize)),
    ) {
        let shape = ScriptedShape { slots, pages, ..SHAPES[kind] };
        let texts = clients.iter().map(|client| whole_text(SHAPES[kind], scrambled, &client.request())).collect();
        let mut harness = drafting(shape, scrambled, Oracle { texts, right }, Speculate::Draft, block);
        let mut streams = Vec::new();
        for client in &clients {
            streams.push(harness.submit(client.request()));
            harness.step(client.arrives / 10);
        }
        harness.drain();
        for (client, stream) in clients.iter().zip(streams) {
            prop_assert_eq!(collect(stream), alone(SHAPES[kind], scrambled, client.request()));
        }
        let pool = harness.scheduler.model.pool.clone();
        drop(harness);
        prop_assert_eq!(UnitKind::ALL.map(|kind| pool.free_units(kind)), UnitKind::ALL.map(|kind| pool.units(kind)));
    }
}
