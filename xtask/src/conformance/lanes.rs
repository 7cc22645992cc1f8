//! Runs checks side by side. Most spend long stretches on one core, in Python or in a shader compiler.
//! Each gets a process of its own, so that its lines are printed together.

use std::io::{Read, Seek};
use std::process::{Command, Stdio};
use std::sync::Mutex;

use crate::Result;

/// Runs each name's command in one of `lanes`, and returns the names of those that failed.
pub fn run<'a>(names: &[&'a str], lanes: usize, command: impl Fn(&str) -> Command + Sync) -> Vec<&'a str> {
    let waiting = Mutex::new(names.iter().copied());
    let next = || waiting.lock().ok()?.next();
    let fails = |name: &&str| {
        let (passed, printed) =
            finished(command(name)).unwrap_or_else(|error| (false, format!("{name}: {error}\n")));
        print!("{printed}");
        !passed
    };
    std::thread::scope(|scope| {
        let lane = || std::iter::from_fn(next).filter(fails).collect::<Vec<_>>();
        let lanes: Vec<_> = (0..lanes).map(|_| scope.spawn(lane)).collect();
        lanes.into_iter().flat_map(|lane| lane.join().expect("a lane does not panic")).collect()
    })
}

fn finished(mut command: Command) -> Result<(bool, String)> {
    let mut log = tempfile::tempfile()?;
    // The peers' threads would otherwise spin on a core that another check needs.
    command.env("OMP_WAIT_POLICY", "passive").stdin(Stdio::null());
    let status = command.stdout(log.try_clone()?).stderr(log.try_clone()?).status()?;
    let mut printed = Vec::new();
    log.rewind()?;
    log.read_to_end(&mut printed)?;
    Ok((status.success(), String::from_utf8_lossy(&printed).into_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_check_that_fails_or_cannot_start_is_reported() {
        let mut failed = run(&["true", "false", "no-such-program", "true"], 2, |name| Command::new(name));
        failed.sort_unstable();
        assert_eq!(failed, ["false", "no-such-program"]);
    }
}
