//! A hub that is busy, silent or out of reach, and work offline.

use std::fs;
use std::time::{Duration, Instant};

use serde_json::json;

use super::mock::Response;
use super::{FETCH, Hub, assert_says};
use crate::checkpoints::fixture::{WEIGHTS, gpt2};
use crate::json::run_json;
use crate::run;

const SHARD: &str = "model-00002-of-00002.safetensors";

#[test]
fn each_kind_of_request_is_retried() {
    let hub = Hub::serving(gpt2());
    let (mut refused, mut statuses) = (Vec::new(), [429, 500, 502, 503, 504, 408].into_iter().cycle());
    hub.server.set_fault(move |request, response| {
        let key = (request.method.clone(), request.path.clone());
        if refused.contains(&key) {
            return response;
        }
        refused.push(key);
        Response::error(statuses.next().unwrap())
    });
    assert_says(&hub.fetch(), &["429 Too Many Requests for the model", "come back later", "retry 1 of 5"]);
}

#[test]
fn no_retry_comes_before_the_time_in_retry_after() {
    let hub = Hub::serving(gpt2());
    let mut first = None;
    // Two seconds are longer than the first wait would otherwise be.
    hub.server.set_fault(move |_, response| match first.get_or_insert_with(Instant::now).elapsed() {
        waited if waited < Duration::from_secs(2) => Response::error(429).with("Retry-After", 2),
        _ => response,
    });
    assert_eq!(hub.fetch().matches("retry").count(), 1);
}

#[test]
fn the_notice_of_a_retry_is_among_the_warnings_of_the_json_report() {
    let hub = Hub::serving(gpt2());
    let mut is_first = true;
    hub.server
        .set_fault(move |_, response| if std::mem::take(&mut is_first) { Response::error(503) } else { response });
    let (report, errors) = run_json(&mut hub.axtree(FETCH), 0);
    let [warning] = &report["warnings"].as_array().unwrap()[..] else { panic!("{report}") };
    let message = warning["message"].as_str().unwrap();
    assert!(message.contains("503") && errors.contains(message) && warning["severity"].is_null(), "{report}");
}

#[test]
fn a_wait_of_hours_is_an_error_that_gives_it() {
    let hub = Hub::serving(gpt2());
    hub.server.set_fault(|_, _| Response::error(429).with("Retry-After", 86400));
    assert_says(&run(&mut hub.axtree(FETCH), 1), &["a wait of 86400 seconds"]);
    assert_eq!(hub.server.take_requests().len(), 1);
}

#[test]
fn the_cached_model_is_used_at_once_when_the_hub_fails() {
    let hub = Hub::with_cached(gpt2());
    let expected = [FETCH, "inspect owner/model"].map(|command| (command, run(&mut hub.axtree(command), 0)));
    hub.server.take_requests();
    // 200 is the page of a captive portal.
    for status in [401, 403, 429, 500, 503, 200] {
        hub.server.set_fault(move |_, _| Response::new(status, "<html>"));
        for (command, output) in &expected {
            assert_says(&run(&mut hub.axtree(command), 0), &[output, "using the cached copy of owner/model"]);
            assert_eq!(hub.server.take_requests().len(), 1);
        }
    }
    hub.server.set_fault(|_, _| Response::silence());
    let printed = run(hub.axtree(FETCH).env("HF_HUB_ETAG_TIMEOUT", "0.2").env("HF_HUB_DOWNLOAD_TIMEOUT", "9999"), 0);
    assert_says(&printed, &["using the cached copy", "sent nothing for 200ms", "HF_HUB_ETAG_TIMEOUT"]);
}

#[test]
fn a_silent_hub_is_asked_again_if_nothing_is_cached() {
    let hub = Hub::serving(gpt2());
    let mut silence = Some(Response::silence());
    hub.server.set_fault(move |_, response| silence.take().unwrap_or(response));
    assert_says(&run(hub.axtree(FETCH).env("HF_HUB_ETAG_TIMEOUT", "1"), 0), &["sent nothing", "retry 1 of 5"]);
}

#[test]
fn a_revision_that_is_gone_is_not_served_from_the_cache() {
    let hub = Hub::with_cached(gpt2());
    hub.server.set_fault(|_, _| Response::new(404, "").with("X-Error-Code", "RevisionNotFound"));
    assert_says(&run(&mut hub.axtree(FETCH), 1), &["has no revision `main`"]);
}

