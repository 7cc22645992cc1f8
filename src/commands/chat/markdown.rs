//! Styles Markdown for a terminal as it streams. Only the few characters that may begin a mark are held back.
//! Invariant: the result does not depend on where the text is cut, and code is shown exactly as it was written.

const FENCE: &str = "```";

#[derive(Clone, Copy, Default, PartialEq)]
struct TextStyle {
    bold: bool,
    italic: bool,
    code: bool,
    faint: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum LineKind {
    /// Its first characters have not yet said what it is.
    #[default]
    Undecided,
    Prose,
    Heading,
    Fence,
    Code,
}

#[derive(Default)]
pub struct Markdown {
    line: LineKind,
    is_in_fence: bool,
    /// The marks that are open in this line.
    open: TextStyle,
    /// What the terminal was last told.
    shown: TextStyle,
    /// The start of an undecided line, or stars whose meaning depends on what follows.
    held: String,
    /// The last character that was written in this line.
    before: Option<char>,
    out: String,
}

impl Markdown {
    pub fn push(&mut self, text: &str) -> String {
        for c in text.chars() {
            self.take(c);
        }
        std::mem::take(&mut self.out)
    }

    /// What was held back, and the end of every style.
    pub fn finish(mut self) -> String {
        self.take('\n');
        self.out.pop();
        self.out
    }

    fn take(&mut self, c: char) {
        match (self.line, c) {
            (LineKind::Undecided, _) => self.begin_line(c),
            (LineKind::Prose | LineKind::Heading, '*') if !self.open.code => self.held.push(c),
            (_, '\n') => {
                self.release_stars(c);
                self.line = LineKind::Undecided;
                self.open = TextStyle::default();
                self.write(c);
                self.before = None;
            }
            (LineKind::Prose | LineKind::Heading, '`') => {
                self.release_stars(c);
                self.open.code = !self.open.code;
                self.before = Some(c);
            }
            _ => {
                self.release_stars(c);
                self.write(c);
            }
        }
    }

    fn begin_line(&mut self, c: char) {
        self.held.push(c);
        let held = std::mem::take(&mut self.held);
        let (indent, start) = held.split_at(held.len() - held.trim_start_matches([' ', '\t']).len());
        let is_hashes = |text: &str| (1..=6).contains(&text.len()) && text.bytes().all(|byte| byte == b'#');
        let (line, rest) = match start {
            FENCE => (LineKind::Fence, held.clone()),
            _ if FENCE.starts_with(start) => return self.held = held,
            _ if self.is_in_fence => (LineKind::Code, held.clone()),
            "-" | "*" | "+" => return self.held = held,
            "- " | "* " | "+ " => (LineKind::Prose, format!("{indent}• ")),
            _ if is_hashes(start) => return self.held = held,
            _ if start.strip_suffix(' ').is_some_and(is_hashes) => (LineKind::Heading, String::new()),
            _ => (LineKind::Prose, held.clone()),
        };
        self.line = line;
        self.is_in_fence ^= line == LineKind::Fence;
        for c in rest.chars() {
            self.take(c);
        }
    }

    /// Stars open before a word and close after one. Others, as in `2 * 3` and `a*b`, are text.
    fn release_stars(&mut self, after: char) {
        let stars = std::mem::take(&mut self.held).len();
        let bold = stars >= 2;
        let italic = stars % 2 == 1;
        let opens = !after.is_whitespace() && !self.before.is_some_and(char::is_alphanumeric);
        let closes = self.before.is_some_and(|before| !before.is_whitespace());
        let is_open = (!bold || self.open.bold) && (!italic || self.open.italic);
        if stars <= 3 && if is_open { closes } else { opens } {
            self.open.bold = self.open.bold != bold;
            self.open.italic = self.open.italic != italic;
        } else {
            for _ in 0..stars {
                self.write('*');
            }
        }
    }

    fn write(&mut self, c: char) {
        let style = TextStyle {
            bold: self.open.bold || self.line == LineKind::Heading,
            code: self.open.code || self.line == LineKind::Code,
            faint: self.line == LineKind::Fence,
            ..self.open
        };
        if std::mem::replace(&mut self.shown, style) != style {
            let codes = [(style.bold, ";1"), (style.faint, ";2"), (style.italic, ";3"), (style.code, ";36")];
            self.out += &format!(
                "\x1b[0{}m",
                codes.iter().filter(|(is_on, _)| *is_on).map(|(_, code)| *code).collect::<String>()
            );
        }
        self.out.push(c);
        self.before = Some(c);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn styled(pieces: &[&str]) -> String {
        let mut markdown = Markdown::default();
        let streamed: String = pieces.iter().map(|piece| markdown.push(piece)).collect();
        (streamed + &markdown.finish()).replace("\x1b[0", "<")
    }

    #[test]
    fn marks_become_styles_and_other_stars_stay() {
        let cases = [
            ("## Title\ntext", "<;1mTitle<m\ntext"),
            ("a **b** *c* `d*e`", "a <;1mb<m <;3mc<m <;36md*e<m"),
            ("* one\n  - two\n-3", "• one\n  • two\n-3"),
            ("2 * 3, a*b, x**2 and #1 *", "2 * 3, a*b, x**2 and #1 *"),
            ("**open\nplain", "<;1mopen<m\nplain"),
            ("```py\n# *a* `b`\n```\nok", "<;2m```py<m\n<;36m# *a* `b`<m\n<;2m```<m\nok"),
            ("#", "#"),
        ];
        for (text, wanted) in cases {
            assert_eq!(styled(&[text]), wanted);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), ..ProptestConfig::default() })]

        #[test]
        fn no_letter_is_lost_and_every_style_ends(pieces in prop::collection::vec("[aé*`# \n-]{0,5}", 0..12)) {
            let whole = pieces.concat();
            let pieces: Vec<&str> = pieces.iter().map(String::as_str).collect();
            let shown = styled(&pieces);
            let letters = |text: &str| text.replace(|c| !"aé\n".contains(c), "");
            prop_assert_eq!(&shown, &styled(&[&whole]));
            prop_assert_eq!(letters(&shown), letters(&whole));
            prop_assert!(shown.rsplit_once('<').is_none_or(|(_, last)| last.starts_with('m')));
        }
    }
}
