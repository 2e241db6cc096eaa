//! A hub on the loopback interface that fails as a test specifies.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tempfile::TempDir;

use super::repository::Repository;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const SIZE: usize = 3000;
/// Of [`create_contents`], from `sha256sum` and `git hash-object`.
const SHA256: &str = "e8ca4bf83f56152c01649f88bd7c91b15ae8137d9a709572e04fae55894ea75e";
const BLOB_ID: &str = "32b86c349847ab62ce926776b2dc42e7e24d4b98";
const LOGIN_PAGE: &str = "\n<!DOCTYPE html><html><body>Log in</body></html>";

/// The response to a request for the file's bytes.
#[derive(Clone, Copy, Debug)]
pub enum Reply {
    Complete,
    /// Stops after this many bytes.
    Truncated(usize),
    /// As `Truncated`, without a `Content-Length`.
    TruncatedWithoutLength(usize),
    IgnoringRange,
    /// Claims a range from byte 1.
    WrongRange,
    /// Has the right length, and one wrong bit.
    Corrupted,
    LoginPage,
    LoginPageWithoutLength,
    /// Continues after the file until the client disconnects, or for 1 GiB.
    Oversized,
    /// A status line, optionally followed by headers.
    Status(&'static str),
    Disconnect,
}

#[derive(Default)]
struct State {
    /// For the next requests for the bytes. `Complete` follows them.
    replies: Vec<Reply>,
    /// For the next HEAD requests.
    head_statuses: Vec<&'static str>,
    /// The request line and headers of each request.
    requests: Vec<String>,
    excess_bytes: usize,
}

pub struct MockHub {
    pub endpoint: String,
    pub home: TempDir,
    state: Arc<Mutex<State>>,
}

pub fn create_contents() -> Vec<u8> {
    (0..SIZE).map(|index| (index % 251) as u8).collect()
}

pub fn parse_range_start(request: &str) -> Option<usize> {
    let (_, range) = request.split_once("range: bytes=")?;
    range.split_once('-')?.0.parse().ok()
}

/// The repositories are `lfs` and `small`, with the hub's headers for those kinds of file; `direct`,
/// without a redirect; `opaque` and `unsized`, without a checksum; `renamed`; and `private`.
fn create_head_response(path: &str) -> String {
    let commit = format!("x-repo-commit: {COMMIT}");
    let redirect_headers =
        "etag: W/\"ffffffffffffffffffffffffffffffffffffffff\"\r\ncontent-length: 9";
    match path
        .trim_start_matches("/owner/")
        .split('/')
        .next()
        .unwrap()
    {
        _ if path.ends_with("/absent") => format!("404 Not Found\r\n{commit}"),
        "lfs" => format!(
            "302 Found\r\nlocation: /bytes\r\n{commit}\r\nx-linked-size: {SIZE}\r\n\
             x-linked-etag: \"{SHA256}\"\r\n{redirect_headers}"
        ),
        "small" => format!(
            "307 Temporary Redirect\r\nlocation: /owner/resolve-cache\r\n{commit}\r\n\
             x-linked-etag: \"{BLOB_ID}\"\r\n{redirect_headers}"
        ),
        "resolve-cache" => format!("200 OK\r\ncontent-length: {SIZE}"),
        "direct" => {
            format!("200 OK\r\n{commit}\r\netag: W/\"{BLOB_ID}\"\r\ncontent-length: {SIZE}")
        }
        "opaque" => format!("200 OK\r\n{commit}\r\netag: \"v1\"\r\ncontent-length: {SIZE}"),
        "unsized" => format!("302 Found\r\nlocation: /bytes\r\n{commit}"),
        "renamed" => "307 Temporary Redirect\r\nlocation: /owner/lfs/resolve/main/file".into(),
        "private" => "401 Unauthorized".into(),
        _ => "404 Not Found".into(),
    }
}

/// Returns the status line with the headers, and the body.
fn create_response(request: &str, reply: Reply) -> (String, Vec<u8>) {
    let range_start = parse_range_start(request).filter(|_| !matches!(reply, Reply::IgnoringRange));
    let format_range = |start| {
        let end = SIZE - 1;
        format!("206 Partial Content\r\ncontent-range: bytes {start}-{end}/{SIZE}")
    };
    let status = range_start.map_or("200 OK".into(), format_range);
    let mut body = create_contents().split_off(range_start.unwrap_or(0));
    let add_length = |status: &str, length| format!("{status}\r\ncontent-length: {length}");
    let head = add_length(&status, body.len());
    match reply {
        Reply::Complete | Reply::IgnoringRange | Reply::Disconnect => (head, body),
        Reply::Truncated(length) => (head, body[..length].into()),
        Reply::TruncatedWithoutLength(length) => (status, body[..length].into()),
        Reply::WrongRange => (add_length(&format_range(1), body.len()), body),
        Reply::Corrupted => {
            body[100] ^= 1;
            (head, body)
        }
        Reply::LoginPage => (add_length("200 OK", LOGIN_PAGE.len()), LOGIN_PAGE.into()),
        Reply::LoginPageWithoutLength => ("200 OK".into(), LOGIN_PAGE.into()),
        Reply::Oversized => (status, body),
        Reply::Status(status) => (add_length(status, 0), Vec::new()),
    }
}

fn serve(listener: &TcpListener, state: &Mutex<State>) {
    for mut stream in listener.incoming().flatten() {
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let (request, mut state) = (lines.join("\n"), state.lock().unwrap());
        state.requests.push(request.clone());
        let mut reply = Reply::Complete;
        let (head, body) = match request.split(' ').collect::<Vec<_>>()[..2] {
            _ if request.contains("Bearer expired") => ("401 Unauthorized".into(), Vec::new()),
            ["HEAD", path] => {
                let status = state.head_statuses.pop().map(String::from);
                (status.unwrap_or(create_head_response(path)), Vec::new())
            }
            ["GET", "/bytes"] => {
                reply = state.replies.pop().unwrap_or(reply);
                create_response(&request, reply)
            }
            ["GET", path] if path.ends_with(&format!("/resolve/{COMMIT}/file")) => {
                create_response("", Reply::Status("302 Found\r\nlocation: /bytes"))
            }
            _ => ("404 Not Found".into(), Vec::new()),
        };
        if matches!(reply, Reply::Disconnect) {
            continue;
        }
        let head = format!("HTTP/1.1 {head}\r\nconnection: close\r\n\r\n");
        // The client may reject a response by its headers and disconnect.
        let _ = stream.write_all(&[head.as_bytes(), &body].concat());
        while matches!(reply, Reply::Oversized)
            && state.excess_bytes < 1 << 30
            && let Ok(length) = stream.write(&[0; 1 << 16])
        {
            state.excess_bytes += length;
        }
    }
}

thread_local!(static DELAYS: RefCell<Vec<u64>> = const { RefCell::new(Vec::new()) });

/// Returns and clears the seconds that this thread's downloads asked to sleep.
pub fn take_delays() -> Vec<u64> {
    DELAYS.take()
}

impl MockHub {
    pub fn new(replies: &[Reply]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self {
            endpoint: format!("http://{}", listener.local_addr().unwrap()),
            home: tempfile::tempdir().unwrap(),
            state: Arc::default(),
        };
        hub.state.lock().unwrap().replies = replies.iter().rev().copied().collect();
        let state = hub.state.clone();
        std::thread::spawn(move || serve(&listener, &state));
        hub
    }

