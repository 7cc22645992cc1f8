//! Sends one large file to the Hub's store, by Git LFS and the Hub's extension for parts.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI64, Ordering};

use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::folder::FolderFile;
use super::journal::{Journal, Multipart, Part};
use super::request::{JSON, LFS_JSON, UploadClient};
use crate::transfer::locked;
use crate::workers::each_at_once;
use crate::{DownloadProgress, DownloadReporter, Error, Result};

#[derive(Deserialize)]
struct Batch {
    objects: [BatchObject; 1],
}

#[derive(Deserialize)]
struct BatchObject {
    /// There are none if the store has the file.
    actions: Option<Actions>,
    error: Option<ObjectError>,
}

#[derive(Deserialize)]
struct ObjectError {
    code: u16,
    message: String,
}

#[derive(Deserialize)]
struct Actions {
    upload: Option<Action>,
    verify: Option<Action>,
}

#[derive(Deserialize)]
struct Action {
    href: String,
    /// For parts, their size and their numbered addresses.
    header: Option<BTreeMap<String, Json>>,
}

pub struct LfsUpload<'a> {
    pub client: UploadClient<'a>,
    /// The repository's whole address.
    pub repo: &'a str,
    pub file: &'a FolderFile,
    pub sha256: &'a str,
    pub report: DownloadReporter<'a>,
}

impl LfsUpload<'_> {
    /// Whether anything had to be sent. The addresses expire, so each file asks for its own when its turn comes.
    pub fn run(&self) -> Result<bool> {
        let journal = Journal::of(self.repo, self.sha256);
        let Some(Actions { upload: Some(upload), verify }) = self.ask()? else {
            journal.remove();
            return Ok(false);
        };
        if !self.resume(&journal)? {
            match self.parts_of(&upload)? {
                Some(parts) => self.send_parts(parts, &journal)?,
                None => {
                    _ = self.client.put(
                        &upload.href,
                        &self.file.path,
                        0..self.file.bytes,
                        &self.counter(0),
                    )?
                }
            }
        }
        if let Some(verify) = verify {
            self.client.post(&verify.href, JSON, &self.object().to_string())?.accepted()?;
        }
        journal.remove();
        Ok(true)
    }

    fn object(&self) -> Json {
        json!({ "oid": self.sha256, "size": self.file.bytes })
    }

    fn ask(&self) -> Result<Option<Actions>> {
        let url = format!("{}.git/info/lfs/objects/batch", self.repo);
        let request = json!({
            "operation": "upload", "transfers": ["basic", "multipart"], "objects": [self.object()],
            "hash_algo": "sha256", "ref": { "name": crate::name::MAIN },
        });
        let Batch { objects: [object] } = self.client.post(&url, LFS_JSON, &request.to_string())?.json()?;
        let Some(ObjectError { code, message }) = object.error else { return Ok(object.actions) };
        Err(Error::UploadRefused {
            url: self.file.name.clone(),
            status: code,
            message: self.client.printable(&message),
        })
    }

    /// Finishes an earlier upload, unless there is none or the store has given it up.
    fn resume(&self, journal: &Journal) -> Result<bool> {
        let Some(earlier) = journal.read().filter(|earlier| self.covers_the_file(earlier)) else {
            return Ok(false);
        };
        let done = earlier.parts.iter().filter(|part| part.etag.is_some()).count();
        tracing::info!("going on with {} after {done} of {} parts", self.file.name, earlier.parts.len());
        match self.send_parts(earlier, journal) {
            Err(Error::UploadRefused { .. }) => {
                tracing::warn!("the earlier upload of {} has expired, so it starts again", self.file.name);
                journal.remove();
                Ok(false)
            }
            sent => sent.map(|()| true),
        }
    }

    fn covers_the_file(&self, upload: &Multipart) -> bool {
        upload.part_bytes > 0 && self.file.bytes.div_ceil(upload.part_bytes) == upload.parts.len() as u64
    }

    /// `None` if the file goes in one piece.
    fn parts_of(&self, upload: &Action) -> Result<Option<Multipart>> {
        let Some(fields) = &upload.header else { return Ok(None) };
        let Some(size) = fields.get("chunk_size") else { return Ok(None) };
        let part_bytes = size.as_u64().or_else(|| size.as_str()?.parse().ok()).unwrap_or(0);
        let numbered =
            |(key, address): (&String, &Json)| Some((key.parse::<u32>().ok()?, address.as_str()?.to_owned()));
        let addresses: BTreeMap<_, _> = fields.iter().filter_map(numbered).collect();
        let parts = addresses.into_values().map(|address| Part { address, etag: None }).collect();
        let parts = Multipart { part_bytes, parts, completion: upload.href.clone() };
        if !self.covers_the_file(&parts) {
            return Err(Error::upload(
                &upload.href,
                "the parts that the Hub asks for do not make up the file",
            ));
        }
        Ok(Some(parts))
    }

    fn send_parts(&self, upload: Multipart, journal: &Journal) -> Result<()> {
        let part_bytes = upload.part_bytes;
        let range = |nth: usize| {
            nth as u64 * part_bytes..self.file.bytes.min((nth as u64 + 1).saturating_mul(part_bytes))
        };
        let mut missing: Vec<_> = upload.parts.iter().cloned().enumerate().collect();
        missing.retain(|(_, part)| part.etag.is_none());
        let missing_bytes: u64 = missing.iter().map(|(nth, _)| range(*nth).end - range(*nth).start).sum();
        let count = self.counter(self.file.bytes - missing_bytes);
        let upload = Mutex::new(upload);
        each_at_once(&missing, |(nth, Part { address, .. })| {
            let etag = self.client.put(address, &self.file.path, range(*nth), &count)?.etag;
            let etag = etag.ok_or_else(|| Error::upload(address, "the store gave the part no ETag"))?;
            let mut upload = locked(&upload);
            upload.parts[*nth].etag = Some(etag);
            journal.write(&upload);
            Ok(())
        })?;

        let upload = locked(&upload);
        let parts =
            (1..).zip(&upload.parts).map(|(number, part)| json!({ "partNumber": number, "etag": part.etag }));
        let request = json!({ "oid": self.sha256, "parts": parts.collect::<Vec<_>>() });
        self.client.post(&upload.completion, LFS_JSON, &request.to_string())?.accepted().map(drop)
    }

    /// Adds to the bytes that have been sent, and reports them.
    fn counter(&self, start: u64) -> impl Fn(i64) + Sync {
        let sent = AtomicI64::new(start as i64);
        move |bytes| {
            let done = (sent.fetch_add(bytes, Ordering::Relaxed) + bytes) as u64;
            (self.report)(DownloadProgress { name: &self.file.name, done, total: self.file.bytes });
        }
    }
}
