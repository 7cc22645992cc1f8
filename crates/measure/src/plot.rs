//! Size against divergence, as an SVG picture. Divergence has a logarithmic axis.

const SIZE: [f64; 2] = [760.0, 460.0];
/// The edges of the plotted area: left and right, and bottom and top.
const ACROSS: [f64; 2] = [70.0, 740.0];
const UP: [f64; 2] = [410.0, 20.0];
const COLOURS: [&str; 4] = ["#1f6fb2", "#d1620a", "#2a8a4a", "#8a4fb0"];
/// A model that equals its base is drawn here.
const LEAST_DIVERGENCE: f64 = 1e-6;
/// The room for one letter of a label: across and up.
const LETTER: [f64; 2] = [7.0, 14.0];

pub struct PlotPoint {
    pub label: String,
    /// Points of one series have one colour.
    pub series: usize,
    pub bytes: u64,
    pub divergence: f64,
}

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace(char::is_control, " ")
}

/// The values' range, with a margin of at least `least`.
fn range(values: impl Iterator<Item = f64>, least: f64) -> [f64; 2] {
    let [low, high] = values.fold([f64::MAX, f64::MIN], |[low, high], x| [low.min(x), high.max(x)]);
    let margin = ((high - low) / 10.0).max(least);
    [low - margin, high + margin]
}

/// The numbers within a range that are 1, 2 or 5 times a power of ten.
fn round_numbers([low, high]: [f64; 2]) -> impl Iterator<Item = f64> {
    let all =
        (-9..15).flat_map(|power| [1, 2, 5].map(|digit| format!("{digit}e{power}").parse().unwrap_or(0.0)));
    all.filter(move |number| (low..=high).contains(number))
}

/// Where the labels so far lie.
#[derive(Default)]
struct PlotLabels(Vec<PlacedLabel>);

struct PlacedLabel {
    left: f64,
    right: f64,
    line: f64,
}

impl PlotLabels {
    /// Takes the first line from `y` down on which a label covers no other.
    fn place(&mut self, [left, right]: [f64; 2], mut y: f64) -> f64 {
        let covers = |y: f64, other: &PlacedLabel| {
            other.left < right
                && left < other.right
                && other.line - LETTER[1] < y
                && y < other.line + LETTER[1]
        };
        while let Some(other) = self.0.iter().find(|other| covers(y, other)) {
            y = other.line + LETTER[1];
        }
        self.0.push(PlacedLabel { left, right, line: y });
        y
    }
}

/// There must be a point.
pub fn svg(points: &[PlotPoint]) -> String {
    let place =
        |point: &PlotPoint| [point.bytes as f64 / 1e6, point.divergence.max(LEAST_DIVERGENCE).log10()];
    let sizes = range(points.iter().map(|point| place(point)[0]), place(&points[0])[0] / 20.0);
    let logs = range(points.iter().map(|point| place(point)[1]), 0.25);
    let scale =
        |x: f64, [low, high]: [f64; 2], [from, to]: [f64; 2]| from + (x - low) / (high - low) * (to - from);
    let [width, height] = SIZE;
    let [left, right] = ACROSS;
    let [bottom, top] = UP;
    let text = |x: f64, y: f64, anchor: &str, words: &str| {
        format!("<text x='{x:.1}' y='{y:.1}' text-anchor='{anchor}'>{}</text>\n", escaped(words))
    };
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {height}' font-family='sans-serif' font-size='12'>\n\
         <rect width='{width}' height='{height}' fill='white'/>\n"
    );
    let step = round_numbers([(sizes[1] - sizes[0]) / 8.0, f64::MAX]).next().unwrap_or(1.0);
    for nth in (sizes[0].max(0.0) / step).ceil() as u64..=(sizes[1] / step) as u64 {
        let size = nth as f64 * step;
        let digits = (-step.log10()).ceil().max(0.0) as usize;
        let x = scale(size, sizes, ACROSS);
        svg += &format!("<path d='M{x:.1} {top}V{bottom}' stroke='#ddd'/>\n");
        svg += &text(x, bottom + 16.0, "middle", &format!("{size:.digits$}"));
    }
    for divergence in round_numbers(logs.map(|log| 10f64.powf(log))) {
        let y = scale(divergence.log10(), logs, UP);
        svg += &format!("<path d='M{left} {y:.1}H{right}' stroke='#ddd'/>\n");
        svg += &text(left - 6.0, y + 4.0, "end", &divergence.to_string());
    }
    svg += &text((left + right) / 2.0, height - 12.0, "middle", "size in MB");
    svg += &format!(
        "<g transform='rotate(-90)'>{}</g>\n",
        text(-(top + bottom) / 2.0, 16.0, "middle", "mean KL divergence")
    );
    // From the top, so that labels keep the order of their points.
    let mut points = Vec::from_iter(points);
    let mut labels = PlotLabels::default();
    points.sort_by(|a, b| b.divergence.total_cmp(&a.divergence));
    for point in points {
        let x = scale(place(point)[0], sizes, ACROSS);
        let y = scale(place(point)[1], logs, UP);
        let length = LETTER[0] * point.label.chars().count() as f64;
        let (beside, anchor, ends) = if x < width / 2.0 {
            (x + 8.0, "start", [x, x + length])
        } else {
            (x - 8.0, "end", [x - length, x])
        };
        let label = text(beside, labels.place(ends, y) + 4.0, anchor, &point.label);
        let colour = COLOURS[point.series % COLOURS.len()];
        svg += &format!("<g fill='{colour}'><circle cx='{x:.1}' cy='{y:.1}' r='4'/>{label}</g>\n");
    }
    svg + "</svg>\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_moves_down_only_to_clear_others() {
        let mut labels = PlotLabels::default();
        let wanted =
            [([0.0, 90.0], 50.0), ([0.0, 90.0], 53.0), ([80.0, 150.0], 53.0), ([200.0, 290.0], 53.0)];
        assert_eq!(wanted.map(|(ends, y)| labels.place(ends, y)), [50.0, 64.0, 78.0, 53.0]);
    }
}
