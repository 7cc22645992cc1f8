//! The scheduler, the cache and the worker, against a scripted model.

mod cache;
mod disk;
mod drafts;
mod faults;
mod grammars;
mod scripted;

use std::path::Path;
use std::sync::Arc;

use hf2q_graph::PAGE_ROWS;
use hf2q_state::{Fingerprint, Persistence};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use self::scripted::*;
use super::*;
use crate::intake::{Generation, Intake, IntakeLimits};
use crate::{Events, FinishReason, Piece, Prompt, Refusal, Request, STEP_ROWS, Sampling};

fn intake(shape: ScriptedShape, queue: usize) -> Intake {
    let needs_snapshot_points = shape.is_recurrent || shape.window.is_some();
    let limits = IntakeLimits { context: CONTEXT, slots: shape.slots, queue, needs_snapshot_points };
    Intake::new(tokenizer(), Ok(None), Sampling::default(), limits)
}

impl Intake {
    fn accept_own(&self, request: Request, choices: usize) -> Result<Vec<(Job, Generation)>, Refusal> {
        let prompts = vec![request.prompt.clone()];
        self.accept(request, prompts, choices)
    }
}

fn request(prompt: &[u32], max_tokens: usize) -> Request {
    let sampling =
        Sampling { seed: Some(prompt.len() as u64), frequency_penalty: Some(0.01), ..Sampling::default() };
    Request {
        prompt: Prompt::Tokens(prompt.to_vec()),
        max_tokens: Some(max_tokens),
        sampling,
        ..Request::default()
    }
}

/// Tokens that no other seed begins with.
fn text(seed: usize, length: usize) -> Vec<u32> {
    (0..length)
        .map(
            |at| if at < 4 { seed / 5usize.pow(at as u32) % 5 } else { (at * at + seed * at) / 3 % 5 } as u32,
        )
        .collect()
}

struct Harness {
    scheduler: Scheduler<Scripted>,
    intake: Intake,
}

impl Harness {
    fn new(shape: ScriptedShape, script: Script) -> Self {
        Self {
            scheduler: Scheduler::new(Scripted::new(shape, script), None, shape.slots),
            intake: intake(shape, 64),
        }
    }

    fn persistent(shape: ScriptedShape, folder: &Path, budget: u64, weights: &str) -> Self {
        let model = Scripted::new(shape, scrambled);
        let mut fingerprint = Fingerprint::default();
        fingerprint.add(weights.as_bytes());
        let disk =
            Disk::open(&Persistence { folder: folder.to_owned(), budget }, fingerprint, &*model.state())
                .unwrap();
        Self { scheduler: Scheduler::new(model, Some(disk), shape.slots), intake: intake(shape, 64) }
    }

    fn submit(&mut self, request: Request) -> Events {
        let (job, generation) = self.intake.accept_own(request, 1).unwrap().swap_remove(0);
        self.scheduler.add(job);
        generation.events
    }

    fn step(&mut self, count: usize) {
        for _ in 0..count {
            self.scheduler.step().unwrap();
            self.scheduler.save_some();
        }
    }

    /// Runs until nothing is left to compute or to save, and checks that every place came back.
    fn drain(&mut self) {
        let has_ended = (0..100_000).any(|_| {
            self.step(1);
            self.scheduler.is_idle()
        });
        assert!(has_ended && Arc::strong_count(&self.intake.in_progress) == 1);
        while self.scheduler.save_some() {
            std::thread::yield_now();
        }
    }

    fn ask(&mut self, request: Request) -> Collected {
        let events = self.submit(request);
        self.drain();
        collect(events)
    }

    fn steps(&self) -> &[Vec<usize>] {
        &self.scheduler.model.steps
    }
}

#[derive(Debug)]
struct Collected {
    ids: Vec<u32>,
    text: String,
    logprobs: Vec<u32>,
    end: Result<FinishReason, Failure>,
    cached: usize,
}

/// The cache may change how much is cached, and nothing else.
impl PartialEq for Collected {
    fn eq(&self, other: &Self) -> bool {
        (&self.ids, &self.text, &self.logprobs, &self.end)
            == (&other.ids, &other.text, &other.logprobs, &other.end)
    }
}

