//! Why something could not be had from the Hub or its cache, or sent there.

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

    #[error(
        "{folder} is no folder with a GGUF or safetensors file. Name the one that `hf2q convert` has written"
    )]
    NothingToPublish { folder: PathBuf },

    #[error("{0}")]
    CannotPublish(&'static str),

    #[error("`{repo}` is public, so nothing was sent. Add `--public` to let anyone have these files")]
    PublicRepo { repo: String },

    #[error(
        "{path} is gone or has changed since SHA256SUMS was written, so the card may be wrong too. Convert again, or \
         correct both"
    )]
    StaleChecksum { path: PathBuf },

    #[error("{path} is not a list that `sha256sum` has written. Correct it or remove it")]
    BadChecksums { path: PathBuf },

    #[error(
        "cannot upload to {url}: {cause}. Check the connection, and repeat the command to go on from here"
    )]
    Upload { url: String, cause: String },

    #[error("the upload was refused, with {status} for {url}: {message}. {}", refusal_remedy(*status))]
    UploadRefused { url: String, status: u16, message: String },

    #[error("the download was cancelled")]
    Cancelled,

    #[error(transparent)]
    Format(#[from] hf2q_formats::Error),
}

fn refusal_remedy(status: u16) -> &'static str {
    match status {
        300..=399 => {
            "The repository may have been renamed: give `--to` its present name, and check HF_ENDPOINT"
        }
        401 | 403 | 404 => {
            "Check the owner's name, and that HF_TOKEN may write there, then repeat the command"
        }
        _ => "Mend that, and repeat the command to go on from here",
    }
}

impl Error {
    /// A failure to fetch `url`.
    pub(crate) fn network(url: &str, cause: impl ToString) -> Error {
        Error::Network { url: Error::shown_address(url), cause: cause.to_string() }
    }

    pub(crate) fn upload(url: &str, cause: impl ToString) -> Error {
        Error::Upload { url: Error::shown_address(url), cause: cause.to_string() }
    }

    /// A mirror's address may hold a password, and a store's a signature: both are left out.
    pub(crate) fn shown_address(url: &str) -> String {
        let url = url.split('?').next().unwrap_or_default();
        match url.split_once("://") {
            Some((scheme, rest)) => {
                format!("{scheme}://{}", rest.rsplit_once('@').map_or(rest, |(_, host)| host))
            }
            None => url.to_owned(),
        }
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
