//! The text that `--imatrix-corpus` names.

use std::path::{Path, PathBuf};

use hf2q_formats::gguf::Metadata;
use hf2q_formats::{Error as FileError, text};

use crate::metadata::provenance;
use crate::{Error, Result};

/// Hundreds of times the usual corpus.
const MAX_CORPUS_BYTES: u64 = 1 << 30;

pub struct Corpus {
    /// The file's name, without its folder.
    pub name: String,
    pub text: String,
    /// The tokens in a chunk.
    pub chunk: usize,
    /// Where its importance matrix is to be saved.
    pub output: Option<PathBuf>,
}

impl Corpus {
    pub fn read(path: &Path, chunk: usize, output: Option<PathBuf>) -> Result<Corpus> {
        let bytes = text::read_start(path, MAX_CORPUS_BYTES + 1).map_err(FileError::reading(path))?;
        let refusal = || Error::BadCorpus { path: path.to_owned(), limit: MAX_CORPUS_BYTES };
        if bytes.len() as u64 > MAX_CORPUS_BYTES {
            return Err(refusal());
        }
        let text = text::decode(&bytes).ok_or_else(refusal)?;
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        // `llama-imatrix` drops the last line's ending too.
        let text = text.strip_suffix('\n').unwrap_or(&text).to_owned();
        Ok(Corpus { name: provenance::file_name(&path.to_string_lossy()), text, chunk, output })
    }

    /// Refuses a text that has fewer chunks, before the weights are fetched or copied.
    pub fn check_length(&self, metadata: &Metadata, chunks: usize) -> Result<()> {
        let tokenizer = hf2q_text::Tokenizer::from_metadata(metadata)?;
        let chunk = self.chunk;
        // No token is this long, so only the start of a long text is needed.
        let start = &self.text[..self.text.floor_char_boundary(chunk.saturating_mul(1024 * chunks))];
        match tokenizer.encode_plain(start)?.len() + tokenizer.bos_to_add().iter().len() {
            tokens if tokens / chunks >= chunk => Ok(()),
            tokens if chunks == 1 => Err(Error::CorpusTooShort { tokens, chunk }),
            tokens => Err(Error::TooShortToTune { tokens, chunk }),
        }
    }

    pub fn chunks(&self, model: &hf2q_engine::Model) -> Result<Vec<Vec<u32>>> {
        hf2q_measure::eval::chunks_of(model, &self.text, self.chunk, usize::MAX).map_err(Error::Chunking)
    }
}
