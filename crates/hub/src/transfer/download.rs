//! Downloads files into the cache over several connections, first the chunks that readers wait for.
//!
//! Invariant: a file gets its name only once it has the right hash. No thread waits for another
//! process's lock, so two processes that want the same files cannot block each other.

use std::fs::File;
use std::ops::Range;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hf2q_formats::Error as FileError;

use super::blob::Blob;
use super::remote::{Arrival, Checksum};
use super::{ChunkId, TRIES, Transfer, called_off, locked, wait};
use crate::{Error, Result};

/// How often another process's lock is tried.
const POLL: Duration = Duration::from_millis(200);
const HASH_STEP_BYTES: u64 = 1 << 20;

pub struct Download {
    blobs: Vec<Blob>,
    state: Mutex<DownloadState>,
    /// Wakes readers.
    arrived: Condvar,
    /// Wakes connections.
    has_work: Condvar,
}

#[derive(Default)]
struct DownloadState {
    files: Vec<PartialFile>,
    fetching: Vec<ChunkId>,
    awaited: Vec<ChunkId>,
    /// Where reading last had to wait. It will probably go on from there.
    focus: ChunkId,
    /// Whether someone has read bytes of a file whose hash was then wrong.
    misled: bool,
    failure: Option<Error>,
    is_stopped: bool,
}

#[derive(Default)]
struct PartialFile {
    phase: FilePhase,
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
enum FilePhase {
    #[default]
    Untouched,
    LockedByAnother,
    Open,
    Whole,
    Corrupt,
}

enum DownloadJob {
    Fetch(ChunkId, Range<u64>),
    Hash(usize, Range<usize>, Checksum),
}

impl PartialFile {
    /// The part of a chunk that has yet to arrive.
    fn lacking(&self, blob: &Blob, index: usize) -> Range<u64> {
        let chunk = blob.chunk(index);
        chunk.start + u64::from(self.held[index])..chunk.end
    }

    fn begin(&mut self, blob: &Blob) -> Result<()> {
        self.held = blob.resume()?;
        self.checksum = Some(blob.remote.checksum());
        self.hashed = 0;
        self.phase = FilePhase::Open;
        Ok(())
    }

    fn end(&mut self, phase: FilePhase) {
        self.phase = phase;
        self.lock = None;
    }

    fn try_open(&mut self, blob: &Blob) -> Result<()> {
        self.lock = blob.try_lock()?;
        if self.lock.is_none() {
            if self.phase == FilePhase::Untouched {
                tracing::info!("waiting for another download of {}", blob.remote.name);
            }
            self.phase = FilePhase::LockedByAnother;
            Ok(())
        } else if blob.is_whole() {
            blob.publish()?;
            self.end(FilePhase::Whole);
            Ok(())
        } else {
            self.begin(blob)
        }
    }
}

impl Download {
    pub fn new(blobs: Vec<Blob>) -> Download {
        let state = DownloadState {
            files: blobs.iter().map(|_| PartialFile::default()).collect(),
            ..DownloadState::default()
        };
        Download { blobs, state: Mutex::new(state), arrived: Condvar::new(), has_work: Condvar::new() }
    }

    fn next_job(&self, state: &mut DownloadState) -> Result<Option<DownloadJob>> {
        for (index, (blob, file)) in self.blobs.iter().zip(&mut state.files).enumerate() {
            if matches!(file.phase, FilePhase::Untouched | FilePhase::LockedByAnother) {
                file.try_open(blob)?;
                self.arrived.notify_all();
            }
            if file.phase == FilePhase::Open {
                let chunks = blob.chunks();
                let end = (file.hashed..chunks).find(|chunk| !file.lacking(blob, *chunk).is_empty());
                let is_ready = match end {
                    Some(end) => end > file.hashed,
                    None => state.fetching.iter().all(|chunk| chunk.file != index),
                };
                if is_ready && let Some(checksum) = file.checksum.take() {
                    return Ok(Some(DownloadJob::Hash(index, file.hashed..end.unwrap_or(chunks), checksum)));
                }
            }
        }
        let Some(chunk) = self.next_chunk(state) else { return Ok(None) };
        state.fetching.push(chunk);
        let lacking = state.files[chunk.file].lacking(&self.blobs[chunk.file], chunk.index);
        Ok(Some(DownloadJob::Fetch(chunk, lacking)))
    }

    /// The most urgent chunk that can be fetched now.
    fn next_chunk(&self, state: &DownloadState) -> Option<ChunkId> {
        let is_open = |file: usize| state.files[file].phase == FilePhase::Open;
        let chunks_of =
            |file: usize| (0..self.blobs[file].chunks()).map(move |index| ChunkId { file, index });
        let open_files = || (0..self.blobs.len()).filter(|file| is_open(*file));
        let all = || open_files().flat_map(chunks_of);

        let awaited = state.awaited.iter().copied().filter(|chunk| is_open(chunk.file));
        // A file's first chunk has its header, and nothing can be converted before every header is read.
        let heads = open_files().filter_map(|file| chunks_of(file).next());
        let ahead = all().filter(|chunk| *chunk >= state.focus);
        awaited.chain(heads).chain(ahead).chain(all()).find(|chunk| {
            let file = &state.files[chunk.file];
            let is_in_the_way =
                |other: &ChunkId| other == chunk || other.file == chunk.file && !file.serves_ranges;
            !file.lacking(&self.blobs[chunk.file], chunk.index).is_empty()
                && !state.fetching.iter().any(is_in_the_way)
        })
    }

