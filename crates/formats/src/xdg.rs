//! The user's folders, by the XDG rules on every system, as the Hub's own tools have it.

use std::path::PathBuf;

pub fn cache_home() -> Option<PathBuf> {
    folder("XDG_CACHE_HOME", ".cache")
}

pub fn config_home() -> Option<PathBuf> {
    folder("XDG_CONFIG_HOME", ".config")
}

pub fn state_home() -> Option<PathBuf> {
    folder("XDG_STATE_HOME", ".local/state")
}

/// A variable with a relative path counts as unset.
fn folder(variable: &str, in_home: &str) -> Option<PathBuf> {
    match std::env::var_os(variable).map(PathBuf::from) {
        Some(named) if named.is_absolute() => Some(named),
        _ => Some(std::env::home_dir()?.join(in_home)),
    }
}
