//! A file that is sent to the disk while it is written, so that the final sync is short.

use std::fs::File;
use std::io::{self, Write};
use std::thread::JoinHandle;

const SYNC_AFTER_BYTES: usize = 32 << 20;

#[derive(Debug)]
pub struct Writeback {
    file: File,
    unsynced: usize,
    syncing: Option<JoinHandle<io::Result<()>>>,
}

impl Writeback {
    pub fn new(file: File) -> Writeback {
        Writeback { file, unsynced: 0, syncing: None }
    }

    pub fn get(&self) -> &File {
        &self.file
    }

    pub fn sync(&mut self) -> io::Result<()> {
        self.join()?;
        self.file.sync_all()
    }

    /// The system reports a failed write only once, so the thread's result must not be lost.
    fn join(&mut self) -> io::Result<()> {
        self.syncing.take().map_or(Ok(()), |thread| thread.join().expect("a sync does not panic"))
    }
}

fn flush_to_disk(file: &File) -> io::Result<()> {
    // There `sync_data` also empties the drive's own cache, which stalls every writer. The final sync does that once.
    #[cfg(target_vendor = "apple")]
    return Ok(rustix::fs::fsync(file)?);
    #[cfg(not(target_vendor = "apple"))]
    file.sync_data()
}

impl Write for Writeback {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.unsynced >= SYNC_AFTER_BYTES && self.syncing.as_ref().is_none_or(JoinHandle::is_finished) {
            self.join()?;
            // Without a spare descriptor or thread, the final sync does the work.
            let start = |file: File| std::thread::Builder::new().spawn(move || flush_to_disk(&file));
            self.syncing = self.file.try_clone().and_then(start).ok();
            self.unsynced = 0;
        }
        let count = self.file.write(bytes)?;
        self.unsynced += count;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
