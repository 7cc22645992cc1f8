//! Downloads files into the cache over several connections, first the chunks that readers wait for.
//!
//! Invariant: a file gets its name only once it has the right hash. No thread waits for another
//! process's lock, so two processes that want the same files cannot block each other.

use std::fs::File;
use std::ops::Range;
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::Duration;

use hf2q_formats::Error as FileError;

use super::blob::Blob;
use super::remote::{Arrival, Checksum};
use super::transfer::{TRIES, Transfer, called_off};
use super::{held, wait};
use crate::{Error, Result};

/// How often another process's lock is tried.
const POLL: Duration = Duration::from_millis(200);
const HASH_STEP_BYTES: u64 = 1 << 20;

pub struct Download {
    blobs: Vec<Blob>,
    state: Mutex<State>,
    /// Wakes readers.
    arrived: Condvar,
    /// Wakes connections.
    has_work: Condvar,
}

/// A file's index and a chunk's.
type Chunk = (usize, usize);

#[derive(Default)]
struct State {
    files: Vec<Gathering>,
    fetching: Vec<Chunk>,
    awaited: Vec<Chunk>,
    /// Where reading last had to wait. It will probably go on from there.
    focus: Chunk,
    /// Whether someone has read bytes of a file whose hash was then wrong.
    misled: bool,
    failure: Option<Error>,
    is_stopped: bool,
}

#[derive(Default)]
struct Gathering {
    phase: Phase,
    lock: Option<File>,
    /// The count of each chunk's first bytes that are on disk.
    held: Vec<u32>,
    /// The hash of the first `hashed` chunks, unless a thread has taken it.
    checksum: Option<Checksum>,
    hashed: usize,
    /// Until a server has kept to a range, a second request might only bring the whole file again.
    serves_ranges: bool,
    was_read: bool,
    wrong_hashes: usize,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Untouched,
    LockedByAnother,
    Open,
    Whole,
    Corrupt,
}

enum Job {
    Fetch(Chunk, Range<u64>),
    Hash(usize, Range<usize>, Checksum),
}

impl Gathering {
    /// The part of a chunk that has yet to arrive.
    fn lacking(&self, blob: &Blob, index: usize) -> Range<u64> {
        let chunk = blob.chunk(index);
        chunk.start + u64::from(self.held[index])..chunk.end
    }

    fn begin(&mut self, blob: &Blob) -> Result<()> {
        (self.held, self.checksum, self.hashed) = (blob.resume()?, Some(blob.remote.checksum()), 0);
        self.phase = Phase::Open;
        Ok(())
    }

    fn end(&mut self, phase: Phase) {
        (self.phase, self.lock) = (phase, None);
    }

    fn try_open(&mut self, blob: &Blob) -> Result<()> {
        self.lock = blob.try_lock()?;
        if self.lock.is_none() {
            if std::mem::replace(&mut self.phase, Phase::LockedByAnother) == Phase::Untouched {
                tracing::info!("waiting for another download of {}", blob.remote.name);
            }
            Ok(())
        } else if blob.is_whole() {
            blob.publish().map(|()| self.end(Phase::Whole))
        } else {
            self.begin(blob)
        }
    }
}

impl Download {
    pub fn new(blobs: Vec<Blob>) -> Download {
        let state = State { files: blobs.iter().map(|_| Gathering::default()).collect(), ..State::default() };
        Download { blobs, state: Mutex::new(state), arrived: Condvar::new(), has_work: Condvar::new() }
    }

    fn next_job(&self, state: &mut State) -> Result<Option<Job>> {
        for (index, (blob, file)) in self.blobs.iter().zip(&mut state.files).enumerate() {
            if matches!(file.phase, Phase::Untouched | Phase::LockedByAnother) {
                file.try_open(blob)?;
                self.arrived.notify_all();
            }
            if file.phase == Phase::Open {
                let chunks = blob.chunks();
                let end = (file.hashed..chunks).find(|chunk| !file.lacking(blob, *chunk).is_empty());
                let is_ready = match end {
                    Some(end) => end > file.hashed,
                    None => state.fetching.iter().all(|(fetched, _)| *fetched != index),
                };
                if let Some(checksum) = file.checksum.take_if(|_| is_ready) {
                    return Ok(Some(Job::Hash(index, file.hashed..end.unwrap_or(chunks), checksum)));
                }
            }
        }
        let is_open = |file: &usize| state.files[*file].phase == Phase::Open;
        let open = || (0..self.blobs.len()).filter(is_open);
        let all = || open().flat_map(|file| (0..self.blobs[file].chunks()).map(move |chunk| (file, chunk)));
        // A file's first chunk has its header, and nothing can be converted before every header is read.
        let heads = open().filter(|file| self.blobs[*file].chunks() > 0).map(|file| (file, 0));
        let awaited = state.awaited.iter().copied().filter(|(file, _)| is_open(file));
        let mut order = awaited.chain(heads).chain(all().filter(|chunk| *chunk >= state.focus)).chain(all());
        let found = order.find_map(|(file, chunk)| {
            let is_in_the_way =
                |other: &Chunk| other.0 == file && (other.1 == chunk || !state.files[file].serves_ranges);
            let lacking = state.files[file].lacking(&self.blobs[file], chunk);
            (!lacking.is_empty() && !state.fetching.iter().any(is_in_the_way))
                .then_some(((file, chunk), lacking))
        });
        state.fetching.extend(found.as_ref().map(|(chunk, _)| *chunk));
        Ok(found.map(|(chunk, lacking)| Job::Fetch(chunk, lacking)))
    }

