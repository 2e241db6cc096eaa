//! The folder that a run writes to, and goes on from.

mod checkpoint;
mod lock;
mod log;
mod saves;
mod state_file;

use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use smolder_datasets::read_bounded;

use crate::Error;
use crate::event::Record;
use crate::tensorboard::TensorBoard;
use lock::{LOCK_FILE, WriterLock};

/// The version of the folder's layout, stored in `run.json`, the state and the weights.
const FORMAT: u32 = 2;
const SETTINGS: &str = "run.json";
/// Enough for a million class names.
const MAX_SETTINGS_BYTES: u64 = 256 << 20;
const METRICS: &str = "metrics.jsonl";
const STATE: &str = "state.safetensors";
/// Files are written here, and moved out once they are whole.
const SCRATCH: &str = ".saving";

/// Holds `run.json` (the settings), `metrics.jsonl` (a line for each [`Event`](crate::Event)), the
/// [latest](Self::LATEST) and the [best](Self::BEST) weights, and `state.safetensors` (all that
/// the next step depends on).
///
/// Each file is replaced whole or not at all, and only one process has a folder open: of several
/// ranks, rank 0.
#[derive(Debug)]
pub struct RunFolder {
    path: PathBuf,
    _lock: WriterLock,
    metrics: File,
    /// From the first event on, or from a restore.
    board: Option<TensorBoard>,
    /// Of the logged evaluations. The state holds it, so that a resume needs no metrics.
    record: Record,
    unlogged: usize,
    /// Whether the latest checkpoint is staged and not yet committed.
    has_pending: bool,
    /// Stored in each weights file.
    weights_metadata: serde_json::Value,
}

fn naming<T>(path: &Path, result: io::Result<T>) -> Result<T, Error> {
    result.map_err(|cause| Error::File {
        path: path.to_owned(),
        cause,
    })
}

fn unreadable(path: &Path, cause: impl Display) -> Error {
    Error::Unreadable {
        path: path.to_owned(),
        cause: cause.to_string(),
    }
}

fn damaged(cause: impl Display) -> String {
    format!("it is damaged ({cause})")
}

/// Reads a file of any size. A device or a pipe, which need not end, is refused.
fn read_regular_file(path: &Path) -> Result<Vec<u8>, Error> {
    let bytes = fs::metadata(path).and_then(|metadata| match metadata.is_file() {
        true => fs::read(path),
        false => Err(io::Error::other("it is not a regular file")),
    });
    bytes.map_err(|cause| unreadable(path, cause))
}

/// Makes the renames in `directory` durable, on systems that can open a directory.
fn sync_directory(directory: &Path) {
    drop(File::open(directory).and_then(|handle| handle.sync_all()));
}

/// Reads JSON that has a `format`.
fn versioned<T: DeserializeOwned>(json: &[u8]) -> Result<T, String> {
    #[derive(Deserialize)]
    struct Version {
        format: u32,
    }
    match serde_json::from_slice(json).map_err(damaged)? {
        Version { format: 1..=FORMAT } => serde_json::from_slice(json).map_err(damaged),
        Version { format } => Err(format!(
            "its format is {format}, and this version of Smolder reads 1 to {FORMAT}: use a newer one"
        )),
    }
}

impl RunFolder {
    /// The weights of the latest save, in f32 and under the module's own paths.
    pub const LATEST: &str = "model.safetensors";
    /// Those of the best evaluation.
    pub const BEST: &str = "best.safetensors";

    /// Refuses a path that holds anything, since a run never overwrites.
    pub fn check_free(path: &Path) -> Result<(), Error> {
        // What a run leaves if it is killed before it has its settings.
        let is_stub = |entry: fs::DirEntry| {
            entry.file_name() == SCRATCH
                || entry.file_name() == LOCK_FILE
                || (entry.file_name() == METRICS
                    && entry.metadata().is_ok_and(|file| file.len() == 0))
        };
        match fs::read_dir(path).map(|mut entries| entries.all(|entry| entry.is_ok_and(is_stub))) {
            Ok(true) => Ok(()),
            Ok(false) => Err(Error::Occupied(path.to_owned())),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
            Err(cause) => naming(path, Err(cause)),
        }
    }

