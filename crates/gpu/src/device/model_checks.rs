//! Holds the operations and block types of a model to the interpreter, before its first plan on an adapter.
//! Invariant: only a check that passed is remembered, so one that failed runs again at the next load.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, MutexGuard, PoisonError};

use hf2q_graph::check::{self, Case};
use hf2q_graph::{Device, Error, Function, Graph, KvType, Mask, Op, Score};
use hf2q_quant::BlockType;

use super::adapter::Abilities;
use super::checks;
use super::stored::{AdapterFiles, Findings, PassedWith};
use crate::Gpu;

/// The checks that are no cases of `hf2q_graph::check`.
const SAMPLING: &str = "sampling";
const EXPERT_CACHE: &str = "expert cache";

pub struct ModelChecks {
    files: Option<AdapterFiles>,
    findings: Mutex<Findings>,
}

impl ModelChecks {
    pub fn new(files: Option<AdapterFiles>, findings: Findings) -> Self {
        Self { files, findings: Mutex::new(findings) }
    }

    /// Those with which `gpu` computes everything in `graph` rightly.
    pub fn abilities_for(&self, gpu: &Gpu, graph: &Graph, kv_type: KvType) -> Result<Abilities, Error> {
        let mut names = names_for(graph, kv_type);
        names.extend(gpu.expert_cache().map(|_| EXPERT_CACHE.to_owned()));
        self.settle(gpu.abilities, &names, |unchecked| {
            let cases = &cases_for(graph);
            checks::in_parallel(unchecked, |_, name| {
                fast_or_plain(gpu.abilities, |abilities| run(&gpu.with(abilities), cases, name))
            })
        })
    }

    /// The GPU's time as a multiple of a CPU's, as it is stored or else as `measure` finds it.
    pub fn against_cpu(&self, cpu: &str, measure: impl FnOnce() -> Result<f64, Error>) -> Result<f64, Error> {
        let stored = self.findings().against_cpu.get(cpu).copied();
        if let Some(ratio) = stored {
            return Ok(ratio);
        }
        let ratio = measure()?;
        let mut findings = self.findings();
        findings.against_cpu.insert(cpu.to_owned(), ratio);
        self.save(&findings);
        Ok(ratio)
    }

    fn findings(&self) -> MutexGuard<'_, Findings> {
        self.findings.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn save(&self, findings: &Findings) {
        if let Some(files) = &self.files
            && let Err(error) = files.keep(findings)
        {
            tracing::debug!("the GPU's checks were not saved: {error}");
        }
    }

    /// `run_all` gives the outcome of each check that has not passed yet.
    fn settle(
        &self,
        abilities: Abilities,
        names: &BTreeSet<String>,
        run_all: impl FnOnce(&[&String]) -> Vec<Result<PassedWith, String>>,
    ) -> Result<Abilities, Error> {
        let mut findings = self.findings();
        let unchecked: Vec<&String> =
            names.iter().filter(|&name| !findings.passed.contains_key(name)).collect();
        if !unchecked.is_empty() {
            tracing::info!("checking the GPU's kernels for this model, which is done once");
            let mut failure = None;
            for (&name, outcome) in unchecked.iter().zip(run_all(&unchecked)) {
                match outcome {
                    Ok(kernels) => _ = findings.passed.insert(name.clone(), kernels),
                    Err(cause) => failure = Some(cause),
                }
            }
            self.save(&findings);
            if let Some(cause) = failure {
                return Err(Error::Failed(format!(
                    "it fails a check that this model needs ({cause}): update its driver, or use --device cpu"
                )));
            }
        }
        match names.iter().find(|&name| findings.passed[name] == PassedWith::Plain) {
            Some(name) => {
                tracing::warn!(
                    "this GPU's fast kernels fail the check `{name}`, so slower ones stand in: update its driver"
                );
                Ok(checks::plain(abilities))
            }
            None => Ok(abilities),
        }
    }
}

fn fast_or_plain(
    abilities: Abilities,
    check: impl Fn(Abilities) -> Result<(), String>,
) -> Result<PassedWith, String> {
    let Err(cause) = check(abilities) else { return Ok(PassedWith::Fast) };
    tracing::debug!("{cause}");
    check(checks::plain(abilities)).map(|()| PassedWith::Plain)
}

fn run(gpu: &Gpu, cases: &BTreeMap<String, Case>, name: &str) -> Result<(), String> {
    match name {
        SAMPLING => checks::sampling(gpu),
        EXPERT_CACHE => check::expert_cache(gpu),
        _ => check::against_interpreter(gpu, &cases[name]),
    }
}

/// By name, among them all that [`names_for`] gives.
fn cases_for(graph: &Graph) -> BTreeMap<String, Case> {
    let is_used = |ty: &BlockType| graph.weights().any(|weight| weight.ty() == *ty);
    let weight_cases = BlockType::ALL.into_iter().filter(is_used).flat_map(check::weight_cases);
    let cases = check::operation_cases().into_iter().chain(weight_cases);
    cases.map(|case| (case.name.clone(), case)).collect()
}

