//! Downloads from a [`MockHub`].

use std::fs;
use std::path::Path;

use super::client::is_listed;
use super::mock::{MockHub, Reply, SIZE, create_contents, parse_range_start, take_delays};

/// The file has the right contents, and no partial file is left beside it.
#[track_caller]
fn assert_cached(file: &Path) {
    assert!(fs::read(file).unwrap() == create_contents());
    assert_eq!(fs::read_dir(file.parent().unwrap()).unwrap().count(), 1);
}

fn list_range_starts(hub: &MockHub) -> Vec<usize> {
    let requests = hub.find_requests("GET /bytes");
    let starts = requests.iter().map(|request| parse_range_start(request));
    starts.map(Option::unwrap_or_default).collect()
}

/// A repeated `reply` fails with `expected_cause` and leaves no file, and a single one is retried.
#[track_caller]
fn assert_rejected(name: &str, reply: Reply, expected_cause: &str) {
    let hub = MockHub::new(&[reply; 3]);
    let error = hub.fetch(name, &[]).unwrap_err();
    assert!(error.contains(expected_cause), "{name} {reply:?}: {error}");
    let files = fs::read_dir(hub.snapshot_directory(name)).unwrap();
    assert_eq!(files.count(), 0, "{name} {reply:?}");
    assert_cached(&hub.fetch(name, &[]).unwrap());
    assert_eq!(list_range_starts(&hub), [0; 4], "{name} {reply:?}");
}

#[test]
fn corrupted_body_of_the_right_length_is_not_cached() {
    for name in ["lfs", "small", "direct", "renamed"] {
        assert_rejected(name, Reply::Corrupted, "checksum");
    }
}

#[test]
fn login_page_is_not_cached_with_or_without_a_checksum() {
    for name in ["lfs", "small", "direct", "opaque"] {
        assert_rejected(name, Reply::LoginPage, "expected 3000 bytes");
        assert_rejected(name, Reply::LoginPageWithoutLength, "HTML page");
    }
    assert_rejected("unsized", Reply::LoginPage, "HTML page");
}

#[test]
fn download_stops_at_the_announced_size() {
    assert_rejected("small", Reply::Oversized, "exceeds the expected 3000 bytes");
    let hub = MockHub::new(&[Reply::Oversized]);
    assert_cached(&hub.fetch("lfs", &[]).unwrap());
    // The socket buffers take some megabytes that the client never reads.
    assert!(hub.excess_bytes() < 64 << 20, "{}", hub.excess_bytes());
}

#[test]
fn truncated_body_is_resumed_at_its_end() {
    for first in [Reply::Truncated(1000), Reply::TruncatedWithoutLength(1000)] {
        for last in [Reply::Complete, Reply::IgnoringRange] {
            let hub = MockHub::new(&[first, first, last]);
            assert_cached(&hub.fetch("lfs", &[]).unwrap());
            assert_eq!(list_range_starts(&hub), [0, 1000, 2000]);
        }
    }
}

#[test]
fn progress_resets_the_retry_count() {
    let hub = MockHub::new(&[Reply::Truncated(100); 20]);
    assert_cached(&hub.fetch("lfs", &[]).unwrap());
    assert_eq!(take_delays(), [1; 20]);
}

#[test]
fn range_from_another_offset_restarts_the_download() {
    let hub = MockHub::new(&[Reply::Truncated(1000), Reply::WrongRange]);
    assert_cached(&hub.fetch("opaque", &[]).unwrap());
    assert_eq!(list_range_starts(&hub), [0, 1000, 0]);
}

#[test]
fn corrupt_partial_file_is_replaced() {
    for (length, expected_starts) in [(50, &[50, 0][..]), (SIZE, &[0]), (SIZE + 1, &[0])] {
        let hub = MockHub::new(&[]);
        let directory = hub.snapshot_directory("lfs");
        fs::create_dir_all(&directory).unwrap();
        fs::write(directory.join("file.part"), vec![0; length]).unwrap();
        assert_eq!(hub.fetch("lfs", &[]), Ok(directory.join("file")));
        assert_cached(&directory.join("file"));
        assert_eq!(list_range_starts(&hub), expected_starts);
    }
}

#[test]
fn transient_failures_are_retried_with_exponential_backoff() {
    let hub = MockHub::new(&[
        Reply::Status("408 Request Timeout"),
        Reply::Status("429 Too Many Requests"),
        Reply::Status("500 Internal Server Error"),
        Reply::Status("504 Gateway Timeout"),
        Reply::Disconnect,
    ]);
    hub.fail_next_head_request("503 Service Unavailable");
    assert_cached(&hub.fetch("lfs", &[]).unwrap());
    assert_eq!(take_delays(), [1, 1, 2, 4, 8, 8]);
}

#[test]
fn download_fails_after_five_retries_and_a_later_one_resumes() {
    let mut replies = [Reply::Status("502 Bad Gateway"); 6];
    replies[0] = Reply::Truncated(1000);
    let hub = MockHub::new(&replies);
    let error = hub.fetch("lfs", &[]).unwrap_err();
    assert!(error.contains("502 Bad Gateway"), "{error}");
    assert_cached(&hub.fetch("lfs", &[]).unwrap());
    assert_eq!(list_range_starts(&hub)[1..], [1000; 6]);
}

#[test]
fn server_specifies_the_retry_delay_up_to_a_limit() {
    let hub = MockHub::new(&[
        Reply::Status("503 Service Unavailable\r\nretry-after: 20"),
        Reply::Status("429 Too Many Requests\r\nratelimit: \"resolvers\";r=0;t=55"),
        Reply::Status("500 Internal Server Error\r\nratelimit: \"resolvers\";r=9;t=55"),
        Reply::Status("429 Too Many Requests\r\nretry-after: 86400"),
    ]);
    assert_cached(&hub.fetch("lfs", &[]).unwrap());
    assert_eq!(take_delays(), [21, 56, 4, 300]);
}

