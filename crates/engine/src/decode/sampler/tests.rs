use hf2q_formats::gguf::Metadata;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::Sampling;

fn sampler(sampling: Sampling, prompt: &[u32]) -> Sampler {
    Sampler::new(sampling.resolve(&Sampling::default()).unwrap(), prompt, None)
}

fn pick(sampler: &Sampler, logits: &[f32], position: usize) -> Option<u32> {
    sampler.sample(logits, |_| {}, position, &mut SamplerScratch::default())
}

/// The definition: sort everything, cut three times, add noise to all that is left.
fn by_sorting(s: &Resolved, logits: &[f32], position: u32) -> u32 {
    let best = logits.iter().copied().fold(f32::MIN, f32::max);
    let mut all: Vec<_> = (0u32..).zip(logits.iter().map(|logit| (logit - best) / s.temperature)).collect();
    all.sort_by(|a, b| b.1.total_cmp(&a.1));
    all.truncate(if s.top_k == 0 { usize::MAX } else { s.top_k });
    let total: f64 = all.iter().map(|c| f64::from(c.1).exp()).sum();
    let mut before = 0.0;
    all.retain(|c| {
        let keep = before == 0.0 || before < total * f64::from(s.top_p);
        before += f64::from(c.1).exp();
        keep && c.1.exp() >= s.min_p
    });
    let noisy = |c: &(u32, f32)| c.1 + noise::gumbel(Noise::new(s.seed, position).bits(c.0));
    all.iter().min_by(|a, b| noisy(b).total_cmp(&noisy(a))).unwrap().0
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_shortcuts_pick_what_a_full_sort_picks(
        halves in prop::collection::vec(-30i8..10, 1..200),
        temperature in 0.1f32..4.0,
        top_k in prop::option::of(0usize..50),
        top_p in prop::option::of(0f32..1.0),
        min_p in prop::option::of(0f32..0.5),
        seed: u64,
    ) {
        let logits: Vec<_> = halves.iter().map(|&half| f32::from(half) / 2.0).collect();
        let sampling = Sampling { temperature: Some(temperature), top_k, top_p, min_p, seed: Some(seed), ..Sampling::default() };
        let sampler = sampler(sampling, &[]);
        for position in 0..8 {
            prop_assert_eq!(pick(&sampler, &logits, position), Some(by_sorting(&sampler.settings, &logits, position as u32)));
        }
    }
}

#[test]
fn tokens_come_as_often_as_their_probability_over_positions_and_over_seeds() {
    let shares = [0.5f32, 0.25, 0.15, 0.09, 0.01];
    let logits = shares.map(f32::ln);
    let draws = 20_000;
    for vary_seed in [false, true] {
        let mut counts = [0f32; 5];
        for i in 0..draws {
            let (seed, position) = if vary_seed { (i as u64, 9) } else { (9, i) };
            let sampler = sampler(Sampling { seed: Some(seed), ..Sampling::default() }, &[]);
            counts[pick(&sampler, &logits, position).unwrap() as usize] += 1.0;
        }
        let expected = shares.map(|share| share * draws as f32);
        let chi_squared: f32 =
            counts.iter().zip(expected).map(|(got, want)| (got - want).powi(2) / want).sum();
        // The 99.9th percentile for four degrees of freedom.
        assert!(chi_squared < 18.5, "{counts:?}");
    }
}

#[test]
fn the_noise_is_the_documented_function() {
    // Computed apart from this code, from the formula in the module's header.
    assert_eq!(Noise::new(0, 0).bits(0), 0x41f3_9e5e);
    assert_eq!(Noise::new(0x0123_4567_89ab_cdef, 77).bits(128_000), 0x0310_b958);
    assert!(noise::gumbel(u32::MAX) - noise::gumbel(0) < noise::RANGE);
    for ones in 0..32 {
        let highest = !(1u32 << (31 - ones));
        assert!(noise::gumbel(highest) < noise::ceiling(highest), "{highest:x}");
    }
}

