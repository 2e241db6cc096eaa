//! A repository's directory in the cache of Python's `huggingface_hub`.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

pub(super) struct Cache {
    pub directory: PathBuf,
    pub lock_directory: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, repository: &str) -> Self {
        let name = format!("models--{}", repository.replace('/', "--"));
        Self {
            directory: root.join(&name),
            lock_directory: root.join(".locks").join(name),
        }
    }

    pub fn snapshot_directory(&self, commit: &str) -> PathBuf {
        self.directory.join("snapshots").join(commit)
    }

    /// The file at the commit that the main branch last had, if it is there.
    pub fn get(&self, name: &str) -> Option<PathBuf> {
        let file = self.snapshot_directory(&self.read_main_ref()?).join(name);
        file.is_file().then_some(file)
    }

    /// Whether the hub has reported that the cached commit of the main branch has no file `name`.
    pub fn is_marked_absent(&self, name: &str) -> bool {
        let commit = self.read_main_ref();
        commit.is_some_and(|commit| self.get_marker_directory(&commit).join(name).is_file())
    }

    pub fn mark_absent(&self, commit: &str, name: &str) -> io::Result<()> {
        let directory = self.get_marker_directory(commit);
        fs::create_dir_all(&directory)?;
        fs::write(directory.join(name), "")
    }

    fn get_marker_directory(&self, commit: &str) -> PathBuf {
        self.directory.join(".no_exist").join(commit)
    }

    pub fn read_main_ref(&self) -> Option<String> {
        let commit = fs::read_to_string(self.directory.join("refs/main")).ok()?;
        Some(commit.trim().to_owned())
    }

    pub fn write_main_ref(&self, commit: &str) -> io::Result<()> {
        fs::create_dir_all(self.directory.join("refs"))?;
        fs::write(self.directory.join("refs/main"), commit)
    }

    /// Waits for the exclusive right to download the file `name`, which lasts until the result is
    /// dropped. The lock has a file of its own, since the partial file is renamed or deleted.
    pub fn lock_file(&self, name: &str) -> io::Result<File> {
        fs::create_dir_all(&self.lock_directory)?;
        let lock = File::create(self.lock_directory.join(format!("{name}.lock")))?;
        lock.lock().map(|()| lock)
    }
}
