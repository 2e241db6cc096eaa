//! A resumable, verified download into the cache.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use ureq::http::StatusCode;

use super::cache::Cache;
use super::checksum::{Checksum, is_html};
use super::client::{Client, MAX_REDIRECTS, get_header, parse_commit, parse_header};
use super::retry::{Backoff, Failure, FailureKind};

/// The limit on a body whose size no header announces.
const MAX_UNANNOUNCED_BYTES: u64 = 4 << 30;

pub(super) struct Downloader<'a> {
    pub client: Client<'a>,
    pub cache: &'a Cache,
    pub show_progress: bool,
    /// Waits between two attempts.
    pub sleep: fn(Duration),
}

/// A file at one commit, so that a later commit cannot change it during the download.
struct RemoteFile {
    commit: String,
    path: String,
    size: Option<u64>,
    checksum: Option<Checksum>,
}

impl Downloader<'_> {
    /// Downloads the file `name` of the repository's main branch, and returns its cached path.
    pub fn download(&self, repository: &str, name: &str) -> Result<PathBuf, Failure> {
        let (cache, path) = (self.cache, format!("/{repository}/resolve/main/{name}"));
        let remote = self.retry(|| self.fetch_metadata(&path), || 0)?;
        let directory = cache.snapshot_directory(&remote.commit);
        fs::create_dir_all(&directory).map_err(Failure::for_path(&directory))?;

        // Of several ranks or programs, one downloads and the others then find the file.
        let lock = cache.lock_file(name);
        let _lock = lock.map_err(Failure::for_path(&cache.lock_directory))?;
        let file = directory.join(name);
        if !file.exists() {
            // Only a verified file gets the name that the cache looks for.
            let partial_path = directory.join(format!("{name}.part"));
            let get_received_bytes = || fs::metadata(&partial_path).map_or(0, |file| file.len());
            self.retry(|| self.complete(&remote, &partial_path), get_received_bytes)?;
            fs::rename(&partial_path, &file).map_err(Failure::for_path(&file))?;
        }
        let written = cache.write_main_ref(&remote.commit);
        written.map_err(Failure::for_path(&cache.directory))?;
        Ok(file)
    }

    fn retry<T>(
        &self,
        attempt: impl Fn() -> Result<T, Failure>,
        get_received_bytes: impl Fn() -> u64,
    ) -> Result<T, Failure> {
        let mut backoff = Backoff::default();
        loop {
            let failure = match attempt() {
                Ok(value) => return Ok(value),
                Err(failure) => failure,
            };
            let delay = backoff.next_delay(&failure.kind, get_received_bytes());
            (self.sleep)(delay.ok_or(failure)?);
        }
    }

    /// Follows redirects within the hub until the commit and the size are known. The hub redirects
    /// a renamed repository without either, and a small file without its size.
    fn fetch_metadata(&self, initial_path: &str) -> Result<RemoteFile, Failure> {
        let (mut path, mut remote) = (initial_path.to_owned(), None::<RemoteFile>);
        for _ in 0..MAX_REDIRECTS {
            let response = match self.client.head(&path) {
                // A mirror may serve the target of its redirect to GET requests only.
                Err(failure) if remote.is_some() && !failure.is_transient() => break,
                response => response?,
            };
            if let Some(commit) = parse_commit(&response) {
                remote.get_or_insert_with(|| RemoteFile {
                    path: path.replace("/resolve/main/", &format!("/resolve/{commit}/")),
                    commit,
                    size: None,
                    checksum: None,
                });
            }
            if let Some(remote) = &mut remote {
                // The standard headers of a redirect describe its own body.
                let is_file = response.status() == StatusCode::OK;
                let etag = get_header(&response, "x-linked-etag")
                    .or(get_header(&response, "etag").filter(|_| is_file));
                remote.checksum = (remote.checksum.take()).or(etag.and_then(Checksum::from_etag));
                remote.size = parse_header(&response, "x-linked-size").or(parse_header(
                    &response,
                    "content-length",
                )
                .filter(|_| is_file));
            }
            let has_size = remote.as_ref().is_some_and(|remote| remote.size.is_some());
            match get_header(&response, "location") {
                Some(location) if !has_size && location.starts_with('/') => path = location.into(),
                _ => break,
            }
        }
        remote.ok_or_else(|| {
            FailureKind::Permanent.with_message(format!(
                "{}: the response has no X-Repo-Commit header; check HF_ENDPOINT, and whether the \
                 network requires a login",
                self.client.format_url(initial_path)
            ))
        })
    }

    /// One attempt to complete and verify the partial file. A corrupt one is deleted.
    fn complete(&self, remote: &RemoteFile, partial_path: &Path) -> Result<(), Failure> {
        let result = self.transfer(remote, partial_path).and_then(|file| {
            let defect = find_defect(remote, &file).map_err(Failure::for_path(partial_path))?;
            match defect {
                Some(defect) => Err(self.describe_failure(FailureKind::Corrupt, remote, &defect)),
                None => file.sync_all().map_err(Failure::for_path(partial_path)),
            }
        });
        if let Err(failure) = &result
            && failure.kind == FailureKind::Corrupt
        {
            fs::remove_file(partial_path).map_err(Failure::for_path(partial_path))?;
        }
        result
    }

    fn describe_failure(&self, kind: FailureKind, remote: &RemoteFile, cause: &str) -> Failure {
        kind.with_message(format!("{}: {cause}", self.client.format_url(&remote.path)))
    }

    /// Appends the missing bytes to the partial file, and never more than the announced size.
    fn transfer(&self, remote: &RemoteFile, partial_path: &Path) -> Result<File, Failure> {
        let io_failure = Failure::for_path(partial_path);
        let fail = |kind, cause: String| Err(self.describe_failure(kind, remote, &cause));
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(false);
        let mut file = options.open(partial_path).map_err(&io_failure)?;
        let partial_size = file.metadata().map_err(&io_failure)?.len();
        let can_resume = remote.size.is_some_and(|size| partial_size < size);
        let offset = if can_resume { partial_size } else { 0 };

        let response = self.client.get(&remote.path, offset)?;
        // A server may ignore the range and send the whole file.
        let is_range = response.status() == StatusCode::PARTIAL_CONTENT;
        let mut position = if is_range { offset } else { 0 };
        if let Some(range) = get_header(&response, "content-range")
            && !range.starts_with(&format!("bytes {position}-"))
        {
            let cause = format!("expected a range from byte {position}, got {range:?}");
            return fail(FailureKind::Corrupt, cause);
        }
        let content_length = parse_header(&response, "content-length");
        let response_size = content_length.map(|length| length.saturating_add(position));
        if let (Some(expected), Some(actual)) = (remote.size, response_size)
            && expected != actual
        {
            let cause = format!("expected {expected} bytes, but the response has {actual}");
            return fail(FailureKind::Corrupt, cause);
        }
        file.set_len(position).map_err(&io_failure)?;
        file.seek(SeekFrom::Start(position)).map_err(&io_failure)?;

        let size = remote.size.or(response_size);
        let max_size = size.unwrap_or(MAX_UNANNOUNCED_BYTES);
        // The bar clears itself when it is dropped.
        let bar = create_progress_bar(size.filter(|_| self.show_progress)).with_position(position);
        let (mut body, mut buffer) = (response.into_body().into_reader(), vec![0; 1 << 16]);
        loop {
            let length = match body.read(&mut buffer) {
                Ok(0) => break,
                Ok(length) => length,
                Err(error) => {
                    let cause = format!("the transfer failed after {position} bytes: {error}");
                    return fail(FailureKind::TRANSIENT, cause);
                }
            };
            position += length as u64;
            if position > max_size {
                let cause = format!("the response exceeds the expected {max_size} bytes");
                return fail(FailureKind::Corrupt, cause);
            }
            file.write_all(&buffer[..length]).map_err(&io_failure)?;
            bar.set_position(position);
        }
        match size {
            Some(size) if position < size => match is_html(&file).map_err(&io_failure)? {
                true => fail(FailureKind::Corrupt, HTML_DEFECT.into()),
                false => {
                    let cause = format!("the response ended after {position} of {size} bytes");
                    fail(FailureKind::TRANSIENT, cause)
                }
            },
            _ => Ok(file),
        }
    }
}

const HTML_DEFECT: &str =
    "the response is an HTML page; check whether the network requires a login";

/// Returns why the complete `file` cannot be the remote one, if there is a reason.
fn find_defect(remote: &RemoteFile, file: &File) -> std::io::Result<Option<String>> {
    Ok(match &remote.checksum {
        _ if is_html(file)? => Some(HTML_DEFECT.into()),
        Some(checksum) if !checksum.matches(file)? => Some(format!(
            "the downloaded data does not match the announced checksum {checksum}"
        )),
        _ => None,
    })
}

/// The bar is hidden without a `size`.
fn create_progress_bar(size: Option<u64>) -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}");
    let bar = size.map_or_else(ProgressBar::hidden, ProgressBar::new);
    bar.with_style(style.expect("the template is valid"))
}
