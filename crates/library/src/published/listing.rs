//! What the names of a repository's GGUF files say: which belong together, what each is, and which a name could mean.
//!
//! Names only narrow and order the choice. A file's header has the last word.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use fancy_regex::Regex;
use hf2q_convert::Preset;
use hf2q_formats::gguf::{part_name, split_name};
use hf2q_hub::has_ending;

/// A type as publishers write it: `Q4_K_M`, `IQ3_XXS`, `q4km`, `BF16`, `MXFP4`.
static TYPE: LazyLock<Regex> = LazyLock::new(|| {
    let types = "[it]?q[1-8](?:_?(?:xxs|xs|xl|nl|[01klmps])){0,3}|b?fp?16|fp?32|mxfp4|nvfp4";
    Regex::new(&format!("(?i)(?<![a-z0-9])(?:{types})(?![a-z0-9])")).expect("the pattern is valid")
});
/// A number may follow each, as in `eagle3`.
const DRAFTER_WORDS: [&str; 6] = ["dflash", "dspark", "eagle", "draft", "drafter", "speculative"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NameRole {
    Model,
    /// `NAME-MTP-Q8_0` is a model with its MTP head in some repositories, and the head alone in others.
    ModelOrDrafter,
    Drafter,
    Projector,
    Imatrix,
}

/// One file, or a split set.
#[derive(Debug)]
pub struct ListedGguf {
    /// The paths of its files in the repository, the first part first.
    pub parts: Vec<String>,
    pub role: NameRole,
    /// The path, less the part number and the ending.
    stem: String,
    /// In the spelling of [`plain_type`], or empty.
    ty: String,
    /// Those of its path, in lower case, but for the type's.
    words: BTreeSet<String>,
}

/// The entries that a name could mean.
pub struct Matches<'a> {
    pub entries: Vec<&'a ListedGguf>,
    /// Whether the name was a file's own.
    pub is_exact: bool,
}

pub struct GgufListing(Vec<ListedGguf>);

/// Orders types, the one that is preferred first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct TypeRank {
    class: usize,
    bits: Reverse<Option<u32>>,
    /// Among the presets.
    place: Option<usize>,
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

fn words(text: &str) -> Vec<String> {
    let words = text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    words.map(str::to_lowercase).collect()
}

/// One spelling for each type: `Q4_K`, `q4-k-m` and `Q4KM` are all `q4km`.
fn plain_type(text: &str) -> String {
    let plain = text.to_lowercase().replace(['_', '-'], "");
    match plain.as_str() {
        "q3k" | "q4k" | "q5k" => plain + "m",
        "fp16" | "fp32" => plain.replace('p', ""),
        _ => plain,
    }
}

/// The last type in a name. An earlier one tells what the file was made from.
fn type_in(name: &str) -> Option<String> {
    written_type(name).map(|ty| plain_type(&ty))
}

/// Whether `tag` is in `name` as a whole: `F16` is not in `BF16`, nor `Q4_K` in `Q4_K_S`.
fn has_token(name: &str, tag: &str) -> bool {
    let name = name.to_lowercase();
    let tag = tag.to_lowercase();
    name.match_indices(&tag).any(|(start, _)| {
        let after = &name[start + tag.len()..];
        !name[..start].ends_with(char::is_alphanumeric)
            && (after.is_empty() || after.starts_with(['-', '.', '/']))
    })
}

/// The last type in a name, as the name writes it, in lower case.
pub fn written_type(name: &str) -> Option<String> {
    TYPE.find_iter(name).flatten().last().map(|found| found.as_str().to_lowercase())
}

/// Whether a tag picks the file or the preset of this name.
pub fn fits_tag(name: &str, tag: &str) -> bool {
    let tag = if has_ending(tag, ".gguf") { &tag[..tag.len() - ".gguf".len()] } else { tag };
    has_token(name, tag) || type_in(name) == Some(plain_type(tag))
}

fn role_of(stem: &str) -> NameRole {
    let (folders, file) = stem.rsplit_once('/').unwrap_or(("", stem));
    let own = words(file);
    let has = |wanted: &str| own.iter().any(|word| word == wanted);
    let is_drafter_word = |word: &str| DRAFTER_WORDS.contains(&word.trim_end_matches(char::is_numeric));
    let is_drafter_folder = |folder: &str| folder == "mtp" || is_drafter_word(folder);
    if file.to_lowercase().contains("mmproj") {
        NameRole::Projector
    } else if has("imatrix") && type_in(file).is_none() {
        NameRole::Imatrix
    } else if own.first().is_some_and(|word| word == "mtp")
        || own.iter().any(|word| is_drafter_word(word))
        || folders.to_lowercase().split('/').any(is_drafter_folder)
    {
        NameRole::Drafter
    } else if has("mtp") || has("assistant") {
        NameRole::ModelOrDrafter
    } else {
        NameRole::Model
    }
}

