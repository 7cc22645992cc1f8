//! The older format: counted entries, and then perhaps the number of chunks and the text's name.

use super::{Imatrix, ImatrixEntry, floats};

struct LegacyCursor<'a>(&'a [u8]);

impl<'a> LegacyCursor<'a> {
    fn number(&mut self) -> Option<u32> {
        let (bytes, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        i32::from_le_bytes(*bytes).try_into().ok()
    }

    /// A count, and as many items of `size` bytes.
    fn counted(&mut self, size: usize) -> Option<&'a [u8]> {
        let count = self.number()? as usize;
        self.0.split_off(..count.checked_mul(size)?)
    }

    fn text(&mut self) -> Option<String> {
        self.counted(1).map(|bytes| String::from_utf8_lossy(bytes).into_owned())
    }

    fn entry(&mut self) -> Option<(String, ImatrixEntry)> {
        let name = self.text()?;
        let calls = self.number()?;
        // The oldest files count no calls, and hold the means themselves.
        let counts = vec![calls.max(1).into()];
        Some((name, ImatrixEntry { sums: floats(self.counted(size_of::<f32>())?), counts }))
    }
}

pub(super) fn parse(bytes: &[u8]) -> Result<Imatrix, String> {
    let mut cursor = LegacyCursor(bytes);
    let entries = cursor.number().and_then(|count| (0..count).map(|_| cursor.entry()).collect());
    let entries = entries.ok_or("it is in neither of llama.cpp's formats, or it is cut short")?;
    let chunks = cursor.number().unwrap_or(0);
    let datasets = cursor.text().filter(|name| !name.is_empty()).into_iter().collect();
    Ok(Imatrix { entries, datasets, chunks, chunk_size: 0 })
}
