//! Looks at text whose end has not arrived.
//! Invariant: an answer is given only if no further text could change it. Until then it is `Err(More)`.

/// More text is needed.
#[derive(Clone, Copy, Debug)]
pub struct More;

pub type Scanned<T> = Result<T, More>;

/// Names, and other words that are read whole.
const LONGEST_WORD: usize = 1024;

#[derive(Clone, Copy)]
pub struct Scan<'a> {
    pub rest: &'a str,
    /// Whether `rest` is all that there will be.
    pub is_last: bool,
}

impl<'a> Scan<'a> {
    pub fn take(&mut self, bytes: usize) -> &'a str {
        let taken;
        (taken, self.rest) = self.rest.split_at(bytes);
        taken
    }

    /// `answer` if the text has ended.
    pub fn at_end<T>(self, answer: T) -> Scanned<T> {
        if self.is_last { Ok(answer) } else { Err(More) }
    }

    pub fn peek(self) -> Scanned<Option<char>> {
        self.rest.chars().next().map_or(self.at_end(None), |c| Ok(Some(c)))
    }

    pub fn skip_space(&mut self) -> &mut Self {
        self.rest = self.rest.trim_start();
        self
    }

    pub fn sees(self, marker: &str) -> Scanned<bool> {
        match self.rest.starts_with(marker) {
            false if marker.starts_with(self.rest) => self.at_end(false),
            seen => Ok(seen && !marker.is_empty()),
        }
    }

    pub fn eat(&mut self, marker: &str) -> Scanned<bool> {
        let seen = self.sees(marker)?;
        self.take(if seen { marker.len() } else { 0 });
        Ok(seen)
    }

    /// Eats these markers, with any space before each. After `false`, the place is of no use.
    pub fn eat_each(&mut self, markers: &[&str]) -> Scanned<bool> {
        for marker in markers {
            if !self.skip_space().eat(marker)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Eats a short text on one line and the `end` after it, and gives the text.
    pub fn word_until(&mut self, end: char) -> Scanned<Option<&'a str>> {
        let near = &self.rest[..self.rest.floor_char_boundary(LONGEST_WORD)];
        match near.find([end, '\n']) {
            Some(at) if near[at..].starts_with(end) => Ok(Some(&self.take(at + end.len_utf8())[..at])),
            None if self.rest.len() < LONGEST_WORD => self.at_end(None),
            _ => Ok(None),
        }
    }

    /// The length of the text before any of `markers` begins, or may yet begin.
    pub fn clear_of<'m>(self, markers: impl IntoIterator<Item = &'m str>) -> usize {
        let begins = |marker: &str| {
            let tail = self.rest.len().saturating_sub(marker.len())..self.rest.len();
            let is_begun =
                |&at: &usize| !self.is_last && marker.as_bytes().starts_with(&self.rest.as_bytes()[at..]);
            self.rest.find(marker).or_else(|| tail.into_iter().find(is_begun))
        };
        markers.into_iter().filter_map(begins).min().unwrap_or(self.rest.len())
    }
}