    fn fetch(&self, chunk: ChunkId, lacking: Range<u64>) -> Result<()> {
        let blob = &self.blobs[chunk.file];
        let mut writer = blob.writer()?;
        blob.remote.transfer(lacking, |Arrival { offset, bytes, is_ranged }| {
            let mut state = locked(&self.state);
            if !state.is_stopped && !bytes.is_empty() {
                let file = &mut state.files[chunk.file];
                writer.put(&mut file.held, offset, bytes)?;
                if is_ranged && !file.serves_ranges {
                    self.has_work.notify_all();
                }
                file.serves_ranges = is_ranged;
                self.arrived.notify_all();
            }
            Ok(!state.is_stopped)
        })?;
        locked(&self.state).fetching.retain(|other| *other != chunk);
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
            blob.finish()?;
            blob.publish()?;
            locked(&self.state).files[index].end(FilePhase::Whole);
            return Ok(());
        }
        let state = &mut *locked(&self.state);
        let file = &mut state.files[index];
        if chunks.end < blob.chunks() || state.is_stopped {
            file.checksum = Some(checksum);
            file.hashed = chunks.end;
            return Ok(());
        }
        tracing::warn!("{} arrived with the wrong hash", blob.remote.name);
        state.misled |= std::mem::take(&mut file.was_read);
        file.wrong_hashes += 1;
        blob.discard();
        if file.wrong_hashes < TRIES {
            return file.begin(blob);
        }
        file.end(FilePhase::Corrupt);
        Ok(())
    }

    fn wait_for<'a>(
        &self,
        mut state: MutexGuard<'a, DownloadState>,
        chunk: ChunkId,
    ) -> MutexGuard<'a, DownloadState> {
        state.awaited.push(chunk);
        if let Some(first) = state.awaited.iter().filter(|chunk| chunk.index > 0).min() {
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
        let mut state = locked(&self.state);
        while !state.is_stopped {
            let Some(job) = self.next_job(&mut state).transpose() else {
                (state, _) = self.has_work.wait_timeout(state, POLL).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            drop(state);
            let outcome = job.and_then(|job| match job {
                DownloadJob::Fetch(chunk, lacking) => self.fetch(chunk, lacking),
                DownloadJob::Hash(file, chunks, checksum) => self.hash(file, chunks, checksum),
            });
            state = locked(&self.state);
            if let Err(error) = outcome {
                state.failure.get_or_insert(error);
                state.is_stopped = true;
            }
            self.has_work.notify_all();
            self.arrived.notify_all();
        }
    }

    fn read(&self, index: usize, range: Range<u64>) -> Result<Vec<u8>, FileError> {
        let blob = &self.blobs[index];
        let mut state = locked(&self.state);
        let chunks = (range.start / blob.chunk_bytes) as usize..range.end.div_ceil(blob.chunk_bytes) as usize;
        loop {
            let file = &state.files[index];
            if state.is_stopped || state.misled || file.phase == FilePhase::Corrupt {
                return Err(called_off(&blob.remote.name));
            }
            let is_lacking = |chunk: &usize| match file.phase {
                FilePhase::Open => file.lacking(blob, *chunk).start < range.end.min(blob.chunk(*chunk).end),
                other => other != FilePhase::Whole,
            };
            match chunks.clone().find(is_lacking) {
                Some(chunk) => state = self.wait_for(state, ChunkId { file: index, index: chunk }),
                None => break,
            }
        }
        state.files[index].was_read = true;
        drop(state);
        blob.read(range)
    }

    fn verify(&self, files: &[usize]) -> Result<bool> {
        let mut state = locked(&self.state);
        loop {
            let is_over = |file: &PartialFile| matches!(file.phase, FilePhase::Whole | FilePhase::Corrupt);
            let corrupt = state.files.iter().position(|file| file.phase == FilePhase::Corrupt);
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
        let done = |(blob, file): (&Blob, &PartialFile)| match file.phase {
            FilePhase::Whole => blob.remote.size,
            _ => file.held.iter().map(|count| u64::from(*count)).sum(),
        };
        self.blobs.iter().zip(&locked(&self.state).files).map(done).sum()
    }

    fn cancel(&self) {
        locked(&self.state).failure.get_or_insert(Error::Cancelled);
        self.stop();
        self.arrived.notify_all();
    }

    fn stop(&self) {
        let mut state = locked(&self.state);
        state.is_stopped = true;
        // A thread that has taken a checksum may yet rename its file, so that lock goes only with it.
        for file in state.files.iter_mut().filter(|file| file.checksum.is_some()) {
            file.lock = None;
        }
        self.has_work.notify_all();
    }
}
