//! Why something could not be had from the Hub or its cache.

use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("`{name}` is not a Hub name. One has the form OWNER/NAME, in letters, digits, `-`, `_` and `.`")]
    BadRepoName { name: String },

    #[error("cannot tell where to keep downloads, since there is no home folder. Set HF_HOME")]
    NoHome,

    #[error(
        "`{repo}` is not a local path, and the Hub has no such model. Check the spelling. If the model is \
         private, set HF_TOKEN to a token that can read it"
    )]
    RepoNotFound { repo: String },

    #[error("`{repo}` has no revision `{revision}`. Give a branch, a tag or a commit")]
    RevisionNotFound { repo: String, revision: String },

    #[error(
        "the Hub refuses access to `{repo}`. Check the spelling. If the model is gated, accept its terms at \
         {page}, and set HF_TOKEN to a token of that account"
    )]
    Denied { repo: String, page: String },

    #[error(
        "the Hub refuses your token, and gives `{repo}` to nobody without one. Check the spelling, and set \
         HF_TOKEN to a token that has not expired"
    )]
    TokenRefused { repo: String },

    #[error(
        "the Hub gives `{repo}` to nobody without a token, and HF_HUB_DISABLE_IMPLICIT_TOKEN keeps yours back. \
         Check the spelling, or unset that variable"
    )]
    TokenWithheld { repo: String },

    #[error("`{repo}` has no file `{file}`. {remedy}")]
    NotInRepo { repo: String, file: String, remedy: &'static str },

    #[error(
        "`{repo}` is not complete in {cache}, and HF_HUB_OFFLINE forbids a download. Unset it and try again"
    )]
    Offline { repo: String, cache: PathBuf },

    #[error(
        "cannot fetch {url}: {cause}. Check the connection, the proxy settings and HF_ENDPOINT, then try again"
    )]
    Network { url: String, cause: String },

    #[error(
        "`{file}` of `{repo}` keeps arriving with the wrong size or hash. Try again later, or from another mirror"
    )]
    Corrupt { repo: String, file: String },

    #[error("the download was cancelled")]
    Cancelled,

    #[error(transparent)]
    Format(#[from] hf2q_formats::Error),
}

impl Error {
    /// A failure to fetch `url`. A mirror's address may hold a password, and a store's a signature: both are left out.
    pub(crate) fn network(url: &str, cause: impl ToString) -> Error {
        let url = url.split('?').next().unwrap_or_default();
        let url = match url.split_once("://") {
            Some((scheme, rest)) => {
                format!("{scheme}://{}", rest.rsplit_once('@').map_or(rest, |(_, host)| host))
            }
            None => url.to_owned(),
        };
        Error::Network { url, cause: cause.to_string() }
    }
}

/// The error of work that reads files while they arrive.
pub trait WorkError: From<Error> {
    /// Whether the work could not write its output. Wrong bytes from the Hub cannot be the cause of that.
    fn is_write_failure(&self) -> bool;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_shows_no_password_or_signature() {
        let message = Error::network("https://me:secret@hub.test/a?signature", "it broke").to_string();
        assert!(message.contains("https://hub.test/a: it broke"), "{message}");
    }
}