impl ListedGguf {
    fn new(stem: &str, parts: Vec<String>) -> ListedGguf {
        ListedGguf {
            parts,
            role: role_of(stem),
            stem: stem.to_owned(),
            ty: type_in(stem).unwrap_or_default(),
            words: words(&TYPE.try_replacen(stem, 0, "").unwrap_or(stem.into())).into_iter().collect(),
        }
    }

    /// A name that picks it, after a colon or a slash.
    pub fn name(&self) -> &str {
        &self.parts[0]
    }

    /// Its path, less the part number and the ending.
    pub fn stem(&self) -> &str {
        &self.stem
    }

    /// Whether its path has this word, with or without a number after it.
    pub fn has_word(&self, wanted: &str) -> bool {
        self.words.iter().any(|word| word.trim_end_matches(char::is_numeric) == wanted)
    }

    /// Whether one's name only adds words to the other's, as `NAME-UD-Q8_0` does to `NAME-Q8_0`.
    pub fn is_variant_of(&self, other: &ListedGguf) -> bool {
        self.words.is_subset(&other.words) || self.words.is_superset(&other.words)
    }

    /// Its files' paths, and their stem.
    fn paths(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().chain([&self.stem]).map(String::as_str)
    }

    /// The bits of a weight, if its type is quantized.
    pub fn bits(&self) -> Option<u32> {
        let is_float = self.ty.starts_with(['b', 'f']);
        if is_float { None } else { self.ty.chars().find_map(|c| c.to_digit(10)) }
    }

    /// The automatic presets come first, then the other types of 4 bits or more, the floats, and the narrower types.
    fn rank(&self) -> TypeRank {
        let is_own = |preset: Preset| plain_type(preset.name()) == self.ty;
        if let Some(place) = Preset::automatic().position(is_own) {
            return TypeRank { class: 0, bits: Reverse(None), place: Some(place) };
        }
        let class = match (self.bits(), self.ty.as_str()) {
            (Some(4..), _) => 1,
            (None, "f16" | "bf16") => 2,
            (None, _) => 3,
            (Some(_), _) => 4,
        };
        // A publisher's own mix, such as `Q4_K_XL`, is wider than the presets of its bits.
        TypeRank { class, bits: Reverse(self.bits()), place: Preset::ALL.into_iter().position(is_own) }
    }
}

impl GgufListing {
    /// A split set that lacks a part is left out.
    pub fn new(names: &[String]) -> GgufListing {
        let mut entries = Vec::new();
        let mut sets = BTreeMap::<(&str, u64), BTreeSet<u64>>::new();
        for name in names.iter().filter(|name| has_ending(name, ".gguf")) {
            match split_name(name) {
                Some((stem, part, count @ 1..)) => drop(sets.entry((stem, count)).or_default().insert(part)),
                _ => entries.push(ListedGguf::new(&name[..name.len() - ".gguf".len()], vec![name.clone()])),
            }
        }
        for ((stem, count), listed) in sets {
            if listed.into_iter().eq(1..=count) {
                entries.push(ListedGguf::new(
                    stem,
                    (1..=count).map(|part| part_name(stem, part, count)).collect(),
                ));
            }
        }
        entries.sort_by_cached_key(|entry| {
            (entry.stem.matches('/').count(), entry.stem.clone(), entry.parts.len())
        });
        GgufListing(entries)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A user's own model may have any word in its name, such as `draft`.
    pub fn all_but_projectors(&self) -> Vec<&ListedGguf> {
        self.of_roles(&[&[NameRole::Model, NameRole::ModelOrDrafter, NameRole::Drafter]])
    }

    /// The entries whose names say that they may run, in the order in which types are chosen unasked.
    pub fn models(&self) -> Vec<&ListedGguf> {
        by_type(self.of_roles(&[&[NameRole::Model, NameRole::ModelOrDrafter]])).concat()
    }

    /// The entries of the first of these sets of roles that has any.
    pub fn of_roles(&self, tiers: &[&[NameRole]]) -> Vec<&ListedGguf> {
        of_roles(&self.0.iter().collect::<Vec<_>>(), tiers)
    }

    /// What a path in the repository and a tag could mean. A file's own name wins, whatever its role.
    /// Otherwise only the first of these sets of roles that the folder has counts.
    pub fn matching(&self, path: &str, tag: Option<&str>, tiers: &[&[NameRole]]) -> Matches<'_> {
        let all: Vec<&ListedGguf> = self.0.iter().collect();
        let folder = if path.is_empty() { String::new() } else { format!("{}/", path.to_lowercase()) };
        let mut inside = all.clone();
        inside.retain(|entry| entry.stem.to_lowercase().starts_with(&folder));
        let named = match tag {
            _ if inside.is_empty() => named(&all, path),
            // Several files may be called `Q8_0.gguf`, a drafter among them.
            Some(tag) if type_in(tag) != Some(plain_type(tag)) => named(&inside, tag),
            _ => Vec::new(),
        };
        if !named.is_empty() {
            return Matches { entries: named, is_exact: true };
        }
        let suitable = of_roles(&inside, tiers);
        let entries = match tag {
            Some(tag) => tagged(&suitable, tag),
            None => suitable,
        };
        Matches { entries, is_exact: false }
    }

