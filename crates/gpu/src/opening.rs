//! Opens an adapter with what its first use found: the kernels to avoid, and the fastest tiles.

use std::path::Path;
use std::sync::Arc;

use hf2q_graph::Device;
use serde::Serialize;

use crate::device::adapter::{self, Abilities, AdapterChoice};
use crate::device::checks::{self, KernelFault};
use crate::device::context::Context;
use crate::device::model_checks::ModelChecks;
use crate::device::speed::{self, SyntheticModel};
use crate::device::stored::{self, AdapterFiles, Findings};
use crate::device::tiles::{Matrix, TileChoice, Tiles};
use crate::device::{native, tuning};
use crate::kernels::templates;
use crate::{Error, Gpu, GpuOptions};

/// A GPU leaves the cores to other work, so it is kept unless it takes this many times as long as they do.
const CLEARLY_SLOWER: f64 = 1.1;

/// What [`Gpu::examine`] found.
#[derive(Clone, Debug, Serialize)]
pub struct Examination {
    pub device: String,
    pub driver: String,
    /// The number and the name of each that the machine has.
    pub adapters: Vec<String>,
    /// The sizes and the layout that tuning chose.
    pub tiles: String,
    pub memory: u64,
    /// The kinds of kernel that failed, and for which plain ones now stand in.
    pub replaced: Vec<String>,
    /// The cases that were run after that, and those of them that failed.
    pub cases: usize,
    pub failures: Vec<String>,
}

impl Gpu {
    /// The first time, this checks the adapter's fast kernels and tunes them, which takes up to half a minute.
    pub fn open(choice: AdapterChoice) -> Result<Self, Error> {
        let (gpu, faults) = Self::open_remembering(choice, stored::user_folder().as_deref(), false)?;
        for fault in faults {
            tracing::warn!(
                "{fault} give wrong results on this GPU, so slower kernels stand in: update its driver"
            );
        }
        Ok(gpu)
    }

    /// Opens the best adapter as it is, using no more of it than `options` allows. Nothing is checked or stored.
    pub fn open_with(allow_software: bool, options: GpuOptions) -> Result<Self, Error> {
        let adapter = if allow_software { AdapterChoice::Any } else { AdapterChoice::Hardware }.adapter()?;
        Self::on(&adapter, Abilities::of(&adapter, options), None)
    }

    /// Opens the best adapter with the kernels that a Mac decodes with, so that they can be timed elsewhere: no int8
    /// dot products, and weights in their file's layout. Nothing is checked or stored.
    pub fn open_like_a_mac() -> Result<Self, Error> {
        let options = GpuOptions { int8_dots: false, packed_tiles: false, ..GpuOptions::default() };
        let mut gpu = Self::open_with(true, options)?;
        gpu.abilities.tiles.in_place = true;
        gpu.abilities.tiles = tuned(&gpu, &[TileChoice::Lanes]);
        Ok(gpu)
    }

    /// Does the first use again, and then runs every kernel against the interpreter: with `thorough`, in every
    /// shape. A software renderer would take an hour over that, so it gets the first use alone unless `thorough`.
    pub fn examine(choice: AdapterChoice, thorough: bool) -> Result<Examination, Error> {
        let (gpu, faults) = Self::open_remembering(choice, stored::user_folder().as_deref(), true)?;
        // The kernels of small cases are not worth keeping.
        let fresh = Self::on(&choice.adapter()?, gpu.abilities, None)?;
        let (cases, failures) =
            if gpu.is_software() && !thorough { (0, Vec::new()) } else { checks::full(&fresh, thorough) };
        let replaced = faults.iter().map(KernelFault::to_string).collect();
        let info = gpu.context.device.adapter_info();
        let driver = stored::driver_of(&info.driver, &info.driver_info);
        let tiles = format!("{:?}", gpu.abilities.tiles);
        Ok(Examination {
            device: gpu.to_string(),
            driver,
            adapters: AdapterChoice::names(),
            tiles,
            memory: gpu.memory(),
            replaced,
            cases,
            failures,
        })
    }

    /// Whether it is an integrated GPU on which models run slower than on `cpu`. They are timed once. Apple's GPUs
    /// are not, since they read memory faster than the cores beside them.
    pub fn is_slower_than(&self, cpu: &dyn Device) -> bool {
        let is_metal = self.context.device.adapter_info().backend == wgpu::Backend::Metal;
        self.has_unified_memory() && !is_metal && self.loses_to(cpu, SyntheticModel::usual)
    }

