//! Sampling on a device, so that a step's logits need not come back.
//! Invariant: a device gives a token only where the engine's sampler is certain to give the same one. Where
//! rounding could decide, it gives that row's logits instead.

/// How one row's token is chosen. A token's score is its logit less the highest, over the temperature. Of
/// those that top-k, top-p and `min_score` keep, the one whose score plus Gumbel noise is highest wins.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Draw {
    /// Zero takes the first maximum.
    pub temperature: f32,
    /// Zero keeps every token.
    pub top_k: usize,
    pub top_p: f32,
    pub min_score: f32,
    /// The `key` of the sampler's noise, which stands for the seed and the position.
    pub key: u32,
    /// Whether it may be one of [`Draws::ends`].
    pub may_end: bool,
}

impl Draw {
    pub const GREEDY: Self =
        Self { temperature: 0.0, top_k: 0, top_p: 1.0, min_score: f32::NEG_INFINITY, key: 0, may_end: true };
}

/// What a step is to choose.
#[derive(Clone, Copy, Debug)]
pub struct Draws<'a> {
    /// One for each output row. `None` asks for its logits.
    pub rows: &'a [Option<Draw>],
    /// No id from this on is chosen, and none that is `banned`.
    pub vocabulary: usize,
    pub banned: &'a [u32],
    /// The ids that end a reply.
    pub ends: &'a [u32],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome<'a> {
    Token(u32),
    Logits(&'a [f32]),
}

/// Gives each output row's outcome in turn.
#[derive(Clone, Debug)]
pub struct Drawn<'a> {
    tokens: &'a [u32],
    logits: &'a [f32],
    width: usize,
}

impl<'a> Drawn<'a> {
    pub const UNDECIDED: u32 = u32::MAX;

    /// `logits` has `width` values for each of `tokens` that is [`Drawn::UNDECIDED`], and for each row after them.
    pub fn new(tokens: &'a [u32], logits: &'a [f32], width: usize) -> Self {
        Self { tokens, logits, width: width.max(1) }
    }
}

impl<'a> Iterator for Drawn<'a> {
    type Item = Outcome<'a>;

    fn next(&mut self) -> Option<Outcome<'a>> {
        match self.tokens.split_off_first() {
            Some(&token) if token != Self::UNDECIDED => Some(Outcome::Token(token)),
            _ => self.logits.split_off(..self.width).map(Outcome::Logits),
        }
    }
}
