//! Commits several files of one folder together.
//!
//! Invariant: whenever the process dies, the set's first file is absent, or every name leads to its old
//! file, or every name leads to its new one.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::{Builder, TempDir};

use super::{AtomicFile, Existing, PREFIX};
use crate::Error;
use crate::folders::folder_of;

/// Puts the files on disk and in their targets' places, and removes the `obsolete` ones beside them.
/// The first file must be the one without which the others are of no use.
pub fn commit_set(files: Vec<AtomicFile>, obsolete: &[PathBuf], existing: Existing) -> Result<(), Error> {
    files.iter().try_for_each(AtomicFile::sync)?;
    let Some(first) = files.first().map(|file| file.target.clone()) else { return Ok(()) };
    if existing == Existing::Replace && files.len() + obsolete.len() > 1 && first.exists() {
        #[cfg(unix)]
        if let Ok(switch) = switch::Switch::prepare(&first, files.iter().map(AtomicFile::target), obsolete) {
            return switch.run(files, &|| {});
        }
        // Without links, the old set can only be kept from mixing with the new.
        fs::remove_file(&first).map_err(Error::writing(&first))?;
    }
    let mut placed = Vec::new();
    for file in files.into_iter().rev() {
        let target = file.target.clone();
        file.place(&target, existing).inspect_err(|_| remove(&placed))?;
        placed.push(target);
    }
    remove(obsolete);
    Ok(())
}

/// Makes `folder` appear with all the files in it. They come from [`AtomicFile::create_ahead`].
pub fn commit_new_folder(files: Vec<AtomicFile>, folder: &Path) -> Result<(), Error> {
    files.iter().try_for_each(AtomicFile::sync)?;
    let stage = stage_beside(folder).map_err(Error::writing(folder))?;
    files.into_iter().rev().try_for_each(|file| place_in(stage.path(), file))?;
    // This fails if someone has put anything there meanwhile.
    fs::rename(stage.path(), folder).map_err(Error::writing(folder))
}

fn stage_beside(path: &Path) -> std::io::Result<TempDir> {
    Builder::new().prefix(PREFIX).tempdir_in(folder_of(path))
}

fn place_in(folder: &Path, file: AtomicFile) -> Result<(), Error> {
    let path = folder.join(file.target.file_name().unwrap_or_default());
    file.place(&path, Existing::Replace)
}

/// A file that will not go costs only its room.
fn remove(paths: &[PathBuf]) {
    for path in paths {
        let _ = fs::remove_file(path);
    }
}

/// No system call renames several files. So each name first becomes a link that leads to its old file
/// through one shared link. Turning that one changes them all, and then the files take their names back.
#[cfg(unix)]
mod switch {
    use std::io;
    use std::os::unix::fs::symlink;

    use super::*;

    const OLD: &str = "old";
    const NEW: &str = "new";
    const CURRENT: &str = "current";

    pub struct Switch {
        stage: TempDir,
        paths: Vec<PathBuf>,
    }

    impl Switch {
        /// Changes nothing outside the stage. It fails on a file system without links.
        pub fn prepare<'a>(
            first: &Path,
            targets: impl Iterator<Item = &'a Path>,
            obsolete: &[PathBuf],
        ) -> io::Result<Switch> {
            let paths = targets.map(Path::to_owned).chain(obsolete.iter().cloned()).collect();
            let switch = Switch { stage: stage_beside(first)?, paths };
            [OLD, NEW].iter().try_for_each(|side| fs::create_dir(switch.stage.path().join(side)))?;
            symlink(OLD, switch.stage.path().join(CURRENT))?;
            for path in switch.paths.iter().filter(|path| path.exists()) {
                fs::hard_link(path.canonicalize()?, switch.staged(OLD, path))?;
            }
            Ok(switch)
        }

        /// `observe` is called after each change that can be seen from outside.
        pub fn run(mut self, files: Vec<AtomicFile>, observe: &dyn Fn()) -> Result<(), Error> {
            files.into_iter().try_for_each(|file| place_in(&self.stage.path().join(NEW), file))?;
            // Until the names are files again, the stage holds the only copies.
            self.stage.disable_cleanup(true);
            let turned = self.turn(observe);
            let settled = self.settle(if turned.is_ok() { NEW } else { OLD }, observe);
            self.stage.disable_cleanup(settled.is_err());
            turned.and(settled).map_err(Error::writing(&self.paths[0]))
        }

        fn turn(&self, observe: &dyn Fn()) -> io::Result<()> {
            let current = Path::new(self.stage.path().file_name().unwrap_or_default()).join(CURRENT);
            for path in &self.paths {
                self.relink(path, &current.join(path.file_name().unwrap_or_default()))?;
                observe();
            }
            self.relink(&self.stage.path().join(CURRENT), Path::new(NEW))?;
            observe();
            Ok(())
        }

        fn settle(&self, side: &str, observe: &dyn Fn()) -> io::Result<()> {
            for path in &self.paths {
                match self.staged(side, path) {
                    staged if staged.exists() => fs::rename(staged, path)?,
                    _ if path.is_symlink() => fs::remove_file(path)?,
                    _ => {}
                }
                observe();
            }
            Ok(())
        }

        fn relink(&self, link: &Path, destination: &Path) -> io::Result<()> {
            let fresh = self.stage.path().join("link");
            symlink(destination, &fresh).and_then(|()| fs::rename(&fresh, link))
        }

        fn staged(&self, side: &str, path: &Path) -> PathBuf {
            self.stage.path().join(side).join(path.file_name().unwrap_or_default())
        }
    }

    #[test]
    fn at_every_step_the_names_lead_to_one_whole_set() {
        let folder = tempfile::tempdir().unwrap();
        let paths = ["first", "second", "added", "obsolete"].map(|name| folder.path().join(name));
        for index in [0, 1, 3] {
            fs::write(&paths[index], "old").unwrap();
        }
        let create = |path: &PathBuf| AtomicFile::create(path).unwrap();
        let files: Vec<_> = paths[..3].iter().map(create).collect();
        for file in &files {
            file.write_at(0, b"new").unwrap();
        }

        let seen = std::cell::RefCell::new(Vec::new());
        let read = |path: &PathBuf| fs::read_to_string(path).unwrap_or_default();
        let switch = Switch::prepare(&paths[0], files.iter().map(AtomicFile::target), &paths[3..]).unwrap();
        switch.run(files, &|| seen.borrow_mut().push(paths.each_ref().map(read))).unwrap();
        let mut seen = seen.into_inner();
        seen.dedup();
        assert_eq!(seen, [["old", "old", "", "old"], ["new", "new", "new", ""]]);
        assert_eq!(folder.path().read_dir().unwrap().count(), 3);
        assert!(!paths.iter().any(|path| path.is_symlink()));
    }
}
