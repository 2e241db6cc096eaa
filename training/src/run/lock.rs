//! The lock that gives a run directory one writer at a time.

use std::fs::{File, TryLockError};
use std::path::Path;

use super::naming;
use crate::Error;

/// An empty file that nothing reads, since a lock on Windows blocks all other handles. It is never
/// removed: two processes could then each lock a different file of this name.
pub(super) const LOCK_FILE: &str = ".smolder.lock";

/// Held until it is dropped, or the process ends.
#[derive(Debug)]
pub(super) struct WriterLock {
    _handles: Vec<File>,
}

impl WriterLock {
    pub fn acquire(directory: &Path) -> Result<Self, Error> {
        let path = directory.join(LOCK_FILE);
        // Windows and NFS grant an exclusive lock to a handle with write access.
        let mut options = File::options();
        let file = options.write(true).create(true).truncate(false).open(&path);
        let mut handles = vec![naming(&path, file)?];
        // Unix can lock the directory too, which still holds if the lock file is deleted.
        handles.extend(File::open(directory).ok());
        // Any other error means that the file system has no locks.
        let is_held = |handle: &File| matches!(handle.try_lock(), Err(TryLockError::WouldBlock));
        match handles.iter().any(is_held) {
            true => Err(Error::InUse(directory.to_owned())),
            false => Ok(Self { _handles: handles }),
        }
    }
}
