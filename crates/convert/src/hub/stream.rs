//! Reads files by range requests, and keeps only a window of them in memory.
//!
//! A hash needs a file's bytes in order, and a reader may not. So one pass goes through each file just
//! ahead of its readers, and notes a digest of each chunk. Invariant: a chunk that has left the window
//! and is fetched again is used only if it has that digest, so the file's hash covers all that is read.

use std::collections::{HashMap, HashSet, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex};

use hf2q_formats::Error as FileError;
use sha2::{Digest, Sha256};

use super::remote::{Checksum, Remote};
use super::transfer::{TRIES, Transfer, called_off};
use super::{CONNECTIONS, held, wait};
use crate::{Error, Result};

const MOST_CHUNK_BYTES: u64 = 4 << 20;
/// Each connection holds one more chunk.
const WINDOW_CHUNKS: usize = 32;
const READ_AHEAD: usize = CONNECTIONS;

/// A file's index and a chunk's.
type Chunk = (usize, usize);

pub struct Stream {
    remotes: Vec<Arc<Remote>>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    passes: Vec<Pass>,
    window: HashMap<Chunk, Kept>,
    clock: u64,
    /// Chunks behind their pass that are to be fetched again, and those among them that no thread has taken.
    recalled: HashSet<Chunk>,
    queue: VecDeque<Chunk>,
    /// Whether a pass has had to start again, which voids what was read.
    misled: bool,
    failure: Option<Error>,
    is_stopped: bool,
}

struct Kept {
    bytes: Arc<Vec<u8>>,
    last_used: u64,
    was_read: bool,
}

/// Counts chunks: `digests.len()` are hashed, `started` are at least on their way, and `goal` are wanted.
#[derive(Default)]
struct Pass {
    digests: Vec<[u8; 32]>,
    started: usize,
    goal: usize,
    checksum: Option<Checksum>,
    /// How many passes before this one came to nothing.
    restarts: usize,
}

impl Stream {
    pub fn new(remotes: Vec<Arc<Remote>>) -> Stream {
        let state = State { passes: remotes.iter().map(|_| Pass::default()).collect(), ..State::default() };
        Stream { remotes, state: Mutex::new(state), changed: Condvar::new() }
    }

    fn chunk_bytes(&self, file: usize) -> u64 {
        self.remotes[file].chunk_bytes(MOST_CHUNK_BYTES)
    }

    fn chunks(&self, file: usize) -> usize {
        self.remotes[file].size.div_ceil(self.chunk_bytes(file)) as usize
    }

    fn fetch(&self, (file, index): Chunk) -> Result<(Vec<u8>, [u8; 32])> {
        let (remote, start) = (&self.remotes[file], index as u64 * self.chunk_bytes(file));
        let bytes = remote.read(start..remote.size.min(start + self.chunk_bytes(file)))?;
        let digest = Sha256::digest(&bytes).into();
        Ok((bytes, digest))
    }

    /// Fetches a chunk of a pass, and hashes it in its turn.
    fn advance(&self, chunk @ (file, index): Chunk, restarts: usize) -> Result<()> {
        let (bytes, digest) = self.fetch(chunk)?;
        let is_void = |state: &State| state.is_stopped || state.passes[file].restarts != restarts;
        let mut state = held(&self.state);
        while !is_void(&state) && state.passes[file].digests.len() < index {
            state = wait(&self.changed, state);
        }
        if is_void(&state) {
            return Ok(());
        }
        let mut checksum =
            state.passes[file].checksum.take().unwrap_or_else(|| self.remotes[file].checksum());
        drop(state);
        checksum.update(&bytes);

        let mut state = held(&self.state);
        if is_void(&state) {
            return Ok(());
        } else if index + 1 < self.chunks(file) {
            state.passes[file].checksum = Some(checksum);
        } else if !self.remotes[file].matches(checksum) {
            return self.restart(&mut state, file);
        }
        state.passes[file].digests.push(digest);
        Stream::keep(&mut state, chunk, bytes);
        Ok(())
    }

    fn recall(&self, chunk @ (file, index): Chunk, restarts: usize) -> Result<()> {
        for tries_left in (0..TRIES).rev() {
            let (bytes, digest) = self.fetch(chunk)?;
            let mut state = held(&self.state);
            if state.passes[file].restarts != restarts {
                break;
            } else if state.passes[file].digests[index] == digest {
                state.recalled.remove(&chunk);
                Stream::keep(&mut state, chunk, bytes);
                break;
            } else if tries_left == 0 {
                // Then it was the pass that got the wrong bytes.
                return self.restart(&mut state, file);
            }
        }
        Ok(())
    }

