//! Steps that fail, and devices that are lost.

use super::*;
use crate::scheduler::worker::Worker;
use crate::{Engine, Error};

fn engine(first: Scripted, again: fn() -> Result<Scripted, Error>, slots: usize) -> Engine {
    let worker =
        Worker::start(Scheduler::new(first, None, slots), move || Ok(Scheduler::new(again()?, None, slots)));
    Engine::with_worker(intake(Shape { slots, ..DENSE }, 8), worker)
}

fn fragile() -> Scripted {
    let mut model = Scripted::new(DENSE, scrambled);
    model.is_fragile = true;
    model
}

fn healthy() -> Result<Scripted, Error> {
    Ok(Scripted::new(DENSE, scrambled))
}

#[test]
fn a_failed_step_fails_only_the_request_at_fault() {
    let mut bench = Bench::new(DENSE, scrambled);
    let [before, poisoned, after] = [0, POISON, 1].map(|token| bench.submit(request(&[token; 3], 5)));
    bench.drain();
    assert_eq!(bench.steps()[0], [3; 3]);
    assert!(matches!(outcome(poisoned).end, Err(Failure::Step(_))));
    assert_eq!(
        [before, after].map(outcome),
        [0, 1].map(|token| alone(DENSE, scrambled, request(&[token; 3], 5)))
    );
    assert_eq!(alone(DENSE, |_, _| [f32::NAN; 8], request(&[0], 5)).end, Err(Failure::NoToken));
}

#[test]
fn after_a_lost_device_or_a_panic_the_waiting_requests_are_answered() {
    for (first, token) in [(fragile(), POISON), (Scripted::new(DENSE, |_, _| panic!("a scripted fault")), 0)]
    {
        let engine = engine(first, healthy, 1);
        let [failed, waiting] =
            [token, 1].map(|token| engine.submit(request(&[token; 3], 5)).unwrap().events);
        assert!(matches!(outcome(failed).end, Err(Failure::Step(_))));
        assert_eq!(outcome(waiting), alone(DENSE, scrambled, request(&[1; 3], 5)));
        assert!(engine.is_running());
    }
}

#[test]
fn an_engine_that_cannot_recover_says_so() {
    let engine = engine(fragile(), || Err(Error::NotFinite), 1);
    assert!(outcome(engine.submit(request(&[POISON], 5)).unwrap().events).end.is_err());
    while engine.is_running() {
        std::thread::yield_now();
    }
    assert!(matches!(engine.submit(request(&[0], 5)), Err(Refusal::Stopped)));
}

#[test]
fn threads_share_an_engine() {
    let engine = engine(Scripted::new(Shape { pages: 10, ..DENSE }, scrambled), healthy, 3);
    std::thread::scope(|scope| {
        for length in 1..8 {
            let (engine, request) = (&engine, request(&vec![1; 40 * length], 60));
            scope.spawn(move || {
                assert_eq!(
                    outcome(engine.submit(request.clone()).unwrap().events),
                    alone(DENSE, scrambled, request)
                )
            });
        }
    });
}
