//! `hf2q doctor --report`: one file that tells a maintainer whether this machine computes rightly, and how fast.
//! Invariant: it names no path, user or host.

use std::io::{self, Read};
use std::path::Path;
use std::process::ExitCode;

use hf2q_formats::atomic::{self, AtomicFile};
use hf2q_measure::doctor::{DeviceSpeed, examine_cpu, time_cpu, time_gpu};
use serde::Serialize;
use serde_json::{Map, Value as Json, json};
use sysinfo::System;

use super::finding::{Finding, Verdict};
use super::{gpu, machine};
use crate::failure::{CommandError, CommandResult};
use crate::output;

/// The first key, whose value is the format's version.
const MARK: &str = "hf2q_report";
const SEND: &str = "Send this report to hf2q's maintainers";

struct Report {
    entries: Map<String, Json>,
    is_faulty: bool,
}

impl Report {
    fn new() -> Self {
        let mut entries = Map::new();
        entries.insert(MARK.to_owned(), json!(1));
        entries.insert("version".to_owned(), json!(env!("CARGO_PKG_VERSION")));
        let system = System::long_os_version().unwrap_or_default();
        entries.insert("system".to_owned(), json!(format!("{system}, {}", std::env::consts::ARCH)));
        Self { entries, is_faulty: false }
    }

    /// Also prints the finding.
    fn add(&mut self, subject: &str, finding: Finding, details: impl Serialize) -> Result<(), CommandError> {
        output::line(finding.show(subject))?;
        self.is_faulty |= finding.verdict == Verdict::Fault;
        let mut entry = serde_json::to_value(finding)?;
        entry["details"] = serde_json::to_value(details)?;
        self.entries.insert(subject.replace(' ', "_"), entry);
        Ok(())
    }

    fn add_speed(
        &mut self,
        subject: &str,
        timed: Result<DeviceSpeed, hf2q_measure::Error>,
    ) -> Result<(), CommandError> {
        let timed = match timed {
            Ok(timed) => timed,
            Err(error) => return self.add(subject, Finding::fault(error, SEND), ()),
        };
        let speed = &timed.speed;
        let found = format!(
            "{} layers of width {} in q4_k_m: prefill {:.0} tokens/s, decode {:.1}, which reads {:.0}% of {:.1} GB/s",
            speed.layers,
            speed.width,
            speed.prefill_tps,
            speed.decode_tps,
            100.0 * timed.bandwidth_share,
            timed.bandwidth / 1e9,
        );
        self.add(subject, Finding::ok(found), timed)
    }
}

fn cpu_kernels() -> Finding {
    let (cases, failures) = examine_cpu();
    let count = format!("{} of {cases} checks of its kernels pass", cases - failures.len());
    if failures.is_empty() {
        Finding::ok(count)
    } else {
        Finding::fault(format!("{count}\n{}", failures.join("\n")), SEND)
    }
}

/// Whether a file is there that is neither empty nor an earlier report.
fn holds_something_else(path: &Path) -> io::Result<bool> {
    if !path.is_file() {
        return Ok(false);
    }
    let mut start = Vec::new();
    std::fs::File::open(path)?.take(64).read_to_end(&mut start)?;
    Ok(!start.is_empty() && !String::from_utf8_lossy(&start).contains(MARK))
}

pub(super) fn write(path: &Path, args: &gpu::Args) -> CommandResult {
    if holds_something_else(path).unwrap_or(true) {
        let path = path.display();
        return Err(CommandError::usage(format!("{path} exists and is not a report: name another file")));
    }
    // A folder that cannot be written is found before the minutes of work.
    drop(AtomicFile::create(path)?);

    let mut report = Report::new();
    report.add("processor", machine::processor(), ())?;
    report.add("memory", machine::memory(), ())?;
    report.add("cpu", cpu_kernels(), ())?;
    report.add_speed("cpu speed", time_cpu())?;
    let examined = gpu::examine(args);
    let examination = examined.as_ref().ok().cloned().flatten();
    report.add("gpu", gpu::judge(args, examined), &examination)?;
    if examination.is_some() {
        report.add_speed("gpu speed", time_gpu(args.device))?;
    }

    atomic::write(path, format!("{:#}\n", Json::Object(report.entries)).as_bytes())?;
    output::line(format!("wrote {}", path.display()))?;
    Ok(if report.is_faulty { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
