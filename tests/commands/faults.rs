//! Downloads and conversions that are broken off, by the network, a kill or a full disk.

use std::process::Stdio;

use crate::hub::{
    SHARDS, assert_converts_as_the_folder_does, header_bytes, hub_with, user_and_hub, user_and_wide_hub,
};
use crate::mock_hub::{Fault, eventually};
use crate::{User, files, narrow};

/// The bytes that unfinished downloads hold, by their records.
fn bytes_held(user: &User) -> usize {
    let records = user.kept("-ranges.incomplete").into_iter().flat_map(std::fs::read);
    records
        .map(|record| {
            record.as_chunks().0.iter().map(|count| u32::from_le_bytes(*count) as usize).sum::<usize>()
        })
        .sum()
}

#[test]
fn passing_faults_cost_no_byte_twice() {
    for flags in ["", " --stream"] {
        let (mut user, hub) = user_and_hub();
        user.variables.push(("HF_HUB_DOWNLOAD_TIMEOUT", "1".into()));
        let expired = Fault::Refuse(403, "");
        hub.state().faults = [
            (
                SHARDS[0],
                vec![Fault::Refuse(503, ""), Fault::Cut, expired, Fault::Cut, Fault::Refuse(500, "")],
            ),
            // More refusals than it would bear, had they not said when to return.
            (SHARDS[1], vec![Fault::Refuse(429, "retry-after: 0\r\n"); 6]),
            (SHARDS[2], vec![Fault::Stall]),
            ("tokenizer.json", vec![Fault::Cut]),
        ]
        .into();
        assert_converts_as_the_folder_does(&user, flags);
        assert!(hub.state().faults.values().all(Vec::is_empty));
        assert_eq!(SHARDS.map(|shard| hub.sent(shard)), SHARDS.map(|shard| hub.size(shard)));
    }
}

#[test]
fn a_lasting_fault_is_named_and_the_next_run_resumes() {
    let (mut user, hub) = user_and_hub();
    user.variables.push(("HF_HUB_DOWNLOAD_TIMEOUT", "1".into()));
    hub.state().faults.insert(SHARDS[1], [&[Fault::Cut][..], &[Fault::Refuse(503, ""); 9]].concat());
    user.is_refused(1, "convert org/tiny", "503");
    hub.state().faults.insert(SHARDS[1], vec![Fault::Refuse(429, "retry-after: 3600\r\n")]);
    user.is_refused(1, "convert org/tiny", "a wait of 3600 s");
    assert!(user.kept(SHARDS[1]).is_empty());
    assert_converts_as_the_folder_does(&user, "");
    assert_eq!(hub.sent(SHARDS[1]), hub.size(SHARDS[1]));
}

#[test]
fn a_killed_download_resumes_or_starts_afresh() {
    for ignores_ranges in [false, true] {
        let (user, hub) = user_and_wide_hub();
        std::fs::write(user.path("from-hub.gguf"), "old").unwrap();
        let halves = SHARDS.map(|shard| (shard, hub.size(shard) / 2));
        hub.state().silent_from = halves.into();
        let before = files(user.work.path());
        let mut child =
            user.command("convert org/tiny -o from-hub.gguf").stderr(Stdio::null()).spawn().unwrap();
        eventually(|| {
            user.kept("-ranges.incomplete").len() == 3
                && bytes_held(&user) == halves.iter().map(|(_, half)| half).sum::<usize>()
        });
        child.kill().and_then(|()| child.wait()).unwrap();
        assert!(user.kept(".safetensors").is_empty() && user.read("from-hub.gguf") == b"old");
        assert!(!cfg!(target_os = "linux") || files(user.work.path()) == before);

        hub.state().silent_from.clear();
        hub.state().ignores_ranges = ignores_ranges;
        assert_converts_as_the_folder_does(&user, "");
        for (shard, half) in halves {
            assert_eq!(hub.sent(shard), hub.size(shard) + if ignores_ranges { half } else { 0 });
            assert!(std::fs::read(&user.kept(shard)[0]).unwrap() == hub.state().files[shard]);
        }
    }
}

/// Conversion has read the wrong byte by the time that the hash shows it.
#[test]
fn a_corrupt_shard_alone_is_fetched_again() {
    // In the header's length, in its text, and in a weight.
    for place in [Some(1), Some(20), None] {
        let (user, hub) = user_and_hub();
        let byte = place.unwrap_or(header_bytes(&hub, SHARDS[1]) + 300);
        // The cuts hold back the file's end, and so its hash.
        hub.state().faults.insert(SHARDS[1], vec![Fault::FlipAndCut(byte), Fault::Cut, Fault::Cut]);
        hub.state().faults.insert("config.json", vec![Fault::Flip(10)]);
        assert_converts_as_the_folder_does(&user, "");
        assert_eq!(SHARDS.map(|shard| hub.sent(shard) / hub.size(shard)), [1, 2, 1]);
        assert_eq!(hub.sent("config.json"), 2 * hub.size("config.json"));
    }
}

