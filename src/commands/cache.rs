//! `hf2q cache`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use hf2q_convert::Preset;
use hf2q_engine::Size;
use hf2q_library::Removal;
use hf2q_library::cache::{Condition, ModelStore, PruneRules, StoredModel};
use serde_json::{Value, json};

use crate::config::models;
use crate::failure::CommandResult;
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
    List(ListArgs),
    Remove(RemoveArgs),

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

/// Show each converted model and each download, with its size
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  hf2q list\n  hf2q cache list --json")]
pub struct ListArgs {
    #[command(flatten)]
    common: Common,
}

/// Remove a model's conversions, or one of them, and what `pull` downloaded for it
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hf2q rm SmolLM2-135M-Instruct
  hf2q cache remove HuggingFaceTB/SmolLM2-135M-Instruct:q8_0")]
pub struct RemoveArgs {
    /// As `list` names them or by a short name, with an optional preset
    #[arg(value_name = "MODEL", required = true)]
    models: Vec<String>,

    /// Remove its download from the Hub's cache, which other programs share, even if no `pull` made it
    #[arg(long)]
    downloads: bool,

    /// Say what would be removed
    #[arg(long)]
    dry_run: bool,

    #[command(flatten)]
    common: Common,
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

pub fn run(args: &Args) -> CommandResult {
    match &args.action {
        Action::List(args) => list(args),
        Action::Remove(args) => remove(args),
        Action::Prune { older_than, max_size, orphans, dry_run, common } => {
            let rules = PruneRules {
                older_than: older_than.map(|days| Duration::from_secs(u64::from(days) * DAY)),
                max_bytes: max_size.map(|size| size.0),
                orphans: *orphans,
            };
            let store = ModelStore::open(common.cache_dir.as_deref())?;
            remove_all(&store, &rules.select(store.list()), *dry_run, common.json)
        }
    }
}

pub fn list(ListArgs { common }: &ListArgs) -> CommandResult {
    let all = ModelStore::open(common.cache_dir.as_deref())?.list();
    show(&all, common.json, &format!("{} in all", total(&all)))
}

pub fn remove(RemoveArgs { models: names, downloads, dry_run, common }: &RemoveArgs) -> CommandResult {
    let store = ModelStore::open(common.cache_dir.as_deref())?;
    let names: Vec<_> = names.iter().map(|name| models::model_of(name).to_owned()).collect();
    let removal = Removal::of_names(common.cache_dir.as_deref(), &names, *downloads)?;
    remove_all(&store, &removal.items, *dry_run, common.json)
}

fn remove_all(store: &ModelStore, items: &[StoredModel], dry_run: bool, json: bool) -> CommandResult {
    if dry_run {
        return show(items, json, &format!("would remove {}", total(items)));
    }
    let freed: u64 = items.iter().map(|item| store.remove(item)).sum::<Result<_, _>>()?;
    show(items, json, &format!("removed {}", Size(freed + store.tidy())))
}

fn total(items: &[StoredModel]) -> Size {
    Size(items.iter().map(|item| item.bytes).sum())
}

fn remark(item: &StoredModel) -> &'static str {
    match item.condition {
        Condition::Damaged => "damaged",
        Condition::Orphaned => "its folder is gone",
        Condition::Partial => "incomplete",
        _ => "",
    }
}

fn show(items: &[StoredModel], json: bool, last_line: &str) -> CommandResult {
    if json {
        let entry = |item: &StoredModel| {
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
        let kind = item.preset.map_or("download", Preset::name);
        let size = Size(item.bytes).to_string();
        let used = match item.age().as_secs() / DAY {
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