fn collect(events: Events) -> Collected {
    let mut got = Collected {
        ids: Vec::new(),
        text: String::new(),
        logprobs: Vec::new(),
        end: Err(Failure::Stopped),
        cached: 0,
    };
    for event in events {
        match event {
            Event::Started { cached } => got.cached = cached,
            Event::Progress { .. } => assert!(got.ids.is_empty()),
            Event::PromptToken(scores) => got.logprobs.push(scores.token.logprob.to_bits()),
            Event::Token { id, .. } => got.ids.push(id),
            Event::Piece(Piece::Text(text)) => got.text += &text,
            Event::Piece(piece) => panic!("{piece:?} in plain text"),
            Event::Finished(summary) => {
                assert_eq!((summary.generated, summary.cached), (got.ids.len(), got.cached));
                got.end = Ok(summary.reason);
            }
            Event::Failed(failure) => got.end = Err(failure),
        }
    }
    got
}

fn alone(shape: ScriptedShape, script: Script, request: Request) -> Collected {
    Harness::new(shape, script).ask(request)
}

#[derive(Clone, Debug)]
struct Client {
    /// The seed and the length of a text that others may share, and then of its own.
    texts: [(usize, usize); 2],
    max_tokens: usize,
    is_scored: bool,
    arrives: usize,
    stays: Option<usize>,
}

impl Client {
    fn request(&self) -> Request {
        let prompt = self.texts.map(|(seed, length)| text(seed, length)).concat();
        Request { scores_prompt: self.is_scored, ..request(&prompt, self.max_tokens) }
    }
}

