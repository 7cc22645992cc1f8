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

use super::remote::{Checksum, RemoteFile};
use super::{ChunkId, TRIES, Transfer, called_off, locked, wait};
use crate::http::CONNECTIONS;
use crate::{Error, Result};

const MOST_CHUNK_BYTES: u64 = 4 << 20;
/// Each connection holds one more chunk.
const WINDOW_CHUNKS: usize = 32;
const READ_AHEAD: usize = CONNECTIONS;

pub struct RangeStream {
    remotes: Vec<Arc<RemoteFile>>,
    state: Mutex<StreamState>,
    changed: Condvar,
}

#[derive(Default)]
struct StreamState {
    passes: Vec<HashPass>,
    window: HashMap<ChunkId, WindowChunk>,
    clock: u64,
    /// Chunks behind their pass that are to be fetched again, and those among them that no thread has taken.
    recalled: HashSet<ChunkId>,
    queue: VecDeque<ChunkId>,
    /// Whether a pass has had to start again, which voids what was read.
    misled: bool,
    failure: Option<Error>,
    is_stopped: bool,
}

struct WindowChunk {
    bytes: Arc<Vec<u8>>,
    last_used: u64,
    was_read: bool,
}

/// Counts chunks: `digests.len()` are hashed, `started` are at least on their way, and `goal` are wanted.
#[derive(Default)]
struct HashPass {
    digests: Vec<[u8; 32]>,
    started: usize,
    goal: usize,
    checksum: Option<Checksum>,
    /// How many passes before this one came to nothing.
    restarts: usize,
}

impl RangeStream {
    pub fn new(remotes: Vec<Arc<RemoteFile>>) -> RangeStream {
        let state = StreamState {
            passes: remotes.iter().map(|_| HashPass::default()).collect(),
            ..StreamState::default()
        };
        RangeStream { remotes, state: Mutex::new(state), changed: Condvar::new() }
    }

    fn chunk_bytes(&self, file: usize) -> u64 {
        self.remotes[file].chunk_bytes(MOST_CHUNK_BYTES)
    }

    fn chunks(&self, file: usize) -> usize {
        self.remotes[file].size.div_ceil(self.chunk_bytes(file)) as usize
    }

    fn fetch(&self, ChunkId { file, index }: ChunkId) -> Result<(Vec<u8>, [u8; 32])> {
        let remote = &self.remotes[file];
        let start = index as u64 * self.chunk_bytes(file);
        let bytes = remote.read(start..remote.size.min(start + self.chunk_bytes(file)))?;
        let digest = Sha256::digest(&bytes).into();
        Ok((bytes, digest))
    }

    /// Fetches a chunk of a pass, and hashes it in its turn.
    fn advance(&self, chunk: ChunkId, restarts: usize) -> Result<()> {
        let ChunkId { file, index } = chunk;
        let (bytes, digest) = self.fetch(chunk)?;
        let is_void = |state: &StreamState| state.is_stopped || state.passes[file].restarts != restarts;
        let mut state = locked(&self.state);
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

        let mut state = locked(&self.state);
        if is_void(&state) {
            return Ok(());
        } else if index + 1 < self.chunks(file) {
            state.passes[file].checksum = Some(checksum);
        } else if !self.remotes[file].matches(checksum) {
            return self.restart(&mut state, file);
        }
        state.passes[file].digests.push(digest);
        RangeStream::keep(&mut state, chunk, bytes);
        Ok(())
    }

    fn recall(&self, chunk: ChunkId, restarts: usize) -> Result<()> {
        let ChunkId { file, index } = chunk;
        for tries_left in (0..TRIES).rev() {
            let (bytes, digest) = self.fetch(chunk)?;
            let mut state = locked(&self.state);
            if state.passes[file].restarts != restarts {
                break;
            } else if state.passes[file].digests[index] == digest {
                state.recalled.remove(&chunk);
                RangeStream::keep(&mut state, chunk, bytes);
                break;
            } else if tries_left == 0 {
                // Then it was the pass that got the wrong bytes.
                return self.restart(&mut state, file);
            }
        }
        Ok(())
    }

