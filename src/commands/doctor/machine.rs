//! The processor, memory, disk and Hub.

use std::path::Path;

use hf2q_engine::{Isa, Size};
use hf2q_formats::atomic;
use hf2q_library::cache::{Condition, ModelStore};
use sysinfo::{CpuRefreshKind, System};

use super::finding::Finding;

const GB: u64 = 1_000_000_000;
/// What a model of 8 billion parameters takes: its download and its q4_k_m file.
const ROOMY_DISK: u64 = 22 * GB;

pub(super) fn processor() -> Finding {
    let mut system = System::new();
    system.refresh_cpu_list(CpuRefreshKind::nothing());
    let name = system.cpus().first().map_or("", |cpu| cpu.brand().trim());
    let isa = Isa::best(None);
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let found = format!("{name}, {threads} threads, {isa}");
    if cfg!(target_arch = "x86_64") && name.contains("Apple") {
        Finding::fault(
            found,
            "This is the Intel build under Rosetta: install the one for aarch64-apple-darwin",
        )
    } else if isa == Isa::Portable {
        Finding::warning(
            found,
            "Without AVX2 it is many times slower. In a virtual machine, pass the host's processor through",
        )
    } else {
        Finding::ok(found)
    }
}

pub(super) fn memory() -> Finding {
    let mut system = System::new();
    system.refresh_memory();
    let total = hf2q_engine::host_memory();
    judge_memory(total, system.available_memory().min(total))
}

fn judge_memory(total: u64, available: u64) -> Finding {
    let found = format!("{} available of {}", Size(available), Size(total));
    if total < 4 * GB {
        Finding::warning(found, "Only the smallest models fit. In a container, raise its memory limit")
    } else if available < total / 4 {
        Finding::warning(found, "A model would be paged out: close other programs, or pass --memory")
    } else {
        Finding::ok(found)
    }
}

pub(super) fn disk(cache_dir: Option<&Path>) -> Finding {
    const ELSEWHERE: &str = "Name another folder with --cache-dir, or with cache-dir in the config file";
    let store = match ModelStore::open(cache_dir) {
        Ok(store) => store,
        Err(error) => return Finding::fault(error, ELSEWHERE),
    };
    let folder = store.folder();
    let items = store.list();
    let probe = folder.join(format!("doctor-{}", std::process::id()));
    let written = std::fs::create_dir_all(folder).and_then(|()| std::fs::write(&probe, "probe"));
    _ = std::fs::remove_file(probe);
    if let Err(error) = written {
        return Finding::fault(format!("{} cannot be written: {error}", folder.display()), ELSEWHERE);
    }
    let free = atomic::free_space(folder);
    let kept = Size(items.iter().map(|item| item.bytes).sum());
    let room = free.map_or(String::new(), |free| format!("{} free at ", Size(free)));
    let found = format!("{room}{}; models and downloads take {kept}", folder.display());
    match items.iter().filter(|item| item.condition == Condition::Damaged).count() {
        0 if free.is_none_or(|free| free >= ROOMY_DISK) => Finding::ok(found),
        0 => Finding::warning(found, "A large model will not fit. `hf2q cache list` shows what could go"),
        useless => Finding::warning(
            format!("{found}\nConversions that are damaged: {useless}"),
            "`hf2q cache prune` removes them",
        ),
    }
}

pub(super) fn hub() -> Finding {
    const STILL: &str = "Models on this machine still run. For new ones, check the network, HTTPS_PROXY, HF_ENDPOINT and HF_TOKEN";
    let status = match hf2q_hub::hub_status() {
        Ok(status) => status,
        Err(error) => return Finding::fault(error, STILL),
    };
    let token = if status.has_token { "with a token" } else { "with no token, which only gated models need" };
    match status.reached {
        Some(Ok(())) => Finding::ok(format!("reached, {token}; downloads go to {}", status.cache.display())),
        Some(Err(error)) => Finding::warning(error, STILL),
        None => Finding::warning("offline", "Unset HF_HUB_OFFLINE to download models"),
    }
}

#[cfg(test)]
mod tests {
    use super::super::finding::Verdict;
    use super::*;

    #[test]
    fn little_memory_or_little_of_it_free_is_a_warning() {
        let verdicts =
            [(16, 8), (16, 3), (2, 2)].map(|(total, free)| judge_memory(total * GB, free * GB).verdict);
        assert_eq!(verdicts, [Verdict::Ok, Verdict::Warning, Verdict::Warning]);
    }
}