fn names_for(graph: &Graph, kv_type: KvType) -> BTreeSet<String> {
    let operations = graph.nodes().iter().filter_map(|node| name_for(graph, &node.op, kv_type));
    operations.chain([SAMPLING.to_owned()]).collect()
}

/// The case that runs an operation's kernels. A sum, a slice and the like are part of the other cases.
fn name_for(graph: &Graph, op: &Op, kv_type: KvType) -> Option<String> {
    Some(match op {
        Op::Matmul { weight, .. } | Op::RoutedMatmul { weight, .. } if weight.ty() == BlockType::I32 => {
            return None;
        }
        Op::Matmul { weight, .. } => format!("matmul, long rows, {}", weight.ty()),
        Op::RoutedMatmul { weight, .. } => format!("experts, {}", weight.ty()),
        Op::RmsNorm { .. } => "norm of a row".into(),
        Op::GatedMean { .. } | Op::Spread { .. } => "low-rank hyper-connections".into(),
        Op::Rotate { run, .. } if *run > 64 => "folded weights, long runs".into(),
        Op::Attend { chosen: Some(_), .. } => format!("attention to chosen blocks, large heads, {kv_type}"),
        Op::LayerNorm { .. } => "layer norm, far from zero".into(),
        Op::Gated { activation, .. } | Op::Map { function: Function::Activate(activation), .. } => {
            format!("{activation:?}, near zero, in the tails and as a gate")
        }
        Op::ExpertBias { .. } | Op::ClampedSwiglu { .. } => "experts with biases and a clamped SwiGLU".into(),
        Op::Map { .. } => "scale, cap and clamp".into(),
        Op::Route { fixed: Some(_), .. } => "route by a table, with repeats and numbers out of range".into(),
        Op::Route { routing, .. } if routing.groups.is_some() => "route by groups".into(),
        Op::Route { routing, .. } => match routing.score {
            Score::Softmax => "route by a softmax".into(),
            Score::Sigmoid => "route by a biased sigmoid".into(),
            Score::SqrtSoftplus => "route by a root, scaled".into(),
        },
        Op::Conv { .. } => "convolution".into(),
        Op::StepConv { .. } => "convolution within a step".into(),
        Op::Delta { .. } => "delta rule, large heads".into(),
        Op::Scan { .. } => "scan, large heads".into(),
        Op::Compress { .. } => "compress 4 rows".into(),
        Op::HyperShares { .. } | Op::HyperWrite { .. } => "hyper-connections".into(),
        Op::Rope { rope, .. } => format!("rope, {:?} over 24 of 64", rope.pairs),
        Op::Attend { cache, attention, terms, .. } => {
            let is_large = graph.kv_cache_of(*cache).1.key_dim > 128;
            let shape = match attention.mask {
                _ if graph.kv_cache_of(*cache).1.is_latent() => "values inside keys, the largest entries",
                _ if terms.relative_bias.is_some() => "a bias by distance",
                Mask::Window(_) if terms.sinks.is_some() => "sinks in a window",
                _ if terms.sinks.is_some() => "sinks",
                Mask::Whole => "an encoder's",
                Mask::Around(_) => "an encoder's, in a window on both sides",
                Mask::Window(_) if is_large => "large heads in a window",
                Mask::Window(_) => "a window over pages",
                Mask::Causal | Mask::PastFirst if is_large => "the largest heads",
                Mask::Causal | Mask::PastFirst => "groups of four large heads",
            };
            format!("attention, {shape}, {kv_type}")
        }
        Op::AttendLatent { .. } | Op::Select { .. } => format!("latent attention, chosen blocks, {kv_type}"),
        Op::Embed { .. }
        | Op::Lookup { .. }
        | Op::Bias { .. }
        | Op::Add { .. }
        | Op::Rotate { .. }
        | Op::Transpose { .. }
        | Op::Ngrams { .. }
        | Op::Slice { .. }
        | Op::Concat { .. }
        | Op::Mix { .. }
        | Op::ExpertScale { .. }
        | Op::KvCache { .. }
        | Op::OutputRows { .. } => return None,
    })
}

#[cfg(test)]
mod tests {
    use hf2q_graph::check::{Random, Trial};
    use hf2q_graph::{Pairs, Rope};

    use super::*;
    use crate::GpuOptions;
    use crate::device::tiles::{Matrix, Tiles};

    fn unchecked() -> ModelChecks {
        ModelChecks::new(None, Findings::new(Vec::new(), Tiles::usual(None, false)))
    }

