//! A server that starts with no model: under Ollama's own clients, and under 64 unruly ones.

use std::path::PathBuf;

use super::CheckContext;
use super::server::scripted;
use crate::Result;
use crate::peers::SMALL_MODEL;
use crate::process::Run;

pub const CHECKS: super::Checks = &[("library-clients", clients), ("library-soak", soak)];

/// Two of the small model take 657 MB, and requests a sixteenth of the ceiling.
const CEILING: &str = "710000000";
const PLAIN_TEMPLATE: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
                              {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// A repository with one GGUF file, whose model says these pieces.
fn repository(context: &CheckContext, name: &str, template: &str, pieces: &[&str]) -> Result<PathBuf> {
    let folder = context.scratch(name);
    std::fs::create_dir(&folder)?;
    scripted::write(&folder.join(format!("{name}-F32.gguf")), template, pieces, &["Done."])?;
    Ok(folder)
}

fn clients(context: &CheckContext) -> Result<()> {
    let call = scripted::call("weather", &[("zip", "01234")]);
    let caller =
        repository(context, "caller", scripted::TEMPLATE, &["I will look.", "\n</think>\n\n", &call])?;
    let program = context.peers.folder().join("ollama/bin/ollama");
    let embedder = context.peers.checkpoint("all-MiniLM-L6-v2");
    let mut script = context.peers.python("clients/ollama_clients.py");
    script.args([&context.binary, &program, &caller, &embedder]).shown()?;
    if !context.thorough {
        return Ok(());
    }
    context.peers.install(&["frameworks"])?;
    let talker = repository(context, "talker", PLAIN_TEMPLATE, &["Hel", "lo."])?;
    let mut script = context.peers.python_of("frameworks", "clients/frameworks.py");
    script.env("LITELLM_LOCAL_MODEL_COST_MAP", "True").env("NO_PROXY", "*");
    script.args([&context.binary, &talker, &caller, &embedder]).shown()
}

fn soak(context: &CheckContext) -> Result<()> {
    let checkpoint = context.peers.checkpoint(SMALL_MODEL);
    let model = context.converted(&checkpoint, "q8_0")?;
    let seconds = if context.thorough { "600" } else { "8" };
    let mut script = context.peers.python("clients/soak.py");
    script.args([&context.binary, &model, &checkpoint]).args([CEILING, seconds]).shown()
}
