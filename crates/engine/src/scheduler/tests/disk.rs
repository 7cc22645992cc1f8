//! What the cache on disk spares, and what its faults cost.

use std::fs;
use std::path::PathBuf;

use super::*;

const ROOMY: u64 = 1 << 20;

fn files(folder: &Path) -> Vec<PathBuf> {
    let inner = fs::read_dir(folder.join("v1"))
        .unwrap()
        .flat_map(|entry| fs::read_dir(entry.unwrap().path()).unwrap());
    inner.map(|entry| entry.unwrap().path()).collect()
}

/// The tokens that a new server takes from the folder. Its answer must be that of one with no cache.
fn cached_after_restart(
    shape: ScriptedShape,
    folder: &Path,
    budget: u64,
    weights: &str,
    seed: usize,
) -> usize {
    let got = Harness::persistent(shape, folder, budget, weights).ask(request(&text(seed, 300), 9));
    assert_eq!(got, alone(shape, scrambled, request(&text(seed, 300), 9)));
    got.cached
}

#[test]
fn it_outlives_a_restart_and_serves_no_other_weights() {
    for shape in SHAPES {
        let folder = tempfile::tempdir().unwrap();
        let cached =
            ["a", "a", "b", "a"].map(|weights| cached_after_restart(shape, folder.path(), ROOMY, weights, 1));
        assert_eq!(cached, [0, 299, 0, 299], "{shape:?}");
    }
}

#[test]
fn a_salted_prefix_is_saved_for_its_own_salt_alone() {
    for shape in SHAPES {
        let folder = tempfile::tempdir().unwrap();
        let cached = [Some("a"), Some("b"), None, Some("a")].map(|salt| {
            let salted = Request { cache_salt: salt.map(str::to_owned), ..request(&text(1, 300), 9) };
            Harness::persistent(shape, folder.path(), ROOMY, "weights").ask(salted).cached
        });
        assert_eq!(cached, [0, 0, 0, 299], "{shape:?}");
    }
}

#[test]
fn any_damage_to_any_file_costs_only_a_miss_and_is_mended() {
    let damages: [fn(&mut Vec<u8>); 6] = [
        |bytes| bytes.clear(),
        |bytes| bytes.truncate(400),
        |bytes| bytes.push(0),
        |bytes| bytes[6] = 2,
        |bytes| bytes[60] ^= 1,
        |bytes| bytes[310] ^= 1,
    ];
    let shape = SHAPES[3];
    let folder = tempfile::tempdir().unwrap();
    let cached = || cached_after_restart(shape, folder.path(), ROOMY, "", 1);
    cached();
    for damage in damages {
        let mut misses = 0;
        for path in files(folder.path()) {
            let Ok(mut bytes) = fs::read(&path) else { continue };
            damage(&mut bytes);
            fs::write(&path, bytes).unwrap();
            misses += usize::from(cached() < 299);
        }
        assert!(misses >= 6 && cached() == 299, "{misses}");
    }
}

#[test]
fn a_file_under_another_name_and_one_that_a_kill_left_are_removed() {
    let folder = tempfile::tempdir().unwrap();
    cached_after_restart(DENSE, folder.path(), ROOMY, "", 1);
    let all = files(folder.path());
    let left = all[0].with_extension("77.unfinished");
    let notes = all[0].with_file_name("notes.txt");
    for path in [&left, &notes].into_iter().chain(&all[1..]) {
        _ = fs::copy(&all[0], path).unwrap();
    }
    assert!(cached_after_restart(DENSE, folder.path(), ROOMY, "", 1) <= PAGE_ROWS);
    assert!(!left.exists() && notes.exists());
}

#[test]
fn the_folder_stays_within_its_budget_across_models_and_keeps_the_newest() {
    let folder = tempfile::tempdir().unwrap();
    let budget = 8000;
    for (seed, weights) in ["a", "b", "a", "c", "b"].into_iter().enumerate() {
        cached_after_restart(DENSE, folder.path(), budget, weights, seed);
        assert!(
            files(folder.path()).iter().map(|path| path.metadata().unwrap().len()).sum::<u64>() <= budget
        );
    }
    let cached = [("b", 4), ("a", 0)]
        .map(|(weights, seed)| cached_after_restart(DENSE, folder.path(), budget, weights, seed));
    assert_eq!(cached, [299, 0]);
}

#[cfg(unix)]
#[test]
fn only_its_owner_can_read_it() {
    use std::os::unix::fs::PermissionsExt;
    let folder = tempfile::tempdir().unwrap();
    cached_after_restart(SHAPES[3], folder.path(), ROOMY, "", 1);
    for path in files(folder.path()).iter().flat_map(|file| file.ancestors().take(3)) {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }
}
