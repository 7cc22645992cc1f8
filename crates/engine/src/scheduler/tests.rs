//! The scheduler against a scripted model whose logits depend on everything in a sequence's pages,
//! so that a lost, repeated or misplaced row changes the output.

use std::num::NonZeroUsize;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Waker};

use hf2q_formats::gguf::Metadata;
use hf2q_text::Tokenizer;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::job::Intake;
use crate::{Engine, Events, FinishReason, Prompt, Refusal, Request, Sampling};

const TOKENS: [&str; 8] = ["a", "b", "c", "Ã", "©", "<|next|>", "</s>", "[PAD7]"];
const END: u32 = 6;
const PAD: u32 = 7;
/// A step that reads this token fails.
const POISON: u32 = PAD;
const CONTEXT: usize = 10 * PAGE_ROWS;

static TOKENIZER: LazyLock<Arc<Tokenizer>> = LazyLock::new(|| {
    let mut metadata = Metadata::default();
    metadata.set("tokenizer.ggml.model", "gpt2");
    metadata.set("tokenizer.ggml.pre", "gpt-2");
    metadata.set("tokenizer.ggml.tokens", TOKENS.map(String::from).to_vec());
    metadata.set("tokenizer.ggml.token_type", vec![1, 1, 1, 1, 1, 3, 3, 5]);
    metadata.set("tokenizer.ggml.merges", Vec::<String>::new());
    Arc::new(Tokenizer::from_metadata(&metadata).unwrap())
});

struct Scripted {
    pool: PagePool,
    state: Vec<u32>,
    logits: Vec<f32>,
    choices: Vec<u32>,
    /// Makes the logits that follow a history.
    script: fn(&[u32]) -> [f32; 8],
    /// Each step's rows, by sequence.
    steps: Vec<Vec<usize>>,
}

