//! How a model pools its rows: from sentence-transformers' files, or from the GGUF key.

use serde_json::Value as Json;

use crate::Error;
use crate::keys::Keys;
use crate::outline::Pooling;

const KEY: &str = "pooling_type";
/// Each way with its number in GGUF, and its newer and older names in sentence-transformers.
const MODES: [(Pooling, usize, &str, &str); 3] = [
    (Pooling::Mean, 1, "mean", "pooling_mode_mean_tokens"),
    (Pooling::First, 2, "cls", "pooling_mode_cls_token"),
    (Pooling::Last, 3, "lasttoken", "pooling_mode_lasttoken"),
];
const RANK: usize = 4;

impl Pooling {
    /// `None` if the model's files say nothing of pooling.
    pub(crate) fn read(k: &mut Keys) -> Result<Option<Pooling>, Error> {
        let number = match k.gguf_only(KEY)? {
            Some(number) => number,
            None => number_in_modules(k)?,
        };
        match MODES.iter().find(|mode| mode.1 == number) {
            Some(&(pooling, ..)) => {
                k.record(KEY, number);
                Ok(Some(pooling))
            }
            None if number == 0 => Ok(None),
            None => Err(k.invalid("", KEY, number, "from 0 to 3 in a model with no classifier")),
        }
    }

    /// For a model with a classifier, which reads the first row whatever the files say.
    pub(crate) fn rank(k: &mut Keys) -> Pooling {
        k.record(KEY, RANK);
        Pooling::Rank
    }
}

/// 0 if there is no pooling module. Normalising needs no record, since every embedding is normalised.
fn number_in_modules(k: &Keys) -> Result<usize, Error> {
    let (modules, mut number) = (k.side_file("modules.json")?.unwrap_or_default(), 0);
    for module in modules.as_array().into_iter().flatten() {
        match module["type"].as_str().unwrap_or_default().rsplit('.').next().unwrap_or_default() {
            "Transformer" | "Normalize" => {}
            "Pooling" => {
                let name = format!("{}/config.json", module["path"].as_str().unwrap_or("1_Pooling"));
                let missing = || Error::MissingKey { file: "the checkpoint", key: name.clone() };
                number = number_in(&k.side_file(&name)?.ok_or_else(missing)?)?;
            }
            other => return Err(Error::unsupported(format!("sentence-transformers' module {other:?}"))),
        }
    }
    Ok(number)
}

fn number_in(settings: &Json) -> Result<usize, Error> {
    let named = &settings["pooling_mode"];
    let named = named.as_array().map_or(std::slice::from_ref(named), Vec::as_slice);
    let flags = settings.as_object().into_iter().flatten();
    let flagged = flags.filter(|(name, on)| name.starts_with("pooling_mode_") && **on == true);
    let modes: Vec<&str> = if named.iter().any(Json::is_string) {
        named.iter().filter_map(Json::as_str).collect()
    } else {
        flagged.map(|(name, _)| name.as_str()).collect()
    };
    let known = MODES.iter().find(|(_, _, newer, older)| modes == [*newer] || modes == [*older]);
    known.map(|mode| mode.1).ok_or_else(|| Error::unsupported(format!("pooling by {modes:?}")))
}
