//! Which file a Hub name picks, on the listings of real repositories that llama.cpp's tests hold.

use super::CheckContext;
use crate::process::Run;
use crate::{Result, workspace};

pub const CHECKS: super::Checks = &[("hub-names", names)];

fn names(context: &CheckContext) -> Result<()> {
    let listings = context.peers.llama_source().join("tests/test-model-resolution.cpp");
    let model = workspace::root().join("tests/stored/model-cache/v1/models--org--tiny/q8_0.gguf");
    context.peers.python("clients/hub_names.py").args([&context.binary, &listings, &model]).shown()
}
