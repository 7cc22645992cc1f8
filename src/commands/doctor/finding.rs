//! What one check found.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    /// Models run, but slower, or only some of them.
    Warning,
    Fault,
}

#[derive(Serialize)]
pub struct Finding {
    pub verdict: Verdict,
    found: String,
    remedy: Option<String>,
}

impl Finding {
    pub fn ok(found: impl ToString) -> Self {
        Self { verdict: Verdict::Ok, found: found.to_string(), remedy: None }
    }

    pub fn warning(found: impl ToString, remedy: &str) -> Self {
        Self { verdict: Verdict::Warning, found: found.to_string(), remedy: Some(remedy.to_owned()) }
    }

    pub fn fault(found: impl ToString, remedy: &str) -> Self {
        Self { verdict: Verdict::Fault, ..Self::warning(found, remedy) }
    }

    pub fn show(&self, subject: &str) -> String {
        let verdict = format!("{:?}", self.verdict).to_lowercase();
        let lines: Vec<_> = self.found.lines().chain(self.remedy.as_deref()).collect();
        format!("{subject:<10} {verdict:<8} {}", lines.join(&format!("\n{:20}", "")))
    }
}
