//! The environment variables of Python's `huggingface_hub`, read as that library reads them.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;

/// The most that is read of a token file, which may be a pipe or a device.
const MAX_TOKEN_BYTES: u64 = 1 << 16;

pub(super) struct Settings {
    pub cache_root: PathBuf,
    pub is_offline: bool,
    pub endpoint: String,
    pub token: Option<String>,
    /// The comma-separated hosts that are contacted without a proxy.
    pub no_proxy: String,
}

impl Settings {
    /// Reads the variables through `get_variable`. An empty variable counts as unset. Returns
    /// `None` if neither a variable nor the home directory locates the cache.
    pub fn from_environment(get_variable: impl Fn(&str) -> Option<OsString>) -> Option<Self> {
        let get_variable = |name: &str| get_variable(name).filter(|value| !value.is_empty());
        let get_text = |name: &str| Some(get_variable(name)?.to_string_lossy().trim().to_owned());
        let is_enabled = |name| {
            let value = get_text(name).unwrap_or_default().to_lowercase();
            matches!(&*value, "1" | "on" | "yes" | "true")
        };
        let home_variable = if cfg!(windows) { "USERPROFILE" } else { "HOME" };
        let home = get_variable(home_variable).map(PathBuf::from);
        let home = home.or_else(std::env::home_dir);
        let get_path = |name| {
            let path = PathBuf::from(get_variable(name)?);
            Some(match (path.strip_prefix("~"), &home) {
                (Ok(relative_path), Some(home)) => home.join(relative_path),
                _ => path,
            })
        };

        let user_cache = get_path("XDG_CACHE_HOME").or_else(|| Some(home.as_ref()?.join(".cache")));
        let hf_home = get_path("HF_HOME").or_else(|| Some(user_cache?.join("huggingface")));
        let cache_root = get_path("HF_HUB_CACHE")
            .or_else(|| get_path("HUGGINGFACE_HUB_CACHE"))
            .or_else(|| Some(hf_home.as_ref()?.join("hub")))?;
        let read_token_file = || {
            let path = get_path("HF_TOKEN_PATH").or_else(|| Some(hf_home?.join("token")))?;
            let file = File::open(path).ok()?.take(MAX_TOKEN_BYTES);
            Some(io::read_to_string(file).ok()?.trim().to_owned())
        };
        let token = match is_enabled("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
            true => None,
            false => get_text("HF_TOKEN").or_else(read_token_file),
        };
        Some(Self {
            cache_root,
            is_offline: is_enabled("HF_HUB_OFFLINE"),
            endpoint: get_text("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()),
            token: token.filter(|token| !token.is_empty()),
            no_proxy: get_text("no_proxy")
                .or(get_text("NO_PROXY"))
                .unwrap_or_default(),
        })
    }
}