prop_compose! {
    fn client()(
        shared in (0..2usize, 0..400usize),
        own in (0..9usize, 1..200usize),
        max_tokens in 1..150usize,
        is_scored in prop::bool::weighted(0.05),
        arrives in 0..120usize,
        stays in prop::option::weighted(0.25, 0..60usize),
    ) -> Client {
        Client { texts: [shared, own], max_tokens, is_scored, arrives, stays }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 60, rng_seed: RngSeed::Fixed(11), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn arrivals_cancellations_and_evictions_change_no_answer_and_leak_no_unit(
        clients in vec(client(), 1..10),
        (kind, slots, pages, snapshots) in (0..SHAPES.len(), 1..6usize, 10..24usize, 0..6usize),
        disk in prop::option::weighted(0.3, 2_000..60_000u64),
    ) {
        let shape = ScriptedShape { slots, pages, snapshots, ..SHAPES[kind] };
        let folder = tempfile::tempdir().unwrap();
        let mut harness = disk.map_or_else(|| Harness::new(shape, scrambled), |budget| Harness::persistent(shape, folder.path(), budget, ""));
        let mut streams: Vec<_> = clients.iter().map(|_| None).collect();
        for now in 0..180 {
            for (client, stream) in clients.iter().zip(&mut streams) {
                if now == client.arrives {
                    *stream = Some(harness.submit(client.request()));
                }
                if client.stays.is_some_and(|stays| now == client.arrives + stays) { *stream = None; }
            }
            harness.step(1);
        }
        harness.drain();
        prop_assert!(harness.steps().iter().all(|rows| rows.len() <= slots));
        for (client, stream) in clients.iter().zip(streams) {
            if let Some(got) = stream.map(collect) {
                prop_assert!(got.end.is_ok() && !got.ids.contains(&POISON));
                prop_assert_eq!(got, alone(SHAPES[kind], scrambled, client.request()));
            }
        }
        // Only the cache holds anything now, and it gives all of that up.
        let pool = harness.scheduler.model.pool.clone();
        let mut longest = harness.scheduler.model.pool.sequence();
        for _ in 0..pages {
            harness.scheduler.cache.reserve(&mut longest, PAGE_ROWS).unwrap();
            longest.commit(PAGE_ROWS);
        }
        drop((harness, longest));
        prop_assert_eq!(UnitKind::ALL.map(|kind| pool.free_units(kind)), UnitKind::ALL.map(|kind| pool.units(kind)));
    }
}

#[test]
fn a_preempted_request_goes_on_from_what_the_cache_has_of_it() {
    for shape in SHAPES {
        let mut harness = Harness::new(ScriptedShape { pages: 12, ..shape }, cycling);
        let requests = [request(&text(1, 200), 300), request(&text(2, 201), 300)];
        let streams = requests.clone().map(|request| harness.submit(request));
        harness.drain();
        assert_eq!(streams.map(collect), requests.map(|request| alone(shape, cycling, request)));
        assert_eq!(harness.scheduler.load().preemptions, 1);
    }
}

#[test]
fn chunked_prefill_delays_decode_by_a_few_of_its_steps() {
    let mut harness = Harness::new(DENSE, cycling);
    let _stream = harness.submit(request(&text(1, 5), 99));
    harness.step(1);
    let _prompt = harness.submit(request(&text(2, 600), 1));
    harness.step(30);
    let costs: Vec<_> =
        harness.steps()[1..].iter().map(|rows| STEP_COST + rows.iter().sum::<usize>() as u64).collect();
    assert_eq!(costs.iter().max(), Some(&(5 * (STEP_COST + 1))));
    assert!(harness.steps()[1..].iter().all(|rows| rows[0] == 1) && harness.scheduler.load().running == 1);
}

#[test]
fn where_experts_are_streamed_full_chunks_take_turns_with_decoding() {
    let mut harness = Harness::new(DENSE, cycling);
    harness.scheduler.model.streams_experts = true;
    let _stream = harness.submit(request(&text(1, 5), 99));
    harness.step(2);
    let _prompt = harness.submit(request(&text(2, 600), 1));
    harness.step(14);
    // Twelve steps of 11 ms are a quarter of the first chunk's 511.
    let want = [vec![vec![1, 511]], vec![vec![1]; 12], vec![vec![1, 89]]].concat();
    assert_eq!(harness.steps()[2..], want);
}

#[test]
fn long_prefill_steps_are_taken_only_while_nothing_decodes() {
    let mut harness = Harness::new(DENSE, cycling);
    harness.scheduler.model.step_rows = 4 * STEP_ROWS;
    let _streams = [600, 590].map(|length| harness.submit(request(&text(length, length), 30)));
    harness.step(1);
    let _prompt = harness.submit(request(&text(2, 600), 1));
    harness.step(20);
    assert_eq!(harness.steps()[0], [600, 590]);
    let longest = harness.steps()[1..].iter().map(|rows| STEP_COST + rows.iter().sum::<usize>() as u64).max();
    assert_eq!(longest, Some(5 * (STEP_COST + 2)));
}

#[test]
fn a_new_prompt_starts_at_the_chunk_size_that_the_last_one_reached() {
    let mut harness = Harness::new(DENSE, cycling);
    let _stream = harness.submit(request(&text(1, 5), 99));
    harness.step(2);
    let _first = harness.submit(request(&text(2, 8 + 16 + 32 + 44), 1));
    harness.step(4);
    let _second = harness.submit(request(&text(3, 200), 1));
    harness.step(1);
    assert_eq!(harness.steps()[2..], [[1, 8], [1, 16], [1, 32], [1, 44], [1, 44]]);
}

#[test]
fn a_short_prompt_does_not_wait_for_a_long_one() {
    let mut harness = Harness::new(DENSE, cycling);
    let _streams = [600, 590, 20].map(|length| harness.submit(request(&text(length, length), 1)));
    harness.step(2);
    assert_eq!(harness.steps(), [&[512][..], &[88, 404, 20]]);
}

#[test]
fn a_reader_that_leaves_costs_no_further_step() {
    let mut harness = Harness::new(ScriptedShape { slots: 1, ..DENSE }, cycling);
    let [running, waiting, _next] =
        [3, 4, 5].map(|length| harness.submit(request(&text(length, length), 500)));
    harness.step(1);
    drop((running, waiting));
    harness.step(1);
    assert_eq!(harness.steps(), [[3], [5]]);
}

#[test]
fn each_way_to_end_has_its_text_and_reason() {
    use FinishReason::{ContextFull, End, MaxTokens, Stop};
    let cases = [
        ("a control token does not end it", 1, 99, "", "bcé", End),
        ("the limit", 1, 2, "", "bc", MaxTokens),
        ("no room at all", 1, 0, "", "", MaxTokens),
        ("the limit inside a character", 1, 3, "", "bc\u{fffd}", MaxTokens),
        ("a stop string over three tokens", 1, 99, "cé", "b", Stop("cé".into())),
        ("a stop string that never ends", 1, 99, "cé!", "bcé", End),
        ("a stop string that spells a control token", 1, 99, "<|next|>", "bcé", Stop("<|next|>".into())),
        ("more than the room left", CONTEXT - 2, 9999, "", "bc", ContextFull),
        ("a prompt that fills the context", CONTEXT, 99, "", "b", ContextFull),
    ];
    for (why, length, max_tokens, stop, text, reason) in cases {
        let got = alone(
            DENSE,
            counting,
            Request { stop: vec![stop.into()], ..request(&vec![0; length], max_tokens) },
        );
        assert_eq!((got.text.as_str(), got.end), (text, Ok(reason)), "{why}");
    }
}

#[test]
fn a_device_that_chooses_tokens_ends_no_reply_before_min_tokens() {
    let eager_to_end: Script =
        |_, _| std::array::from_fn(|id| if id == END as usize { 9.0 } else { -(id as f32) });
    for min_tokens in [0, 1, 3] {
        let sampling = Sampling { temperature: Some(0.0), ..Sampling::default() };
        let got = alone(DENSE, eager_to_end, Request { min_tokens, sampling, ..request(&[0], 9) });
        assert_eq!((got.text, got.end), ("a".repeat(min_tokens), Ok(FinishReason::End)));
    }
}

#[test]
fn requests_that_cannot_run_are_refused() {
    let intake = intake(ScriptedShape { slots: 1, ..DENSE }, 1);
    let refusal = |request| intake.accept_own(request, 1).err();
    assert!(matches!(refusal(request(&[], 1)), Some(Refusal::EmptyPrompt)));
    assert!(matches!(refusal(request(&[8], 1)), Some(Refusal::UnknownToken { id: 8, .. })));
    assert!(matches!(
        refusal(request(&[0; CONTEXT + 1], 1)),
        Some(Refusal::TooLong { context: CONTEXT, .. })
    ));
    assert!(matches!(
        refusal(Request { stop: vec![String::new(); 65], ..request(&[0], 1) }),
        Some(Refusal::Stops)
    ));
    assert!(matches!(
        refusal(Request { logit_bias: vec![(8, 1.0)], ..request(&[0], 1) }),
        Some(Refusal::Bias { .. })
    ));

    let accepted = intake.accept_own(request(&[0], 1), 2).unwrap();
    assert!(matches!(refusal(request(&[0], 1)), Some(Refusal::QueueFull { waiting: 1 })));
    drop(accepted);
    assert!(refusal(request(&[0], 1)).is_none());
}

#[test]
fn a_long_prompt_tells_of_its_progress_after_each_step_but_its_last() {
    let mut harness = Harness::new(DENSE, scrambled);
    harness.scheduler.model.step_rows = 100;
    let mut progress = |length| {
        let events = harness.submit(request(&text(1, length), 3));
        harness.drain();
        let told = events.filter_map(|event| match event {
            Event::Progress { computed, total } => Some([computed, total]),
            _ => None,
        });
        told.collect::<Vec<_>>()
    };
    assert_eq!(progress(250), [[100, 250], [200, 250]]);
    assert_eq!(progress(400), [[350, 400]], "cached tokens count");
    assert!(progress(410).is_empty());
}

#[test]
fn a_reader_that_stalls_holds_no_slot() {
    let mut harness = Harness::new(ScriptedShape { slots: 1, ..DENSE }, cycling);
    let unread = harness.submit(request(&text(1, 5), 300));
    assert_eq!(harness.ask(request(&text(2, 5), 3)).ids.len(), 3);
    assert_eq!(collect(unread).ids.len(), 300);
}

#[test]
fn waiting_choices_share_one_prompt_and_then_answer_by_their_own_seeds() {
    let mut harness = Harness::new(DENSE, scrambled);
    let seeded = |seed| {
        let sampling = Sampling { seed: Some(seed), repetition_penalty: Some(1.2), ..Sampling::default() };
        Request { sampling, ..request(&text(1, 200), 20) }
    };
    let (jobs, generations): (Vec<_>, Vec<_>) =
        harness.intake.accept_own(seeded(7), 9).unwrap().into_iter().unzip();
    assert!(jobs.iter().all(|job| Arc::ptr_eq(&job.tokens, &jobs[0].tokens)));
    for job in jobs {
        harness.scheduler.add(job);
    }
    harness.drain();
    for (seed, generation) in (7..).zip(generations) {
        assert_eq!(collect(generation.events), alone(DENSE, scrambled, seeded(seed)), "seed {seed}");
    }
}
