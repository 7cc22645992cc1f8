//! What the cache in memory spares.

use super::*;

#[test]
fn a_next_turn_and_a_repeat_read_only_what_is_new() {
    for shape in SHAPES {
        let mut harness = Harness::new(shape, cycling);
        let prompt = text(1, 150);
        let first = harness.ask(request(&prompt, 100));
        let next = [prompt.clone(), first.ids.clone(), text(2, 30)].concat();
        let cached = [&next, &prompt].map(|prompt| harness.ask(request(prompt, 5)).cached);
        assert_eq!((first.cached, cached), (0, [249, 149]), "{shape:?}");
    }
}

#[test]
fn a_fork_is_kept_where_it_parted_for_the_next_one() {
    for shape in SHAPES {
        let mut harness = Harness::new(shape, scrambled);
        let cached =
            [1, 2, 3].map(|own| harness.ask(request(&[text(0, 150), text(own, 300)].concat(), 3)).cached);
        let second = if shape.is_recurrent || shape.window.is_some() { 0 } else { 150 };
        assert_eq!(cached, [0, second, 150], "{shape:?}");
    }
}

#[test]
fn requests_that_come_together_read_their_common_start_once() {
    for shape in SHAPES {
        let mut harness = Harness::new(shape, scrambled);
        let streams =
            [1, 2, 3, 4].map(|own| harness.submit(request(&[text(0, 550), text(own, 20)].concat(), 1)));
        harness.drain();
        assert_eq!(streams.map(|events| collect(events).cached), [0, 550, 550, 550], "{shape:?}");
        assert_eq!(harness.scheduler.model.rows(), 550 + 4 * 20);
    }
}

#[test]
fn requests_that_share_a_long_start_run_together_in_room_for_one() {
    let mut harness = Harness::new(ScriptedShape { pages: 17, ..DENSE }, cycling);
    let _streams =
        [1, 2, 3, 4].map(|own| harness.submit(request(&[text(0, 512), text(own, 9)].concat(), 30)));
    harness.step(12);
    assert_eq!(harness.steps().last().unwrap(), &[1; 4]);
}

#[test]
fn the_work_of_a_client_that_left_is_kept() {
    for shape in SHAPES {
        let mut harness = Harness::new(shape, scrambled);
        let events = harness.submit(request(&text(1, 600), 9));
        harness.step(1);
        drop(events);
        harness.drain();
        assert_eq!(harness.ask(request(&text(1, 600), 9)).cached, STEP_ROWS, "{shape:?}");
    }
}

#[test]
fn side_requests_do_not_flush_a_long_conversation() {
    for shape in SHAPES {
        let mut harness = Harness::new(ScriptedShape { slots: 1, snapshots: 8, ..shape }, scrambled);
        harness.ask(request(&text(0, 600), 2));
        for side in 1..13 {
            drop(harness.ask(request(&text(side, 20), 2)));
        }
        assert!(harness.ask(request(&text(0, 600), 2)).cached >= 599, "{shape:?}");
    }
}

#[test]
fn the_least_recently_used_conversation_loses_its_end_first() {
    let mut harness = Harness::new(ScriptedShape { pages: 12, ..DENSE }, scrambled);
    let cached =
        [1, 2, 1, 3, 1, 2].map(|seed| harness.ask(request(&text(seed, 5 * PAGE_ROWS + 1), 1)).cached);
    assert!(
        cached[2] >= 4 * PAGE_ROWS && cached[4] >= 4 * PAGE_ROWS && cached[5] < 2 * PAGE_ROWS,
        "{cached:?}"
    );
}

#[test]
fn only_requests_with_the_same_salt_share_a_prefix() {
    let salted =
        |salt: Option<&str>| Request { cache_salt: salt.map(str::to_owned), ..request(&text(1, 150), 3) };
    let salts = [Some("a"), Some("b"), None, Some("a"), None];
    for shape in SHAPES {
        let mut in_turn = Harness::new(shape, scrambled);
        assert_eq!(salts.map(|salt| in_turn.ask(salted(salt)).cached), [0, 0, 0, 149, 149], "{shape:?}");

        let mut together = Harness::new(shape, scrambled);
        let streams = salts.map(|salt| together.submit(salted(salt)));
        together.drain();
        assert_eq!(streams.map(|events| collect(events).cached)[..3], [0; 3], "{shape:?}");
    }
}
