use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Waker};
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const ROOM: u64 = 10;
const LONGEST_REQUEST: u64 = 4;

/// A schedule with clients and a loading thread around it, in ticks of a second. It asserts the invariants as it goes.
struct Simulation {
    schedule: Schedule,
    sizes: Vec<u64>,
    start: Instant,
    tick: u64,
    /// The step under way, which ends in the next tick.
    step: Option<PoolStep>,
    in_memory: BTreeSet<ModelKey>,
    /// Each with its model and the tick when it came.
    waiting: BTreeMap<RequestNumber, (ModelKey, u64)>,
    /// Each lease's model and last tick.
    leases: VecDeque<(ModelKey, u64)>,
    loads: usize,
    longest_wait: u64,
    next_load_fails: bool,
}

#[derive(Clone, Debug)]
enum ClientAction {
    Ask { model: usize, keep_alive: Option<u64> },
    Leave(usize),
    Stop(usize),
    BreakNextLoad,
    Pause,
}

impl Simulation {
    fn new(sizes: &[u64]) -> Self {
        let mut schedule = Schedule::default();
        schedule.room = ROOM;
        Self {
            schedule,
            sizes: sizes.to_vec(),
            start: Instant::now(),
            tick: 0,
            step: None,
            in_memory: BTreeSet::new(),
            waiting: BTreeMap::new(),
            leases: VecDeque::new(),
            loads: 0,
            longest_wait: 0,
            next_load_fails: false,
        }
    }

    fn now(&self) -> Instant {
        self.start + Duration::from_secs(self.tick)
    }

    fn ask(&mut self, model: usize, keep_alive: Option<u64>) {
        let model = model % self.sizes.len();
        let keep_alive =
            keep_alive.map_or(KeepAlive::Forever, |ticks| KeepAlive::For(Duration::from_secs(ticks)));
        let request = self.schedule.request(model as ModelKey, self.sizes[model], keep_alive, self.now());
        self.waiting.insert(request, (model as ModelKey, self.tick));
        self.settle(Vec::new());
    }

    fn act(&mut self, action: &ClientAction) {
        match *action {
            ClientAction::Ask { model, keep_alive } => self.ask(model, keep_alive),
            ClientAction::Leave(nth) => {
                if let Some((&request, &(key, _))) = self.waiting.iter().nth(nth) {
                    self.waiting.remove(&request);
                    self.schedule.withdraw(key, request);
                }
            }
            ClientAction::Stop(model) => _ = self.schedule.ask_to_unload(model as ModelKey),
            ClientAction::BreakNextLoad => self.next_load_fails = true,
            ClientAction::Pause => self.advance(),
        }
        self.settle(Vec::new());
    }

    fn settle(&mut self, mut admitted: Vec<Admission>) {
        admitted.extend(self.schedule.admit());
        for Admission { key, request } in admitted {
            let (asked_for, since) = self.waiting.remove(&request).expect("a request is admitted once");
            assert!(asked_for == key && self.in_memory.contains(&key));
            assert!(self.step != Some(PoolStep::Load(key)) && self.step != Some(PoolStep::Unload(key)));
            self.longest_wait = self.longest_wait.max(self.tick - since);
            self.leases.push_back((key, self.tick + 1 + request % LONGEST_REQUEST));
        }
    }

    fn advance(&mut self) {
        self.tick += 1;
        for (key, end) in std::mem::take(&mut self.leases) {
            if end <= self.tick {
                self.schedule.release(key, self.now());
                self.settle(Vec::new());
            } else {
                self.leases.push_back((key, end));
            }
        }
        self.end_step();
        let step = self.schedule.next_step(self.now());
        match step {
            PoolStep::Load(key) => {
                assert!(self.in_memory.insert(key), "a model is loaded once");
                let used: u64 = self.in_memory.iter().map(|key| self.sizes[*key as usize].min(ROOM)).sum();
                assert!(used <= ROOM, "{used} bytes are in memory");
                self.loads += 1;
            }
            PoolStep::Unload(key) => assert!(self.leases.iter().all(|(leased, _)| *leased != key)),
            PoolStep::Wait(until) => assert!(until.is_none_or(|until| until > self.now())),
        }
        self.step = Some(step);
        self.settle(Vec::new());
    }

    fn end_step(&mut self) {
        let mut admitted = Vec::new();
        match self.step.take() {
            Some(PoolStep::Load(key)) if std::mem::take(&mut self.next_load_fails) => {
                self.in_memory.remove(&key);
                for request in self.schedule.load_failed(key) {
                    assert_eq!(self.waiting.remove(&request).map(|(model, _)| model), Some(key));
                }
            }
            Some(PoolStep::Load(key)) => admitted = self.schedule.loaded(key, self.now()),
            Some(PoolStep::Unload(key)) => {
                self.in_memory.remove(&key);
                self.schedule.unloaded(key);
            }
            _ => {}
        }
        self.settle(admitted);
    }

