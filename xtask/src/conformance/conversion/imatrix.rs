//! The importance matrix that we collect, against `llama-imatrix`'s of the same text.

use std::iter::zip;
use std::path::Path;

use hf2q_formats::imatrix::{Imatrix, ImatrixEntry};

use super::{CheckContext, WIDE_ENOUGH, shapes, tiny_checkpoints};
use crate::Result;
use crate::process::Run;

/// The most that a tensor's sums may differ: the length of the difference over that of the peer's.
const MAX_DIFFERENCE: f64 = 0.01;

/// Each expert's own sums, in a mixture with a shared expert, recurrent layers and a drafting block.
pub fn experts(context: &CheckContext) -> Result<()> {
    let folder = context.scratch("mixture");
    let tiny = tiny_checkpoints(context)?.join(WIDE_ENOUGH);
    std::fs::create_dir(&folder)?;
    std::fs::write(folder.join("config.json"), shapes::config("qwen35-moe")?.to_string())?;
    for name in ["tokenizer.model", "tokenizer_config.json"] {
        std::fs::copy(tiny.join(name), folder.join(name))?;
    }
    let [model, corpus, theirs] =
        ["mixture.gguf", "corpus.txt", "theirs.gguf"].map(|name| context.scratch(name));
    let flags = ["--random-weights", "--layers", "4", "--quant", "f32", "-o"];
    context.hf2q().arg("convert").arg(&folder).args(flags).arg(&model).succeeds()?;
    std::fs::write(
        &corpus,
        std::fs::read_to_string(context.peers.some_text())?.chars().take(3000).collect::<String>(),
    )?;
    // Rounded keys would change some tokens' experts, and chunks that share a batch lose their last rows.
    let mut peer = context.peers.llama("llama-imatrix");
    peer.args(["--no-ppl", "-t", "1", "-b", "512", "-fa", "off", "-ctk", "f32", "-ctv", "f32", "-m"])
        .arg(&model);
    peer.arg("-f").arg(&corpus).arg("-o").arg(&theirs).succeeds()?;
    compare(context, &model, &corpus, &theirs)
}

/// Also gives our matrix to `llama-quantize`, which must accept it.
pub fn compare(context: &CheckContext, model: &Path, corpus: &Path, theirs: &Path) -> Result<()> {
    let ours = context.scratch("ours.gguf");
    let converted = context.scratch("calibrated.gguf");
    let mut convert = context.hf2q();
    convert.arg("convert").arg(model).args(["--quant", "q8_0", "--threads", "1", "-o"]).arg(&converted);
    convert.arg("--imatrix-corpus").arg(corpus).arg("--imatrix-out").arg(&ours).succeeds()?;
    let mut quantize = context.peers.llama("llama-quantize");
    quantize.args(["--dry-run", "--imatrix"]).args([&ours, &converted]).arg("iq2_xs").succeeds()?;

    let ours = Imatrix::read(&ours)?;
    let theirs = Imatrix::read(theirs)?;
    if !ours.entries.keys().eq(theirs.entries.keys()) || ours.chunk_size != theirs.chunk_size {
        let odd =
            |a: &Imatrix, b: &Imatrix| a.entries.keys().find(|name| !b.entries.contains_key(*name)).cloned();
        let extra = odd(&ours, &theirs);
        let missing = odd(&theirs, &ours);
        return Err(
            format!("the entries or the chunks differ: we add {extra:?}, and lack {missing:?}").into()
        );
    }
    let differences = zip(&ours.entries, theirs.entries.values())
        .map(|((name, ours), theirs)| (difference(ours, theirs), name));
    let (worst, name) = differences.max_by(|a, b| a.0.total_cmp(&b.0)).ok_or("there are no entries")?;
    let entries = ours.entries.len();
    let chunks = ours.chunks;
    let finding = format!(
        "{entries} entries of {chunks} chunks are within {:.3}% of llama-imatrix's ({name})",
        100.0 * worst
    );
    if worst <= MAX_DIFFERENCE {
        println!("  {finding}");
        return Ok(());
    }
    Err(format!("only {finding}").into())
}

fn difference(ours: &ImatrixEntry, theirs: &ImatrixEntry) -> f64 {
    let outline =
        |entry: &ImatrixEntry| (entry.sums.len(), entry.counts.len(), entry.counts.iter().sum::<u64>());
    if outline(ours) != outline(theirs) {
        return f64::INFINITY;
    }
    let square = |x: f32| f64::from(x).powi(2);
    let error: f64 = zip(&ours.sums, &theirs.sums).map(|(ours, theirs)| square(ours - theirs)).sum();
    (error / theirs.sums.iter().copied().map(square).sum::<f64>()).sqrt()
}
