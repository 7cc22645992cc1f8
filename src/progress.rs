//! Progress of downloads and conversions, on standard error: a bar on a terminal, and otherwise a line.

use std::sync::{Mutex, PoisonError};

use hf2q_convert::{Progress, Report, Stage};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

const TEMPLATE: &str = "{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";
/// Smaller files are done before a line about them could be read.
const WORTH_A_LINE: u64 = 8 << 20;

/// Runs `work`, and shows what it reports. No bar outlives it.
pub fn shown<T>(work: impl FnOnce(Report) -> T) -> T {
    let current = Mutex::new(None);
    work(&|progress| {
        let mut current = current.lock().unwrap_or_else(PoisonError::into_inner);
        if progress.done < progress.total {
            current.get_or_insert_with(|| start(progress)).set_position(progress.done);
        } else {
            *current = None;
        }
    })
}

fn start(Progress { stage, name, done, total }: Progress) -> ProgressBar {
    let verb = match stage {
        Stage::Download => "downloading",
        Stage::Convert => "converting to",
    };
    let style = ProgressStyle::with_template(TEMPLATE).expect("the template is valid");
    let bar = ProgressBar::new(total).with_style(style).with_message(format!("{verb} {name}"));
    if bar.is_hidden() && total >= WORTH_A_LINE {
        tracing::info!("{verb} {name} ({})", HumanBytes(total));
    }
    bar.with_position(done).with_finish(ProgressFinish::AndClear)
}