    fn run_for(&mut self, ticks: u64) {
        for _ in 0..ticks {
            self.advance();
        }
    }
}

fn client_action() -> impl Strategy<Value = ClientAction> {
    let keep_alive = prop::option::of(0..6_u64);
    prop_oneof![
        12 => (0..5_usize, keep_alive).prop_map(|(model, keep_alive)| ClientAction::Ask { model, keep_alive }),
        2 => (0..4_usize).prop_map(ClientAction::Leave),
        1 => (0..5_usize).prop_map(ClientAction::Stop),
        1 => Just(ClientAction::BreakNextLoad),
        8 => Just(ClientAction::Pause),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(21), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn models_stay_within_the_room_and_no_request_starves(
        sizes in prop::collection::vec(0..=ROOM + 2, 1..=5),
        actions in prop::collection::vec(client_action(), 0..600),
    ) {
        let mut simulation = Simulation::new(&sizes);
        for action in &actions {
            simulation.act(action);
        }
        // However many requests come after one, each model ahead of it has one turn: a drain, unloads and a load.
        let models = sizes.len() as u64;
        let bound = (models + 1) * (LONGEST_REQUEST + 1 + models);
        simulation.run_for(bound);
        prop_assert!(simulation.waiting.is_empty());
        prop_assert!(simulation.longest_wait <= bound, "{} ticks", simulation.longest_wait);
    }
}

#[test]
fn requests_that_alternate_between_two_models_load_each_once() {
    let mut simulation = Simulation::new(&[ROOM, ROOM]);
    for nth in 0..40 {
        simulation.ask(nth, None);
    }
    simulation.run_for(20);
    assert!(simulation.waiting.is_empty());
    assert_eq!(simulation.loads, 2);
}

#[test]
fn a_model_that_is_never_idle_still_makes_room() {
    let mut simulation = Simulation::new(&[ROOM, ROOM]);
    for tick in 0..30 {
        simulation.ask(0, None);
        if tick == 10 {
            simulation.ask(1, None);
        }
        simulation.advance();
    }
    assert_eq!(simulation.loads, 3);
}

#[test]
fn an_idle_model_makes_room_before_a_busy_one_and_expires_by_its_last_request() {
    let mut simulation = Simulation::new(&[5, 5, 5]);
    simulation.ask(0, None);
    simulation.ask(1, None);
    simulation.run_for(10);
    // The first model is the less recently used, but a request keeps it busy.
    simulation.ask(0, None);
    simulation.leases[0].1 = u64::MAX;
    simulation.ask(1, None);
    simulation.run_for(10);
    simulation.ask(2, Some(20));
    simulation.run_for(15);
    assert_eq!(simulation.in_memory, BTreeSet::from([0, 2]));
    simulation.run_for(15);
    assert_eq!(simulation.in_memory, BTreeSet::from([0]));
}

/// Counts itself while it is in memory.
struct Counted(Arc<AtomicU64>);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::SeqCst);
    }
}

#[test]
fn threads_that_come_and_go_never_have_more_in_memory_than_fits() {
    let pool = ModelPool::new(2);
    let in_memory = Arc::new(AtomicU64::new(0));
    let acquire = |key: ModelKey| {
        let in_memory = in_memory.clone();
        pool.acquire(key, 1, KeepAlive::Forever, move || {
            assert!(key != 3, "this model's loader panics");
            let before = in_memory.fetch_add(1, Ordering::SeqCst);
            let model = Counted(in_memory.clone());
            if before < 2 { Ok(model) } else { Err("it was loaded with no room".to_owned()) }
        })
    };
    let wait_for = |key| pollster::block_on(acquire(key)).map(drop);
    assert_eq!(wait_for(3), Err("loading it panicked".to_owned()));
    std::thread::scope(|scope| {
        for client in 0..8 {
            scope.spawn(move || {
                for turn in 0..100 {
                    assert_eq!(wait_for((client + turn) % 3), Ok(()));
                    // This client leaves while it waits.
                    _ = std::pin::pin!(acquire(turn % 3)).poll(&mut Context::from_waker(Waker::noop()));
                }
            });
        }
    });
    for key in 0..3 {
        _ = pollster::block_on(pool.unload(key));
    }
    assert_eq!(in_memory.load(Ordering::SeqCst), 0);
}
