//! `hf2q cache`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use hf2q_convert::store::{Condition, Item, Store};
use hf2q_convert::{Location, ModelName, Preset};
use hf2q_engine::Size;
use serde_json::{Value, json};

use crate::failure::{Failure, Outcome};
use crate::output;

const DAY: u64 = 24 * 60 * 60;

/// List and remove converted and downloaded models
#[derive(clap::Args)]
#[command(after_help = "Example:\n  hf2q cache list")]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show each converted model and each download, with its size
    #[command(after_help = "Example:\n  hf2q cache list --json")]
    List(Common),

    /// Remove a model's conversions, or one of them
    #[command(after_help = "Example:\n  hf2q cache remove HuggingFaceTB/SmolLM2-135M-Instruct:q8_0")]
    Remove {
        /// As `cache list` names them, with an optional preset
        #[arg(value_name = "MODEL", required = true)]
        models: Vec<String>,

        /// Remove its download too, from the Hub's cache, which other programs share
        #[arg(long)]
        downloads: bool,

        /// Say what would be removed
        #[arg(long)]
        dry_run: bool,

        #[command(flatten)]
        common: Common,
    },

    /// Remove conversions that are damaged or unfinished; and old ones, if asked
    #[command(after_help = "Example:\n  hf2q cache prune --older-than 30 --max-size 100GB")]
    Prune {
        /// Also those that have not run for this many days
        #[arg(long, value_name = "DAYS")]
        older_than: Option<u32>,

        /// Also the least recently used, until the conversions take no more than this
        #[arg(long, value_name = "SIZE")]
        max_size: Option<Size>,

        /// Also those whose folder is gone or not mounted, though each may be its model's last copy
        #[arg(long)]
        orphans: bool,

        /// Say what would be removed
        #[arg(long)]
        dry_run: bool,

        #[command(flatten)]
        common: Common,
    },
}

#[derive(clap::Args)]
struct Common {
    /// Where converted checkpoints are kept [default: ~/.cache/hf2q]
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,

    /// Print one JSON value
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Outcome {
    let (Action::List(common) | Action::Remove { common, .. } | Action::Prune { common, .. }) = &args.action;
    let store = Store::open(common.cache_dir.as_deref())?;
    let all = store.list();
    let (items, dry_run) = match &args.action {
        Action::List(_) => return show(&all, common.json, &format!("{} in all", total(&all))),
        Action::Remove { models, downloads, dry_run, .. } => (named(&all, models, *downloads)?, *dry_run),
        Action::Prune { older_than, max_size, orphans, dry_run, .. } => {
            (prunable(all, *older_than, *max_size, *orphans), *dry_run)
        }
    };
    if dry_run {
        return show(&items, common.json, &format!("would remove {}", total(&items)));
    }
    let freed: u64 = items.iter().map(|item| store.remove(item)).sum::<Result<_, _>>()?;
    show(&items, common.json, &format!("removed {}", Size(freed + store.tidy())))
}

fn total(items: &[Item]) -> Size {
    Size(items.iter().map(|item| item.bytes).sum())
}

fn age(item: &Item) -> Duration {
    item.used.elapsed().unwrap_or_default()
}

/// Whether a name, with or without a preset, is that of the item's model.
fn means(name: &str, item: &Item) -> bool {
    let tagged = name.rsplit_once(':').and_then(|(model, tag)| Some((model, tag.parse::<Preset>().ok()?)));
    let (model, preset) = tagged.map_or((name, None), |(model, preset)| (model, Some(preset)));
    let is_there = Path::new(model).canonicalize().is_ok_and(|place| place == Path::new(&item.model));
    let spelling = match ModelName::on_hub(model) {
        Ok(ModelName { location: Location::Hub(name), tag: None }) => name.to_string(),
        _ => model.to_owned(),
    };
    (is_there || item.model.eq_ignore_ascii_case(&spelling))
        && preset.zip(item.preset).is_none_or(|(a, b)| a == b)
}

/// Nothing is removed unless every name is found.
fn named(all: &[Item], names: &[String], downloads: bool) -> Result<Vec<Item>, Failure> {
    // In a repository of GGUF files, a tag means one file, and the others would go with it.
    for name in
        names.iter().filter(|name| downloads && ModelName::on_hub(name).is_ok_and(|own| own.tag.is_some()))
    {
        let meant: Vec<&Item> = all.iter().filter(|item| means(name, item)).collect();
        if let [Item { model, preset: None, .. }] = meant[..] {
            return Err(Failure::new(format!(
                "a download is removed with all its files: name it as {model}"
            )));
        }
    }
    let is_wanted = |name: &str, item: &Item| means(name, item) && (downloads || item.preset.is_some());
    match names.iter().find(|name| !all.iter().any(|item| is_wanted(name, item))) {
        Some(name) if all.iter().any(|item| means(name, item)) => Err(Failure::new(format!(
            "{name} has no such conversion, only a download: add --downloads to remove that"
        ))),
        Some(name) => {
            Err(Failure::new(format!("{name} is not in the cache: `hf2q cache list` shows what is")))
        }
        None => {
            Ok(all.iter().filter(|item| names.iter().any(|name| is_wanted(name, item))).cloned().collect())
        }
    }
}

fn prunable(mut items: Vec<Item>, days: Option<u32>, most: Option<Size>, orphans: bool) -> Vec<Item> {
    items.retain(|item| item.preset.is_some() && (orphans || item.condition != Condition::Orphaned));
    items.sort_by_key(|item| std::cmp::Reverse(item.used));
    let mut newer = 0;
    items.retain(|item| {
        let is_old = days.is_some_and(|days| age(item).as_secs() >= u64::from(days) * DAY);
        let goes = is_old || item.condition != Condition::Whole;
        newer += if goes { 0 } else { item.bytes };
        goes || most.is_some_and(|Size(most)| newer > most)
    });
    items
}

fn remark(item: &Item) -> &'static str {
    match item.condition {
        Condition::Damaged => "damaged",
        Condition::Orphaned => "its folder is gone",
        Condition::Partial => "incomplete",
        _ => "",
    }
}

fn show(items: &[Item], json: bool, last_line: &str) -> Outcome {
    if json {
        let entry = |item: &Item| {
            json!({
                "model": item.model, "preset": item.preset.map(Preset::name), "bytes": item.bytes,
                "used": item.used.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |time| time.as_secs()),
                "path": item.path.to_string_lossy(), "fault": Some(remark(item)).filter(|fault| !fault.is_empty()),
            })
        };
        output::json(&items.iter().map(entry).collect::<Value>())?;
        return Ok(ExitCode::SUCCESS);
    }
    let width = items.iter().map(|item| item.model.chars().count()).max().unwrap_or(0);
    for item in items {
        let (kind, size) = (item.preset.map_or("download", Preset::name), Size(item.bytes).to_string());
        let used = match age(item).as_secs() / DAY {
            0 => "today".to_owned(),
            1 => "1 day ago".to_owned(),
            days => format!("{days} days ago"),
        };
        let model = item.model.replace(char::is_control, "?");
        output::line(
            format!("{model:<width$}  {kind:<9} {size:>10}  {used:<13} {}", remark(item)).trim_end(),
        )?;
    }
    output::line(last_line)?;
    Ok(ExitCode::SUCCESS)
}
