//! Grammars, which run beside the steps and may fall behind them.

use super::*;
use crate::speculation::Lookup;
use crate::{Constraint, Speculate, Speculation};

/// Any run of letters, in as many ways as there are to bracket it.
const AMBIGUOUS: &str = "start: e\ne: e e | /[a-c]/";

fn endless(seed: usize, tokens: usize, constraint: Option<Constraint>) -> Request {
    Request { logit_bias: vec![(END, -100.0)], constraint, ..request(&text(seed, 9), tokens) }
}

fn letters() -> Option<Constraint> {
    Some(Constraint::Regex("[a-c]+".into()))
}

#[test]
fn a_slow_grammar_falls_behind_its_neighbour_and_changes_no_token() {
    const TOKENS: usize = 400;
    let cases = [("plain decode", DENSE, None), ("drafts and recurrent state", SHAPES[3], Some(3))];
    for (why, shape, block) in cases {
        let mut harness = Harness::new(shape, scrambled);
        if block.is_some() {
            let settings = Speculation { mode: Speculate::Ngram, block };
            harness.scheduler.speculator = Some(Speculator::new(vec![(Box::new(Lookup), 0.0)], settings));
        }
        let slow = harness.submit(endless(1, TOKENS, Some(Constraint::Lark(AMBIGUOUS.into()))));
        let neighbour = harness.submit(endless(2, TOKENS, None));
        // One step more is for the prompts.
        harness.step(TOKENS + 1);
        assert_eq!(harness.scheduler.running.len(), 1, "{why}: the slow one is behind");
        assert_eq!(collect(neighbour), alone(shape, scrambled, endless(2, TOKENS, None)), "{why}");

        while harness.scheduler.running[0].job.generated() < 20 {
            harness.step(1);
        }
        let so_far = &harness.scheduler.running[0].job.tokens[9..];
        assert_eq!(so_far, alone(shape, scrambled, endless(1, so_far.len(), letters())).ids, "{why}");

        drop(slow);
        harness.step(1);
        assert!(harness.scheduler.is_idle(), "{why}: its client has left");
    }
}

#[test]
fn preempted_requests_keep_their_place_in_their_grammars() {
    let mut harness = Harness::new(ScriptedShape { pages: 12, ..DENSE }, scrambled);
    let counted = || Some(Constraint::Regex("(ab|c){150}a{300}".into()));
    let requests = [1, 2].map(|seed| endless(seed, 450, counted()));
    let replies = requests.clone().map(|request| harness.submit(request));
    harness.drain();
    assert!(harness.scheduler.load().preemptions > 0);
    assert_eq!(replies.map(collect), requests.map(|request| alone(DENSE, scrambled, request)));
}

#[test]
fn each_prompt_of_a_batch_gets_the_answer_that_it_would_alone() {
    let mut harness = Harness::new(DENSE, scrambled);
    let prompts = [1, 2, 3].map(|seed| Prompt::Tokens(text(seed, 9)));
    let accepted = harness.intake.accept(endless(0, 20, letters()), prompts.into(), 1).unwrap();
    let mut replies = Vec::new();
    for (job, generation) in accepted {
        harness.scheduler.add(job);
        replies.push(generation.events);
    }
    harness.drain();
    let replies: Vec<_> = replies.into_iter().map(collect).collect();
    assert_eq!(replies, [1, 2, 3].map(|seed| alone(DENSE, scrambled, endless(seed, 20, letters()))));
}
