//! How far a download or a conversion has come.

use hf2q_hub::DownloadProgress;

/// How far the making of one file has come, in bytes. The last report has `done == total`.
#[derive(Clone, Copy, Debug)]
pub struct ProgressUpdate<'a> {
    pub activity: Activity,
    pub name: &'a str,
    pub done: u64,
    pub total: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    Download,
    Upload,
    Convert,
    /// Collecting an importance matrix, counted in bytes of its text.
    Calibrate,
    /// The model writes its own calibration text.
    Write,
    /// This and the next two go through the model's layers, counted in bytes of its weights.
    Measure,
    Tune,
    Score,
}

pub type Reporter<'a> = &'a (dyn Fn(ProgressUpdate) + Sync);

/// Passes the Hub's progress on to `report`.
pub fn report_downloads(report: Reporter<'_>) -> impl Fn(DownloadProgress) + Sync {
    move |DownloadProgress { name, done, total }| {
        report(ProgressUpdate { activity: Activity::Download, name, done, total })
    }
}