/// Noise from the whole history. Padding is likeliest, and the end is rare.
fn scrambled(history: &[u32]) -> [f32; 8] {
    let hash = history.iter().fold(1u64, |hash, &token| {
        (hash ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(23)
    });
    let mut logits = hash.to_le_bytes().map(|byte| f32::from(byte) / 32.0);
    (logits[END as usize], logits[PAD as usize]) = (1.0, 50.0);
    logits
}

/// Each token follows the one before it: `abcé`, a control token, and the end.
fn counting(history: &[u32]) -> [f32; 8] {
    std::array::from_fn(
        |id| if id as u32 == (history[history.len() - 1] + 1) % (END + 1) { 99.0 } else { 0.0 },
    )
}

fn cycling(history: &[u32]) -> [f32; 8] {
    counting(&[history.len() as u32 % 2])
}

impl Scripted {
    fn new(pages: usize, script: fn(&[u32]) -> [f32; 8]) -> Self {
        let pool = PagePool::new(pages as u32);
        Self {
            pool,
            state: vec![0; pages * PAGE_ROWS],
            logits: Vec::new(),
            choices: Vec::new(),
            script,
            steps: Vec::new(),
        }
    }
}

impl Stepper for Scripted {
    fn pool(&self) -> &PagePool {
        &self.pool
    }

    fn step(&mut self, feeds: &mut [Feed]) -> Result<&[f32], Error> {
        let rows: Vec<_> = feeds.iter().map(|feed| feed.tokens.len()).collect();
        assert!((1..=STEP_ROWS).contains(&rows.iter().sum()) && !rows.contains(&0));
        self.steps.push(rows);
        if feeds.iter().any(|feed| feed.tokens.contains(&POISON)) {
            return Err(Error::NotFinite);
        }
        self.logits.clear();
        for Feed { sequence, tokens, outputs } in feeds {
            let (first, end) = (sequence.len(), sequence.len() + tokens.len());
            assert!(end <= CONTEXT);
            sequence.reserve(tokens.len()).expect("the scheduler counted the pages");
            let place =
                |index: usize| sequence.pages()[index / PAGE_ROWS] as usize * PAGE_ROWS + index % PAGE_ROWS;
            (first..).zip(*tokens).for_each(|(index, &token)| self.state[place(index)] = token);
            if *outputs == 1 {
                let history: Vec<_> = (0..end).map(|index| self.state[place(index)]).collect();
                self.logits.extend((self.script)(&history));
            }
            sequence.commit(tokens.len());
        }
        Ok(&self.logits)
    }

    fn step_greedy(
        &mut self,
        feeds: &mut [Feed],
        allowed: &dyn Fn(u32) -> bool,
    ) -> Result<Option<&[u32]>, Error> {
        self.choices = self.step(feeds)?.chunks(8).map(hf2q_graph::first_maximum).collect();
        if self.choices.iter().all(|&choice| allowed(choice)) {
            return Ok(Some(&self.choices));
        }
        feeds.iter_mut().for_each(|feed| feed.sequence.truncate(feed.sequence.len() - feed.tokens.len()));
        Ok(None)
    }
}

fn intake(slots: usize, queue: usize) -> Intake {
    let (tokenizer, sampling) = (TOKENIZER.clone(), Sampling::default());
    Intake {
        tokenizer,
        template: Ok(None),
        sampling,
        context: CONTEXT,
        slots,
        queue,
        in_progress: Arc::default(),
    }
}

fn request(prompt: Vec<u32>, max_tokens: usize) -> Request {
    let sampling =
        Sampling { seed: Some(prompt.len() as u64), frequency_penalty: Some(0.01), ..Sampling::default() };
    Request {
        prompt: Prompt::Tokens(prompt),
        max_tokens: NonZeroUsize::new(max_tokens),
        sampling,
        stop: Vec::new(),
    }
}

struct Bench {
    scheduler: Scheduler<Scripted>,
    intake: Intake,
}

impl Bench {
    fn new(model: Scripted, slots: usize) -> Self {
        Self { scheduler: Scheduler::new(model, slots), intake: intake(slots, 8) }
    }

    fn submit(&mut self, request: Request) -> Events {
        let (job, generation) = self.intake.accept(request).unwrap();
        self.scheduler.add(job);
        generation.events
    }

    /// Runs until nothing is left, and checks that every page and place came back.
    fn drain(&mut self) {
        for _ in 0..10_000 {
            self.scheduler.step();
        }
        let pool = &self.scheduler.model.pool;
        assert!(self.scheduler.is_idle());
        assert_eq!((pool.free_pages(), Arc::strong_count(&self.intake.in_progress)), (pool.pages(), 1));
    }
}

type Outcome = (Vec<u32>, String, Result<FinishReason, Failure>);

fn outcome(events: Events) -> Outcome {
    let (mut ids, mut whole) = (Vec::new(), String::new());
    for event in events {
        match event {
            Event::Token { id, text } => {
                ids.push(id);
                whole += &text;
            }
            Event::Finished(summary) => {
                assert_eq!(summary.generated, ids.len());
                return (ids, whole, Ok(summary.reason));
            }
            Event::Failed(failure) => return (ids, whole, Err(failure)),
        }
    }
    panic!("the events have no end")
}

fn alone(script: fn(&[u32]) -> [f32; 8], request: Request) -> Outcome {
    let mut bench = Bench::new(Scripted::new(10, script), 1);
    let events = bench.submit(request);
    bench.drain();
    outcome(events)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(11), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn company_never_changes_an_answer_or_leaks_a_page(
        clients in vec((vec(0..END, 1..CONTEXT), 1..150usize, 0..30usize, prop::option::weighted(0.25, 0..60usize)), 1..8),
        slots in 1..6usize,
        pages in 10..20usize,
    ) {
        let mut bench = Bench::new(Scripted::new(pages, scrambled), slots);
        let mut streams: Vec<_> = clients.iter().map(|_| None).collect();
        for now in 0..90 {
            for ((prompt, max_tokens, arrives, stays), stream) in clients.iter().zip(&mut streams) {
                if now == *arrives {
                    *stream = Some(bench.submit(request(prompt.clone(), *max_tokens)));
                }
                stream.take_if(|_| stays.is_some_and(|stays| now == arrives + stays));
            }
            bench.scheduler.step();
        }
        bench.drain();
        prop_assert!(bench.scheduler.model.steps.iter().all(|rows| rows.len() <= slots));
        for ((prompt, max_tokens, ..), stream) in clients.into_iter().zip(streams) {
            if let Some(got) = stream.map(outcome) {
                prop_assert!(got.2.is_ok() && !got.0.contains(&PAD));
                prop_assert_eq!(got, alone(scrambled, request(prompt, max_tokens)));
            }
        }
    }
}

#[test]
fn a_request_that_is_set_aside_is_read_again_and_goes_on() {
    let mut bench = Bench::new(Scripted::new(10, cycling), 2);
    let requests = [request(vec![0; 200], 300), request(vec![1; 201], 300)];
    let streams = requests.clone().map(|request| bench.submit(request));
    bench.drain();
    assert_eq!(streams.map(outcome), requests.map(|request| alone(cycling, request)));
    assert!(bench.scheduler.model.steps[1..].iter().any(|rows| rows[0] > 201), "nothing was set aside");
}

#[test]
fn a_long_prompt_is_read_in_chunks_beside_a_stream() {
    let mut bench = Bench::new(Scripted::new(20, cycling), 2);
    let _stream = bench.submit(request(vec![0; 600], 20));
    (0..2).for_each(|_| bench.scheduler.step());
    let _prompt = bench.submit(request(vec![0; 130], 20));
    (0..4).for_each(|_| bench.scheduler.step());
    assert_eq!(bench.scheduler.model.steps, [&[512][..], &[88], &[1, 64], &[1, 64], &[1, 2], &[1, 1]]);
}

#[test]
fn a_reader_that_leaves_costs_no_further_step() {
    let mut bench = Bench::new(Scripted::new(10, cycling), 1);
    let [running, waiting, _next] = [3, 4, 5].map(|length| bench.submit(request(vec![0; length], 500)));
    bench.scheduler.step();
    drop((running, waiting));
    bench.scheduler.step();
    assert_eq!(bench.scheduler.model.steps, [[3], [5]]);
}

#[test]
fn a_failed_step_fails_only_the_requests_in_it() {
    let mut bench = Bench::new(Scripted::new(20, scrambled), 2);
    let poisoned = bench.submit(request(vec![POISON; STEP_ROWS], 5));
    let beside = bench.submit(request(vec![0, 1], 5));
    bench.drain();
    assert!(matches!(outcome(poisoned), (ids, _, Err(Failure::Step(_))) if ids.is_empty()));
    assert_eq!(outcome(beside), alone(scrambled, request(vec![0, 1], 5)));
    assert_eq!(alone(|_| [f32::NAN; 8], request(vec![0], 5)).2, Err(Failure::NoToken));
}

#[test]
fn each_way_to_end_has_its_text_and_reason() {
    use FinishReason::{ContextFull, End, MaxTokens, Stop};
    let cases = [
        ("a control token does not end it", 1, 0, "", "bcé", End),
        ("the limit", 1, 2, "", "bc", MaxTokens),
        ("the limit inside a character", 1, 3, "", "bc\u{fffd}", MaxTokens),
        ("a stop string over three tokens", 1, 0, "cé", "b", Stop("cé".into())),
        ("a stop string that never ends", 1, 0, "cé!", "bcé", End),
        ("a stop string that spells a control token", 1, 0, "<|next|>", "bcé", Stop("<|next|>".into())),
        ("more than the room left", CONTEXT - 2, 9999, "", "bc", ContextFull),
        ("a prompt that fills the context", CONTEXT, 0, "", "b", ContextFull),
    ];
    for (why, length, max_tokens, stop, text, reason) in cases {
        let got =
            alone(counting, Request { stop: vec![stop.into()], ..request(vec![0; length], max_tokens) });
        assert_eq!((got.1.as_str(), got.2), (text, Ok(reason)), "{why}");
    }
}

#[test]
fn requests_that_cannot_run_are_refused() {
    let intake = intake(1, 1);
    let refusal = |request| intake.accept(request).err();
    assert!(matches!(refusal(request(vec![], 1)), Some(Refusal::EmptyPrompt)));
    assert!(matches!(refusal(request(vec![8], 1)), Some(Refusal::UnknownToken { id: 8, .. })));
    assert!(matches!(
        refusal(request(vec![0; CONTEXT + 1], 1)),
        Some(Refusal::TooLong { context: CONTEXT, .. })
    ));
    assert!(matches!(
        refusal(Request { stop: vec![String::new(); 65], ..request(vec![0], 1) }),
        Some(Refusal::Stops)
    ));

    let accepted = [(); 2].map(|()| intake.accept(request(vec![0], 1)).unwrap());
    assert!(matches!(refusal(request(vec![0], 1)), Some(Refusal::QueueFull { waiting: 1 })));
    drop(accepted);
    assert!(refusal(request(vec![0], 1)).is_none());
}

#[test]
fn threads_share_an_engine() {
    let engine = Engine::with_model(Scripted::new(10, scrambled), intake(3, 8));
    std::thread::scope(|scope| {
        for length in 1..8 {
            let (engine, request) = (&engine, request(vec![1; 40 * length], 60));
            scope.spawn(move || {
                assert_eq!(outcome(engine.submit(request.clone()).unwrap().events), alone(scrambled, request))
            });
        }
    });
}

#[test]
fn a_stream_ends_even_if_the_worker_dies() {
    let engine = Engine::with_model(Scripted::new(10, |_| panic!("a scripted fault")), intake(1, 8));
    let mut events = engine.submit(request(vec![0], 1)).unwrap().events;
    assert_eq!(events.next(), Some(Event::Failed(Failure::Stopped)));
    assert_eq!(events.poll_next(&mut Context::from_waker(Waker::noop())), Poll::Ready(None));
}