#[test]
fn a_shard_that_stays_corrupt_is_named_and_the_good_ones_stay() {
    let (user, hub) = user_and_hub();
    let byte = hub.size(SHARDS[1]) - 2;
    hub.state().faults.insert(SHARDS[1], vec![Fault::Flip(byte); 6]);
    let refusal = format!("`{}` of `org/tiny` keeps arriving", SHARDS[1]);
    user.is_refused(1, "convert org/tiny", &refusal);
    user.is_refused(1, "convert org/tiny --stream", &refusal);
    assert_eq!(SHARDS.map(|shard| user.kept(shard).len()), [1, 0, 1]);
    assert_converts_as_the_folder_does(&user, "");
    assert_eq!(SHARDS.map(|shard| hub.sent(shard) / hub.size(shard)), [1, 7, 1]);
}

#[test]
fn a_stream_lets_no_wrong_byte_through() {
    let (user, hub) = user_and_wide_hub();
    let byte = header_bytes(&hub, SHARDS[1]) + 300;
    hub.state().faults.insert(SHARDS[1], vec![Fault::Flip(byte)]);
    assert_converts_as_the_folder_does(&user, " --stream");
    assert!(hub.state().faults[SHARDS[1]].is_empty());

    // With more shards than the window has chunks, the first is fetched again after it has been hashed.
    let mut tiny = narrow(39);
    tiny.config["num_hidden_layers"] = 4.into();
    let (user, hub) = hub_with(&tiny);
    let first = "model-00001-of-00039.safetensors";
    let byte = hub.size(first) - 2;
    hub.state().faults.insert(first, vec![Fault::None, Fault::Flip(byte)]);
    assert_converts_as_the_folder_does(&user, " --stream");
    assert!(hub.sent(first) >= 3 * hub.size(first));
}

/// Runs a command that may write no file larger than this. Going past that kills it, or fails the write.
#[cfg(unix)]
fn with_little_room(user: &User, bytes: usize, kills: bool, line: &str) {
    let command = user.command(line);
    let trap = if kills { "" } else { "trap '' XFSZ; " };
    let script = format!("{trap}ulimit -c 0; ulimit -f {}; exec \"$0\" \"$@\"", bytes / 512);
    let mut shell = std::process::Command::new("/bin/sh");
    shell.args(["-c", &script]).arg(command.get_program()).args(command.get_args());
    shell.current_dir(user.work.path()).env_clear();
    let output =
        shell.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?)))).output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), (!kills).then_some(1), "{line}: {message}");
    assert!(kills || message.contains("cannot write"), "{line}: {message}");
}

#[test]
#[cfg(unix)]
fn a_full_disk_or_a_kill_leaves_the_old_output() {
    let user = User::with(&narrow(1));
    let contents = || -> Vec<_> {
        let is_hidden = |path: &std::path::PathBuf| path.to_string_lossy().contains("/.hf2q-");
        let shown =
            files(user.work.path()).into_iter().filter(|path| cfg!(target_os = "linux") || !is_hidden(path));
        shown.map(|path| (std::fs::read(&path).unwrap(), path)).collect()
    };
    let lines = [
        "convert tiny -o m.gguf",
        "convert tiny -o m.gguf --split-size 40K",
        "convert tiny --format mlx -o mlx",
    ];
    for line in &lines {
        user.exits(0, line);
    }
    let before = contents();
    let others = [
        "gguf-patch m.gguf --set a=1",
        "convert tiny -o new.gguf --split-size 40K",
        "convert tiny --format mlx -o new",
    ];
    for (line, kills) in lines.iter().chain(&others).flat_map(|line| [(line, false), (line, true)]) {
        with_little_room(&user, 10_000, kills, line);
        assert!(contents() == before, "{line}");
    }
}

#[test]
#[cfg(unix)]
fn a_download_that_filled_the_disk_resumes() {
    let (user, hub) = user_and_wide_hub();
    with_little_room(&user, 100_000, false, "convert org/tiny");
    assert!(user.kept(".safetensors").is_empty());
    let held = bytes_held(&user);
    // Its threads may have had answers on the way, which the hub has yet to count.
    hub.wait_until_idle();
    hub.state().sent.clear();
    assert_converts_as_the_folder_does(&user, "");
    let total = |bytes: &dyn Fn(&str) -> usize| SHARDS.map(bytes).iter().sum::<usize>();
    assert_eq!(total(&|shard| hub.sent(shard)), total(&|shard| hub.size(shard)) - held);
}
