//! Decides which model is loaded or unloaded next, and which waiting requests get theirs. It does no work itself.
//!
//! Invariants: the models in memory fit in the room, and none is unloaded while it is leased. Every request that waits
//! for a model gets it when it has loaded. A model that must make room for a request admits no younger one, so none starves.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use crate::settings::KeepAlive;

pub type ModelKey = u64;
/// Requests are numbered as they arrive.
pub type RequestNumber = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Residency {
    Absent,
    Loading,
    Loaded,
    Unloading,
}

struct ScheduledModel {
    bytes: u64,
    residency: Residency,
    waiting: VecDeque<RequestNumber>,
    leases: usize,
    last_admitted: RequestNumber,
    keep_alive: KeepAlive,
    idle_since: Instant,
    /// It admits no request until it has been unloaded.
    must_unload: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum PoolStep {
    Load(ModelKey),
    Unload(ModelKey),
    /// Until something changes, or until a model expires.
    Wait(Option<Instant>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Admission {
    pub key: ModelKey,
    pub request: RequestNumber,
}

/// What the oldest request for an absent model needs.
struct Eviction {
    request: RequestNumber,
    victims: Vec<ModelKey>,
    /// The bytes that are free once the victims have gone and its model is loaded.
    spare: u64,
}

#[derive(Default)]
pub struct Schedule {
    pub room: u64,
    models: BTreeMap<ModelKey, ScheduledModel>,
    last_request: RequestNumber,
}

impl ScheduledModel {
    fn stays(&self) -> bool {
        matches!(self.residency, Residency::Loading | Residency::Loaded) && !self.must_unload
    }

    fn is_idle(&self) -> bool {
        self.residency == Residency::Loaded && self.leases == 0
    }

    /// When it would expire if it were idle from `since` on.
    fn expiry(&self, since: Instant) -> Option<Instant> {
        match self.keep_alive {
            KeepAlive::For(time) => since.checked_add(time),
            KeepAlive::Forever => None,
        }
    }

    fn admit_before(&mut self, key: ModelKey, limit: RequestNumber, admitted: &mut Vec<Admission>) {
        while let Some(request) = self.waiting.pop_front_if(|request| *request < limit) {
            self.leases += 1;
            self.last_admitted = request;
            admitted.push(Admission { key, request });
        }
    }
}

impl Schedule {
    /// Queues a request. A model that is larger than the room gets all of it.
    pub fn request(
        &mut self,
        key: ModelKey,
        bytes: u64,
        keep_alive: KeepAlive,
        now: Instant,
    ) -> RequestNumber {
        self.last_request += 1;
        let model = self.models.entry(key).or_insert_with(|| ScheduledModel {
            bytes: bytes.min(self.room),
            residency: Residency::Absent,
            waiting: VecDeque::new(),
            leases: 0,
            last_admitted: self.last_request,
            keep_alive,
            idle_since: now,
            must_unload: false,
        });
        model.keep_alive = keep_alive;
        model.waiting.push_back(self.last_request);
        self.last_request
    }

    /// Forgets a request whose client has left.
    pub fn withdraw(&mut self, key: ModelKey, request: RequestNumber) {
        if let Some(model) = self.models.get_mut(&key) {
            model.waiting.retain(|other| *other != request);
        }
        self.forget_unwanted();
    }

    pub fn release(&mut self, key: ModelKey, now: Instant) {
        if let Some(model) = self.models.get_mut(&key) {
            model.leases -= 1;
            model.idle_since = now;
        }
    }

    /// Has a model unloaded once its leases have ended. False if it is not in memory.
    pub fn ask_to_unload(&mut self, key: ModelKey) -> bool {
        let Some(model) = self.models.get_mut(&key) else { return false };
        model.must_unload = model.residency != Residency::Absent;
        model.must_unload
    }

    /// Leases their models to the waiting requests that may have them now.
    pub fn admit(&mut self) -> Vec<Admission> {
        let mut admitted = Vec::new();
        // A model that has admitted a request may no longer be the one to make room.
        loop {
            let before = admitted.len();
            let eviction = self.eviction();
            for (&key, model) in &mut self.models {
                if model.residency == Residency::Loaded && !model.must_unload {
                    let limit = match &eviction {
                        Some(eviction) if eviction.victims.contains(&key) => eviction.request,
                        _ => RequestNumber::MAX,
                    };
                    model.admit_before(key, limit, &mut admitted);
                }
            }
            if admitted.len() == before {
                return admitted;
            }
        }
    }

    /// Starts the next load or unload, whose end the caller must report.
    pub fn next_step(&mut self, now: Instant) -> PoolStep {
        let eviction = self.eviction();
        let victims = eviction.as_ref().map_or(&[][..], |eviction| &eviction.victims);
        for (key, model) in self.models.iter_mut().filter(|(_, model)| model.is_idle()) {
            let has_expired = model.expiry(model.idle_since).is_some_and(|expiry| expiry <= now);
            if model.must_unload || has_expired || victims.contains(key) {
                model.residency = Residency::Unloading;
                return PoolStep::Unload(*key);
            }
        }
        if let Some(eviction) = eviction
            && let Some(key) = self.next_to_load(&eviction)
            && let Some(model) = self.models.get_mut(&key)
        {
            model.residency = Residency::Loading;
            return PoolStep::Load(key);
        }
        let idle = self.models.values().filter(|model| model.is_idle());
        PoolStep::Wait(idle.filter_map(|model| model.expiry(model.idle_since)).min())
    }

    /// Admits all that wait for the model, so that one load serves them together.
    pub fn loaded(&mut self, key: ModelKey, now: Instant) -> Vec<Admission> {
        let mut admitted = Vec::new();
        if let Some(model) = self.models.get_mut(&key) {
            model.residency = Residency::Loaded;
            model.idle_since = now;
            model.admit_before(key, RequestNumber::MAX, &mut admitted);
        }
        admitted
    }

    /// Gives the requests that were waiting for it.
    pub fn load_failed(&mut self, key: ModelKey) -> VecDeque<RequestNumber> {
        self.models.remove(&key).map(|model| model.waiting).unwrap_or_default()
    }

    pub fn unloaded(&mut self, key: ModelKey) {
        if let Some(model) = self.models.get_mut(&key) {
            model.residency = Residency::Absent;
            model.must_unload = false;
        }
        self.forget_unwanted();
    }

    /// When a model will be unloaded if no further request comes. For one in use, the time counts from now.
    pub fn expiry(&self, key: ModelKey, now: Instant) -> Option<Instant> {
        let model = self.models.get(&key)?;
        model.expiry(if model.is_idle() { model.idle_since } else { now })
    }

    pub fn knows(&self, key: ModelKey) -> bool {
        self.models.contains_key(&key)
    }

    pub fn is_unloading(&self) -> bool {
        self.models.values().any(|model| model.residency == Residency::Unloading)
    }

    fn forget_unwanted(&mut self) {
        self.models.retain(|_, model| model.residency != Residency::Absent || !model.waiting.is_empty());
    }

    /// The absent models that requests wait for, each with its oldest request.
    fn wanted(&self) -> impl Iterator<Item = (RequestNumber, ModelKey)> {
        let absent = self.models.iter().filter(|(_, model)| model.residency == Residency::Absent);
        absent.filter_map(|(key, model)| Some((*model.waiting.front()?, *key)))
    }

    /// Idle models go before busy ones, and the least recently used first.
    fn eviction(&self) -> Option<Eviction> {
        let (request, wanted) = self.wanted().min()?;
        let bytes = |key: &ModelKey| self.models[key].bytes;
        let staying = self.models.iter().filter(|(_, model)| model.stays());
        let mut candidates: Vec<ModelKey> = staying.map(|(key, _)| *key).collect();
        candidates.sort_by_key(|key| (!self.models[key].is_idle(), self.models[key].last_admitted));
        // Keep each that still fits, from the one that is most worth keeping.
        let mut spare = self.room.saturating_sub(bytes(&wanted));
        let mut victims = Vec::new();
        for key in candidates.into_iter().rev() {
            match spare.checked_sub(bytes(&key)) {
                Some(rest) => spare = rest,
                None => victims.push(key),
            }
        }
        Some(Eviction { request, victims, spare })
    }

    /// The oldest request's model. While that waits for room, another may load where it will not be in the way.
    fn next_to_load(&self, eviction: &Eviction) -> Option<ModelKey> {
        let in_memory = self.models.values().filter(|model| model.residency != Residency::Absent);
        let free = self.room.saturating_sub(in_memory.map(|model| model.bytes).sum());
        let fits = |(request, key): &(RequestNumber, ModelKey)| {
            let bytes = self.models[key].bytes;
            bytes <= free && (*request == eviction.request || bytes <= eviction.spare)
        };
        self.wanted().filter(fits).min().map(|(_, key)| key)
    }
}