    fn loses_to(&self, cpu: &dyn Device, model: fn() -> SyntheticModel) -> bool {
        let Some(checks) = &self.model_checks else { return false };
        let measure = || {
            tracing::info!("timing the GPU against the CPU, which is done once");
            let model = model();
            Ok(model.time(&self.with(self.abilities))?.turn_seconds() / model.time(cpu)?.turn_seconds())
        };
        match checks.against_cpu(&cpu.to_string(), measure) {
            Ok(ratio) => ratio > CLEARLY_SLOWER,
            Err(error) => {
                tracing::debug!("the GPU was not timed: {error}");
                false
            }
        }
    }

    /// The bytes a second that it can read.
    pub fn read_bandwidth(&self) -> Result<f64, hf2q_graph::Error> {
        speed::read_bandwidth(&self.context)
    }

    pub(crate) fn open_remembering(
        choice: AdapterChoice,
        folder: Option<&Path>,
        afresh: bool,
    ) -> Result<(Self, Vec<KernelFault>), Error> {
        let adapter = choice.adapter()?;
        let mut abilities = Abilities::of(&adapter, GpuOptions::default());
        abilities.tiles.in_place = native::can_wrap(&adapter);
        let files = folder.map(|folder| files_in(folder, &adapter.get_info()));
        let stored = if afresh { None } else { files.as_ref().and_then(AdapterFiles::findings) };
        let matrices = adapter::matrices_of(&adapter);
        let with_subgroup = |findings: &Findings| {
            let chosen = matrices.iter().find(|matrix| Some(matrix.subgroup) == findings.subgroup);
            chosen.map_or(abilities, |&matrix| abilities.with_matrix(matrix))
        };
        let findings = match stored.filter(|stored| stored.tiles.are_offered(with_subgroup(stored).matrix)) {
            Some(findings) => findings,
            None => {
                let findings = first_use(choice, abilities, &matrices)?;
                if let Some(files) = &files
                    && let Err(error) = files.keep(&findings)
                {
                    tracing::warn!(
                        "the GPU will be checked at each start, since the cache folder cannot be written: {error}"
                    );
                }
                findings
            }
        };
        let abilities =
            avoiding(&findings.faults, Abilities { tiles: findings.tiles, ..with_subgroup(&findings) });
        let mut gpu = Self::on(&adapter, abilities, files.clone())?;
        let faults = findings.faults.clone();
        // A software renderer would spend minutes compiling the cases.
        if !gpu.is_software() {
            gpu.model_checks = Some(Arc::new(ModelChecks::new(files, findings)));
        }
        Ok((gpu, faults))
    }

    fn on(adapter: &wgpu::Adapter, abilities: Abilities, files: Option<AdapterFiles>) -> Result<Self, Error> {
        let context = Arc::new(Context::open(adapter, abilities, files)?);
        Ok(Self {
            context,
            pipelines: Arc::default(),
            abilities,
            model_checks: None,
            experts: Arc::default(),
            host_threads: 0,
        })
    }

    /// The same device with other kernels, of which it compiles only those that a step needs.
    pub(crate) fn with(&self, abilities: Abilities) -> Self {
        let abilities = Abilities { compiles_ahead: false, ..abilities };
        Self {
            context: self.context.clone(),
            pipelines: self.pipelines.clone(),
            abilities,
            model_checks: None,
            experts: Arc::default(),
            host_threads: 0,
        }
    }

    pub fn is_software(&self) -> bool {
        self.context.device.adapter_info().device_type == wgpu::DeviceType::Cpu
    }
}

fn files_in(folder: &Path, info: &wgpu::AdapterInfo) -> AdapterFiles {
    AdapterFiles::new(folder, info, &templates::all_text())
}

fn avoiding(faults: &[KernelFault], abilities: Abilities) -> Abilities {
    faults.iter().fold(abilities, |abilities, fault| fault.avoided(abilities))
}

