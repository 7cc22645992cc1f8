//! The `openai` package against the server, on a real model.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use super::Context;
use crate::Result;
use crate::peers::SMALL_MODEL;
use crate::process::Run;

pub const CHECKS: super::Checks = &[("serving-openai", openai)];

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        drop(self.0.kill().and_then(|()| self.0.wait()));
    }
}

fn openai(context: &Context) -> Result<()> {
    let checkpoint = context.peers.checkpoint(SMALL_MODEL);
    let mut serve = context.hf2q();
    serve.arg("serve").arg(&checkpoint).args(["--port", "0", "--device", "cpu"]);
    let mut server =
        Server(serve.env_remove("HF2Q_AUTH_TOKEN").env("RUST_LOG", "warn").stdout(Stdio::piped()).spawn()?);
    let mut line = String::new();
    BufReader::new(server.0.stdout.as_mut().ok_or("the server has no output")?).read_line(&mut line)?;
    let url = line.split_whitespace().last().ok_or("the server ended before it printed its URL")?;
    context.peers.python("openai_client.py").arg(url).arg(checkpoint).shown()
}
