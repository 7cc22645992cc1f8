//! Steps that fail, and devices that are lost.

use super::*;
use crate::scheduler::worker::Worker;
use crate::{Error, Generation};

/// A worker with its intake, as an engine has them.
struct Threaded {
    intake: Intake,
    worker: Worker,
}

impl Threaded {
    fn submit(&self, request: Request) -> Result<Generation, Refusal> {
        let (job, generation) = self.intake.accept_own(request, 1)?.swap_remove(0);
        self.worker.send(job)?;
        Ok(generation)
    }
}

fn engine(first: Scripted, again: fn() -> Result<Scripted, Error>, slots: usize) -> Threaded {
    let worker =
        Worker::start(Scheduler::new(first, None, slots), move || Ok(Scheduler::new(again()?, None, slots)));
    Threaded { intake: intake(ScriptedShape { slots, ..DENSE }, 8), worker }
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
    let mut harness = Harness::new(DENSE, scrambled);
    let [before, poisoned, after] = [0, POISON, 1].map(|token| harness.submit(request(&[token; 3], 5)));
    harness.drain();
    assert_eq!(harness.steps()[0], [3; 3]);
    assert!(matches!(collect(poisoned).end, Err(Failure::Step(_))));
    assert_eq!(
        [before, after].map(collect),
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
        assert!(matches!(collect(failed).end, Err(Failure::Step(_))));
        assert_eq!(collect(waiting), alone(DENSE, scrambled, request(&[1; 3], 5)));
        assert!(engine.worker.is_running());
    }
}

#[test]
fn an_engine_that_cannot_recover_says_so() {
    let engine = engine(fragile(), || Err(scripted_fault()), 1);
    assert!(collect(engine.submit(request(&[POISON], 5)).unwrap().events).end.is_err());
    while engine.worker.is_running() {
        std::thread::yield_now();
    }
    assert!(matches!(engine.submit(request(&[0], 5)), Err(Refusal::Stopped)));
}

#[test]
fn threads_share_an_engine() {
    let engine = engine(Scripted::new(ScriptedShape { pages: 10, ..DENSE }, scrambled), healthy, 3);
    std::thread::scope(|scope| {
        for length in 1..8 {
            let engine = &engine;
            let request = request(&vec![1; 40 * length], 60);
            scope.spawn(move || {
                assert_eq!(
                    collect(engine.submit(request.clone()).unwrap().events),
                    alone(DENSE, scrambled, request)
                )
            });
        }
    });
}
