//! Keeps buffers wired between the turns of a conversation. macOS unwires them after about a second without work, and
//! the next token then takes several times as long.

use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread;
use std::time::{Duration, Instant};

/// How often the system is asked again.
const INTERVAL: Duration = Duration::from_millis(500);
/// After this long without a step, other programs may have the memory.
const IDLE_LIMIT: Duration = Duration::from_secs(180);

/// Buffers that the system can be asked to keep wired. They are released when it is dropped.
pub trait ResidencySet: Send + Sync {
    fn request(&self);
}

#[derive(Default)]
pub struct KeepAlive(Arc<Mutex<Watched>>);

#[derive(Default)]
struct Watched {
    sets: Vec<Weak<dyn ResidencySet>>,
    /// When the thread will end, if it is running.
    until: Option<Instant>,
}

impl Watched {
    /// Renews each set, and says whether to go on.
    fn renew(&mut self, now: Instant) -> bool {
        self.until.take_if(|until| now >= *until);
        self.sets.retain(|set| set.strong_count() > 0);
        if self.sets.is_empty() {
            self.until = None;
        }
        if self.until.is_none() {
            return false;
        }
        for set in self.sets.iter().filter_map(Weak::upgrade) {
            set.request();
        }
        true
    }
}

impl KeepAlive {
    /// The set is renewed for as long as the caller holds it.
    pub fn watch(&self, set: &Arc<dyn ResidencySet>) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).sets.push(Arc::downgrade(set));
    }

    /// Called at each step.
    pub fn extend(&self) {
        let mut watched = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if watched.sets.is_empty() || watched.until.replace(Instant::now() + IDLE_LIMIT).is_some() {
            return;
        }
        let shared = self.0.clone();
        thread::spawn(move || {
            while shared.lock().unwrap_or_else(PoisonError::into_inner).renew(Instant::now()) {
                thread::sleep(INTERVAL);
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    struct Reporting(mpsc::Sender<()>);

    impl ResidencySet for Reporting {
        fn request(&self) {
            _ = self.0.send(());
        }
    }

    fn reporting() -> (Arc<dyn ResidencySet>, mpsc::Receiver<()>) {
        let (sender, requests) = mpsc::channel();
        (Arc::new(Reporting(sender)), requests)
    }

    #[test]
    fn a_set_is_renewed_after_a_step_and_is_not_kept_from_being_dropped() {
        let (set, requests) = reporting();
        let keep_alive = KeepAlive::default();
        keep_alive.watch(&set);
        keep_alive.extend();
        for _ in 0..2 {
            requests.recv_timeout(Duration::from_secs(60)).unwrap();
        }
        let weak = Arc::downgrade(&set);
        drop(set);
        let _no_renewal_is_under_way = keep_alive.0.lock().unwrap();
        assert_eq!(weak.strong_count(), 0);
    }

    #[test]
    fn renewal_ends_when_the_device_has_been_idle_or_nothing_is_held() {
        let (set, requests) = reporting();
        let start = Instant::now();
        let running = || Watched { sets: vec![Arc::downgrade(&set)], until: Some(start + IDLE_LIMIT) };
        let [mut idle, mut emptied] = [running(), running()];
        assert!(idle.renew(start + IDLE_LIMIT - INTERVAL) && !idle.renew(start + IDLE_LIMIT));
        assert_eq!((requests.try_iter().count(), idle.until), (1, None));
        drop(set);
        assert!(!emptied.renew(start) && emptied.until.is_none());
    }
}
