//! A running `hf2q serve`.

#[path = "../../../tests/serve/scripted.rs"]
pub mod scripted;

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use super::CheckContext;
use crate::Result;
use crate::peers::SMALL_MODEL;

pub struct ServerProcess {
    pub process: Child,
    pub url: String,
}

impl ServerProcess {
    /// Runs an `hf2q serve` command on the CPU and a free port.
    pub fn start(serve: &mut Command) -> Result<Self> {
        serve.args(["--port", "0", "--device", "cpu"]).env_remove("HF2Q_AUTH_TOKEN").env("RUST_LOG", "warn");
        let mut server = Self { process: serve.stdout(Stdio::piped()).spawn()?, url: String::new() };
        let mut line = String::new();
        BufReader::new(server.process.stdout.as_mut().ok_or("the server has no output")?)
            .read_line(&mut line)?;
        server.url =
            line.split_whitespace().last().ok_or("the server ended before it printed its URL")?.to_owned();
        Ok(server)
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        drop(self.process.kill().and_then(|()| self.process.wait()));
    }
}

/// Serves the small real model.
pub fn real(context: &CheckContext, flags: &[&str]) -> Result<ServerProcess> {
    ServerProcess::start(context.hf2q().arg("serve").arg(context.peers.checkpoint(SMALL_MODEL)).args(flags))
}
