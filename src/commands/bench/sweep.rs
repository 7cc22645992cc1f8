//! `hf2q bench --block-sizes`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use hf2q_engine::{MAX_BLOCK, Speculate};
use hf2q_measure::sweep::{self, SweepOptions, SweepReport, SweepSample};
use serde_json::Value as Json;

use crate::failure::{CommandError, CommandResult};
use crate::model_args::{ModelArgs, count};
use crate::{input, output};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Compare speculation with plain decoding at these block sizes, such as 8,12,16 or auto; -n caps an answer
    #[arg(long, value_name = "SIZES", value_delimiter = ',', value_parser = block_size, conflicts_with = "block_size", help_heading = SWEEP)]
    block_sizes: Vec<BlockSize>,

    /// A prompt on each line, or a JSON list of them, or a JSON object of them by name [default: four kinds]
    #[arg(long, value_name = "FILE", requires = "block_sizes", help_heading = SWEEP)]
    prompts: Option<PathBuf>,

    /// Pairs of answers for each size and prompt
    #[arg(long, value_name = "N", default_value_t = 3, requires = "block_sizes", value_parser = count(1..=10_000), help_heading = SWEEP)]
    cycles: usize,

    /// The pause before each answer
    #[arg(long, value_name = "SECONDS", default_value = "0", requires = "block_sizes", value_parser = seconds, help_heading = SWEEP)]
    cool_down: Duration,

    /// Save the JSON here, after every pair
    #[arg(long, value_name = "FILE", requires = "block_sizes", help_heading = SWEEP)]
    out: Option<PathBuf>,
}

const SWEEP: &str = "Measuring speculation";

#[derive(Clone, Copy)]
struct BlockSize(Option<usize>);

fn block_size(text: &str) -> Result<BlockSize, String> {
    match text.trim().parse() {
        Ok(size @ 2..=MAX_BLOCK) => Ok(BlockSize(Some(size))),
        _ if text.trim().eq_ignore_ascii_case("auto") => Ok(BlockSize(None)),
        _ => Err(format!("a block size is from 2 to {MAX_BLOCK}, or auto")),
    }
}

fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.ok_or_else(|| "give a number of seconds, such as 30 or 0.5".to_owned())
}

/// Unnamed prompts are named by their number.
fn parse_prompts(text: &str) -> Result<Vec<(String, String)>, String> {
    let text_of = |value: &Json| value.as_str().map(str::to_owned).ok_or(format!("{value} is not a string"));
    let numbered = |texts: Vec<String>| (1..).map(|number: usize| number.to_string()).zip(texts).collect();
    let prompts: Vec<_> = match serde_json::from_str(text) {
        Ok(Json::Object(named)) => named
            .iter()
            .map(|(name, value)| Ok((name.clone(), text_of(value)?)))
            .collect::<Result<_, String>>()?,
        Ok(Json::Array(list)) => numbered(list.iter().map(text_of).collect::<Result<_, _>>()?),
        Err(error) if text.trim_start().starts_with(['{', '[']) => {
            return Err(format!("its JSON is broken: {error}"));
        }
        _ => numbered(text.lines().filter(|line| !line.trim().is_empty()).map(str::to_owned).collect()),
    };
    if prompts.is_empty() { Err("it has no prompt".to_owned()) } else { Ok(prompts) }
}

fn read_prompts(path: &Path) -> Result<Vec<(String, String)>, CommandError> {
    parse_prompts(&input::text_file(path)?).map_err(|fault| {
        let name = path.display();
        CommandError::usage(format!(
            "{name}: {fault}. Write a prompt on each line, or a JSON list or object of strings"
        ))
    })
}

fn size_name(block: Option<usize>) -> String {
    block.map_or("auto".to_owned(), |size| size.to_string())
}

impl Args {
    pub fn is_asked(&self) -> bool {
        !self.block_sizes.is_empty()
    }

    fn save(&self, report: &SweepReport) -> Result<(), CommandError> {
        let Some(path) = &self.out else { return Ok(()) };
        Ok(hf2q_formats::atomic::write(path, serde_json::to_string_pretty(report)?.as_bytes())?)
    }

    /// Exits with 1 if drafts changed a token.
    pub fn run(&self, model: &ModelArgs, tokens: usize, json: bool) -> CommandResult {
        let mode = model.speculation().mode;
        if mode == Speculate::Off || tokens < 2 {
            return Err(CommandError::usage(
                "--block-sizes needs a drafter and some tokens: leave out --speculate off, and give -n 2 or more",
            ));
        }
        let options = SweepOptions {
            mode,
            blocks: self.block_sizes.iter().map(|size| size.0).collect(),
            prompts: self.prompts.as_deref().map_or_else(|| Ok(sweep::prompts()), read_prompts)?,
            cycles: self.cycles,
            tokens,
            cool_down: self.cool_down,
        };
        let opened = model.open()?;
        let report = sweep::run(&opened.model, &opened.compute, &options, |report| {
            if let Some(SweepSample { cycle, block_size, prompt, baseline_tps, speculative_tps, .. }) =
                report.samples.last()
            {
                let size = size_name(*block_size);
                tracing::info!(
                    "cycle {}, block {size}, {prompt}: {speculative_tps:.1} tokens/s against {baseline_tps:.1}",
                    cycle + 1
                );
            }
            self.save(report)
        })?;
        if json { output::json(&report) } else { print_table(&report) }?;
        match report.samples.iter().find(|sample| !sample.same_tokens) {
            Some(sample) => Err(CommandError::new(format!(
                "drafts changed the answer to `{}`: run `hf2q doctor`, and report this",
                sample.prompt
            ))),
            None => Ok(ExitCode::SUCCESS),
        }
    }
}

fn print_table(report: &SweepReport) -> Result<(), CommandError> {
    let width = report.summary.iter().map(|row| row.prompt.chars().count()).fold(6, usize::max);
    output::line(format!(
        "block  {:<width$}  plain t/s  drafted t/s  speedup  median  tokens a step",
        "prompt"
    ))?;
    report.summary.iter().try_for_each(|row| {
        output::line(format!(
            "{:>5}  {:<width$}  {:>9.2}  {:>11.2}  {:>6.2}×  {:>5.2}×  {:>13.2}",
            size_name(row.block_size),
            row.prompt,
            row.baseline_mean,
            row.speculative_mean,
            row.speedup,
            row.median_speedup,
            row.mean_accepted_per_step,
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prompts_are_lines_a_list_or_an_object() {
        let pairs = |pairs: [(&str, &str); 2]| {
            Ok(pairs.map(|(name, text)| (name.to_owned(), text.to_owned())).into())
        };
        assert_eq!(parse_prompts("one\r\n\r\ntwo\r\n"), pairs([("1", "one"), ("2", "two")]));
        assert_eq!(parse_prompts(r#"["a\nb", "c"]"#), pairs([("1", "a\nb"), ("2", "c")]));
        assert_eq!(parse_prompts(r#"{"z": "a", "y": "b"}"#), pairs([("z", "a"), ("y", "b")]));
        assert!(["", "[]", "[1]", "[\"a\",]"].iter().all(|text| parse_prompts(text).is_err()));
    }
}
