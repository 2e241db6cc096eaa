//! Looks a repository's files up in the cache, and downloads those that are missing.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use super::cache::Cache;
use super::client::Client;
use super::download::Downloader;
use super::retry::{Failure, FailureKind};
use super::settings::Settings;
use crate::Error;

pub(super) struct Repository {
    name: String,
    settings: Settings,
    cache: Cache,
    sleep: fn(Duration),
}

fn create_error(repository: &str, cause: String) -> Error {
    Error::Download {
        repository: repository.to_owned(),
        cause,
    }
}

impl Repository {
    pub fn from_environment(name: &str) -> Result<Self, Error> {
        Self::new(name, |name| std::env::var_os(name), std::thread::sleep)
    }

    /// `get_variable` reads the environment, and `sleep` waits between two attempts.
    pub fn new(
        name: &str,
        get_variable: impl Fn(&str) -> Option<OsString>,
        sleep: fn(Duration),
    ) -> Result<Self, Error> {
        let settings = Settings::from_environment(get_variable)
            .ok_or_else(|| create_error(name, "there is no home directory: set HF_HOME".into()))?;
        Ok(Self {
            name: name.to_owned(),
            cache: Cache::new(&settings.cache_root, name),
            settings,
            sleep,
        })
    }

    pub fn fetch(&self, file: &str, show_progress: bool) -> Result<PathBuf, Error> {
        if let Some(path) = self.cache.get(file) {
            return Ok(path);
        }
        if self.settings.is_offline {
            let root = self.settings.cache_root.display();
            let cause = format!("HF_HUB_OFFLINE is set, and its {file} is not in {root}");
            return Err(create_error(&self.name, cause));
        }
        let path = self.download(file, show_progress);
        path.map_err(|failure| create_error(&self.name, failure.message))
    }

    pub fn fetch_optional(&self, file: &str) -> Result<Option<PathBuf>, Error> {
        let cached = self.cache.get(file);
        if cached.is_some() || self.settings.is_offline || self.cache.is_marked_absent(file) {
            return Ok(cached);
        }
        let failure = match self.download(file, false) {
            Ok(path) => return Ok(Some(path)),
            Err(failure) => failure,
        };
        let FailureKind::NotFound { commit } = failure.kind else {
            let cause = format!(
                "{}; HF_HUB_OFFLINE=1 uses only cached files",
                failure.message
            );
            return Err(create_error(&self.name, cause));
        };
        // A mirror may not name the commit.
        if let Some(commit) = commit.or_else(|| self.cache.read_main_ref()) {
            // The marker only saves a request, so a read-only cache is no error.
            let _ = self.cache.mark_absent(&commit, file);
        }
        Ok(None)
    }

    fn download(&self, file: &str, show_progress: bool) -> Result<PathBuf, Failure> {
        let downloader = Downloader {
            client: Client::new(&self.settings),
            cache: &self.cache,
            show_progress,
            sleep: self.sleep,
        };
        downloader.download(&self.name, file)
    }
}
