//! Rotary position embedding. Every scaling scheme reduces to a list of frequencies and a gain, and
//! every device takes its sines and cosines from here, since a GPU's own are poor at large angles.

/// Which two channels of a head turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pairs {
    /// Pair `j` is channels `2j` and `2j + 1`.
    Adjacent,
    /// Pair `j` of `n` is channels `j` and `j + n`.
    Halves,
}

/// Turns `2 * frequencies.len()` channels of each head, and leaves the rest alone.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub pairs: Pairs,
    /// Radians for each position, one for each pair.
    pub frequencies: Vec<f32>,
    /// Multiplies both cosine and sine. It is 1 except under YaRN.
    pub gain: f32,
    /// Where in a head the turned channels start. It is even.
    pub first_channel: usize,
    /// A row is turned as if it were this many positions earlier.
    pub lag: u32,
    /// Which of a row's three positions turns each pair. Where the list ends, the first does.
    pub axes: Vec<u8>,
}

impl Rope {
    /// The unscaled frequencies over `channels` channels, rounded as PyTorch rounds them.
    pub fn new(pairs: Pairs, channels: usize, base: f32) -> Self {
        let frequency = |pair: usize| {
            let exponent = (2 * pair) as f32 / channels as f32;
            1.0 / f64::from(base).powf(f64::from(exponent)) as f32
        };
        Self {
            pairs,
            frequencies: (0..channels / 2).map(frequency).collect(),
            gain: 1.0,
            first_channel: 0,
            lag: 0,
            axes: Vec::new(),
        }
    }

    /// The rope that turns back by as much.
    pub fn reversed(&self) -> Self {
        Self { frequencies: self.frequencies.iter().map(|frequency| -frequency).collect(), ..self.clone() }
    }

    pub fn channels_of(&self, pair: usize) -> (usize, usize) {
        let (a, b) = match self.pairs {
            Pairs::Adjacent => (2 * pair, 2 * pair + 1),
            Pairs::Halves => (pair, pair + self.frequencies.len()),
        };
        (self.first_channel + a, self.first_channel + b)
    }

    /// Writes `[cos, sin]` for each pair at `position`.
    pub fn turns(&self, position: u32, turns: &mut [[f32; 2]]) {
        self.turns_at([position; 3], turns);
    }

    /// [`Rope::turns`], for a row with a position on each axis.
    pub fn turns_at(&self, place: [u32; 3], turns: &mut [[f32; 2]]) {
        for (pair, (turn, frequency)) in turns.iter_mut().zip(&self.frequencies).enumerate() {
            let position = place[self.axes.get(pair).map_or(0, |&axis| usize::from(axis))];
            let (sin, cos) = f64::from(position.saturating_sub(self.lag) as f32 * frequency).sin_cos();
            *turn = [cos as f32 * self.gain, sin as f32 * self.gain];
        }
    }
}