    /// The projectors whose names are nearest to that of the model in the file `model`.
    pub fn projectors_of(&self, model: &str) -> Vec<&ListedGguf> {
        nearest(self.of_roles(&[&[NameRole::Projector]]), model, "mmproj")
    }

    /// The same for the drafters whose names have the word `kind`.
    pub fn drafters_of(&self, model: &str, kind: &str) -> Vec<&ListedGguf> {
        let mut drafters = self.of_roles(&[&[NameRole::Drafter]]);
        drafters.retain(|entry| entry.has_word(kind));
        nearest(drafters, model, kind)
    }
}

/// The word `kind` tells nothing about whose a file is.
fn nearest<'a>(mut entries: Vec<&'a ListedGguf>, model: &str, kind: &str) -> Vec<&'a ListedGguf> {
    let own: BTreeSet<String> = words(model).into_iter().collect();
    let is_telling = |word: &&String| ![kind, "model"].contains(&word.trim_end_matches(char::is_numeric));
    let distance = |entry: &&ListedGguf| {
        let (shared, foreign): (Vec<_>, Vec<_>) =
            entry.words.iter().filter(is_telling).partition(|word| own.contains(*word));
        (foreign.len(), Reverse(shared.len()))
    };
    let nearest = entries.iter().map(distance).min();
    entries.retain(|entry| Some(distance(entry)) == nearest);
    entries
}

fn first_that_any_passes<'a>(
    entries: &[&'a ListedGguf],
    tests: &[&dyn Fn(&ListedGguf) -> bool],
) -> Vec<&'a ListedGguf> {
    let mut passing =
        tests.iter().map(|test| entries.iter().copied().filter(|entry| test(entry)).collect::<Vec<_>>());
    passing.find(|found| !found.is_empty()).unwrap_or_default()
}

fn of_roles<'a>(entries: &[&'a ListedGguf], tiers: &[&[NameRole]]) -> Vec<&'a ListedGguf> {
    let has_any = |roles: &&&[NameRole]| entries.iter().any(|entry| roles.contains(&entry.role));
    let roles = tiers.iter().find(has_any).copied().unwrap_or_default();
    entries.iter().copied().filter(|entry| roles.contains(&entry.role)).collect()
}

/// The entries that have this path, or else this name in any folder. Any part of a split set names the set.
fn named<'a>(entries: &[&'a ListedGguf], name: &str) -> Vec<&'a ListedGguf> {
    first_that_any_passes(
        entries,
        &[
            &|entry| entry.paths().any(|path| path == name),
            &|entry| entry.paths().any(|path| path.eq_ignore_ascii_case(name)),
            &|entry| entry.paths().any(|path| file_name(path).eq_ignore_ascii_case(name)),
        ],
    )
}

fn tagged<'a>(entries: &[&'a ListedGguf], tag: &str) -> Vec<&'a ListedGguf> {
    let tag = if has_ending(tag, ".gguf") { &tag[..tag.len() - ".gguf".len()] } else { tag };
    let own_type = type_in(tag);
    first_that_any_passes(
        entries,
        &[
            &|entry| has_token(&entry.stem, tag) && own_type.as_ref().is_none_or(|ty| *ty == entry.ty),
            &|entry| entry.ty == plain_type(tag),
            &|entry| has_token(&entry.stem, tag),
        ],
    )
}

/// The entries of each type together, in the order in which types are chosen unasked.
pub fn by_type(mut entries: Vec<&ListedGguf>) -> Vec<Vec<&ListedGguf>> {
    entries.sort_by_cached_key(|entry| (entry.rank(), entry.ty.clone()));
    entries.chunk_by(|a, b| a.ty == b.ty).map(<[_]>::to_vec).collect()
}

/// Projectors in f16, and then those that are nearest to that.
pub fn by_precision(mut projectors: Vec<&ListedGguf>) -> Vec<Vec<&ListedGguf>> {
    projectors
        .sort_by_key(|entry| ["f16", "bf16", "f32", "q80"].iter().take_while(|ty| **ty != entry.ty).count());
    projectors.into_iter().map(|entry| vec![entry]).collect()
}

