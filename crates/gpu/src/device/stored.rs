//! What is kept about an adapter between runs, in the user's cache folder. Either file may be missing, stale or
//! damaged, and is then made again.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, io};

use serde::{Deserialize, Serialize};
use sysinfo::System;
use twox_hash::XxHash3_128;

use super::checks::KernelFault;
use super::tiles::Tiles;

/// Raise this when either file's format changes.
const VERSION: &str = "v1";
/// A larger file of pipelines is started afresh.
const MOST_PIPELINE_BYTES: u64 = 256 << 20;

/// What an adapter's first use found, and each model's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Findings {
    pub faults: Vec<KernelFault>,
    pub tiles: Tiles,
    /// The lanes that the driver gave the matrix kernels, if it reports a range.
    #[serde(default)]
    pub subgroup: Option<usize>,
    /// The checks that models have needed so far, by name.
    #[serde(default)]
    pub passed: BTreeMap<String, PassedWith>,
    /// For an integrated GPU: its time as a multiple of the CPU's, by the CPU's description.
    #[serde(default)]
    pub against_cpu: BTreeMap<String, f64>,
}

impl Findings {
    pub fn new(faults: Vec<KernelFault>, tiles: Tiles) -> Self {
        Self { faults, tiles, subgroup: None, passed: BTreeMap::new(), against_cpu: BTreeMap::new() }
    }
}

/// The kernels with which a check passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PassedWith {
    Fast,
    Plain,
}

#[derive(Serialize, Deserialize)]
struct FindingsRecord {
    holds_for: String,
    #[serde(flatten)]
    findings: Findings,
}

/// The files of one adapter.
#[derive(Clone)]
pub struct AdapterFiles {
    /// Without an extension.
    stem: PathBuf,
    /// The driver and the kernels. When either changes, nothing stored holds.
    holds_for: String,
}

pub fn user_folder() -> Option<PathBuf> {
    Some(hf2q_formats::xdg::cache_home()?.join("hf2q/gpu"))
}

/// Metal names no driver, and its compiler comes with the system.
pub fn driver_of(name: &str, version: &str) -> String {
    if name.is_empty() && version.is_empty() {
        let system = System::long_os_version().unwrap_or_default();
        format!("{system}, kernel {}", System::kernel_version().unwrap_or_default())
    } else {
        format!("{name} {version}")
    }
}

impl AdapterFiles {
    /// `templates` is the text of every kernel's template.
    pub fn new(folder: &Path, info: &wgpu::AdapterInfo, templates: &str) -> Self {
        let name = format!("{} {}", info.backend, info.name).to_lowercase();
        let words: Vec<&str> =
            name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
        let kernels = XxHash3_128::oneshot(templates.as_bytes());
        let driver = driver_of(&info.driver, &info.driver_info);
        let holds_for = format!("{driver}, hf2q {}, kernels {kernels:032x}", env!("CARGO_PKG_VERSION"));
        Self { stem: folder.join(VERSION).join(words.join("-")), holds_for }
    }

    pub fn findings(&self) -> Option<Findings> {
        let record: FindingsRecord =
            serde_json::from_slice(&fs::read(self.stem.with_extension("json")).ok()?).ok()?;
        (record.holds_for == self.holds_for).then_some(record.findings)
    }

    pub fn keep(&self, findings: &Findings) -> io::Result<()> {
        let record = FindingsRecord { holds_for: self.holds_for.clone(), findings: findings.clone() };
        self.write("json", &[&serde_json::to_vec_pretty(&record)?])
    }

    /// A driver trusts these bytes, so they are given out only if their checksum holds.
    fn pipelines(&self) -> Option<Vec<u8>> {
        let path = self.stem.with_extension("pipelines");
        if fs::metadata(&path).ok()?.len() > MOST_PIPELINE_BYTES {
            return None;
        }
        let bytes = fs::read(path).ok()?;
        let (checksum, pipelines) = bytes.split_first_chunk()?;
        (*checksum == self.checksum(pipelines)).then(|| pipelines.to_vec())
    }

