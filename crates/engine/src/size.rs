//! A number of bytes, as people write it.

use std::fmt;
use std::str::FromStr;

/// Reads `1048576`, `900M`, `12GB` or `1.5GiB`, in any letter case. Only units with an `i` are powers of 1024.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

const PREFIXES: [&str; 5] = ["", "K", "M", "G", "T"];

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let upper = text.trim().to_ascii_uppercase();
        let number = upper.trim_end_matches(|c: char| c.is_ascii_alphabetic());
        let unit = &upper[number.len()..];
        let unit = unit.strip_suffix('B').unwrap_or(unit);
        let (prefix, base) = match unit.strip_suffix('I') {
            Some(prefix) if !prefix.is_empty() => (prefix, 1024f64),
            _ => (unit, 1000f64),
        };
        let misread = || {
            format!(
                "`{text}` is not a size: write bytes, or a number and a unit such as 900M, 12GB or 1.5GiB"
            )
        };
        let power = PREFIXES.iter().position(|known| *known == prefix).ok_or_else(misread)?;
        let number: f64 = number.trim().parse().map_err(|_| misread())?;
        let bytes = number * base.powi(power as i32);
        if (1.0..u64::MAX as f64).contains(&bytes) { Ok(Self(bytes.round() as u64)) } else { Err(misread()) }
    }
}

/// Rounds up, so that a size which is printed as needed is enough.
impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let power = (self.0.max(1).ilog10() / 3).min(4);
        if power == 0 {
            return write!(f, "{} B", self.0);
        }
        let hundredths = self.0.div_ceil(1000u64.pow(power) / 100);
        write!(f, "{}.{:02} {}B", hundredths / 100, hundredths % 100, PREFIXES[power as usize])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        let sizes = [
            ("4096", 4096),
            ("900M", 900_000_000),
            ("12GB", 12_000_000_000),
            (" 1.5 gib", 3 << 29),
            ("7b", 7),
        ];
        for (text, bytes) in sizes {
            assert_eq!(text.parse(), Ok(Size(bytes)), "{text}");
        }
        for text in ["", "GB", "-1G", "0", "1iB", "12XB", "nan", "inf", "1e30T", "1,5G"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_printed_size_reads_back_no_smaller() {
        assert_eq!(Size(1_230_000_001).to_string(), "1.24 GB");
        for bytes in [1, 999, 1000, 999_999_999, 1 << 40, 1 << 60] {
            let read: Size = Size(bytes).to_string().parse().unwrap();
            assert!(read.0 >= bytes && read.0 <= bytes + bytes / 100, "{bytes}");
        }
    }
}