/// This has a device of its own, which a faulty kernel may take down with it.
fn first_use(choice: AdapterChoice, abilities: Abilities, matrices: &[Matrix]) -> Result<Findings, Error> {
    let open = || Gpu::on(&choice.adapter()?, abilities, None);
    let mut gpu = open()?;
    let name = gpu.context.device.adapter_info().name;
    tracing::info!("checking and tuning the kernels for {name}, which is done once");
    let chosen = if abilities.subgroup_varies { matrix_that_works(&gpu, matrices) } else { None };
    let abilities = chosen.map_or(abilities, |matrix| abilities.with_matrix(matrix));
    let faults = checks::short(abilities, |fault, abilities| {
        if gpu.is_lost() {
            gpu = open().map_err(|error| error.to_string())?;
        }
        fault.look_for(&gpu.with(abilities))
    });
    let faults = faults.map_err(|cause| Error::Faulty { name, cause })?;
    let tiles = tiles_to_store(&gpu.with(abilities), &faults);
    Ok(Findings { subgroup: chosen.map(|matrix| matrix.subgroup), ..Findings::new(faults, tiles) })
}

/// Those that avoid a fault of row shares are not among the offered ones, so storing them would repeat the first use.
fn tiles_to_store(gpu: &Gpu, faults: &[KernelFault]) -> Tiles {
    if faults.contains(&KernelFault::RowShares) {
        return gpu.abilities.tiles;
    }
    tuned(&gpu.with(avoiding(faults, gpu.abilities)), &TileChoice::ALL)
}

fn tuned(gpu: &Gpu, choices: &[TileChoice]) -> Tiles {
    if gpu.is_software() {
        return gpu.abilities.tiles;
    }
    tuning::tune(gpu, choices).unwrap_or_else(|error| {
        tracing::debug!("the GPU was not tuned: {error}");
        gpu.abilities.tiles
    })
}

/// The first whose kernels the driver compiles for the subgroups that they are written for.
fn matrix_that_works(gpu: &Gpu, matrices: &[Matrix]) -> Option<Matrix> {
    let repacked = KernelFault::InPlace.avoided(gpu.abilities);
    let works =
        |&matrix: &Matrix| KernelFault::Matrices.look_for(&gpu.with(repacked.with_matrix(matrix))).is_ok();
    matrices.iter().copied().find(works)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs a GPU or lavapipe"]
    fn a_gpu_gives_way_only_to_a_cpu_that_was_clearly_faster() {
        let mut gpu = Gpu::open_with(true, GpuOptions::default()).unwrap();
        for (ratio, want) in [(0.5, false), (1.05, false), (1.5, true)] {
            let mut findings = Findings::new(Vec::new(), gpu.abilities.tiles);
            findings.against_cpu.insert(hf2q_graph::Interpreter.to_string(), ratio);
            gpu.model_checks = Some(ModelChecks::new(None, findings).into());
            assert_eq!(gpu.loses_to(&hf2q_graph::Interpreter, || unreachable!("it is stored")), want);
        }
    }

    #[test]
    #[ignore = "needs a GPU or lavapipe"]
    fn of_the_subgroups_in_a_range_the_drivers_own_is_found() {
        let opened = Gpu::open_with(true, GpuOptions::default()).unwrap();
        // Without matrix units, no kernel depends on a subgroup.
        let Some(real) = opened.abilities.matrix else { return };
        let other = Matrix { subgroup: if real.subgroup == 32 { 16 } else { 32 }, ..real };
        let gpu = opened.with(Abilities { subgroup_varies: true, ..opened.abilities });
        assert_eq!(matrix_that_works(&gpu, &[other, real]), Some(real));
    }

    #[test]
    #[ignore = "needs a GPU or lavapipe"]
    fn the_tiles_of_a_gpu_with_faulty_row_shares_are_taken_at_its_next_start() {
        let gpu = Gpu::open_with(true, GpuOptions::default()).unwrap();
        assert!(tiles_to_store(&gpu, &[KernelFault::RowShares]).are_offered(gpu.abilities.matrix));
    }

    #[test]
    #[ignore = "needs a GPU or lavapipe"]
    fn a_first_use_is_remembered_and_its_faults_are_avoided() {
        let folder = tempfile::tempdir().unwrap();
        let open = || Gpu::open_remembering(AdapterChoice::Any, Some(folder.path()), false).unwrap();
        let (gpu, faults) = open();
        assert_eq!(faults, []);
        let files = files_in(folder.path(), &gpu.context.device.adapter_info());
        let mut findings = files.findings().unwrap();
        findings.faults.push(KernelFault::Matrices);
        files.keep(&findings).unwrap();
        let (gpu, faults) = open();
        assert!(faults == [KernelFault::Matrices] && !gpu.to_string().contains("matrices"), "{gpu}");
    }
}