#[test]
fn a_weight_is_the_exponential() {
    for score in (0..=1950).map(|step| step as f32 / -100.0) {
        assert!((filter::weight(score) / score.exp() - 1.0).abs() < 5e-6, "{score}");
    }
    assert_eq!([-20.0, f32::MIN, f32::NEG_INFINITY, f32::NAN].map(filter::weight), [0.0; 4]);
}

#[test]
fn greedy_takes_the_first_maximum_after_penalties() {
    let greedy = Sampling { temperature: Some(0.0), ..Sampling::default() };
    let repeat = Sampling { repetition_penalty: Some(2.0), ..greedy };
    let cases = [
        ("a tie", greedy, [1.0, 3.0, 3.0], 1),
        ("repetition divides, and counts the prompt", repeat, [3.0, 3.0, 2.0], 2),
        ("repetition multiplies below zero", repeat, [-1.0, -1.0, -1.5], 2),
        (
            "presence ignores the prompt",
            Sampling { presence_penalty: Some(1.0), ..greedy },
            [2.5, 3.0, 2.0],
            0,
        ),
        ("presence counts once", Sampling { presence_penalty: Some(0.6), ..greedy }, [0.0, 3.0, 2.0], 1),
        (
            "frequency counts each time",
            Sampling { frequency_penalty: Some(0.6), ..greedy },
            [0.0, 3.0, 2.0],
            2,
        ),
    ];
    for (why, sampling, logits, want) in cases {
        let mut sampler = sampler(sampling, &[0]);
        sampler.accept(1);
        sampler.accept(1);
        assert_eq!(pick(&sampler, &logits, 0), Some(want), "{why}");
    }
}

#[test]
fn a_window_counts_only_the_latest_tokens_of_prompt_and_output() {
    let settings = Sampling { frequency_penalty: Some(1.0), ..Sampling::default() };
    let settings = settings.resolve(&Sampling::default()).unwrap();
    let cases = [
        (0, [0, 0, 0, 0]),
        (1, [0, 0, 0, 1]),
        (3, [0, 1, 1, 1]),
        (4, [0, 2, 1, 1]),
        (usize::MAX, [1, 2, 1, 1]),
    ];
    for (window, counts) in cases {
        let mut sampler = Sampler::new(settings, &[0, 1, 1], Some(window));
        sampler.accept(2);
        sampler.accept(3);
        let mut scores = [0.0; 4];
        sampler.penalise(&mut scores);
        assert_eq!(scores, counts.map(|count: u8| -f32::from(count)), "a window of {window}");
    }
}

#[test]
fn banned_tokens_and_broken_logits_are_never_picked() {
    for (temperature, top_p) in [(0.0, 1.0), (1e-40, 1.0), (100.0, 1.0), (1.0, 0.0), (1.0, 0.9)] {
        let sampler = sampler(
            Sampling { temperature: Some(temperature), top_p: Some(top_p), ..Sampling::default() },
            &[],
        );
        let ban = |scores: &mut [f32]| scores[1] = f32::NEG_INFINITY;
        let sample = |logits: &[f32]| sampler.sample(logits, ban, 0, &mut SamplerScratch::default());
        assert_eq!(sample(&[f32::NAN, 9.0, -3.0, f32::NEG_INFINITY]), Some(2));
        assert_eq!(sample(&[0.0, 0.0, f32::INFINITY]), Some(2));
        assert_eq!(sample(&[f32::NAN, 1.0]), None);
    }
}

