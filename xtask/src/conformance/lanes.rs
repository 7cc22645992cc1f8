//! Runs checks side by side. Most spend long stretches on one core, in Python or in a shader compiler.
//! Each gets a process of its own, so that its lines are printed together.

use std::io::{Read, Seek};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::Instant;

use wait4::Wait4;

use super::outcome::CheckOutcome;
use crate::Result;

/// Runs each name's command in one of `lanes`. A command is given the path to write its outcome to.
pub fn run<'a>(
    names: &[&'a str],
    lanes: usize,
    command: impl Fn(&str, &Path) -> Command + Sync,
) -> Vec<(&'a str, CheckOutcome)> {
    let waiting = Mutex::new(names.iter().copied());
    let next = || waiting.lock().ok()?.next();
    let run_one = |name: &'a str| {
        let outcome = run_and_print(name, &command).unwrap_or_else(|error| {
            println!("{name}: {error}");
            CheckOutcome::Failed
        });
        (name, outcome)
    };
    std::thread::scope(|scope| {
        let lane = || std::iter::from_fn(next).map(run_one).collect::<Vec<_>>();
        let lanes: Vec<_> = (0..lanes).map(|_| scope.spawn(lane)).collect();
        lanes.into_iter().flat_map(|lane| lane.join().expect("a lane does not panic")).collect()
    })
}

fn run_and_print(name: &str, command: impl Fn(&str, &Path) -> Command) -> Result<CheckOutcome> {
    let mut log = tempfile::tempfile()?;
    let outcome_file = tempfile::NamedTempFile::new()?;
    let mut command = command(name, outcome_file.path());
    // The peers' threads would otherwise spin on a core that another check needs.
    command.env("OMP_WAIT_POLICY", "passive");
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?);
    let start = Instant::now();
    let ended = command.spawn()?.wait4()?;

    let outcome = match serde_json::from_reader(outcome_file.reopen()?) {
        Ok(outcome) if ended.status.success() => outcome,
        _ => CheckOutcome::Failed,
    };
    let mut printed = Vec::new();
    log.rewind()?;
    log.read_to_end(&mut printed)?;
    println!(
        "{name}\n{}  {}, in {} s ({} s of CPU)",
        String::from_utf8_lossy(&printed),
        outcome.label(),
        start.elapsed().as_secs(),
        (ended.rusage.utime + ended.rusage.stime).as_secs()
    );
    Ok(outcome)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_check_passes_only_if_it_says_so_and_then_succeeds() {
        let cases = [
            (r#"echo '"Passed"' >$0"#, CheckOutcome::Passed),
            (r#"echo '{"Skipped": "dark"}' >$0"#, CheckOutcome::Skipped("dark".into())),
            (r#"echo '"Passed"' >$0; false"#, CheckOutcome::Failed),
            ("true", CheckOutcome::Failed),
        ];
        let shell = |script: &str, outcome: &Path| {
            let mut shell = Command::new("sh");
            shell.args(["-c", script]).arg(outcome);
            shell
        };
        assert_eq!(run(&cases.each_ref().map(|(script, _)| *script), 1, shell), cases);
        let absent = "no-such-program";
        assert_eq!(run(&[absent], 2, |name, _| Command::new(name)), [(absent, CheckOutcome::Failed)]);
    }
}
