//! `context_management`: what a client wants cleared from a long conversation.

use hf2q_engine::Conversation;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::body::parse_at;
use crate::error::ApiError;
use crate::trim::{ClearResults, ToolSet, Trigger, Trim};
use crate::unsupported::refused_type;

/// Anthropic's defaults.
const TRIGGER_TOKENS: usize = 100_000;
const KEPT_CALLS: usize = 3;
/// Each counts the prompt's tokens.
const MAX_EDITS: usize = 8;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(expecting = "an object with `edits`")]
pub(super) struct ContextManagement {
    /// Those whose `type` begins `clear_thinking_` or `clear_tool_uses_`.
    edits: Option<Vec<Value>>,
}

#[derive(Deserialize)]
struct ClearToolUses {
    trigger: Option<Amount>,
    keep: Option<Amount>,
    clear_at_least: Option<Amount>,
    exclude_tools: Option<Vec<String>>,
    clear_tool_inputs: Option<ClearedInputs>,
}

#[derive(Deserialize)]
struct Amount {
    #[serde(rename = "type")]
    unit: String,
    value: usize,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected true, false, or an array of tools' names")]
enum ClearedInputs {
    All(bool),
    Named(Vec<String>),
}

impl ContextManagement {
    /// Clears reasoning now, and returns the edits that need a count of tokens.
    pub fn apply(self, conversation: &mut Conversation) -> Result<Vec<Trim>, ApiError> {
        let edits = self.edits.unwrap_or_default();
        if edits.len() > MAX_EDITS {
            return Err(ApiError::invalid(
                "context_management.edits",
                format!("it has more than {MAX_EDITS}"),
            ));
        }
        let mut trims = Vec::new();
        for (index, edit) in edits.iter().enumerate() {
            let path = format!("context_management.edits[{index}]");
            match edit["type"].as_str().and_then(|kind| kind.rsplit_once('_')) {
                Some(("clear_thinking", _)) => {
                    let keep = &edit["keep"];
                    let keeps_all = keep == "all" || keep["type"] == "all";
                    let rounds = keep["value"].as_u64().map_or(1, |rounds| rounds as usize);
                    conversation.keep_reasoning((!keeps_all).then_some(rounds));
                }
                Some(("clear_tool_uses", _)) => trims.push(parse_at::<ClearToolUses>(edit, &path)?.into()),
                _ => return Err(refused_type(edit, &path, "an edit")),
            }
        }
        Ok(trims)
    }
}

impl From<ClearToolUses> for Trim {
    fn from(edit: ClearToolUses) -> Self {
        Self::ClearResults(ClearResults {
            trigger: match edit.trigger {
                Some(Amount { unit, value }) if unit == "tool_uses" => Trigger::Calls(value),
                other => Trigger::Tokens(other.map_or(TRIGGER_TOKENS, |tokens| tokens.value)),
            },
            kept_calls: edit.keep.map_or(KEPT_CALLS, |calls| calls.value),
            kept_tools: edit.exclude_tools.unwrap_or_default(),
            cleared_arguments: match edit.clear_tool_inputs {
                Some(ClearedInputs::All(true)) => ToolSet::All,
                Some(ClearedInputs::Named(names)) => ToolSet::Named(names),
                Some(ClearedInputs::All(false)) | None => ToolSet::Named(Vec::new()),
            },
            least_tokens: edit.clear_at_least.map_or(0, |tokens| tokens.value),
        })
    }
}