/// Types of less than 4 bits lose so much that they are downloaded unasked only if no wider one is quantized.
pub fn drop_narrow_types(entries: &mut Vec<&ListedGguf>) {
    if entries.iter().any(|entry| entry.bits() >= Some(4)) {
        entries.retain(|entry| entry.bits().is_none_or(|bits| bits >= 4));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MODELS: &[&[NameRole]] = &[&[NameRole::Model, NameRole::ModelOrDrafter], &[NameRole::Drafter]];

    fn listing(names: &str) -> GgufListing {
        GgufListing::new(&names.split(' ').map(|name| format!("{name}.gguf")).collect::<Vec<_>>())
    }

    fn shown(groups: Vec<Vec<&ListedGguf>>) -> String {
        let names = groups.into_iter().flatten().map(|entry| entry.name().trim_end_matches(".gguf"));
        names.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_name_gives_the_files_that_it_could_mean_and_the_best_first() {
        let split = "m-q8_0-00001-of-00002 m-q8_0-00002-of-00002";
        let cases = [
            ("a type is a whole word", "m-BF16 m-F16", "", "f16", "m-F16"),
            ("and not the start of one", "m-Q4_K m-Q4_K_M m-Q4_K_S", "", "Q4_K", "m-Q4_K"),
            ("other spellings", "m.Q4_K_M m-Q4_K_S", "", "q4_k", "m.Q4_K_M"),
            ("other spellings", "m-Q4KM m-fp16", "", "q4-k-m", "m-Q4KM"),
            ("what it was made from", "m-BF16-Q4_0 m-BF16", "", "BF16", "m-BF16"),
            ("a folder's type", "Q8_0/m Q4_0/m", "", "q8_0", "Q8_0/m"),
            ("companions", "mtp-m-Q8_0 m-DFlash2-Q8_0 MTP/m-Q8_0 m-mmproj-Q8_0 m-Q8_0", "", "Q8_0", "m-Q8_0"),
            ("only a drafter has the type", "eagle3-m-Q8_0 m-MXFP4", "", "Q8_0", ""),
            ("a drafter with the type's name", "mtp/Q8_0 m-Q8_0", "", "Q8_0", "m-Q8_0"),
            ("a matrix and a model made with it", "m.imatrix m-imatrix-Q4_0", "", "", "m-imatrix-Q4_0"),
            ("a file's own name", "m-Q8_0 mtp-m-Q8_0", "", "mtp-m-Q8_0.gguf", "mtp-m-Q8_0"),
            ("a name that ends another", "big-m-Q8_0 m-Q8_0", "", "m-q8_0", "m-Q8_0"),
            ("the path before the name", "a/m m", "", "m.gguf", "m"),
            ("a path", "a/m b/m", "b/m.gguf", "", "b/m"),
            ("a path that is not there", "a/m", "b/m.gguf", "", ""),
            ("a folder and a tag", "a/m-F16 b/m-F16 b/m-F32", "b", "F16", "b/m-F16"),
            ("a folder with a file's ending", "m.gguf/m-F32 m-F16", "m.gguf", "", "m.gguf/m-F32"),
            ("whole before split", &format!("{split} m-q8_0"), "", "Q8_0", "m-q8_0 m-q8_0-00001-of-00002"),
            ("a later part", split, "m-q8_0-00002-of-00002.gguf", "", "m-q8_0-00001-of-00002"),
            ("a set that lacks a part", "m-Q8_0-00001-of-00002 m-Q4_0", "", "", "m-Q4_0"),
            (
                "the order of types",
                "m-IQ1_S m-Q3_K_M m-F32 m-BF16 m-IQ4_XS m-UD-Q4_K_XL m-UD-Q8_K_XL m-Q4_0 m-Q6_K",
                "",
                "",
                "m-Q6_K m-Q4_0 m-UD-Q8_K_XL m-UD-Q4_K_XL m-IQ4_XS m-BF16 m-F32 m-Q3_K_M m-IQ1_S",
            ),
        ];
        for (why, names, path, tag, expected) in cases {
            let listing = listing(names);
            let found = listing.matching(path, Some(tag).filter(|tag| !tag.is_empty()), MODELS);
            assert_eq!(shown(by_type(found.entries)), expected, "{why}");
        }
    }

    #[test]
    fn a_model_gets_the_projector_with_the_nearest_name_in_f16() {
        for (names, model, expected) in [
            ("mmproj-Q8_0 mmproj-BF16 mmproj-F16", "m-Q8_0.gguf", "mmproj-F16 mmproj-BF16 mmproj-Q8_0"),
            ("mmproj-m-2B-F16 mmproj-m-9B-BF16", "m-9B-Q8_0.gguf", "mmproj-m-9B-BF16"),
            ("mmproj-F16 a/mmproj-F16 b/mmproj-F16", "b/m.gguf", "b/mmproj-F16"),
        ] {
            assert_eq!(shown(by_precision(listing(names).projectors_of(model))), expected);
        }
    }
}
