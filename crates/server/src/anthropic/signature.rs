//! A thinking block's signature. Clients want one and send it back, so it can carry reasoning that is not to be shown.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;

/// For a block that shows its reasoning. Nothing checks it.
pub(super) const PLAIN: &str = "unsigned";
const CARRIES: &str = "reasoning:";

pub(super) fn carrying(reasoning: &str) -> String {
    format!("{CARRIES}{}", STANDARD.encode(reasoning))
}

pub(super) fn carried(signature: &str) -> Option<String> {
    String::from_utf8(STANDARD.decode(signature.strip_prefix(CARRIES)?).ok()?).ok()
}