    pub fn fail_next_head_request(&self, status: &'static str) {
        self.state.lock().unwrap().head_statuses.push(status);
    }

    /// Opens the repository `owner/{name}`, with `variables` in the environment.
    pub fn open(&self, name: &str, variables: &[(&str, &str)]) -> Repository {
        let home = self.home.path().to_str().unwrap();
        let defaults = [
            ("HF_ENDPOINT", &*self.endpoint),
            ("HOME", home),
            ("USERPROFILE", home),
            ("NO_PROXY", "127.0.0.1"),
        ];
        let get_variable = |name: &str| {
            let mut pairs = variables.iter().chain(&defaults);
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.into())
        };
        let sleep = |delay: Duration| DELAYS.with_borrow_mut(|all| all.push(delay.as_secs()));
        Repository::new(&format!("owner/{name}"), get_variable, sleep).unwrap()
    }

    /// Fetches the one file of [`open`](Self::open)'s repository.
    pub fn fetch(&self, name: &str, variables: &[(&str, &str)]) -> Result<PathBuf, String> {
        let path = self.open(name, variables).fetch("file", false);
        path.map_err(|error| error.to_string())
    }

    pub fn snapshot_directory(&self, name: &str) -> PathBuf {
        let path = format!(".cache/huggingface/hub/models--owner--{name}/snapshots/{COMMIT}");
        self.home.path().join(path)
    }

    /// Returns the requests so far that start with `prefix`.
    pub fn find_requests(&self, prefix: &str) -> Vec<String> {
        let mut requests = self.state.lock().unwrap().requests.clone();
        requests.retain(|request| request.starts_with(prefix));
        requests
    }

    /// The bytes that [`Reply::Oversized`] could send after the file.
    pub fn excess_bytes(&self) -> usize {
        self.state.lock().unwrap().excess_bytes
    }
}
