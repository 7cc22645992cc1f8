//! The cells of a table of speeds, each with the least ratio that is wanted of it.

use std::process::{Command, Stdio};

use serde_json::Value;

use super::spread;
use crate::process::{Run, number};
use crate::{Result, workspace};

pub struct Cell {
    pub name: String,
    /// Our speed and the other, in each round.
    pub rounds: Vec<[f64; 2]>,
    pub bar: f64,
}

impl Cell {
    fn spread(&self, figure: impl Fn(&[f64; 2]) -> f64) -> [f64; 3] {
        spread(self.rounds.iter().map(figure)).expect("there is a round")
    }

    pub fn ratio(&self) -> f64 {
        self.spread(|[ours, theirs]| ours / theirs)[1]
    }

    pub fn print(&self, note: &str) {
        let [ours, theirs] = [0, 1].map(|side| self.spread(|round| round[side])[1]);
        let [low, ratio, high] = self.spread(|[ours, theirs]| ours / theirs);
        let Self { name, bar, .. } = self;
        let decimals = if ours.min(theirs) < 10.0 { 3 } else { 1 };
        println!(
            "{name:<58} {ours:>9.decimals$} {theirs:>9.decimals$} {ratio:>5.2}×  {low:.2} to {high:.2}  {bar:.2}  {note}"
        );
    }
}

/// The one that is furthest below its bar.
pub fn worst(cells: &[Cell]) -> Option<&Cell> {
    cells.iter().min_by(|a, b| (a.ratio() / a.bar).total_cmp(&(b.ratio() / b.bar)))
}

pub fn print_worst(cells: &[Cell]) -> Result<()> {
    let worst = worst(cells).ok_or("no row has such a name")?;
    println!("worst cell: {}, at {:.2}× for a bar of {}", worst.name, worst.ratio(), worst.bar);
    Ok(())
}

pub fn print_head() {
    println!("{:<58} {:>9} {:>9} {:>6}  {:<12}  bar", "tokens a second", "hf2q", "against", "ratio", "range");
}

/// A module that needs none of the peers' packages, which a machine with a GPU may lack.
pub fn script(module: &str) -> Command {
    let mut script = Command::new("python3");
    script.env("PYTHONPATH", workspace::root().join("conformance")).args(["-B", "-m", module]);
    script
}

/// Runs a script that prints a line of JSON for each cell, and prints the cells. Other lines pass through.
pub fn of_script(script: &mut Command) -> Result<Vec<Cell>> {
    let mut cells = Vec::new();
    for line in script.stderr(Stdio::inherit()).text()?.lines() {
        if !line.starts_with('{') {
            println!("{line}");
            continue;
        }
        let found: Value = serde_json::from_str(line)?;
        let cell = Cell {
            name: found["name"].as_str().ok_or("a cell has no name")?.to_owned(),
            rounds: serde_json::from_value(found["rounds"].clone())?,
            bar: number(&found, "/bar")?,
        };
        cell.print(found["note"].as_str().unwrap_or_default());
        cells.push(cell);
    }
    Ok(cells)
}
