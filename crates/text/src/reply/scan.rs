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

    pub fn sees_any<'m>(self, markers: impl IntoIterator<Item = &'m str>) -> Scanned<bool> {
        let mut answer = Ok(false);
        for marker in markers {
            match self.sees(marker) {
                Ok(true) => return Ok(true),
                Ok(false) => {}
                Err(More) => answer = Err(More),
            }
        }
        answer
    }

    /// Eats a short text on one line, which one of `ends` must follow.
    pub fn word_before(&mut self, ends: &[char]) -> Scanned<Option<&'a str>> {
        let near = self.near();
        match near.find(|c| c == '\n' || ends.contains(&c)) {
            Some(at) if near[at..].starts_with(ends) => Ok(Some(self.take(at))),
            None if self.rest.len() < LONGEST_WORD => self.at_end(None),
            _ => Ok(None),
        }
    }

    /// Eats a short text, which `marker` must follow.
    pub fn skip_to(&mut self, marker: &str) -> Scanned<bool> {
        match self.near().find(marker) {
            Some(at) => {
                self.take(at);
                Ok(true)
            }
            None if self.rest.len() < LONGEST_WORD => self.at_end(false),
            None => Ok(false),
        }
    }

    fn near(self) -> &'a str {
        &self.rest[..self.rest.floor_char_boundary(LONGEST_WORD)]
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
