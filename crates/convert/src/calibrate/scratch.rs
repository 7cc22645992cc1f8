//! A copy of the model as a GGUF file, which the engine runs during a conversion.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use hf2q_engine::Compute;
use hf2q_formats::folders::folder_of;
use hf2q_formats::gguf::{Metadata, Writer};
use hf2q_formats::{Error as FileError, atomic};

use crate::Result;
use crate::gguf::{GgufPlan, GgufWrite, TensorSink};
use crate::options::Workers;
use crate::progress::Reporter;
use crate::recipe::{Preset, Recipe, room_for_weights};
use crate::source::SourceModel;

const ALIGNMENT: u64 = 32;

/// The model as it is, or as `widest`, or else the best form of it that the memory and the disk of `output` hold.
pub fn widest_that_fits<'a>(
    model: &'a SourceModel<'a>,
    compute: &Compute,
    output: &Path,
    widest: Option<Preset>,
) -> Result<GgufPlan<'a>> {
    let memory = compute.memory().max(compute.fallback_memory().unwrap_or(0));
    let room = room_for_weights(memory).min(atomic::free_space(output).unwrap_or(u64::MAX));
    let mut plan = GgufPlan::new(model, Recipe::plain(Preset::Copy))?;
    for preset in Preset::automatic() {
        let narrower = GgufPlan::new(model, Recipe::plain(preset))?;
        if (plan.bytes() > room || widest == Some(preset)) && narrower.bytes() < plan.bytes() {
            plan = narrower;
        }
    }
    Ok(plan)
}

/// A file that is never synced. Where it can be opened without a name it has none, so a kill leaves nothing.
pub struct ScratchModel {
    file: Mutex<File>,
    path: PathBuf,
    folder: PathBuf,
    /// Where each tensor starts.
    starts: Vec<u64>,
    _name: Option<tempfile::TempPath>,
}

impl ScratchModel {
    /// Writes the model beside `output`.
    pub fn write(
        plan: &GgufPlan,
        metadata: &Metadata,
        output: &Path,
        workers: Workers,
        report: Reporter,
    ) -> Result<ScratchModel> {
        let scratch = ScratchModel::begin(plan, metadata, output)?;
        GgufWrite::plain(plan, workers, report).to_sink(scratch.sink())?;
        Ok(scratch)
    }

    /// Writes the header, and leaves the tensors to [`ScratchModel::sink`].
    pub fn begin(plan: &GgufPlan, metadata: &Metadata, output: &Path) -> Result<ScratchModel> {
        let folder = folder_of(output).to_owned();
        let failed = FileError::writing(folder_of(output));
        let (file, path, _name) = create_in(&folder).map_err(&failed)?;
        let header = Writer::new(&file, metadata, &plan.specs()).map_err(&failed)?;
        file.set_len(header.size()).map_err(&failed)?;

        let mut starts = Vec::new();
        let mut end = header.written();
        for tensor in &plan.tensors {
            starts.push(end);
            end += tensor.bytes().next_multiple_of(ALIGNMENT);
        }
        Ok(ScratchModel { file: Mutex::new(file), path, folder, starts, _name })
    }

    pub fn sink(&self) -> TensorSink<'_> {
        Box::new(|tensor, offset, bytes| {
            let failed = FileError::writing(&self.folder);
            let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
            file.seek(SeekFrom::Start(self.starts[tensor] + offset as u64)).map_err(&failed)?;
            Ok(file.write_all(bytes).map_err(&failed)?)
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

/// A new file, a path that opens it, and its name if it must have one.
fn create_in(folder: &Path) -> io::Result<(File, PathBuf, Option<tempfile::TempPath>)> {
    std::fs::create_dir_all(folder)?;
    let (file, name) =
        tempfile::Builder::new().prefix(".hf2q-").suffix(".partial").tempfile_in(folder)?.into_parts();
    #[cfg(unix)]
    {
        let path = PathBuf::from(format!("/dev/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&file)));
        if path.is_file() {
            name.close()?;
            return Ok((file, path, None));
        }
    }
    Ok((file, name.to_path_buf(), Some(name)))
}
