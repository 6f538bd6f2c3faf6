//! Nothing enters the cache but the file that the hub described.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use super::mock::{Response, Server};
use super::{FETCH, Hub, assert_says};
use crate::checkpoints::fixture::{WEIGHTS, gpt2};
use crate::run;

const CONFIG: &str = "config.json";
const ALWAYS: usize = usize::MAX;

/// The first byte that each download of the weights asked for.
fn starts(server: &Server) -> Vec<usize> {
    let requests = server.take_requests().into_iter().filter(|request| request.download() == Some(WEIGHTS));
    let start = |range: &str| range.trim_start_matches("bytes=").trim_end_matches('-').parse().unwrap();
    requests.map(|request| request.header("range").map_or(0, start)).collect()
}

#[test]
fn the_body_of_an_error_is_never_cached() {
    for name in [CONFIG, WEIGHTS] {
        for (status, tries) in [(429, 6), (503, 6), (403, 1), (404, 1), (204, 1)] {
            let hub = Hub::serving(gpt2());
            hub.server.spoil(name, ALWAYS, move |_| Response::error(status));
            assert_says(&run(&mut hub.axtree(FETCH), 1), &[&format!("answered {status}"), name]);
            assert_eq!(hub.server.take_downloads().iter().filter(|sent| *sent == name).count(), tries);
            hub.assert_clean_without(name);
            hub.server.mend();
            hub.fetch();
        }
    }
}

#[test]
fn changed_or_extra_bytes_are_never_cached() {
    type Edit = fn(&mut Vec<u8>);
    let edits: [(Edit, _); 2] = [(|body| body[20] ^= 1, "hash"), (|body| body.push(b' '), "more than")];
    for name in [CONFIG, WEIGHTS] {
        for (edit, cause) in edits {
            let hub = Hub::serving(gpt2());
            hub.server.spoil(name, ALWAYS, move |response| response.edited(edit));
            assert_says(&run(&mut hub.axtree(FETCH), 1), &[cause, name]);
            hub.assert_clean_without(name);
            hub.server.spoil(name, 1, move |response| response.edited(edit));
            hub.fetch();
        }
    }
}

#[test]
fn a_body_that_is_always_short_is_never_cached() {
    let hub = Hub::serving(gpt2());
    let start = hub.model.read(WEIGHTS)[..100].to_vec();
    hub.server.spoil(WEIGHTS, ALWAYS, move |_| Response::new(200, start.clone()));
    assert_says(&run(&mut hub.axtree(FETCH), 1), &["only 100 of", WEIGHTS]);
    hub.assert_clean_without(WEIGHTS);
}

#[test]
fn a_download_that_breaks_off_is_resumed() {
    let hub = Hub::serving(gpt2());
    hub.server.spoil(WEIGHTS, 2, |response| response.broken_after(100));
    hub.fetch();
    assert_eq!(starts(&hub.server), [0, 100, 200]);
}

#[test]
fn a_download_that_stalls_is_resumed_after_the_download_timeout() {
    let hub = Hub::serving(gpt2());
    hub.server.spoil(WEIGHTS, 1, |response| response.stalled_after(100));
    let printed =
        run(hub.axtree(FETCH).env("HF_HUB_DOWNLOAD_TIMEOUT", "1").env("HF_HUB_ETAG_TIMEOUT", "1500000000"), 0);
    assert_says(&printed, &["sent nothing for 1s", "HF_HUB_DOWNLOAD_TIMEOUT"]);
    assert_eq!(fs::read(hub.blob(WEIGHTS)).unwrap(), hub.model.read(WEIGHTS));
}

#[test]
fn what_a_killed_run_left_is_resumed_only_if_the_hash_comes_out_right() {
    for (flip, expected) in [(0, &[100][..]), (1, &[100, 0])] {
        let hub = Hub::serving(gpt2());
        let (unfinished, mut start) = (hub.blob(WEIGHTS).with_extension("axtree.incomplete"), hub.model.read(WEIGHTS));
        start[50] ^= flip;
        fs::create_dir_all(hub.cache().join("blobs")).unwrap();
        fs::write(&unfinished, &start[..100]).unwrap();
        hub.fetch();
        assert_eq!(starts(&hub.server), expected);
        assert!(!unfinished.exists());
    }
}

#[test]
fn a_cached_file_of_the_wrong_size_is_fetched_again() {
    // An older axtree, or Python, has left no record of the sizes.
    for keeps_record in [true, false] {
        let hub = Hub::with_cached(gpt2().with("vocab.json", "{}"));
        fs::write(hub.blob(CONFIG), "Too Many Requests").unwrap();
        File::options().write(true).open(hub.blob(WEIGHTS)).unwrap().set_len(100).unwrap();
        if !keeps_record {
            fs::remove_dir_all(hub.cache().join(".axtree")).unwrap();
        }
        hub.fetch();
        assert_eq!(hub.server.take_downloads(), [CONFIG, WEIGHTS]);
    }
}

#[test]
fn a_link_whose_blob_is_gone_is_fetched_again() {
    let hub = Hub::with_cached(gpt2());
    fs::remove_file(hub.blob(WEIGHTS)).unwrap();
    hub.fetch();
}

#[test]
fn a_mirror_whose_etags_are_no_hashes_still_works() {
    let hub = Hub::serving(gpt2());
    hub.server.set_fault(|request, response| response.with("X-Linked-Etag", format!("\"v1-{}\"", request.path.len())));
    hub.fetch();
}

#[test]
fn a_file_that_another_process_has_locked_is_awaited_and_not_fetched() {
    let hub = Hub::serving(gpt2());
    let locks = hub.home.path().join("hub/.locks/models--owner--model");
    fs::create_dir_all(&locks).unwrap();
    let lock = File::create(locks.join(format!("{}.lock", hub.etag(WEIGHTS)))).unwrap();
    lock.lock().unwrap();
    let mut waiting = hub.command(FETCH).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let notice = BufReader::new(waiting.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
    assert_says(&notice, &["waiting for another process", WEIGHTS]);
    fs::write(hub.blob(WEIGHTS), hub.model.read(WEIGHTS)).unwrap();
    lock.unlock().unwrap();
    assert!(waiting.wait().unwrap().success());
    assert_eq!(hub.server.take_downloads(), [CONFIG]);
}

#[test]
fn processes_that_start_at_once_download_each_file_once() {
    let hub = Hub::serving(gpt2());
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| run(&mut hub.axtree(FETCH), 0)))));
    assert_eq!(hub.server.take_downloads(), [CONFIG, WEIGHTS]);
}

#[test]
fn a_file_that_is_said_to_be_empty_is_cached_only_if_it_is() {
    let hub = Hub::serving(gpt2());
    hub.server.set_fault(|request, response| match request.method == "HEAD" && request.path.ends_with(CONFIG) {
        true => response.with("X-Linked-Etag", "\"v1\"").with("X-Linked-Size", 0),
        false => response,
    });
    assert_says(&run(&mut hub.axtree(FETCH), 1), &["more than the 0 bytes", CONFIG]);
    assert!(!hub.snapshot().join(CONFIG).exists());
    Hub::serving(gpt2().with("merges.txt", "")).fetch();
}
