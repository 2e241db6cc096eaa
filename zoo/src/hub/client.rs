//! HTTP requests to the hub: proxies, authorization, and the meaning of error statuses.
//!
//! The crate hf-hub would bring an async runtime into every program that uses the zoo.

use std::cell::Cell;
use std::time::Duration;

use ureq::http::{Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy, RequestBuilder, typestate::WithoutBody};

use super::retry::{Failure, FailureKind};
use super::settings::Settings;

const TIMEOUT: Duration = Duration::from_secs(60);
pub(super) const MAX_REDIRECTS: u32 = 5;

pub(super) struct Client<'a> {
    settings: &'a Settings,
    /// Set by a 401 response to a request with the token. Later requests are anonymous.
    is_token_rejected: Cell<bool>,
}

pub(super) fn get_header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

pub(super) fn parse_header(response: &Response<Body>, name: &str) -> Option<u64> {
    get_header(response, name)?.parse().ok()
}

/// Returns `X-Repo-Commit` if it is a hash, since it becomes the name of a directory.
pub(super) fn parse_commit(response: &Response<Body>) -> Option<String> {
    let commit = get_header(response, "x-repo-commit")?;
    let is_hash = commit.len() >= 40 && commit.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_hash.then(|| commit.to_owned())
}

/// Whether `host` is one of the comma-separated `names`, or in its domain.
pub(super) fn is_listed(host: &str, names: &str) -> bool {
    let mut names = names
        .split(',')
        .map(|name| name.trim().trim_start_matches('.'));
    names.any(|name| name == "*" || format!(".{host}").ends_with(&format!(".{name}")))
}

/// Reads the hub's `RateLimit: "resolvers";r=0;t=SECONDS`, or else `Retry-After: SECONDS`.
fn parse_retry_after(response: &Response<Body>) -> Option<Duration> {
    let rate_limit = get_header(response, "ratelimit").unwrap_or_default();
    let parameters = || rate_limit.split(';').map(str::trim);
    let reset_seconds = parameters()
        .find_map(|parameter| parameter.strip_prefix("t=")?.parse().ok())
        .filter(|_| parameters().any(|parameter| parameter == "r=0"));
    let seconds = reset_seconds.or_else(|| parse_header(response, "retry-after"))?;
    // The server rounds the time down.
    Some(Duration::from_secs(seconds.saturating_add(1)))
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings) -> Self {
        Self {
            settings,
            is_token_rejected: Cell::new(false),
        }
    }

    pub fn format_url(&self, path: &str) -> String {
        format!("{}{path}", self.settings.endpoint.trim_end_matches('/'))
    }

    /// Sends a HEAD request, and does not follow a redirect.
    pub fn head(&self, path: &str) -> Result<Response<Body>, Failure> {
        self.send(path, |url| self.create_agent(0).head(url))
    }

    /// Requests the bytes from `offset` on. ureq does not forward the token to a redirect's target.
    pub fn get(&self, path: &str, offset: u64) -> Result<Response<Body>, Failure> {
        self.send(path, |url| {
            let request = self.create_agent(MAX_REDIRECTS).get(url);
            match offset {
                0 => request,
                _ => request.header("Range", format!("bytes={offset}-")),
            }
        })
    }

    /// Unlike Python, ureq takes a bare domain in `NO_PROXY` for one host.
    fn create_agent(&self, max_redirects: u32) -> Agent {
        let endpoint = self.settings.endpoint.parse::<Uri>().unwrap_or_default();
        let is_direct = is_listed(endpoint.host().unwrap_or_default(), &self.settings.no_proxy);
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        Agent::config_builder()
            .proxy(Proxy::try_from_env().filter(|_| !is_direct))
            .tls_config(tls.build())
            // Lengths and ranges must count the file's own bytes.
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(max_redirects)
            .timeout_connect(Some(TIMEOUT))
            .timeout_per_read(Some(TIMEOUT))
            .build()
            .into()
    }

    /// Repeats a request without the token after a 401, since the hub rejects an expired token
    /// even for a public repository.
    fn send(
        &self,
        path: &str,
        create_request: impl Fn(&str) -> RequestBuilder<WithoutBody>,
    ) -> Result<Response<Body>, Failure> {
        let url = self.format_url(path);
        let call = |request: RequestBuilder<WithoutBody>| {
            request.call().map_err(|error| {
                FailureKind::from_transport_error(&error).with_message(format!("{url}: {error}"))
            })
        };
        let token = self.settings.token.as_ref();
        if let Some(token) = token.filter(|_| !self.is_token_rejected.get()) {
            let authorization = format!("Bearer {token}");
            let response = call(create_request(&url).header("Authorization", authorization))?;
            if response.status() != StatusCode::UNAUTHORIZED {
                return self.check_status(&url, response);
            }
            self.is_token_rejected.set(true);
        }
        self.check_status(&url, call(create_request(&url))?)
    }

    fn check_status(&self, url: &str, response: Response<Body>) -> Result<Response<Body>, Failure> {
        let status = response.status();
        let kind = match status.as_u16() {
            ..400 => return Ok(response),
            404 => FailureKind::NotFound {
                commit: parse_commit(&response),
            },
            408 | 429 | 500.. => FailureKind::Transient {
                retry_after: parse_retry_after(&response),
            },
            _ => FailureKind::Permanent,
        };
        let hint = match status.as_u16() {
            401 if self.is_token_rejected.get() => {
                " (the token from HF_TOKEN or the token file was rejected, and no public \
                 repository has this name)"
            }
            // The hub does not tell an anonymous client which of the two it is.
            401 | 403 => {
                " (there is no such repository, or HF_TOKEN must hold a token with access to it)"
            }
            404 => " (there is no such repository, or no such file in it)",
            _ => "",
        };
        Err(kind.with_message(format!("{url}: HTTP status {status}{hint}")))
    }
}
