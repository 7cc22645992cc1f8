//! Resampling with antialiasing, as PyTorch does it for the processors: across and then down, with each pass rounded
//! to bytes. Sums are in integers, so every machine gives the same pixels.

use std::iter::zip;

use crate::pixels::CHANNELS;
use crate::{ImageSize, Pixels};

/// The most bits after a weight's point, so that a sum fits in 32.
const MAX_POINT: u32 = 22;

/// Resamples along one axis.
struct Filter {
    /// For each sample of the result, its first sample in the source, and the weights from there on.
    taps: Vec<(usize, Vec<i16>)>,
    /// The bits after a weight's point: as many as the largest leaves room for.
    point: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interpolation {
    Bilinear,
    /// Keys' cubic, with a slope of -0.5 at 1.
    Bicubic,
}

impl Interpolation {
    /// The distance from which the weight is 0.
    fn reach(self) -> f64 {
        if self == Self::Bicubic { 2.0 } else { 1.0 }
    }

    fn weight(self, distance: f64) -> f64 {
        match (self, distance.abs()) {
            (Self::Bilinear, x @ ..1.0) => 1.0 - x,
            (Self::Bicubic, x @ ..1.0) => (1.5 * x - 2.5) * x * x + 1.0,
            (Self::Bicubic, x @ ..2.0) => ((2.5 - 0.5 * x) * x - 4.0) * x + 2.0,
            _ => 0.0,
        }
    }
}

impl Filter {
    fn new(from: usize, to: usize, kind: Interpolation) -> Self {
        let step = from as f64 / to as f64;
        let stretch = step.max(1.0);
        let exact = |sample: usize| {
            let centre = (sample as f64 + 0.5) * step;
            let [first, end] = [-kind.reach(), kind.reach()]
                .map(|reach| ((centre + reach * stretch).round() as usize).min(from));
            let weight = move |source: usize| kind.weight((source as f64 + 0.5 - centre) / stretch);
            let total: f64 = (first..end).map(weight).sum();
            (first, (first..end).map(move |source| weight(source) / total))
        };
        let largest = (0..to).flat_map(|sample| exact(sample).1).fold(0.0, f64::max);
        let fits = |point: &u32| (largest * f64::from(1 << point)).round() <= f64::from(i16::MAX);
        let point = (1..=MAX_POINT).rfind(fits).unwrap_or(1);
        let fixed = |weight: f64| (weight * f64::from(1 << point)).round() as i16;
        Self {
            taps: (0..to).map(exact).map(|(first, weights)| (first, weights.map(fixed).collect())).collect(),
            point,
        }
    }

    /// What a sum starts from, so that it is rounded to nearest.
    fn half(&self) -> i32 {
        1 << (self.point - 1)
    }

    fn byte(&self, sum: i32) -> u8 {
        (sum >> self.point).clamp(0, 255) as u8
    }
}

fn add(sums: &mut [i32], values: &[u8], weight: i16) {
    for (sum, &value) in zip(sums, values) {
        *sum += i32::from(weight) * i32::from(value);
    }
}

/// Widening a long, thin image first would take more memory than the image and the result together.
fn is_thin(from: ImageSize, to: ImageSize) -> bool {
    to.width * from.height > 4 * (from.area() + to.area())
}

/// The most memory that [`Pixels::resized`] takes at any moment, its source and its result included.
pub(crate) fn resizing_bytes(from: ImageSize, to: ImageSize) -> usize {
    let between = if is_thin(from, to) { from.width * to.height } else { to.width * from.height };
    CHANNELS * (between + from.area().max(to.area()))
}

impl Pixels {
    pub fn resized(self, size: ImageSize, kind: Interpolation) -> Self {
        if is_thin(self.size, size) {
            self.with_height(size.height, kind).with_width(size.width, kind)
        } else {
            self.with_width(size.width, kind).with_height(size.height, kind)
        }
    }

    fn with_width(self, width: usize, kind: Interpolation) -> Self {
        if width == self.size.width {
            return self;
        }
        let size = ImageSize { width, ..self.size };
        let filter = Filter::new(self.size.width, width, kind);
        let mut rgb = Vec::with_capacity(CHANNELS * size.area());
        for row in self.rgb.as_chunks::<CHANNELS>().0.chunks_exact(self.size.width) {
            for (first, weights) in &filter.taps {
                let mut sums = [filter.half(); CHANNELS];
                for (pixel, &weight) in zip(&row[*first..], weights) {
                    add(&mut sums, pixel, weight);
                }
                rgb.extend(sums.map(|sum| filter.byte(sum)));
            }
        }
        Self { size, rgb }
    }

    fn with_height(self, height: usize, kind: Interpolation) -> Self {
        if height == self.size.height {
            return self;
        }
        let size = ImageSize { height, ..self.size };
        let line = CHANNELS * self.size.width;
        let mut rgb = Vec::with_capacity(CHANNELS * size.area());
        let mut sums = vec![0; line];
        let filter = Filter::new(self.size.height, height, kind);
        for (first, weights) in &filter.taps {
            sums.fill(filter.half());
            for (row, &weight) in zip(self.rgb[first * line..].chunks_exact(line), weights) {
                add(&mut sums, row, weight);
            }
            rgb.extend(sums.iter().map(|&sum| filter.byte(sum)));
        }
        Self { size, rgb }
    }
}