#[test]
fn a_failed_update_leaves_the_earlier_snapshot_in_use() {
    let hub = Hub::with_cached(gpt2());
    let (earlier, expected) = (hub.server.commit(), run(&mut hub.offline(FETCH), 0));
    hub.server.publish(gpt2().sharded().with("vocab.json", "{}").path());
    hub.server.spoil(SHARD, usize::MAX, |_| Response::error(503));
    assert_says(&run(&mut hub.axtree(FETCH), 0), &[&expected, "using the cached copy"]);
    assert_eq!(fs::read_to_string(hub.cache().join("refs/main")).unwrap(), earlier);
    assert_eq!(run(&mut hub.offline(FETCH), 0), expected);
}

#[test]
fn a_partial_snapshot_is_not_accepted_offline_or_in_an_outage() {
    for name in ["config.json", "vocab.json", "model.safetensors.index.json", SHARD] {
        for is_removed in [true, false] {
            let hub = Hub::with_cached(gpt2().sharded().with("vocab.json", "{}"));
            let path = hub.snapshot().join(name);
            if is_removed { fs::remove_file(path) } else { fs::write(path, "x") }.unwrap();
            assert_says(&run(&mut hub.offline(FETCH), 1), &["incomplete", name, "HF_HUB_OFFLINE"]);
            hub.server.set_fault(|_, _| Response::error(503));
            assert_says(&run(&mut hub.axtree(FETCH), 1), &["503"]);
        }
    }
}

#[test]
fn what_inspect_fetched_is_not_taken_for_the_model_offline() {
    let hub = Hub::serving(gpt2());
    run(&mut hub.axtree("inspect owner/model"), 0);
    let pinned = format!("diff owner/model@{} original", hub.server.commit());
    assert_says(&run(&mut hub.offline(&pinned), 1), &["incomplete", WEIGHTS]);
}

#[test]
fn a_snapshot_from_python_is_judged_by_its_listing_or_else_by_its_index() {
    let hub = Hub::with_cached(gpt2().sharded());
    fs::remove_dir_all(hub.cache().join(".axtree")).unwrap();
    run(&mut hub.offline(FETCH), 0);

    let listing = hub.cache().join(format!("trees/{}.json", hub.server.commit()));
    fs::create_dir(hub.cache().join("trees")).unwrap();
    for (absent, code) in [("README.md", 0), ("pytorch_model.bin", 0), ("tokenizer.json", 1)] {
        let mut files = json!({ absent: { "size": 5, "blob_id": "0" } });
        hub.model.names().iter().for_each(|name| files[name] = json!({ "size": hub.model.read(name).len() }));
        fs::write(&listing, json!({ "format_version": 1, "files": files }).to_string()).unwrap();
        run(&mut hub.offline(FETCH), code);
    }

    fs::remove_file(listing).unwrap();
    for name in [SHARD, "config.json"] {
        fs::remove_file(hub.snapshot().join(name)).unwrap();
        assert_says(&run(&mut hub.offline(FETCH), 1), &["incomplete", name]);
    }
}

#[test]
fn fetching_only_side_files_leaves_a_whole_model_in_use() {
    const CHILD: &str = "AXTREE_TEST_CHILD";
    if std::env::var_os(CHILD).is_some() {
        let folder =
            axtree::hub::fetch_with("owner/model", &axtree::hub::FetchOptions::new().without_weights()).unwrap();
        return assert!(folder.join("vocab.json").exists());
    }
    let hub = Hub::with_cached(gpt2());
    let expected = run(&mut hub.offline(FETCH), 0);
    hub.server.publish(gpt2().sharded().with("vocab.json", "{}").path());
    // The library reads its settings from the environment, so it runs in a process of its own.
    let mut child = assert_cmd::Command::new(std::env::current_exe().unwrap());
    for (name, value) in hub.command(FETCH).get_envs() {
        match value {
            Some(value) => child.env(name, value),
            None => child.env_remove(name),
        };
    }
    child.env(CHILD, "1").arg("fetching_only_side_files_leaves_a_whole_model_in_use").assert().success();
    assert!(hub.snapshot().join("vocab.json").exists());
    assert_eq!(run(&mut hub.offline(FETCH), 0), expected);
}