    fn keep_pipelines(&self, pipelines: &[u8]) -> io::Result<()> {
        self.write("pipelines", &[&self.checksum(pipelines), pipelines])
    }

    fn checksum(&self, pipelines: &[u8]) -> [u8; 16] {
        (XxHash3_128::oneshot(pipelines) ^ XxHash3_128::oneshot(self.holds_for.as_bytes())).to_le_bytes()
    }

    fn write(&self, extension: &str, parts: &[&[u8]]) -> io::Result<()> {
        let folder = self.stem.parent().expect("the stem is in the version's folder");
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        for part in parts {
            file.write_all(part)?;
        }
        file.persist(self.stem.with_extension(extension))?;
        Ok(())
    }
}

/// Vulkan's compiled pipelines. Metal caches its own unasked.
pub struct PipelineFile {
    files: AdapterFiles,
    cache: wgpu::PipelineCache,
    saved_bytes: AtomicUsize,
}

impl PipelineFile {
    pub fn open(device: &wgpu::Device, files: AdapterFiles) -> Option<Self> {
        if !device.features().contains(wgpu::Features::PIPELINE_CACHE) {
            return None;
        }
        let data = files.pipelines();
        let descriptor = wgpu::PipelineCacheDescriptor { label: None, data: data.as_deref(), fallback: true };
        #[allow(unsafe_code)]
        // SAFETY: the checksum shows that the data is what `get_data` gave for this adapter and driver.
        let cache = unsafe { device.create_pipeline_cache(&descriptor) };
        Some(Self { files, cache, saved_bytes: data.map_or(0, |data| data.len()).into() })
    }

    pub fn cache(&self) -> &wgpu::PipelineCache {
        &self.cache
    }

    /// Writes the file if there is more to keep.
    pub fn save(&self) {
        let Some(data) = self.cache.get_data() else { return };
        if self.saved_bytes.fetch_max(data.len(), Ordering::Relaxed) < data.len()
            && let Err(error) = self.files.keep_pipelines(&data)
        {
            tracing::debug!("the GPU's pipelines were not saved: {error}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn findings_keep_their_stored_names() {
        let stored = r#"{
            "holds_for": "driver 1",
            "faults": ["int8_dots", "matrices", "attention_tiles", "row_shares", "in_place"],
            "tiles": {
                "one": { "rows": 1, "outputs": 1 },
                "few": { "rows": 4, "outputs": 1 },
                "several": { "rows": 8, "outputs": 1 },
                "wide": { "whole": [32, 32], "each": [16, 16] },
                "in_place": false
            }
        }"#;
        let record: FindingsRecord = serde_json::from_str(stored).unwrap();
        assert_eq!(record.findings, Findings::new(KernelFault::ALL.into(), Tiles::usual(None, false)));
    }

    #[test]
    fn an_adapter_that_names_no_driver_is_known_by_the_systems_version() {
        assert_eq!(driver_of("NVIDIA", "580.1"), "NVIDIA 580.1");
        assert!(driver_of("", "").ends_with(&System::kernel_version().unwrap()));
    }

    #[test]
    fn what_is_stale_or_damaged_is_not_used() {
        let folder = tempfile::tempdir().unwrap();
        let files = AdapterFiles { stem: folder.path().join("v1/adapter"), holds_for: "driver 1".to_owned() };
        let findings = Findings::new(vec![KernelFault::Matrices], Tiles::usual(None, false));
        assert_eq!((files.findings(), files.pipelines()), (None, None));
        files.keep(&findings).unwrap();
        files.keep_pipelines(b"compiled").unwrap();
        assert_eq!((files.findings(), files.pipelines()), (Some(findings), Some(b"compiled".to_vec())));

        let updated = AdapterFiles { holds_for: "driver 2".to_owned(), ..files.clone() };
        assert_eq!((updated.findings(), updated.pipelines()), (None, None));
        for path in ["json", "pipelines"].map(|extension| files.stem.with_extension(extension)) {
            let bytes = fs::read(&path).unwrap();
            fs::write(path, &bytes[..bytes.len() - 1]).unwrap();
        }
        assert_eq!((files.findings(), files.pipelines()), (None, None));
    }
}
