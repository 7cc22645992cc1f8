//! Publishes a folder to a repository on the Hub, in one commit.
//!
//! Invariant: unless it is meant to be public, nothing is sent before the Hub has said that the repository is private.

mod folder;
mod journal;
mod lfs;
mod request;

use std::io::Read;
use std::path::Path;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use hf2q_formats::Error as FileError;
use serde::Deserialize;
use serde_json::{Value as Json, json};
use sha1::{Digest, Sha1};

use self::folder::checked_hashes;
pub use self::folder::{FolderFile, files_to_publish};
use self::lfs::LfsUpload;
use self::request::{JSON, UploadClient};
use crate::name::MAIN;
use crate::{DownloadReporter, Error, Hub, RepoName, Result};

/// The Hub tells text from data by the start of a file.
const SAMPLE_BYTES: u64 = 512;
const FILES_IN_A_QUESTION: usize = 256;

pub struct PublishOptions<'a> {
    pub repo: &'a RepoName,
    /// Makes a new repository public, and allows an old one to be.
    pub is_public: bool,
    pub message: &'a str,
}

#[derive(Debug)]
pub struct Published {
    /// The repository's page.
    pub url: String,
    pub is_private: bool,
    /// There is none if the repository had all the files already.
    pub commit: Option<String>,
    /// The files that the commit adds or changes.
    pub changed: Vec<String>,
}

#[derive(Deserialize)]
struct Visibility {
    private: bool,
}

#[derive(Deserialize)]
struct Advice {
    files: Vec<FileAdvice>,
}

/// How the Hub wants a file, and the hash of what it has under that name.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct FileAdvice {
    path: String,
    upload_mode: String,
    #[serde(default)]
    should_ignore: bool,
    oid: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Commit {
    commit_oid: String,
}

struct Publication<'a> {
    client: UploadClient<'a>,
    options: &'a PublishOptions<'a>,
    /// The repository's address, and that of its API.
    url: String,
    api: String,
    report: DownloadReporter<'a>,
}

/// Adds the folder's files to the repository, which is made if need be. It removes none that are there.
pub fn publish(
    hub: &Hub,
    folder: &Path,
    options: &PublishOptions,
    report: DownloadReporter,
) -> Result<Published> {
    let files = files_to_publish(folder)?;
    if hub.offline {
        return Err(Error::CannotPublish("HF_HUB_OFFLINE forbids an upload. Unset it and try again"));
    }
    if !hub.client.has_token() {
        return Err(Error::CannotPublish(
            "publishing needs a token that may write. Set HF_TOKEN, and leave HF_HUB_DISABLE_IMPLICIT_TOKEN unset",
        ));
    }
    let hashes = checked_hashes(folder, &files)?;
    let (endpoint, repo) = (hub.client.endpoint(), options.repo);
    let publication = Publication {
        client: UploadClient(&hub.client),
        options,
        url: format!("{endpoint}/{repo}"),
        api: format!("{endpoint}/api/models/{repo}"),
        report,
    };
    let is_private = publication.prepare_repo(endpoint)?;

    let advice = publication.ask_how_to_send(&files)?;
    let mut changes = Vec::new();
    let mut changed = Vec::new();
    for (file, sha256) in std::iter::zip(&files, &hashes) {
        let advice = advice.iter().find(|advice| advice.path == file.name);
        let advice =
            advice.ok_or_else(|| Error::upload(&publication.api, format!("it passes over {}", file.name)))?;
        if let Some(change) = publication.send(file, sha256, advice)? {
            changes.push(change);
            changed.push(file.name.clone());
        }
    }
    let commit = if changes.is_empty() { None } else { Some(publication.commit(changes)?) };
    Ok(Published { url: Error::shown_address(&publication.url), is_private, commit, changed })
}

