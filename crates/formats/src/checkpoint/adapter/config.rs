//! `adapter_config.json`, as PEFT writes it.

use regex_automata::meta::Regex;
use serde::Deserialize;
use serde_json::{Map, Value as Json};

/// Settings under which an adapter is more than a sum with its base's weights.
const UNSUPPORTED: [&str; 9] = [
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
];
/// Ways of starting that also rewrite the base, which the adapter's folder does not record.
const REWRITING_STARTS: [&str; 6] = ["pissa", "olora", "corda", "loftq", "astra", "lora_ga"];
const MAX_EXPRESSIONS: usize = 1000;
const MAX_EXPRESSION_BYTES: usize = 1 << 18;

#[derive(Deserialize)]
pub struct PeftConfig {
    pub base_model_name_or_path: Option<String>,
    pub revision: Option<String>,
    #[serde(default = "default_alpha")]
    lora_alpha: f64,
    #[serde(default)]
    alpha_pattern: Option<Map<String, Json>>,
    #[serde(default)]
    pub modules_to_save: Option<Vec<String>>,
    #[serde(flatten)]
    rest: Map<String, Json>,
}

fn default_alpha() -> f64 {
    8.0
}

/// Which modules an entry of `alpha_pattern` is for.
enum ModulePattern {
    Ending(String),
    Expression(Regex),
}

/// How much of each module's update is added.
pub struct Scaling {
    alpha: f64,
    patterns: Vec<(ModulePattern, f64)>,
    is_rank_stabilized: bool,
}

impl PeftConfig {
    /// Whether a setting is there, and is neither false nor empty.
    pub fn is_set(&self, key: &str) -> bool {
        match self.rest.get(key) {
            None | Some(Json::Null | Json::Bool(false)) => false,
            Some(Json::Array(items)) => !items.is_empty(),
            Some(_) => true,
        }
    }

    /// The setting that keeps the adapter from being merged, if one does.
    pub fn unsupported(&self) -> Option<String> {
        let text = |key: &str| self.rest.get(key).and_then(Json::as_str).map(str::to_lowercase);
        let kind = text("peft_type").filter(|kind| kind != "lora").map(|kind| format!("peft_type: {kind}"));
        let rewrites = |start: &String| REWRITING_STARTS.iter().any(|known| start.starts_with(known));
        let start =
            text("init_lora_weights").filter(rewrites).map(|start| format!("init_lora_weights: {start}"));
        kind.or(start).or(UNSUPPORTED.into_iter().find(|key| self.is_set(key)).map(str::to_owned))
    }

    pub fn scaling(&self) -> Result<Scaling, String> {
        let mut patterns = Vec::new();
        let mut expressions = 0;
        for (key, alpha) in self.alpha_pattern.iter().flatten() {
            // Some tools list every module by name, which needs no expression.
            let pattern = if key.chars().all(|c| c.is_ascii_alphanumeric() || "._".contains(c)) {
                ModulePattern::Ending(key.clone())
            } else {
                expressions += 1;
                if expressions > MAX_EXPRESSIONS {
                    return Err(format!("`alpha_pattern` has more than {MAX_EXPRESSIONS} expressions"));
                }
                let limit = Regex::config().nfa_size_limit(Some(MAX_EXPRESSION_BYTES));
                let built = Regex::builder().configure(limit).build(&format!(r"^(?:.*\.)?(?:{key})$"));
                ModulePattern::Expression(
                    built.map_err(|error| format!("{key:?} in `alpha_pattern`: {error}"))?,
                )
            };
            patterns.push((
                pattern,
                alpha.as_f64().ok_or_else(|| format!("{key:?} in `alpha_pattern` has no number"))?,
            ));
        }
        Ok(Scaling { alpha: self.lora_alpha, patterns, is_rank_stabilized: self.is_set("use_rslora") })
    }
}

/// Whether `ending` is the module's name, or its last parts.
pub fn is_named(module: &str, ending: &str) -> bool {
    module.strip_suffix(ending).is_some_and(|start| start.is_empty() || start.ends_with('.'))
}

impl Scaling {
    /// The rank comes from the module's own matrices, so `rank_pattern` is never needed.
    pub fn of(&self, module: &str, rank: usize) -> f32 {
        let own = self.patterns.iter().find(|(pattern, _)| match pattern {
            ModulePattern::Ending(ending) => is_named(module, ending),
            ModulePattern::Expression(expression) => expression.is_match(module),
        });
        let divisor = if self.is_rank_stabilized { (rank as f64).sqrt() } else { rank as f64 };
        (own.map_or(self.alpha, |(_, alpha)| *alpha) / divisor) as f32
    }
}
