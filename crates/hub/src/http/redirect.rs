//! Where a redirect leads. Each client follows redirects itself, to decide what a new host may get.

use ureq::http::Uri;
use ureq::http::uri::Authority;

/// The whole address that a `Location` header means, in an answer to `from`.
pub fn redirect_target(from: &Uri, location: &str) -> String {
    let scheme = from.scheme_str().unwrap_or_default();
    let origin = format!("{scheme}://{}", from.authority().map_or("", Authority::as_str));
    let has_scheme = location.chars().find(|c| ":/?#".contains(*c)) == Some(':');
    if has_scheme {
        location.to_owned()
    } else if location.starts_with("//") {
        format!("{scheme}:{location}")
    } else if location.starts_with('/') {
        format!("{origin}{location}")
    } else if location.starts_with(['?', '#']) {
        format!("{origin}{}{location}", from.path())
    } else {
        let (folder, _) = from.path().rsplit_once('/').unwrap_or_default();
        format!("{origin}{folder}/{location}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redirect_is_read_against_its_own_address() {
        let from = "https://hub.test:8/a/b?c=/d".parse().unwrap();
        for (location, address) in [
            ("http://store.test/x?sig=1", "http://store.test/x?sig=1"),
            ("//store.test/x", "https://store.test/x"),
            ("/x?next=http://a.test", "https://hub.test:8/x?next=http://a.test"),
            ("x/y", "https://hub.test:8/a/x/y"),
            ("x?y:z", "https://hub.test:8/a/x?y:z"),
            ("?y", "https://hub.test:8/a/b?y"),
        ] {
            assert_eq!(redirect_target(&from, location), address);
        }
    }
}
