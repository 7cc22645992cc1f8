//! The `openai` package against the server, on a real model.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use super::Context;
use crate::Result;
use crate::peers::SMALL_MODEL;
use crate::process::Run;

pub const CHECKS: super::Checks = &[("serving-openai", openai)];

pub struct Server {
    process: Child,
    pub url: String,
}

impl Server {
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

impl Drop for Server {
    fn drop(&mut self) {
        drop(self.process.kill().and_then(|()| self.process.wait()));
    }
}

fn openai(context: &Context) -> Result<()> {
    let checkpoint = context.peers.checkpoint(SMALL_MODEL);
    let server = Server::start(context.hf2q().arg("serve").arg(&checkpoint))?;
    context.peers.python("openai_client.py").arg(&server.url).arg(checkpoint).shown()
}
