//! Runs a program, and notes the time and memory that it takes.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Instant;

use wait4::Wait4;

use crate::Result;

pub struct Usage {
    pub printed: String,
    /// From its start to the first byte that it printed.
    pub first_output_seconds: f64,
    /// Its peak resident memory.
    pub megabytes: f64,
}

pub fn measure(command: &mut Command) -> Result<Usage> {
    let mut log = tempfile::NamedTempFile::new()?;
    let start = Instant::now();
    let spawned = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log.reopen()?).spawn();
    let mut child = spawned.map_err(|error| format!("{command:?} did not start: {error}"))?;
    let mut output = BufReader::new(child.stdout.take().ok_or("standard output was not piped")?);
    output.fill_buf()?;
    let first_output_seconds = start.elapsed().as_secs_f64();
    let mut printed = Vec::new();
    output.read_to_end(&mut printed)?;
    let ended = child.wait4()?;
    if !ended.status.success() {
        return Err(
            format!("{command:?} failed, {}\n{}", ended.status, std::io::read_to_string(&mut log)?).into()
        );
    }
    let printed = String::from_utf8_lossy(&printed).into_owned();
    Ok(Usage { printed, first_output_seconds, megabytes: ended.rusage.maxrss as f64 / 1e6 })
}

/// Samples the memory that is in use on the first NVIDIA GPU.
pub struct DeviceMemory {
    sampler: Child,
    samples: BufReader<ChildStdout>,
    at_start: f64,
}

impl DeviceMemory {
    /// `None` without `nvidia-smi`.
    pub fn watch() -> Option<Self> {
        let query = ["--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=50"];
        let mut sampler = Command::new("nvidia-smi").args(query).stdout(Stdio::piped()).spawn().ok()?;
        let samples = BufReader::new(sampler.stdout.take()?);
        let mut watch = Self { sampler, samples, at_start: 0.0 };
        let mut first = String::new();
        watch.samples.read_line(&mut first).ok()?;
        watch.at_start = first.trim().parse().ok()?;
        Some(watch)
    }

    /// The most that was added since the start.
    pub fn peak_megabytes(mut self) -> Option<f64> {
        self.sampler.kill().ok()?;
        let samples = (&mut self.samples).lines().map_while(|line| line.ok()?.trim().parse().ok());
        Some((samples.reduce(f64::max)? - self.at_start) * 1.048_576)
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = self.sampler.kill().and_then(|()| self.sampler.wait());
    }
}
