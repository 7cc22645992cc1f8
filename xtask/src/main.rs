//! Conformance checks, comparisons with the peers, and release archives. Run it as `cargo xtask`.

mod compare;
mod conformance;
mod dist;
mod peers;
mod process;
mod workspace;

use std::process::ExitCode;

use clap::Parser;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Parser)]
#[command(name = "cargo xtask")]
enum Task {
    Conformance(conformance::Args),
    Compare(compare::speed::Args),
    CompareAll(compare::all::Args),
    CompareConvert(compare::convert::Args),
    CompareGpu(compare::gpu::Args),
    CompareImages(compare::images::Args),
    CompareMixture(compare::mixture::Args),
    ComparePool(compare::pool::Args),
    CompareQuality(compare::quality::Args),
    CompareServe(compare::serve::Args),
    Dist(dist::Args),
}

fn main() -> ExitCode {
    let done = match Task::parse() {
        Task::Conformance(args) => conformance::run(&args),
        Task::Compare(args) => compare::speed::run(&args),
        Task::CompareAll(args) => compare::all::run(&args),
        Task::CompareConvert(args) => compare::convert::run(&args),
        Task::CompareGpu(args) => compare::gpu::run(&args),
        Task::CompareImages(args) => compare::images::run(&args),
        Task::CompareMixture(args) => compare::mixture::run(&args),
        Task::ComparePool(args) => compare::pool::run(&args),
        Task::CompareQuality(args) => compare::quality::run(&args),
        Task::CompareServe(args) => compare::serve::run(&args),
        Task::Dist(args) => dist::run(&args),
    };
    match done {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
