//! Goes through the files that a name could mean, the best first, until one fits the memory and its header suits.

use std::sync::Arc;

use hf2q_convert::{room_for_weights, runs_with_expert_cache};
use hf2q_formats::Error as FileError;
use hf2q_formats::gguf::{self, Metadata};
use hf2q_hub::Snapshot;

use super::Wanted;
use super::listing::{self, ListedGguf, Matches, NameRole};
use super::purpose::{FileUse, Unfit};
use crate::kind::GgufKind;
use crate::{Error, Result};

/// Which of a snapshot's files may be chosen.
#[derive(Clone, Copy, PartialEq)]
pub enum SearchReach {
    /// One in the cache, if it is known to be the one that the Hub's listing would give.
    Certain,
    Hub,
    /// Any in the cache that the name could mean.
    Cache,
}

/// The file and its entry, or why none of some candidates would do.
pub type SearchOutcome<'e> = std::result::Result<(&'e ListedGguf, Arc<gguf::File>), Miss>;

#[derive(Default)]
pub struct Miss {
    pub refusal: Option<Error>,
    pub other_kind: Option<Error>,
    /// The files that proved to be of another kind.
    pub passed_over: Vec<String>,
    /// The size of the smallest that was too large.
    pub needed: Option<u64>,
}

impl Wanted<'_> {
    pub(super) fn first_that_suits<'e>(
        &self,
        snapshot: &Snapshot,
        matches: &Matches<'e>,
        reach: SearchReach,
    ) -> Result<SearchOutcome<'e>> {
        let mut miss = Miss::default();
        let groups = self.groups(snapshot, matches, reach);
        let leaves_the_type_open = !matches.is_exact && (self.tag.is_none() || groups.len() > 1);
        let memory = if leaves_the_type_open { self.memory } else { None };
        for group in &groups {
            for entry in group {
                if let Some(memory) = memory {
                    let size = snapshot.size_of(&entry.parts)?;
                    if size > room_for_weights(memory) {
                        miss.needed = Some(miss.needed.map_or(size, |needed| needed.min(size)));
                        continue;
                    }
                }
                match self.judge(snapshot, entry, matches.is_exact)? {
                    Ok(file) => {
                        self.refuse_ambiguity(snapshot, entry, &file, group)?;
                        return Ok(Ok((entry, file)));
                    }
                    Err(Unfit::OtherKind(error)) => {
                        miss.other_kind.get_or_insert(error);
                        miss.passed_over.push(entry.name().to_owned());
                    }
                    Err(Unfit::Refused(error)) => drop(miss.refusal.get_or_insert(error)),
                }
            }
            // The model's other types would be refused for the same reason.
            if miss.refusal.is_some() && self.wants_a_model() {
                break;
            }
        }
        if let Some(memory) = memory.filter(|_| miss.needed.is_some() && miss.refusal.is_none())
            && let Some(found) = self.mixture_to_stream(snapshot, &groups, memory)?
        {
            return Ok(Ok(found));
        }
        if matches.is_exact {
            miss.refusal = miss.refusal.or(miss.other_kind.take());
        }
        Ok(Err(miss))
    }

    /// The best file of the fewest bits, if it is a mixture that runs with an expert cache. A token waits for each byte
    /// of the experts that it misses.
    fn mixture_to_stream<'e>(
        &self,
        snapshot: &Snapshot,
        groups: &[Vec<&'e ListedGguf>],
        memory: u64,
    ) -> Result<Option<(&'e ListedGguf, Arc<gguf::File>)>> {
        let narrowest = groups.iter().min_by_key(|group| group[0].bits().unwrap_or(u32::MAX));
        let Some(group) = narrowest.filter(|_| self.wants_a_model()) else { return Ok(None) };
        let Ok(file) = self.judge(snapshot, group[0], false)? else { return Ok(None) };
        let tensors = file.tensors().iter().map(|tensor| (tensor.name.as_str(), tensor.bytes() as u64));
        if !runs_with_expert_cache(tensors, memory) {
            return Ok(None);
        }
        self.refuse_ambiguity(snapshot, group[0], &file, group)?;
        Ok(Some((group[0], file)))
    }

    pub(super) fn wants_a_model(&self) -> bool {
        matches!(self.purpose, FileUse::Run { .. } | FileUse::Read)
    }

    /// The candidates within reach, by type and the best first.
    fn groups<'e>(
        &self,
        snapshot: &Snapshot,
        matches: &Matches<'e>,
        reach: SearchReach,
    ) -> Vec<Vec<&'e ListedGguf>> {
        let is_on_disk = |entry: &&ListedGguf| snapshot.has_on_disk(&entry.parts);
        let mut entries = matches.entries.clone();
        match reach {
            SearchReach::Hub => listing::drop_narrow_types(&mut entries),
            SearchReach::Certain if self.wants_a_model() || !entries.iter().any(is_on_disk) => {}
            SearchReach::Certain | SearchReach::Cache => entries.retain(is_on_disk),
        }
        let mut groups = match self.purpose {
            FileUse::Project(_) => listing::by_precision(entries),
            _ => listing::by_type(entries),
        };
        // A type that is in the cache is preferred. With none there, the first read fails and the Hub is asked.
        if reach == SearchReach::Certain && matches.entries.iter().any(is_on_disk) {
            groups.retain(|group| group.iter().any(is_on_disk));
        }
        groups
    }

    fn judge(
        &self,
        snapshot: &Snapshot,
        entry: &ListedGguf,
        is_exact: bool,
    ) -> Result<std::result::Result<Arc<gguf::File>, Unfit>> {
        let file = match peek(snapshot, entry)? {
            Ok(file) => file,
            Err(damage) => return Ok(Err(Unfit::Refused(damage.into()))),
        };
        let name = format!("{}/{}", self.name.repo, entry.name());
        if !is_exact && let Some(error) = self.unmeant(entry, &file, &name) {
            return Ok(Err(Unfit::OtherKind(error)));
        }
        Ok(self.purpose.check(&file, &name).map(|()| file))
    }

    /// Why a file that would serve is taken only by its own name, if that is so.
    fn unmeant(&self, entry: &ListedGguf, file: &gguf::File, name: &str) -> Option<Error> {
        let kind = GgufKind::of(file);
        match self.purpose {
            // A file with a drafter's name is a candidate only in a repository of drafters.
            FileUse::Read if entry.role != NameRole::Drafter => kind.refusal(name),
            FileUse::Draft(model, _) if kind == GgufKind::Model && entry.role != NameRole::Drafter => {
                let is_itself = match self.tag {
                    Some(_) => file.metadata() == model.metadata(),
                    None => is_same_model(file.metadata(), model.metadata()),
                };
                is_itself.then(|| Error::NoDrafterInRepo { name: self.name.to_string() })
            }
            _ => None,
        }
    }

    /// Of several files of one type the first is taken, as llama.cpp does, unless both their names and their
    /// headers say that they are different models.
    fn refuse_ambiguity(
        &self,
        snapshot: &Snapshot,
        chosen: &ListedGguf,
        file: &gguf::File,
        group: &[&ListedGguf],
    ) -> Result<()> {
        if !self.wants_a_model() {
            return Ok(());
        }
        let mut names = vec![chosen.name()];
        for rival in group.iter().filter(|entry| !entry.is_variant_of(chosen)) {
            if let Ok(other) = peek(snapshot, rival)?
                && GgufKind::of(&other) == GgufKind::Model
                && !is_same_model(other.metadata(), file.metadata())
            {
                names.push(rival.name());
            }
        }
        if names.len() > 1 {
            return Err(Error::NoSuchGguf {
                repo: self.name.repo.to_string(),
                wanted: self.described(),
                files: names.join(", "),
            });
        }
        Ok(())
    }
}

/// The inner error says that the file is no sound GGUF file, and the outer that it is out of reach.
fn peek(snapshot: &Snapshot, entry: &ListedGguf) -> Result<std::result::Result<Arc<gguf::File>, FileError>> {
    match snapshot.peek_gguf(&entry.parts) {
        Ok(file) => Ok(Ok(Arc::new(file))),
        Err(hf2q_hub::Error::Format(damage)) => Ok(Err(damage)),
        Err(error) => Err(error.into()),
    }
}

/// Whether two headers could be of one model, quantized in two ways.
fn is_same_model(a: &Metadata, b: &Metadata) -> bool {
    let is_shared = |key: &&str| a.get(key) == b.get(key);
    ["general.architecture", "general.name", "general.finetune"].iter().all(is_shared)
        && a.setting("embedding_length") == b.setting("embedding_length")
}
