//! A prompt to fill in, after other files of the same project, in the layout that llama.cpp's server gives it.

use super::Tokenizer;
use crate::Result;

const REPOSITORY_MARKERS: [&str; 4] = ["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<reponame>"];
const FILE_MARKERS: [&str; 2] = ["<|file_sep|>", "<file_sep>"];
/// Comes before each file, for a model that has no marker for one.
const SEPARATOR: &str = "\n\n--- snippet ---\n\n";

impl Tokenizer {
    /// As [`Tokenizer::encode_infill`], after `files`, which are each a name and a text. Only the last of them that
    /// fit in `room` tokens are kept, and it gives their number too.
    pub fn encode_infill_after(
        &self,
        files: &[[&str; 2]],
        prefix: &str,
        suffix: &str,
        room: usize,
    ) -> Result<(Vec<u32>, usize)> {
        let mut own = self.encode_infill(prefix, suffix)?;
        let mut ids: Vec<u32> = own.drain(..usize::from(self.bos_to_add().is_some())).collect();
        ids.extend(self.heading(&REPOSITORY_MARKERS, "myproject")?.unwrap_or_default());
        own.splice(..0, self.heading(&FILE_MARKERS, "filename")?.unwrap_or_default());

        let mut left = room.saturating_sub(ids.len() + own.len());
        let mut kept = Vec::new();
        for [name, text] in files.iter().rev() {
            let mut file = match self.heading(&FILE_MARKERS, name)? {
                Some(heading) => heading,
                None => self.encode_plain(SEPARATOR)?,
            };
            file.extend(self.encode_plain(text)?);
            if file.len() > left {
                break;
            }
            left -= file.len();
            kept.push(file);
        }
        ids.extend(kept.iter().rev().flatten().chain(&own));
        Ok((ids, kept.len()))
    }

    /// A marker and a name on one line, if the model has one of these markers.
    fn heading(&self, spellings: &[&str], name: &str) -> Result<Option<Vec<u32>>> {
        let Some(marker) = spellings.iter().find_map(|spelling| self.marker_id(spelling)) else {
            return Ok(None);
        };
        Ok(Some([vec![marker], self.encode_plain(&format!("{name}\n"))?].concat()))
    }
}
