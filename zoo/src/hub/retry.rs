//! Classification of download failures, and exponential backoff with huggingface_hub's parameters.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::Duration;

const MAX_RETRIES: u32 = 5;
const INITIAL_DELAY: Duration = Duration::from_secs(1);
const MAX_DELAY: Duration = Duration::from_secs(8);
/// The longest delay that a server may request, which is the hub's rate-limit window.
const MAX_REQUESTED_DELAY: Duration = Duration::from_secs(300);

/// Why one attempt failed.
#[derive(Debug)]
pub(super) struct Failure {
    pub kind: FailureKind,
    pub message: String,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum FailureKind {
    /// Another attempt would fail in the same way.
    Permanent,
    /// Status 404. The hub names the `commit` if the repository exists and lacks the file.
    NotFound { commit: Option<String> },
    /// Another attempt may succeed. It waits for `retry_after`, if the server specified that.
    Transient { retry_after: Option<Duration> },
    /// The server sent something other than the file. Only one retry follows, since it transfers
    /// the whole file again.
    Corrupt,
}

impl FailureKind {
    pub const TRANSIENT: Self = Self::Transient { retry_after: None };

    pub fn with_message(self, message: String) -> Failure {
        Failure {
            kind: self,
            message,
        }
    }

    /// Timeouts and dropped connections are transient. An unknown host, a refused connection and
    /// a TLS error are reported at once.
    pub fn from_transport_error(error: &ureq::Error) -> Self {
        match error {
            ureq::Error::Timeout(_) | ureq::Error::Protocol(_) => Self::TRANSIENT,
            ureq::Error::Io(error) => match error.kind() {
                ErrorKind::ConnectionReset
                | ErrorKind::ConnectionAborted
                | ErrorKind::BrokenPipe
                | ErrorKind::TimedOut
                | ErrorKind::UnexpectedEof => Self::TRANSIENT,
                _ => Self::Permanent,
            },
            _ => Self::Permanent,
        }
    }
}

impl Failure {
    pub fn is_transient(&self) -> bool {
        matches!(self.kind, FailureKind::Transient { .. })
    }

    /// Returns a converter for the I/O errors of the local file `path`.
    pub fn for_path(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| FailureKind::Permanent.with_message(format!("{}: {cause}", path.display()))
    }
}

/// The retry state of one download.
#[derive(Default)]
pub(super) struct Backoff {
    retry_count: u32,
    has_seen_corruption: bool,
    max_received_bytes: u64,
}

impl Backoff {
    /// Returns the delay before the next attempt, or `None` if there must be none. The retry count
    /// restarts whenever `received_bytes`, the size of the partial file, reaches a new maximum.
    pub fn next_delay(&mut self, kind: &FailureKind, received_bytes: u64) -> Option<Duration> {
        if received_bytes > self.max_received_bytes {
            (self.max_received_bytes, self.retry_count) = (received_bytes, 0);
        }
        let requested_delay = match *kind {
            _ if self.retry_count == MAX_RETRIES => return None,
            FailureKind::Permanent | FailureKind::NotFound { .. } => return None,
            FailureKind::Corrupt if self.has_seen_corruption => return None,
            FailureKind::Corrupt => {
                self.has_seen_corruption = true;
                None
            }
            FailureKind::Transient { retry_after } => retry_after,
        };
        let delay = (INITIAL_DELAY * (1 << self.retry_count)).min(MAX_DELAY);
        self.retry_count += 1;
        Some(requested_delay.map_or(delay, |delay| delay.min(MAX_REQUESTED_DELAY)))
    }
}
