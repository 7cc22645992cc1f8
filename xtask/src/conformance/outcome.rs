//! How a check ended. Only one that ran whole has passed.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CheckOutcome {
    Passed,
    /// What ran holds, and these parts did not run.
    PartlySkipped(Vec<String>),
    Skipped(String),
    Failed,
}

impl CheckOutcome {
    pub fn label(&self) -> &'static str {
        match self {
            Self::Passed => "passed",
            Self::PartlySkipped(_) => "partly skipped",
            Self::Skipped(_) => "skipped",
            Self::Failed => "failed",
        }
    }
}

/// Names each check that has not passed, and then counts them all.
pub fn summary(outcomes: &[(&str, CheckOutcome)]) -> String {
    let mut text = String::new();
    let mut counts = Vec::new();
    for label in ["passed", "partly skipped", "skipped", "failed"] {
        let labelled: Vec<_> = outcomes.iter().filter(|(_, outcome)| outcome.label() == label).collect();
        counts.push(format!("{} {label}", labelled.len()));
        for (name, outcome) in labelled {
            text += &match outcome {
                CheckOutcome::Passed => continue,
                CheckOutcome::PartlySkipped(parts) => {
                    format!("{label}: {name}, without {}\n", parts.join("; "))
                }
                CheckOutcome::Skipped(reason) => format!("{label}: {name}, since {reason}\n"),
                CheckOutcome::Failed => format!("{label}: {name}\n"),
            };
        }
    }
    text + &format!("conformance: {}\n", counts.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_check_that_did_not_run_whole_is_named_and_is_not_counted_as_passed() {
        let outcomes = [
            ("a", CheckOutcome::Skipped("it is dark".into())),
            ("b", CheckOutcome::Passed),
            ("c", CheckOutcome::Failed),
            ("d", CheckOutcome::PartlySkipped(vec!["goats".into(), "pears".into()])),
        ];
        let wanted = [
            "partly skipped: d, without goats; pears",
            "skipped: a, since it is dark",
            "failed: c",
            "conformance: 1 passed, 1 partly skipped, 1 skipped, 1 failed",
        ];
        assert_eq!(summary(&outcomes).lines().collect::<Vec<_>>(), wanted);
    }
}