#[test]
fn a_request_outranks_the_model_which_outranks_the_fallback() {
    let mut metadata = Metadata::default();
    let resolved =
        |metadata: &Metadata, sampling: Sampling| sampling.resolve(&Sampling::from_metadata(metadata));
    assert_eq!(resolved(&metadata, Sampling::default()).unwrap().temperature, 0.7);
    metadata.set("general.sampling.top_k", 20i32);
    metadata.set("general.sampling.top_p", 0.5f32);
    metadata.set("general.sampling.min_p", 7f32);
    let s = resolved(&metadata, Sampling { top_p: Some(0.9), ..Sampling::default() }).unwrap();
    assert_eq!((s.temperature, s.top_k, s.top_p, s.min_p), (1.0, 20, 0.9, 0.0));
    let error =
        resolved(&metadata, Sampling { temperature: Some(f32::NAN), ..Sampling::default() }).unwrap_err();
    assert_eq!(error.name, "temperature");
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn a_gpu_draws_the_samplers_token_or_gives_back_the_logits() {
    use hf2q_graph::check::{Random, Trial};
    use hf2q_graph::{Batch, Draws, Graph, KvType, Outcome};

    const WIDTH: usize = 3001;
    let vocabulary = 2990;
    let banned = [7, 1500];
    let end = 40;
    let may_end = |row: usize| !row.is_multiple_of(3);
    let gpu = hf2q_gpu::Gpu::open_with(true, hf2q_gpu::GpuOptions::default()).unwrap();
    let mut trial = Trial::new(&gpu, &Graph::build(|g| g.input(WIDTH).output_rows()), KvType::F32).unwrap();
    let r = &mut Random::new(5);
    let mut decided = 0;
    let mut short_lists_undecided = 0;
    for step in 0..20 {
        let mut batch = Batch::default();
        let mut rows = Vec::new();
        batch.begin_sequence(0, &[0]);
        for row in 0..16 {
            // Flat and peaked rows, some full of ties, and each with its highest logits where none may be chosen.
            let spread = [1.0, 4.0, 9.0][r.below(3)];
            let mut logits = r.values(WIDTH, spread);
            for logit in logits.iter_mut().filter(|_| row % 8 == 1) {
                *logit = logit.round();
            }
            logits[7] = 99.0;
            logits[2995] = 99.0;
            logits[end as usize] = if may_end(row) { 0.0 } else { 99.0 };
            logits[20] = f32::NAN;
            logits[21] = f32::NEG_INFINITY;
            let sampling = Sampling {
                temperature: Some([0.0, 0.3, 0.7, 1.0, 1.5][r.below(5)]),
                top_k: Some([0, 0, 2, 20, 20, 64][r.below(6)]),
                top_p: Some([1.0, 0.95, 0.5, 0.0][r.below(4)]),
                min_p: Some([0.0, 0.0, 0.1, 1.0][r.below(4)]),
                presence_penalty: (row == 5).then_some(1.0),
                seed: Some(r.below(usize::MAX) as u64),
                ..Sampling::default()
            };
            batch.push_ready(&logits, 0, true);
            rows.push((sampler(sampling, &[]), logits));
        }
        let draws: Vec<_> =
            rows.iter().enumerate().map(|(row, (sampler, _))| sampler.draw(step, may_end(row))).collect();
        let drawn = trial
            .plan()
            .run_drawing(&batch, Draws { rows: &draws, vocabulary, banned: &banned, ends: &[end] })
            .unwrap();
        assert_eq!(drawn.clone().count(), rows.len());
        for (row, (outcome, (sampler, logits))) in drawn.zip(&rows).enumerate() {
            let ban = |scores: &mut [f32]| {
                for id in banned.into_iter().chain((!may_end(row)).then_some(end)) {
                    scores[id as usize] = f32::NEG_INFINITY;
                }
            };
            match outcome {
                Outcome::Token(token) => {
                    let want =
                        sampler.sample(&logits[..vocabulary], ban, step, &mut SamplerScratch::default());
                    assert_eq!(Some(token), want, "{:?}", sampler.settings);
                    decided += 1;
                }
                Outcome::Logits(given) => {
                    assert_eq!(given[22..], logits[22..]);
                    let has_short_list = draws[row].is_some_and(|draw| (1..=20).contains(&draw.top_k));
                    short_lists_undecided += usize::from(has_short_list && row % 8 != 1);
                }
            }
        }
    }
    assert!(
        short_lists_undecided <= 3,
        "{short_lists_undecided} rows with a small top-k and no ties went to the host"
    );
    assert!((260..=300).contains(&decided), "the device decided {decided} of the 300 rows that it was given");
}
