//! The room on a disk.

use std::path::Path;

/// The bytes that can still be written at `path`, which need not exist. `None` if the system does not say.
pub fn free_space(path: &Path) -> Option<u64> {
    let path = nearest_existing(path);
    // On a Mac this counts what the system would purge, which `statvfs` leaves out.
    #[cfg(any(target_vendor = "apple", windows))]
    for disk in &sysinfo::Disks::new_with_refreshed_list() {
        if device_of(disk.mount_point()).is_some_and(|device| Some(device) == device_of(path)) {
            return Some(disk.available_space());
        }
    }
    #[cfg(unix)]
    if let Ok(disk) = rustix::fs::statvfs(path) {
        // Some network and user-space file systems report no blocks at all.
        return (disk.f_blocks > 0).then(|| disk.f_bavail.saturating_mul(disk.f_frsize));
    }
    None
}

/// Whether files at both paths would take their room from one disk. In doubt, they would.
pub fn share_a_disk(first: &Path, second: &Path) -> bool {
    match [first, second].map(|path| device_of(nearest_existing(path))) {
        [Some(first), Some(second)] => first == second,
        _ => true,
    }
}

fn nearest_existing(path: &Path) -> &Path {
    path.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."))
}

#[cfg(unix)]
fn device_of(path: &Path) -> Option<u64> {
    use std::os::unix::fs::MetadataExt;
    Some(path.metadata().ok()?.dev())
}

/// Its drive or share.
#[cfg(windows)]
fn device_of(path: &Path) -> Option<std::ffi::OsString> {
    Some(path.canonicalize().ok()?.components().next()?.as_os_str().to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_that_does_not_exist_yet_has_its_folders_disk() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("not/made/yet");
        assert!(free_space(&path).is_some_and(|bytes| bytes > 0) && share_a_disk(&path, folder.path()));
        #[cfg(unix)]
        assert!(!share_a_disk(&path, Path::new("/dev")));
    }
}
