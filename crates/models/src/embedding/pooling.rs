//! How a model pools its rows: from sentence-transformers' files, or from the GGUF key.

use hf2q_formats::json;
use serde_json::Value as Json;

use super::modules::Modules;
use crate::Error;
use crate::keys::Keys;
use crate::outline::Pooling;

pub const KEY: &str = "pooling_type";
/// Each way with its number in GGUF, and its newer and older names in sentence-transformers.
const MODES: [(Pooling, usize, &str, &str); 3] = [
    (Pooling::Mean, 1, "mean", "pooling_mode_mean_tokens"),
    (Pooling::First, 2, "cls", "pooling_mode_cls_token"),
    (Pooling::Last, 3, "lasttoken", "pooling_mode_lasttoken"),
];
pub const RANK: usize = 4;

impl Pooling {
    /// `None` if the model's files say nothing of pooling.
    pub(crate) fn read(k: &mut Keys) -> Result<Option<Pooling>, Error> {
        let pooling = match k.gguf_only::<usize>(KEY)? {
            None => in_checkpoint(k)?,
            Some(0) => None,
            Some(number) => {
                let invalid = || k.invalid("", KEY, number, "from 0 to 3 in a model with no classifier");
                Some(MODES.iter().find(|mode| mode.1 == number).ok_or_else(invalid)?.0)
            }
        };
        Ok(pooling.map(|pooling| pooling.record(k)))
    }

    /// For a model with a classifier, which reads the first row.
    pub(crate) fn rank(k: &mut Keys) -> Pooling {
        // llama.cpp's converter leaves the choice to whoever runs the file.
        k.pass_over("", KEY);
        Pooling::Rank.record(k)
    }

    pub(crate) fn record(self, k: &mut Keys) -> Pooling {
        k.record(KEY, MODES.iter().find(|mode| mode.0 == self).map_or(RANK, |mode| mode.1));
        self
    }
}

fn in_checkpoint(k: &Keys) -> Result<Option<Pooling>, Error> {
    let settings = Modules::read(k)?.pooling;
    if settings.is_null() {
        return Ok(None);
    }
    let modes = modes_in(&settings);
    // sentence-transformers takes the mean if nothing is named.
    if modes.is_empty() {
        return Ok(Some(Pooling::Mean));
    }
    let known = MODES.iter().find(|(_, _, newer, older)| modes == [*newer] || modes == [*older]);
    known.map(|mode| Some(mode.0)).ok_or_else(|| Error::unsupported(format!("pooling by {modes:?}")))
}

fn modes_in(settings: &Json) -> Vec<&str> {
    match &settings["pooling_mode"] {
        Json::String(mode) => vec![mode],
        Json::Array(modes) => modes.iter().filter_map(Json::as_str).collect(),
        _ => {
            let flags = settings.as_object().into_iter().flatten();
            let on =
                flags.filter(|(name, on)| name.starts_with("pooling_mode_") && json::flag(on) == Some(true));
            on.map(|(name, _)| name.as_str()).collect()
        }
    }
}
