//! Progress of downloads and conversions, on standard error: a bar on a terminal, and otherwise a line.

use std::sync::{Mutex, PoisonError};

use hf2q_convert::{Activity, ProgressUpdate, Reporter};
use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

const TEMPLATE: &str = "{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";
/// Smaller files are done before a line about them could be read.
const WORTH_A_LINE: u64 = 8 << 20;
/// The status of a process that Ctrl-C has ended.
const INTERRUPTED: i32 = 130;

/// Makes Ctrl-C remove the files that are being written, before it ends the process.
pub fn tidy_on_interrupt() {
    // This fails only where Ctrl-C is ignored, as in a script's background job, and then it must stay so.
    let _ = ctrlc::try_set_handler(|| {
        hf2q_formats::atomic::remove_unfinished();
        std::process::exit(INTERRUPTED);
    });
}

/// Runs `work`, and shows what it reports, with a bar for each stage under way. No bar outlives it.
pub fn shown<T>(work: impl FnOnce(Reporter) -> T) -> T {
    let display = MultiProgress::new();
    let bars = Mutex::new(Vec::<(Activity, ProgressBar)>::new());
    work(&|progress| {
        let mut bars = bars.lock().unwrap_or_else(PoisonError::into_inner);
        if progress.done >= progress.total {
            bars.retain(|(activity, _)| *activity != progress.activity);
        } else if let Some((_, bar)) = bars.iter().find(|(activity, _)| *activity == progress.activity) {
            bar.set_position(progress.done);
        } else {
            bars.push((progress.activity, start(&display, progress)));
        }
    })
}

fn start(
    display: &MultiProgress,
    ProgressUpdate { activity, name, done, total }: ProgressUpdate,
) -> ProgressBar {
    let verb = match activity {
        Activity::Download => "downloading",
        Activity::Upload => "uploading",
        Activity::Convert => "converting to",
        Activity::Calibrate => "running",
        Activity::Write => "writing calibration text with",
        Activity::Measure => "measuring",
        Activity::Tune => "tuning",
        Activity::Score => "scoring",
    };
    let style = ProgressStyle::with_template(TEMPLATE).expect("the template is valid");
    let bar = display.add(ProgressBar::new(total).with_style(style).with_message(format!("{verb} {name}")));
    if bar.is_hidden() && total >= WORTH_A_LINE {
        tracing::info!("{verb} {name} ({})", HumanBytes(total));
    }
    bar.with_position(done).with_finish(ProgressFinish::AndClear)
}