#[test]
fn concurrent_callers_share_one_download() {
    let hub = MockHub::new(&[Reply::Corrupted]);
    let fetch = || assert_cached(&hub.fetch("lfs", &[]).unwrap());
    std::thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(fetch))));
    assert_eq!(list_range_starts(&hub), [0, 0]);
}

#[test]
fn offline_mode_reads_only_the_cache() {
    let (hub, offline) = (MockHub::new(&[]), [("HF_HUB_OFFLINE", "1")]);
    let error = hub.fetch("lfs", &offline).unwrap_err();
    assert!(error.contains("HF_HUB_OFFLINE"), "{error}");
    assert!(hub.find_requests("").is_empty());
    let file = hub.fetch("lfs", &[("HF_HUB_OFFLINE", "0")]).unwrap();
    assert_eq!(hub.fetch("lfs", &offline), Ok(file));
}

#[test]
fn optional_file_is_none_only_if_absent_or_offline() {
    let hub = MockHub::new(&[]);
    let offline = hub.open("lfs", &[("HF_HUB_OFFLINE", "1")]);
    assert_eq!(offline.fetch_optional("file").unwrap(), None);
    let repository = hub.open("lfs", &[]);
    assert_cached(&repository.fetch_optional("file").unwrap().unwrap());
    for _ in 0..2 {
        assert_eq!(repository.fetch_optional("absent").unwrap(), None);
    }
    let requests = hub.find_requests("HEAD /owner/lfs/resolve/main/absent");
    assert_eq!(requests.len(), 1);
    assert!(hub.open("private", &[]).fetch_optional("file").is_err());
}

#[test]
fn token_is_not_sent_to_the_target_of_a_redirect() {
    let hub = MockHub::new(&[]);
    hub.fetch("lfs", &[("HF_TOKEN", "abc")]).unwrap();
    let has_token = |prefix| hub.find_requests(prefix)[0].contains("authorization");
    let actual = ["HEAD", "GET /owner", "GET /bytes"].map(has_token);
    assert_eq!(actual, [true, true, false]);
}

#[test]
fn variables_select_the_token() {
    let disabled = ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "True");
    for (variables, expected) in [
        (&[("HF_TOKEN", "")][..], Some("saved")),
        (&[("HF_TOKEN", "given")], Some("given")),
        (&[("HF_TOKEN_PATH", "~/other-token")], Some("other")),
        (&[("HF_TOKEN_PATH", "~/absent")], None),
        (&[disabled], None),
        (&[disabled, ("HF_TOKEN", "given")], None),
    ] {
        let hub = MockHub::new(&[]);
        let hf_home = hub.home.path().join(".cache/huggingface");
        fs::create_dir_all(&hf_home).unwrap();
        fs::write(hf_home.join("token"), "saved\n").unwrap();
        fs::write(hub.home.path().join("other-token"), "other\n").unwrap();
        hub.fetch("lfs", variables).unwrap();
        let request = hub.find_requests("HEAD").remove(0);
        let mut lines = request.lines();
        let actual = lines.find_map(|line| line.strip_prefix("authorization: Bearer "));
        assert_eq!(actual, expected, "{variables:?}");
    }
}

#[test]
fn rejected_token_is_dropped_for_a_public_repository() {
    let (hub, variables) = (MockHub::new(&[]), [("HF_TOKEN", "expired")]);
    assert_cached(&hub.fetch("lfs", &variables).unwrap());
    let requests = hub.find_requests("");
    let has_token = requests.iter().map(|request| request.contains("Bearer"));
    assert!(has_token.eq([true, false, false, false]), "{requests:?}");
    let error = hub.fetch("private", &variables).unwrap_err();
    assert!(error.contains("was rejected"), "{error}");
}

#[test]
fn tilde_expands_to_the_home_directory() {
    for (variable, expected_root) in [
        ("XDG_CACHE_HOME", "data/huggingface/hub"),
        ("HF_HOME", "data/hub"),
        ("HF_HUB_CACHE", "data"),
        ("HUGGINGFACE_HUB_CACHE", "data"),
    ] {
        let hub = MockHub::new(&[]);
        let file = hub.fetch("lfs", &[(variable, "~/data")]).unwrap();
        let expected = hub.home.path().join(expected_root);
        assert_eq!(file.ancestors().nth(4), Some(&*expected), "{variable}");
    }
}

#[test]
fn permanent_failure_is_explained_and_not_retried() {
    let hub = MockHub::new(&[]);
    for (name, expected) in [("private", "HF_TOKEN"), ("absent", "no such file")] {
        let error = hub.fetch(name, &[]).unwrap_err();
        let url = format!("{}/owner/{name}/resolve/main/file", hub.endpoint);
        assert!(error.contains(&url) && error.contains(expected), "{error}");
    }
    hub.fail_next_head_request("200 OK\r\ncontent-type: text/html");
    let error = hub.fetch("lfs", &[]).unwrap_err();
    assert!(error.contains("requires a login"), "{error}");
    assert_eq!(hub.find_requests("").len(), 3);
}

#[test]
fn no_proxy_matches_whole_names_and_domains() {
    for names in ["*", "hub.test", "other, .test", "test"] {
        assert!(is_listed("hub.test", names), "{names}");
    }
    for names in ["", "ub.test", "hub", "other,"] {
        assert!(!is_listed("hub.test", names), "{names}");
    }
}