    fn fetch(&self, chunk @ (index, _): Chunk, lacking: Range<u64>) -> Result<()> {
        let mut writer = self.blobs[index].writer()?;
        self.blobs[index].remote.transfer(lacking, |Arrival { offset, bytes, is_ranged }| {
            let mut state = held(&self.state);
            if !state.is_stopped && !bytes.is_empty() {
                let file = &mut state.files[index];
                writer.put(&mut file.held, offset, bytes)?;
                if !std::mem::replace(&mut file.serves_ranges, is_ranged) && is_ranged {
                    self.has_work.notify_all();
                }
                self.arrived.notify_all();
            }
            Ok(!state.is_stopped)
        })?;
        held(&self.state).fetching.retain(|other| *other != chunk);
        Ok(())
    }

    fn hash(&self, index: usize, chunks: Range<usize>, mut checksum: Checksum) -> Result<()> {
        let blob = &self.blobs[index];
        let end = blob.remote.size.min(chunks.end as u64 * blob.chunk_bytes);
        for start in (chunks.start as u64 * blob.chunk_bytes..end).step_by(HASH_STEP_BYTES as usize) {
            checksum.update(&blob.read(start..end.min(start + HASH_STEP_BYTES))?);
        }
        if chunks.end == blob.chunks()
            && blob.remote.matches(std::mem::replace(&mut checksum, Checksum::Unknown))
        {
            blob.finish().and_then(|()| blob.publish())?;
            held(&self.state).files[index].end(Phase::Whole);
            return Ok(());
        }
        let state = &mut *held(&self.state);
        let file = &mut state.files[index];
        if chunks.end < blob.chunks() || state.is_stopped {
            (file.checksum, file.hashed) = (Some(checksum), chunks.end);
            return Ok(());
        }
        tracing::warn!("{} arrived with the wrong hash", blob.remote.name);
        state.misled |= std::mem::take(&mut file.was_read);
        file.wrong_hashes += 1;
        blob.discard();
        if file.wrong_hashes < TRIES {
            return file.begin(blob);
        }
        file.end(Phase::Corrupt);
        Ok(())
    }

    fn wait_for<'a>(&self, mut state: MutexGuard<'a, State>, chunk: Chunk) -> MutexGuard<'a, State> {
        state.awaited.push(chunk);
        if let Some(first) = state.awaited.iter().filter(|(_, chunk)| *chunk > 0).min() {
            state.focus = *first;
        }
        let mut state = wait(&self.arrived, state);
        if let Some(place) = state.awaited.iter().position(|other| *other == chunk) {
            state.awaited.remove(place);
        }
        state
    }
}

impl Transfer for Download {
    fn serve(&self) {
        let mut state = held(&self.state);
        while !state.is_stopped {
            let Some(job) = self.next_job(&mut state).transpose() else {
                state =
                    self.has_work.wait_timeout(state, POLL).unwrap_or_else(|poison| poison.into_inner()).0;
                continue;
            };
            drop(state);
            let outcome = job.and_then(|job| match job {
                Job::Fetch(chunk, lacking) => self.fetch(chunk, lacking),
                Job::Hash(file, chunks, checksum) => self.hash(file, chunks, checksum),
            });
            state = held(&self.state);
            if let Err(error) = outcome {
                state.failure.get_or_insert(error);
                state.is_stopped = true;
            }
            self.has_work.notify_all();
            self.arrived.notify_all();
        }
    }

    fn read(&self, index: usize, range: Range<u64>) -> Result<Vec<u8>, FileError> {
        let (blob, mut state) = (&self.blobs[index], held(&self.state));
        let chunks = (range.start / blob.chunk_bytes) as usize..range.end.div_ceil(blob.chunk_bytes) as usize;
        loop {
            let file = &state.files[index];
            if state.is_stopped || state.misled || file.phase == Phase::Corrupt {
                return Err(called_off(&blob.remote.name));
            }
            let is_lacking = |chunk: &usize| match file.phase {
                Phase::Open => file.lacking(blob, *chunk).start < range.end.min(blob.chunk(*chunk).end),
                other => other != Phase::Whole,
            };
            match chunks.clone().find(is_lacking) {
                Some(chunk) => state = self.wait_for(state, (index, chunk)),
                None => break,
            }
        }
        state.files[index].was_read = true;
        drop(state);
        blob.read(range)
    }

    fn verify(&self, files: &[usize]) -> Result<bool> {
        let mut state = held(&self.state);
        loop {
            let is_over = |file: &Gathering| matches!(file.phase, Phase::Whole | Phase::Corrupt);
            let corrupt = state.files.iter().position(|file| file.phase == Phase::Corrupt);
            match (state.failure.take(), corrupt) {
                (Some(error), _) => return Err(error),
                // The other files are finished first, so that the next run needs only this one.
                (_, Some(file)) if state.files.iter().all(is_over) => {
                    return Err(self.blobs[file].remote.corrupt());
                }
                (_, None) if state.misled || files.iter().all(|file| is_over(&state.files[*file])) => {
                    return Ok(!std::mem::take(&mut state.misled));
                }
                _ => state = wait(&self.arrived, state),
            }
        }
    }

    fn bytes_done(&self) -> u64 {
        let done = |(blob, file): (&Blob, &Gathering)| match file.phase {
            Phase::Whole => blob.remote.size,
            _ => file.held.iter().map(|count| u64::from(*count)).sum(),
        };
        self.blobs.iter().zip(&held(&self.state).files).map(done).sum()
    }

    fn stop(&self) {
        let mut state = held(&self.state);
        state.is_stopped = true;
        // A thread that has taken a checksum may yet rename its file, so that lock goes only with it.
        state.files.iter_mut().filter(|file| file.checksum.is_some()).for_each(|file| file.lock = None);
        self.has_work.notify_all();
    }
}
