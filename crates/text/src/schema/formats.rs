//! The string formats that are enforced. Each pattern matches only valid strings, and all the usual ones.

const HEX: &str = "[0-9a-fA-F]";
const TIME: &str =
    r"(?:[01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](?:\.[0-9]{1,9})?(?:Z|[+-](?:[01][0-9]|2[0-3]):[0-5][0-9])";
const OCTET: &str = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])";
const LABEL: &str = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?";

/// zod's patterns that look ahead, each with a format that is within it.
const ZOD_PATTERNS: [(&str, &str); 2] = [
    (
        r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
        "email",
    ),
    (
        r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$",
        "duration",
    ),
];

pub fn within_zod_pattern(source: &str) -> Option<String> {
    ZOD_PATTERNS.iter().find(|(known, _)| *known == source).and_then(|(_, format)| pattern(format))
}

/// JSON Schema's formats, and pydantic's.
pub fn pattern(format: &str) -> Option<String> {
    Some(match format {
        "date" => date(),
        "time" => TIME.to_owned(),
        "date-time" => format!("{}T{TIME}", date()),
        "duration" => duration(),
        "email" | "idn-email" => {
            format!(r"[A-Za-z0-9_+-]+(?:[.'][A-Za-z0-9_+-]+)*@(?:{LABEL}\.)+[A-Za-z]{{2,63}}")
        }
        "hostname" | "idn-hostname" => hostname(),
        "uri" | "iri" => uri(),
        "ipv4" => ipv4(),
        "ipv6" => ipv6(),
        "ipvanyaddress" => format!("{}|{}", ipv4(), ipv6()),
        "uuid" => uuid(HEX, HEX),
        "uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8" => uuid(&format[4..], "[89abAB]"),
        "fraction" => "-?[0-9]+(?:/[1-9][0-9]*)?".to_owned(),
        _ => return None,
    })
}

fn date() -> String {
    let year = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])";
    let multiple_of_four = "(?:0[48]|[2468][048]|[13579][26])";
    let leap_year = format!("(?:[0-9]{{2}}{multiple_of_four}|{multiple_of_four}00)");
    let day =
        "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)";
    format!("(?:{year}-{day}|{leap_year}-02-29)")
}

/// In RFC 3339's grammar no unit may be skipped between two others.
fn duration() -> String {
    let run = |[a, b, c]: [char; 3]| {
        format!("(?:[0-9]+{a}(?:[0-9]+{b}(?:[0-9]+{c})?)?|[0-9]+{b}(?:[0-9]+{c})?|[0-9]+{c})")
    };
    let days = run(['Y', 'M', 'D']);
    let time = run(['H', 'M', 'S']);
    format!("P(?:[0-9]+W|{days}(?:T{time})?|T{time})")
}

fn hostname() -> String {
    format!(r"{LABEL}(?:\.{LABEL})*")
}

fn uri() -> String {
    let character = format!("(?:[A-Za-z0-9._~!$&'()*+,;=:@-]|%{HEX}{{2}})");
    let user = format!("(?:[A-Za-z0-9._~:-]|%{HEX}{{2}})+@");
    let authority = format!(r"(?:{user})?(?:[A-Za-z0-9._~-]*|\[(?:{})\])(?::[0-9]{{1,5}})?", ipv6());
    let path = format!("(?:/{character}*)*");
    let text = format!("(?:{character}|[/?])*");
    format!(r"[A-Za-z][A-Za-z0-9+.-]*:(?://{authority}{path}|/?{character}+{path})(?:\?{text})?(?:#{text})?")
}

fn ipv4() -> String {
    format!(r"{OCTET}(?:\.{OCTET}){{3}}")
}

/// Eight groups, or at most seven around a `::`.
fn ipv6() -> String {
    let group = format!("{HEX}{{1,4}}");
    let exactly = |count: usize| vec![group.as_str(); count].join(":");
    let at_most = |count: usize| match count {
        0 => String::new(),
        _ => format!("(?:{group}(?::{group}){{0,{}}})?", count - 1),
    };
    let shortened = (0..=7).map(|before| format!("{}::{}", exactly(before), at_most(7 - before)));
    [exactly(8)].into_iter().chain(shortened).collect::<Vec<_>>().join("|")
}

fn uuid(version: &str, variant: &str) -> String {
    format!("{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-{variant}{HEX}{{3}}-{HEX}{{12}}")
}

#[cfg(test)]
mod tests {
    use regex_automata::meta::Regex;

    #[test]
    fn each_format_takes_usual_strings_and_no_invalid_one() {
        let cases = [
            ("date", "2024-02-29 2000-02-29 1999-12-31", "2023-02-29 1900-02-29 0000-01-01 2024-04-31"),
            ("date-time", "2024-01-02T03:04:05Z 2024-01-02T03:04:05.25+01:00", "2024-01-02T24:00:00Z"),
            ("duration", "P3W P1Y2M PT5M P1DT2H3M", "P PT P1Y2D P1W2D"),
            ("email", "o'neil.a+b@mail.example.org", "a..b@example.org .a@example.org a@example"),
            (
                "uri",
                "https://u:p@example.org:80/a%20b?c=/d#e mailto:a@b.org file:///a",
                "example.org http://a/%z",
            ),
            ("ipv6", "::1 fe80:: 1:2:3:4:5:6:7:8 1::7:8", "1::2::3 1:2:3:4:5:6:7::8 1:2"),
            ("ipvanyaddress", "10.0.0.255 ::", "10.0.0.256 01.1.1.1"),
            ("uuid4", "123e4567-e89b-42d3-a456-426614174000", "123e4567-e89b-12d3-a456-426614174000"),
        ];
        for (format, valid, invalid) in cases {
            let regex = Regex::new(&format!("^(?:{})$", super::pattern(format).unwrap())).unwrap();
            for text in valid.split(' ') {
                assert!(regex.is_match(text), "{format}: {text}");
            }
            for text in invalid.split(' ') {
                assert!(!regex.is_match(text), "{format}: {text}");
            }
        }
    }
}
