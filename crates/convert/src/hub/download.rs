//! Downloads one file into the cache's `blobs`, resuming what an earlier run left.
//!
//! Invariant: bytes gather in `NAME.incomplete`, and become `NAME` only once they have the right hash.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

use hf2q_formats::Error as FileError;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::client::{BACK_OFF, Client, Identity, Remote, header, network};
use super::is_hex;
use crate::cache::{hex, lock};
use crate::{Error, Progress, Report, Result, Stage};

/// How often a whole file is fetched before a wrong hash is given up on.
const TRIES: usize = 3;
const BUFFER_BYTES: usize = 1 << 20;

struct Download<'a> {
    client: &'a Client,
    remote: Remote<'a>,
    identity: Identity,
    partial: PathBuf,
    report: Report<'a>,
}

/// Makes sure that the cache holds the file's blob, and gives the blob's name.
pub fn fetch(client: &Client, cache: &Path, remote: Remote, report: Report) -> Result<String> {
    let identity = client.identify(remote)?;
    let Identity { etag, size } = &identity;
    // A tag that is no hash may mean nothing beyond its own address.
    let is_hash = is_hex(etag, 40) || is_hex(etag, 64);
    let name = if is_hash {
        etag.clone()
    } else {
        hex(&Sha256::digest(format!("{} {etag}", client.url(remote)))[..16])
    };
    let blobs = cache.join(remote.repo.as_folder()).join("blobs");
    let blob = blobs.join(&name);
    let _held = lock(&cache.join(".locks").join(remote.repo.as_folder()).join(format!("{name}.lock")))?;
    if !blob.metadata().is_ok_and(|found| found.len() == *size) {
        fs::create_dir_all(&blobs).map_err(FileError::writing(&blobs))?;
        let download =
            Download { client, remote, identity, partial: blobs.join(format!("{name}.incomplete")), report };
        download.run()?;
        fs::rename(&download.partial, &blob).map_err(FileError::writing(&blob))?;
    }
    Ok(name)
}

impl Download<'_> {
    fn run(&self) -> Result<()> {
        let failed = FileError::writing(&self.partial);
        for _ in 0..TRIES {
            let opened =
                File::options().create(true).truncate(false).read(true).write(true).open(&self.partial);
            let mut file = opened.map_err(&failed)?;
            self.complete(&mut file)?;
            if self.is_right(&mut file).map_err(&failed)? {
                return Ok(file.sync_all().map_err(&failed)?);
            }
            drop(file);
            fs::remove_file(&self.partial).map_err(&failed)?;
        }
        Err(Error::Corrupt { repo: self.remote.repo.to_string(), file: self.remote.name.into() })
    }

    /// Fetches until the file is long enough. A broken transfer is tried again for as long as it gains ground.
    fn complete(&self, file: &mut File) -> Result<()> {
        let (mut furthest, mut waits) = (0, BACK_OFF.iter());
        loop {
            let have = file.seek(io::SeekFrom::End(0)).map_err(FileError::writing(&self.partial))?;
            if have >= self.identity.size {
                return Ok(());
            }
            if have > furthest {
                (furthest, waits) = (have, BACK_OFF.iter());
            }
            if let Err(cause) = self.transfer(file, have)? {
                std::thread::sleep(
                    *waits.next().ok_or_else(|| network(&self.client.url(self.remote), cause))?,
                );
            }
        }
    }

    /// One request. The inner error is a transfer that broke off.
    fn transfer(&self, file: &mut File, have: u64) -> Result<io::Result<()>> {
        let failed = FileError::writing(&self.partial);
        let response = self.client.get(self.remote, have)?;
        let range = header(response.headers(), "content-range").filter(|_| response.status() == 206);
        let start =
            range.map_or(Some(0), |range| range.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok());
        let Some(mut done) = start.filter(|start| *start <= have) else {
            return Ok(Err(io::Error::other("the server sent another range than was asked for")));
        };
        file.set_len(done).and_then(|()| file.seek(io::SeekFrom::End(0))).map_err(&failed)?;

        let total = self.identity.size;
        let mut body = response.into_body().into_reader().take(total - done);
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            (self.report)(Progress { stage: Stage::Download, name: self.remote.name, done, total });
            match body.read(&mut buffer) {
                Ok(0) if done == total => return Ok(Ok(())),
                Ok(0) => return Ok(Err(io::ErrorKind::UnexpectedEof.into())),
                Ok(count) => {
                    file.write_all(&buffer[..count]).map_err(&failed)?;
                    done += count as u64;
                }
                Err(error) => return Ok(Err(error)),
            }
        }
    }

    fn is_right(&self, file: &mut File) -> io::Result<bool> {
        let Identity { etag, size } = &self.identity;
        if file.metadata()?.len() != *size {
            return Ok(false);
        }
        let hash = match etag {
            _ if is_hex(etag, 64) => digest(Sha256::new(), file)?,
            _ if is_hex(etag, 40) => digest(Sha1::new_with_prefix(format!("blob {size}\0")), file)?,
            _ => return Ok(true),
        };
        Ok(hash.eq_ignore_ascii_case(etag))
    }
}

fn digest(mut hash: impl Digest, file: &mut File) -> io::Result<String> {
    let mut buffer = vec![0; BUFFER_BYTES];
    file.rewind()?;
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(hex(&hash.finalize())),
            count => hash.update(&buffer[..count]),
        }
    }
}
