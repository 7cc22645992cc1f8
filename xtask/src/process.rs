//! Runs other programs, and says which one failed and why.

use std::process::{Command, Output, Stdio};

use crate::Result;

pub trait Run {
    /// Both streams, captured. Fails with the end of them unless the program succeeds.
    fn captured(&mut self) -> Result<Output>;

    /// Lets the program print as it goes.
    fn shown(&mut self) -> Result<()>;

    fn succeeds(&mut self) -> Result<()> {
        self.captured().map(drop)
    }

    fn text(&mut self) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.captured()?.stdout).into_owned())
    }

    fn json(&mut self) -> Result<serde_json::Value> {
        Ok(serde_json::from_slice(&self.captured()?.stdout)?)
    }

    fn number_logged_after(&mut self, marker: &str) -> Result<f64> {
        let log = both_streams(&self.captured()?);
        let (_, rest) = log.split_once(marker).ok_or_else(|| format!("the log lacks {marker:?}:\n{log}"))?;
        Ok(rest.split_whitespace().next().unwrap_or_default().parse()?)
    }
}

fn both_streams(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned()
}

impl Run for Command {
    fn captured(&mut self) -> Result<Output> {
        let output =
            self.stdin(Stdio::null()).output().map_err(|error| format!("{self:?} did not start: {error}"))?;
        if output.status.success() {
            return Ok(output);
        }
        let tail =
            |bytes: &[u8]| String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(3000)..]).into_owned();
        Err(format!("{self:?} failed, {}\n{}{}", output.status, tail(&output.stdout), tail(&output.stderr))
            .into())
    }

    fn shown(&mut self) -> Result<()> {
        let status =
            self.stdin(Stdio::null()).status().map_err(|error| format!("{self:?} did not start: {error}"))?;
        if status.success() { Ok(()) } else { Err(format!("{self:?} failed, {status}").into()) }
    }
}

/// The number at a JSON pointer such as `/0/avg_ts`.
pub fn number(value: &serde_json::Value, pointer: &str) -> Result<f64> {
    value
        .pointer(pointer)
        .and_then(serde_json::Value::as_f64)
        .ok_or_else(|| format!("no {pointer} in {value}").into())
}