impl Publication<'_> {
    /// Makes the repository unless it is there, and says whether it is private.
    fn prepare_repo(&self, endpoint: &str) -> Result<bool> {
        let PublishOptions { repo, is_public, .. } = *self.options;
        let repo = repo.to_string();
        let mut found = self.client.get(&self.api)?;
        // The Hub answers 401 for a name that does not exist too.
        if [401, 404].contains(&found.status) {
            let (owner, name) =
                repo.split_once('/').map_or((None, &*repo), |(owner, name)| (Some(owner), name));
            let visibility = if is_public { "public" } else { "private" };
            let request = json!({ "name": name, "organization": owner, "visibility": visibility });
            let made =
                self.client.post(&format!("{endpoint}/api/repos/create"), JSON, &request.to_string())?;
            // A try whose answer was lost has made it.
            if made.status != 409 {
                made.accepted()?;
            }
            found = self.client.get(&self.api)?;
        }
        let Visibility { private } = found.json()?;
        if !private && !is_public {
            return Err(Error::PublicRepo { repo });
        }
        if private && is_public {
            tracing::warn!(
                "{repo} is private already, and stays so. Its settings on the Hub can make it public"
            );
        }
        Ok(private)
    }

    fn ask_how_to_send(&self, files: &[FolderFile]) -> Result<Vec<FileAdvice>> {
        let mut all = Vec::new();
        for files in files.chunks(FILES_IN_A_QUESTION) {
            let mut described = Vec::new();
            for file in files {
                let sample = BASE64_STANDARD.encode(start_of(file, SAMPLE_BYTES)?);
                described.push(json!({ "path": file.name, "sample": sample, "size": file.bytes }));
            }
            let url = format!("{}/preupload/{MAIN}", self.api);
            all.extend(
                self.client
                    .post(&url, JSON, &json!({ "files": described }).to_string())?
                    .json::<Advice>()?
                    .files,
            );
        }
        Ok(all)
    }

    /// Sends a large file to the store. Gives the file's line of the commit, unless the repository has it as it is.
    fn send(&self, file: &FolderFile, sha256: &str, advice: &FileAdvice) -> Result<Option<Json>> {
        if advice.should_ignore {
            tracing::warn!("{} is left out, since the repository's .gitignore names it", file.name);
            return Ok(None);
        }
        if advice.upload_mode == "regular" || file.bytes == 0 {
            let bytes = start_of(file, file.bytes)?;
            let blob = Sha1::new().chain_update(format!("blob {}\0", bytes.len())).chain_update(&bytes);
            let is_there = advice.oid == Some(hex::encode(blob.finalize()));
            let value =
                json!({ "content": BASE64_STANDARD.encode(bytes), "path": file.name, "encoding": "base64" });
            return Ok((!is_there).then(|| json!({ "key": "file", "value": value })));
        }
        if advice.upload_mode != "lfs" {
            return Err(Error::CannotPublish(
                "this repository takes large files only by Xet, which hf2q lacks. Send the folder with `hf upload`",
            ));
        }
        if advice.oid.as_deref() == Some(sha256) {
            return Ok(None);
        }
        if !(LfsUpload { client: self.client, repo: &self.url, file, sha256, report: self.report }).run()? {
            tracing::info!("the Hub has {} already", file.name);
        }
        let value = json!({ "path": file.name, "algo": "sha256", "oid": sha256, "size": file.bytes });
        Ok(Some(json!({ "key": "lfsFile", "value": value })))
    }

    fn commit(&self, changes: Vec<Json>) -> Result<String> {
        let header =
            json!({ "key": "header", "value": { "summary": self.options.message, "description": "" } });
        let lines: String = [header].into_iter().chain(changes).map(|line| format!("{line}\n")).collect();
        let answer =
            self.client.post(&format!("{}/commit/{MAIN}", self.api), "application/x-ndjson", &lines)?;
        Ok(self.client.printable(&answer.json::<Commit>()?.commit_oid))
    }
}

fn start_of(file: &FolderFile, most: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(&file.path).and_then(|opened| opened.take(most).read_to_end(&mut bytes));
    read.map_err(FileError::reading(&file.path))?;
    Ok(bytes)
}