    #[test]
    fn every_operation_and_block_type_names_a_case_that_exists() {
        let cases = check::cases();
        let known: BTreeSet<&str> = cases.iter().map(|case| &*case.name).chain([SAMPLING]).collect();
        for case in &cases {
            for name in KvType::ALL.into_iter().flat_map(|kv_type| names_for(&case.graph, kv_type)) {
                assert!(known.contains(&*name), "{name}");
            }
        }
        let hybrid = names_for(&check::hybrid(), KvType::F16);
        for name in ["route by a softmax", "experts, f32", "delta rule, large heads", SAMPLING] {
            assert!(hybrid.contains(name), "{name}");
        }
    }

    #[test]
    fn a_check_runs_until_it_passes_and_only_its_models_get_plain_kernels() {
        let fast = Abilities::imagined(Some(Matrix { size: 8, subgroup: 32 }));
        let checks = unchecked();
        let has_matrices = |names: &[&str], want_run: &[&str]| {
            let names = names.iter().map(|&name| name.to_owned()).collect();
            let mut ran = Vec::new();
            let settled = checks.settle(fast, &names, |unchecked| {
                ran.extend(unchecked.iter().map(|&name| name.clone()));
                let check = |name: &str, with: Abilities| match name {
                    "wrong" => Err("wrong".to_owned()),
                    "wrong on matrices" if with.matrix.is_some() => Err("wrong".to_owned()),
                    _ => Ok(()),
                };
                unchecked.iter().map(|name| fast_or_plain(fast, |with| check(name, with))).collect()
            });
            assert_eq!(ran, want_run);
            settled.ok().map(|abilities| abilities.matrix.is_some())
        };
        assert_eq!(has_matrices(&["right", "wrong"], &["right", "wrong"]), None);
        assert_eq!(has_matrices(&["right", "wrong"], &["wrong"]), None);
        assert_eq!(has_matrices(&["right", "wrong on matrices"], &["wrong on matrices"]), Some(false));
        assert_eq!(has_matrices(&["wrong on matrices"], &[]), Some(false));
        assert_eq!(has_matrices(&["right"], &[]), Some(true));
    }

    #[test]
    fn each_setting_of_the_cpu_is_timed_once() {
        let checks = unchecked();
        assert!(checks.against_cpu("2 threads", || Err(Error::ForeignState)).is_err());
        let ratios = [("2 threads", 0.5), ("2 threads", 9.0), ("16 threads", 2.0)]
            .map(|(cpu, measured)| checks.against_cpu(cpu, || Ok(measured)).unwrap());
        assert_eq!(ratios, [0.5, 0.5, 2.0]);
    }

    #[test]
    #[ignore = "needs a GPU or lavapipe"]
    fn a_model_gets_plain_kernels_if_the_driver_gives_its_matrix_kernels_other_subgroups() {
        let opened = Gpu::open_with(true, GpuOptions::default()).unwrap();
        // Without matrix units, no kernel depends on a subgroup.
        let Some(real) = opened.abilities.matrix else { return };
        let other = Matrix { subgroup: if real.subgroup == 32 { 16 } else { 32 }, ..real };
        let weight = Random::new(5).matrix(BlockType::Q8_0, [32, 32]);
        let graph = Graph::build(|g| g.input(32).matmul(&weight));
        let first_kernels = |matrix| {
            let mut gpu =
                opened.with(Abilities { subgroup_varies: true, ..opened.abilities.with_matrix(matrix) });
            let checks = unchecked();
            let passed = names_for(&graph, KvType::F16).into_iter().map(|name| (name, PassedWith::Fast));
            checks.findings.lock().unwrap().passed.extend(passed);
            gpu.model_checks = Some(checks.into());
            let mut trial = Trial::new(&gpu, &graph, KvType::F16).unwrap();
            let batch = trial.next_batch(&[300], |_| true);
            format!("{:?}", trial.plan().profile(&batch).unwrap())
        };
        assert!(first_kernels(real).contains("matmul_matrix"));
        assert!(first_kernels(other).contains("matmul_plain"));
    }

    #[test]
    #[ignore = "needs a GPU or lavapipe"]
    fn planning_checks_what_the_graph_uses_and_stores_that() {
        let folder = tempfile::tempdir().unwrap();
        let mut gpu = Gpu::open_with(true, GpuOptions::default()).unwrap();
        let files = AdapterFiles::new(folder.path(), &gpu.context.device.adapter_info(), "");
        gpu.model_checks = Some(ModelChecks { files: Some(files.clone()), ..unchecked() }.into());
        let weight = Random::new(5).matrix(BlockType::Q5_0, [32, 32]);
        let graph = Graph::build(|g| g.input(32).matmul(&weight).rope(&Rope::new(Pairs::Halves, 32, 1e4)));
        Trial::new(&gpu, &graph, KvType::F16).unwrap();
        let want = ["matmul, long rows, q5_0", "rope, Halves over 24 of 64", SAMPLING];
        assert_eq!(
            files.findings().unwrap().passed,
            want.map(|name| (name.to_owned(), PassedWith::Fast)).into()
        );
    }
}