    fn restart(&self, state: &mut StreamState, file: usize) -> Result<()> {
        tracing::warn!("{} arrived with the wrong hash", self.remotes[file].name);
        let restarts = state.passes[file].restarts + 1;
        state.passes[file] = HashPass { restarts, ..HashPass::default() };
        state.window.retain(|chunk, _| chunk.file != file);
        state.recalled.retain(|chunk| chunk.file != file);
        state.queue.retain(|chunk| chunk.file != file);
        state.misled = true;
        if restarts < TRIES { Ok(()) } else { Err(self.remotes[file].corrupt()) }
    }

    fn keep(state: &mut StreamState, chunk: ChunkId, bytes: Vec<u8>) {
        state.clock += 1;
        state
            .window
            .insert(chunk, WindowChunk { bytes: Arc::new(bytes), last_used: state.clock, was_read: false });
        if state.window.len() > WINDOW_CHUNKS {
            let oldest = state.window.values().map(|kept| kept.last_used).min();
            state.window.retain(|_, kept| Some(kept.last_used) != oldest);
        }
    }

    fn ask_for(&self, state: &mut StreamState, chunk: ChunkId) {
        let ChunkId { file, index } = chunk;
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

    fn chunk(&self, chunk: ChunkId) -> Option<Arc<Vec<u8>>> {
        let ChunkId { file, index } = chunk;
        let mut state = locked(&self.state);
        let follows = |state: &StreamState| {
            index > 0
                && state.window.get(&ChunkId { file, index: index - 1 }).is_some_and(|kept| kept.was_read)
        };
        while !state.is_stopped && !state.misled {
            if !state.window.get(&chunk).is_some_and(|kept| kept.was_read) {
                let ahead = if follows(&state) { READ_AHEAD } else { 0 };
                for index in index..=index + ahead {
                    self.ask_for(&mut state, ChunkId { file, index });
                }
            }
            state.clock += 1;
            let now = state.clock;
            if let Some(kept) = state.window.get_mut(&chunk) {
                kept.last_used = now;
                kept.was_read = true;
                return Some(Arc::clone(&kept.bytes));
            }
            state = wait(&self.changed, state);
        }
        None
    }
}

impl Transfer for RangeStream {
    fn serve(&self) {
        let mut state = locked(&self.state);
        while !state.is_stopped {
            let outcome = if let Some(chunk) = state.queue.pop_front() {
                let restarts = state.passes[chunk.file].restarts;
                drop(state);
                self.recall(chunk, restarts)
            } else if let Some(file) = state.passes.iter().position(|pass| pass.started < pass.goal) {
                let HashPass { started, restarts, .. } = state.passes[file];
                state.passes[file].started += 1;
                drop(state);
                self.advance(ChunkId { file, index: started }, restarts)
            } else {
                state = wait(&self.changed, state);
                continue;
            };
            state = locked(&self.state);
            if let Err(error) = outcome {
                state.failure.get_or_insert(error);
                state.is_stopped = true;
            }
            self.changed.notify_all();
        }
    }

    fn read(&self, file: usize, range: Range<u64>) -> Result<Vec<u8>, FileError> {
        let step = self.chunk_bytes(file);
        let mut bytes = Vec::with_capacity((range.end - range.start) as usize);
        for index in range.start / step..range.end.div_ceil(step) {
            let chunk = self
                .chunk(ChunkId { file, index: index as usize })
                .ok_or_else(|| called_off(&self.remotes[file].name))?;
            let within = |offset: u64| offset.saturating_sub(index * step).min(chunk.len() as u64) as usize;
            bytes.extend(&chunk[within(range.start)..within(range.end)]);
        }
        Ok(bytes)
    }

    fn verify(&self, files: &[usize]) -> Result<bool> {
        let mut state = locked(&self.state);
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
                for &file in files {
                    state.passes[file].goal = self.chunks(file);
                }
                self.changed.notify_all();
            }
            state = wait(&self.changed, state);
        }
    }

    fn bytes_done(&self) -> u64 {
        let done = |(file, pass): (usize, &HashPass)| {
            self.remotes[file].size.min(pass.digests.len() as u64 * self.chunk_bytes(file))
        };
        locked(&self.state).passes.iter().enumerate().map(done).sum()
    }

    fn cancel(&self) {
        locked(&self.state).failure.get_or_insert(Error::Cancelled);
        self.stop();
    }

    fn stop(&self) {
        locked(&self.state).is_stopped = true;
        self.changed.notify_all();
    }
}