    fn restart(&self, state: &mut State, file: usize) -> Result<()> {
        tracing::warn!("{} arrived with the wrong hash", self.remotes[file].name);
        let restarts = state.passes[file].restarts + 1;
        state.passes[file] = Pass { restarts, ..Pass::default() };
        state.window.retain(|chunk, _| chunk.0 != file);
        state.recalled.retain(|chunk| chunk.0 != file);
        state.queue.retain(|chunk| chunk.0 != file);
        state.misled = true;
        if restarts < TRIES { Ok(()) } else { Err(self.remotes[file].corrupt()) }
    }

    fn keep(state: &mut State, chunk: Chunk, bytes: Vec<u8>) {
        state.clock += 1;
        state.window.insert(chunk, Kept { bytes: Arc::new(bytes), last_used: state.clock, was_read: false });
        if state.window.len() > WINDOW_CHUNKS {
            let oldest = state.window.values().map(|kept| kept.last_used).min();
            state.window.retain(|_, kept| Some(kept.last_used) != oldest);
        }
    }

    fn ask_for(&self, state: &mut State, chunk @ (file, index): Chunk) {
        let pass = &mut state.passes[file];
        if index >= pass.digests.len() {
            if index >= pass.goal && index < self.chunks(file) {
                pass.goal = index + 1;
                self.changed.notify_all();
            }
        } else if !state.window.contains_key(&chunk) && state.recalled.insert(chunk) {
            state.queue.push_back(chunk);
            self.changed.notify_all();
        }
    }

    fn chunk(&self, chunk @ (file, index): Chunk) -> Option<Arc<Vec<u8>>> {
        let mut state = held(&self.state);
        let follows = |state: &State| {
            index > 0 && state.window.get(&(file, index - 1)).is_some_and(|kept| kept.was_read)
        };
        while !state.is_stopped && !state.misled {
            if !state.window.get(&chunk).is_some_and(|kept| kept.was_read) {
                let ahead = if follows(&state) { READ_AHEAD } else { 0 };
                (index..=index + ahead).for_each(|index| self.ask_for(&mut state, (file, index)));
            }
            state.clock += 1;
            let now = state.clock;
            if let Some(kept) = state.window.get_mut(&chunk) {
                (kept.last_used, kept.was_read) = (now, true);
                return Some(Arc::clone(&kept.bytes));
            }
            state = wait(&self.changed, state);
        }
        None
    }
}

impl Transfer for Stream {
    fn serve(&self) {
        let mut state = held(&self.state);
        while !state.is_stopped {
            let outcome = if let Some(chunk) = state.queue.pop_front() {
                let restarts = state.passes[chunk.0].restarts;
                drop(state);
                self.recall(chunk, restarts)
            } else if let Some(file) = state.passes.iter().position(|pass| pass.started < pass.goal) {
                let Pass { started, restarts, .. } = state.passes[file];
                state.passes[file].started += 1;
                drop(state);
                self.advance((file, started), restarts)
            } else {
                state = wait(&self.changed, state);
                continue;
            };
            state = held(&self.state);
            if let Err(error) = outcome {
                state.failure.get_or_insert(error);
                state.is_stopped = true;
            }
            self.changed.notify_all();
        }
    }

    fn read(&self, file: usize, range: Range<u64>) -> Result<Vec<u8>, FileError> {
        let (step, mut bytes) =
            (self.chunk_bytes(file), Vec::with_capacity((range.end - range.start) as usize));
        for index in range.start / step..range.end.div_ceil(step) {
            let chunk =
                self.chunk((file, index as usize)).ok_or_else(|| called_off(&self.remotes[file].name))?;
            let within = |offset: u64| offset.saturating_sub(index * step).min(chunk.len() as u64) as usize;
            bytes.extend(&chunk[within(range.start)..within(range.end)]);
        }
        Ok(bytes)
    }

    fn verify(&self, files: &[usize]) -> Result<bool> {
        let mut state = held(&self.state);
        loop {
            if let Some(error) = state.failure.take() {
                return Err(error);
            }
            if state.misled
                || files.iter().all(|file| state.passes[*file].digests.len() == self.chunks(*file))
            {
                // A pass that has failed for the last time is about to say so.
                if state.passes.iter().all(|pass| pass.restarts < TRIES) {
                    return Ok(!std::mem::take(&mut state.misled));
                }
            } else {
                files.iter().for_each(|file| state.passes[*file].goal = self.chunks(*file));
                self.changed.notify_all();
            }
            state = wait(&self.changed, state);
        }
    }

    fn bytes_done(&self) -> u64 {
        let done = |(file, pass): (usize, &Pass)| {
            self.remotes[file].size.min(pass.digests.len() as u64 * self.chunk_bytes(file))
        };
        held(&self.state).passes.iter().enumerate().map(done).sum()
    }

    fn stop(&self) {
        held(&self.state).is_stopped = true;
        self.changed.notify_all();
    }
}
