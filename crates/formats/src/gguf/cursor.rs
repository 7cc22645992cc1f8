//! Reads a header's fields one after another, and writes them.
//!
//! Invariant: a count is believed only if that many items fit in the bytes that are left.

use std::path::Path;

use crate::Error;

/// What is wrong, and where.
pub(super) struct HeaderFault {
    pub offset: usize,
    pub reason: String,
    /// If the bytes ran out: how many the header has at least.
    pub wanted: Option<u64>,
}

impl HeaderFault {
    pub fn in_file(self, path: &Path) -> Error {
        Error::Damaged { path: path.to_owned(), offset: self.offset as u64, reason: self.reason }
    }
}

pub(super) struct HeaderCursor<'a> {
    pub bytes: &'a [u8],
    pub offset: usize,
}

impl<'a> HeaderCursor<'a> {
    pub fn fault(&self, reason: String) -> HeaderFault {
        HeaderFault { offset: self.offset, reason, wanted: None }
    }

    fn take<const N: usize>(&mut self) -> Result<[u8; N], HeaderFault> {
        let bytes = self.bytes[self.offset..].first_chunk();
        let wanted = Some((self.offset + N) as u64);
        let bytes =
            *bytes.ok_or_else(|| HeaderFault { wanted, ..self.fault("the header breaks off".into()) })?;
        self.offset += N;
        Ok(bytes)
    }

    /// Reads a count of items that take at least `least_bytes` each.
    pub fn count(&mut self, what: &str, least_bytes: usize) -> Result<usize, HeaderFault> {
        let offset = self.offset;
        let count = u64::read(self)?;
        let left = self.bytes.len() - self.offset;
        if count > (left / least_bytes) as u64 {
            return Err(HeaderFault {
                offset,
                reason: format!("it declares {count} {what}, with {left} bytes left"),
                wanted: Some(count.saturating_mul(least_bytes as u64).saturating_add(self.offset as u64)),
            });
        }
        Ok(count as usize)
    }

    fn counted_bytes(&mut self) -> Result<&'a [u8], HeaderFault> {
        let count = self.count("bytes of text", 1)?;
        self.offset += count;
        Ok(&self.bytes[self.offset - count..self.offset])
    }

    pub fn counted<T: HeaderField>(&mut self) -> Result<Vec<T>, HeaderFault> {
        let count = self.count("array items", T::LEAST_BYTES)?;
        (0..count).map(|_| T::read(self)).collect()
    }
}

/// A type with a fixed encoding in a GGUF header.
pub(super) trait HeaderField: Sized {
    /// No value takes fewer bytes, which bounds how many a file can hold.
    const LEAST_BYTES: usize = size_of::<Self>();
    fn read(cursor: &mut HeaderCursor) -> Result<Self, HeaderFault>;
    fn write(&self, out: &mut Vec<u8>);
}

macro_rules! number_fields {
    ($($ty:ty),*) => {$(
        impl HeaderField for $ty {
            fn read(cursor: &mut HeaderCursor) -> Result<Self, HeaderFault> {
                cursor.take().map(<$ty>::from_le_bytes)
            }

            fn write(&self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    )*};
}

number_fields!(u8, i8, u16, i16, u32, i32, u64, i64, f32, f64);

impl HeaderField for bool {
    fn read(cursor: &mut HeaderCursor) -> Result<Self, HeaderFault> {
        Ok(u8::read(cursor)? != 0)
    }

    fn write(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }
}

impl HeaderField for String {
    const LEAST_BYTES: usize = size_of::<u64>();

    /// Some converters cut a token inside a character. Such a file is still worth reading.
    fn read(cursor: &mut HeaderCursor) -> Result<Self, HeaderFault> {
        cursor.counted_bytes().map(|bytes| String::from_utf8_lossy(bytes).into_owned())
    }

    fn write(&self, out: &mut Vec<u8>) {
        (self.len() as u64).write(out);
        out.extend(self.as_bytes());
    }
}