    /// Creates the folder, and [stores](Self::set_settings) `settings`.
    pub fn create(path: &Path, settings: &impl Serialize) -> Result<Self, Error> {
        Self::check_free(path)?;
        naming(path, fs::create_dir_all(path))?;
        let folder = Self::lock(path)?;
        // Another run may have come and gone since the first look.
        Self::check_free(path)?;
        folder.set_settings(settings)?;
        Ok(folder)
    }

    /// Opens a run's folder, for a [`Trainer`](crate::Trainer) to go on from its last save.
    pub fn resume(path: &Path) -> Result<Self, Error> {
        Self::settings::<IgnoredAny>(path)?;
        Self::lock(path)
    }

    fn lock(path: &Path) -> Result<Self, Error> {
        let lock = WriterLock::acquire(path)?;
        let file = path.join(METRICS);
        // Not in append mode: on Windows such a handle lacks the access that `set_len` needs.
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(false);
        Ok(Self {
            path: path.to_owned(),
            _lock: lock,
            metrics: naming(&file, options.open(&file))?,
            board: None,
            record: Record::default(),
            unlogged: 0,
            has_pending: Self::find_pending_checkpoint(path),
            weights_metadata: serde_json::Value::Null,
        })
    }

    /// The settings of the run in `path`.
    pub fn settings<S: DeserializeOwned>(path: &Path) -> Result<S, Error> {
        let file = path.join(SETTINGS);
        let json =
            read_bounded(&file, MAX_SETTINGS_BYTES).map_err(|cause| unreadable(&file, cause))?;
        versioned::<IgnoredAny>(&json).map_err(|cause| unreadable(&file, cause))?;
        serde_json::from_slice(&json).map_err(|cause| {
            let cause = format!(
                "it does not hold the expected settings ({cause}). A run that a Rust program wrote \
                 has only those that it passed to `RunFolder::create`"
            );
            unreadable(&file, cause)
        })
    }

    /// The bytes of a run's file of weights, unless it is damaged or of a newer format.
    pub fn read_weights(file: &Path) -> Result<Vec<u8>, Error> {
        let bytes = read_regular_file(file)?;
        smolder_layers::checksummed::read::<IgnoredAny>(&bytes)
            .map_err(|cause| unreadable(file, cause))?;
        Ok(bytes)
    }

    /// Replaces the settings, which must serialise as a map.
    pub fn set_settings(&self, settings: &impl Serialize) -> Result<(), Error> {
        #[derive(Serialize)]
        struct Versioned<'a, S> {
            format: u32,
            #[serde(flatten)]
            settings: &'a S,
        }
        let versioned = Versioned {
            format: FORMAT,
            settings,
        };
        self.publish(&self.path.join(SETTINGS), |file| {
            fs::write(file, serde_json::to_vec_pretty(&versioned)?)
        })
    }

    /// Stores a file that the run needs, such as its tokenizer.
    pub fn attach(&self, name: &str, bytes: &[u8]) -> Result<(), Error> {
        self.publish(&self.path.join(name), |file| fs::write(file, bytes))
    }

    /// Replaces `target` atomically with the file that `write` creates.
    fn publish(
        &self,
        target: &Path,
        write: impl FnOnce(&Path) -> io::Result<()>,
    ) -> Result<(), Error> {
        self.with_scratch_directory(|scratch| {
            let draft = scratch.join("draft");
            let written = self.write_synced(&draft, write);
            naming(target, written.and_then(|()| fs::rename(&draft, target)))
        })?;
        target.parent().into_iter().for_each(sync_directory);
        Ok(())
    }

    /// Calls `work` with an empty directory, and removes what it leaves there.
    fn with_scratch_directory(
        &self,
        work: impl FnOnce(&Path) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let scratch = self.path.join(SCRATCH);
        drop(fs::remove_dir_all(&scratch));
        let outcome = naming(&scratch, fs::create_dir(&scratch)).and_then(|()| work(&scratch));
        drop(fs::remove_dir_all(&scratch));
        outcome
    }

    /// Lets `write` create `file`, and flushes that to the disk.
    fn write_synced(
        &self,
        file: &Path,
        write: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<()> {
        write(file)?;
        // safetensors makes a file that no other user can read. Some file systems have no modes.
        drop(fs::set_permissions(
            file,
            self.metrics.metadata()?.permissions(),
        ));
        // Windows flushes only through a handle with write access.
        File::options().write(true).open(file)?.sync_all()
    }
}
