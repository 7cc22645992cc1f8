//! Reads a part of a file that is wanted once, from any thread.

use std::fs::File;
use std::io;

/// Where the system allows it, the bytes then leave the page cache, so that they crowd out nothing of the process.
#[cfg(unix)]
pub fn read(file: &File, start: u64, target: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, target, start)?;
    #[cfg(target_os = "linux")]
    if let Some(length) = std::num::NonZeroU64::new(target.len() as u64) {
        let _ = rustix::fs::fadvise(file, start, Some(length), rustix::fs::Advice::DontNeed);
    }
    Ok(())
}

#[cfg(windows)]
pub fn read(file: &File, start: u64, target: &mut [u8]) -> io::Result<()> {
    let count = std::os::windows::fs::FileExt::seek_read(file, target, start)?;
    if count == target.len() { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}
