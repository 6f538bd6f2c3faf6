//! The variables of `huggingface_hub`, and proxies.

use std::collections::BTreeSet;
use std::fs;

use super::mock::Server;
use super::{FETCH, Hub, assert_says};
use crate::checkpoints::fixture::{WEIGHTS, gpt2};
use crate::run;

#[test]
fn the_token_is_found_and_cleaned_as_python_does() {
    let hub = Hub::with_cached(gpt2());
    fs::write(hub.home.path().join("token"), "stored\n").unwrap();
    fs::write(hub.home.path().join("other"), "elsewhere").unwrap();
    let cases: [(&[_], _); 8] = [
        (&[], Some("stored")),
        (&[("HF_TOKEN", "given\n")], Some("given")),
        (&[("HF_TOKEN", " given\r\n"), ("HUGGING_FACE_HUB_TOKEN", "old")], Some("given")),
        (&[("HUGGING_FACE_HUB_TOKEN", "old")], Some("old")),
        (&[("HF_TOKEN", "")], Some("stored")),
        (&[("HF_TOKEN_PATH", "~/other")], Some("elsewhere")),
        (&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "0")], Some("stored")),
        (&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "True"), ("HF_TOKEN", "given")], None),
    ];
    for (variables, token) in cases {
        run(hub.axtree(FETCH).env("HOME", hub.home.path()).envs(variables.iter().copied()), 0);
        let expected = token.map(|token| format!("Bearer {token}"));
        assert_eq!(hub.server.take_requests()[0].header("authorization"), expected.as_deref(), "{variables:?}");
    }
}

#[test]
fn the_token_follows_a_redirect_on_the_hub_and_never_reaches_another_server() {
    let hub = Hub::serving(gpt2());
    run(hub.axtree("resize owner/model --axis vocab=-1 --cut-tokens -o out").env("HF_TOKEN", "made-up"), 0);
    let requests = hub.server.take_requests();
    let seen: BTreeSet<_> =
        requests.iter().map(|request| (request.to_storage, request.header("authorization"))).collect();
    assert_eq!(seen, [(false, Some("Bearer made-up")), (true, None)].into());
}

#[test]
fn the_cache_is_where_python_has_it() {
    let cases = [
        ("HF_HOME", "~/hf", "hf/hub"),
        ("HF_HOME", "$HOME/hf", "hf/hub"),
        ("HF_HUB_CACHE", "~/models", "models"),
        ("HUGGINGFACE_HUB_CACHE", "~/models", "models"),
        ("XDG_CACHE_HOME", "~/caches", "caches/huggingface/hub"),
        ("HF_HOME", "", ".cache/huggingface/hub"),
    ];
    let hub = Hub::serving(gpt2());
    for (name, value, expected) in cases {
        let home = tempfile::tempdir().unwrap();
        run(
            hub.axtree(FETCH)
                .env_remove("HF_HOME")
                .env_remove("XDG_CACHE_HOME")
                .env("HOME", home.path())
                .env(name, value),
            0,
        );
        assert!(home.path().join(expected).join("models--owner--model/refs/main").is_file(), "{name}={value}");
    }
}

#[test]
fn weights_in_xet_storage_come_by_plain_http_whatever_hf_hub_disable_xet_says() {
    for value in ["0", "1"] {
        let hub = Hub::serving(gpt2());
        run(hub.axtree(FETCH).env("HF_HUB_DISABLE_XET", value), 0);
        assert_eq!(hub.server.take_downloads(), ["config.json", WEIGHTS]);
    }
}

#[test]
fn a_snapshot_has_plain_files_if_symlinks_are_disabled() {
    let hub = Hub::serving(gpt2());
    run(hub.axtree(FETCH).env("HF_HUB_DISABLE_SYMLINKS", "1"), 0);
    assert!(!hub.snapshot().join(WEIGHTS).is_symlink());
    hub.fetch();
    assert_eq!(hub.server.take_downloads().len(), 2);
}

#[test]
fn offline_is_read_as_python_reads_it() {
    let hub = Hub::with_cached(gpt2());
    for (name, value, requests) in
        [("HF_HUB_OFFLINE", "0", 1), ("HF_HUB_OFFLINE", "YES", 0), ("TRANSFORMERS_OFFLINE", "1", 0)]
    {
        run(hub.axtree(FETCH).env(name, value), 0);
        assert_eq!(hub.server.take_requests().len(), requests, "{name}={value}");
    }
}

#[test]
fn the_proxy_for_the_scheme_is_used_unless_no_proxy_names_the_host() {
    let (hub, proxy) = (Hub::with_cached(gpt2()), Server::start());
    proxy.publish(hub.model.path());
    for (name, exceptions, is_used) in [
        ("http_proxy", "", true),
        ("ALL_PROXY", "", true),
        ("HTTPS_PROXY", "", false),
        ("HTTP_PROXY", "127.0.0.1", false),
    ] {
        run(hub.axtree(FETCH).env(name, &proxy.endpoint).env("NO_PROXY", exceptions), 0);
        let reached = [&proxy, &hub.server].map(|server| !server.take_requests().is_empty());
        assert_eq!(reached, [is_used, !is_used], "{name}");
    }
}

#[test]
fn a_bad_setting_is_named_and_a_secret_is_not_shown() {
    let hub = Hub::serving(gpt2());
    for (name, value) in [
        ("HF_HUB_ETAG_TIMEOUT", "soon"),
        ("HF_HUB_DOWNLOAD_TIMEOUT", "-1"),
        ("HF_ENDPOINT", "no scheme"),
        ("HF_TOKEN", "secret\u{1}"),
        ("HTTP_PROXY", "gopher://user:secret@127.0.0.1"),
    ] {
        let printed = run(hub.axtree(FETCH).env(name, value), 1);
        assert!(printed.contains(name) && !printed.contains("secret"), "{printed}");
    }
    assert_says(&run(hub.axtree(FETCH).env("HF_HUB_ETAG_TIMEOUT", "1e300"), 0), &["identical"]);
}
