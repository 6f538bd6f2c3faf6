//! Hub ids, against a hub of our own on the loopback interface.

mod downloads;
mod mock;
mod outages;
mod settings;

use std::collections::BTreeMap;
use std::path::PathBuf;

use assert_cmd::Command;

use crate::checkpoints::fixture::{Folder, WEIGHTS, gpt2};
use crate::{axtree, run};
use mock::{Response, Server, etag, files_in};

/// Fetches the whole model, and needs no XLA.
const FETCH: &str = "diff owner/model original";

/// A server, and a user whose working folder has a copy of its model, named `original`.
struct Hub {
    server: Server,
    model: Folder,
    home: tempfile::TempDir,
}

impl Hub {
    fn serving(model: Folder) -> Self {
        let (server, home) = (Server::start(), tempfile::tempdir().unwrap());
        server.publish(model.path());
        std::os::unix::fs::symlink(model.path(), home.path().join("original")).unwrap();
        Self { server, model, home }
    }

    /// A hub whose model is in the user's cache already.
    fn with_cached(model: Folder) -> Self {
        let hub = Self::serving(model);
        hub.fetch();
        hub.server.take_requests();
        hub
    }

    fn command(&self, arguments: &str) -> std::process::Command {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_axtree"));
        let is_about_the_hub = |name: &str| {
            ["HF_", "HUGGING", "TRANSFORMERS_"].iter().any(|start| name.starts_with(start)) || name.ends_with("_PROXY")
        };
        for (name, _) in
            std::env::vars_os().filter(|(name, _)| is_about_the_hub(&name.to_string_lossy().to_uppercase()))
        {
            command.env_remove(name);
        }
        command.env("HF_ENDPOINT", &self.server.endpoint).env("HF_HOME", self.home.path());
        command.current_dir(self.home.path()).args(arguments.split(' '));
        command
    }

    fn axtree(&self, arguments: &str) -> Command {
        self.command(arguments).into()
    }

    fn offline(&self, arguments: &str) -> Command {
        let mut command = self.axtree(arguments);
        command.env("HF_HUB_OFFLINE", "1");
        command
    }

    /// Fetches the model, checks that the cache then has exactly its files, and gives what was printed.
    #[track_caller]
    fn fetch(&self) -> String {
        let printed = run(&mut self.axtree(FETCH), 0);
        assert_eq!(files_in(&self.snapshot()), files_in(self.model.path()));
        printed
    }

    fn cache(&self) -> PathBuf {
        self.home.path().join("hub/models--owner--model")
    }

    fn snapshot(&self) -> PathBuf {
        self.cache().join("snapshots").join(self.server.commit())
    }

    fn etag(&self, name: &str) -> String {
        etag(name, &self.model.read(name))
    }

    fn blob(&self, name: &str) -> PathBuf {
        self.cache().join("blobs").join(self.etag(name))
    }

    /// Checks that `name` is not cached, and that each blob is a whole file of the model.
    #[track_caller]
    fn assert_clean_without(&self, name: &str) {
        let others = files_in(self.model.path()).into_iter().filter(|(other, _)| other != name);
        let whole: BTreeMap<_, _> = others.map(|(name, bytes)| (etag(&name, &bytes), bytes)).collect();
        for (blob, bytes) in files_in(&self.cache().join("blobs")) {
            assert!(whole.get(&blob) == Some(&bytes), "{blob} should not be in the cache");
        }
        assert!(!self.snapshot().join(name).is_symlink() && !self.cache().join("refs").exists());
    }
}

#[track_caller]
fn assert_says(printed: &str, parts: &[&str]) {
    for part in parts {
        assert!(printed.contains(part), "no `{part}` in\n{printed}");
    }
}

#[test]
fn only_what_is_needed_is_fetched_and_only_once() {
    let model = gpt2().sharded().with("pytorch_model.bin", "old").with("picture.png", "").with("vocab.json", "{}");
    let model = model.with("checkpoint-500/config.json", "{ }").with("runs/checkpoint-9/trainer_state.json", "[]");
    let expected = run(axtree().arg("inspect").arg(model.path()), 0);
    let hub = Hub::serving(model);
    assert_eq!(run(&mut hub.axtree("inspect owner/model@refs/pr/1"), 0), expected);
    assert_eq!(hub.server.take_downloads(), ["model.safetensors.index.json", "config.json"]);

    run(&mut hub.axtree("resize owner/model@refs/pr/1 --axis position=4 -o out"), 0);
    let rest = ["vocab.json", "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
    assert_eq!(hub.server.take_downloads(), rest);
    assert!(run(&mut hub.axtree("diff owner/model@refs/pr/1 out"), 0).contains("position: 3 -> 4"));
    assert_eq!(hub.server.take_requests().len(), 1);
    assert_eq!(run(&mut hub.offline("inspect owner/model@refs/pr/1"), 0), expected);
    assert!(hub.server.take_requests().is_empty());
}

#[test]
fn a_pickle_is_fetched_where_there_are_no_safetensors() {
    let pickle = std::fs::read("tests/data/pickles/zip.bin").unwrap();
    let model = gpt2().without(WEIGHTS).with("config.json", r#"{"vocab_size": 8}"#).with("pytorch_model.bin", pickle);
    let hub = Hub::serving(model.with("tf_model.h5", "other"));
    assert_says(&run(&mut hub.axtree("resize owner/model --axis vocab=9 -o out"), 0), &["vocab: 8 -> 9", "pickle"]);
    assert_eq!(hub.server.take_downloads(), ["config.json", "pytorch_model.bin"]);
    assert_says(&run(&mut hub.offline("inspect owner/model"), 0), &["permuted"]);
}

#[test]
fn the_cache_has_the_layout_of_huggingface_hub() {
    let hub = Hub::with_cached(gpt2().with("1_Pooling/a #1?.json", "{}").with("empty.txt", ""));
    assert_eq!(std::fs::read_to_string(hub.cache().join("refs/main")).unwrap(), hub.server.commit());
    for (name, up) in [(WEIGHTS, "../.."), ("1_Pooling/a #1?.json", "../../..")] {
        assert_eq!(hub.snapshot().join(name).read_link().unwrap(), format!("{up}/blobs/{}", hub.etag(name)));
    }
    // git's well-known hash of an empty file.
    assert!(hub.cache().join("blobs/e69de29bb2d1d6434b8b29ae775ad8c2e48c5391").is_file());
}

#[test]
fn a_new_commit_fetches_only_the_files_that_changed() {
    let mut hub = Hub::with_cached(gpt2());
    hub.model = hub.model.with("vocab.json", "{}");
    hub.server.publish(hub.model.path());
    hub.fetch();
    assert_eq!(hub.server.take_downloads(), ["vocab.json"]);
}

#[test]
fn a_request_that_cannot_be_met_is_refused_before_the_weights_are_fetched() {
    let hub = Hub::serving(gpt2().sharded());
    std::fs::write(hub.home.path().join("taken"), "").unwrap();
    run(&mut hub.axtree("resize original --axis position=+1 -o earlier"), 0);
    for request in [
        "resize SRC --axis vocb=9 -o out",
        "resize SRC --keep layer=0,7 -o out",
        "resize SRC --axis vocab=+1 -o taken/out",
        "resize SRC --axis vocab=+1 -o earlier",
        "add-tokens SRC word -o out",
    ] {
        let local = run(&mut hub.axtree(&request.replace("SRC", "original")), 1);
        let remote = run(&mut hub.axtree(&request.replace("SRC", "owner/model")), 1);
        assert_eq!(remote, local.replace("original", "owner/model"));
        assert!(!hub.server.take_downloads().iter().any(|name| name.ends_with(".safetensors")), "{request}");
    }
}

#[test]
fn headers_are_read_from_a_server_that_ignores_ranges() {
    let hub = Hub::serving(gpt2());
    let weights = hub.model.read(WEIGHTS);
    hub.server.spoil(WEIGHTS, usize::MAX, move |_| Response::new(200, weights.clone()));
    assert_eq!(run(&mut hub.axtree("inspect owner/model"), 0), run(&mut hub.axtree("inspect original"), 0));
}

#[test]
fn a_model_out_of_reach_is_explained_and_a_local_path_wins() {
    let hub = Hub::serving(gpt2());
    assert_says(&run(&mut hub.axtree("inspect owner/other"), 1), &["no such model", "HF_TOKEN"]);
    assert_says(&run(&mut hub.axtree("inspect owner/model@v2"), 1), &["has no revision `v2`"]);
    assert_says(&run(&mut hub.offline("inspect owner/model"), 1), &["nor in the hub cache", "HF_HUB_OFFLINE"]);
    hub.server.take_requests();
    std::fs::create_dir_all(hub.home.path().join("owner/model")).unwrap();
    assert_says(&run(&mut hub.axtree("inspect owner/model"), 1), &["no safetensors"]);
    assert!(hub.server.take_requests().is_empty());
}

#[test]
fn a_gated_model_is_refused_with_the_servers_own_reason() {
    let hub = Hub::serving(gpt2());
    hub.server.set_fault(|request, response| match request.is_for_the_model() {
        true => response,
        false => Response::new(403, "")
            .with("X-Error-Code", "GatedRepo")
            .with("X-Error-Message", "Your request is awaiting a review from the repo authors."),
    });
    assert_says(&run(&mut hub.axtree(FETCH), 1), &["is a gated model", "awaiting a review from the repo authors"]);
    hub.server.set_fault(|_, _| Response::new(401, r#"{"error": "The token has expired \u001b[2J"}"#));
    assert_says(&run(&mut hub.axtree(FETCH), 1), &["HF_TOKEN", r"The token has expired \u{1b}[2J"]);
}

#[test]
fn a_server_cannot_name_a_place_outside_the_cache() {
    let hub = Hub::serving(gpt2());
    hub.server.set_fault(|_, response| response.with("X-Linked-Etag", "../../../escaped"));
    assert_says(&run(&mut hub.axtree(FETCH), 1), &["no usable ETag"]);
    hub.server.set_fault(|_, _| Response::new(200, r#"{"sha": "../../../escaped", "siblings": []}"#));
    assert_says(&run(&mut hub.axtree(FETCH), 1), &["lacks the model's commit and file list"]);
    hub.server.set_fault(|request, response| match request.is_for_the_model() {
        true => response.edited(|body| {
            let extra = r#"[{"rfilename": "../../../../escaped.json"}, "#;
            *body = String::from_utf8_lossy(body).replace('[', extra).into_bytes();
        }),
        false => response,
    });
    hub.fetch();
    assert!(!hub.server.take_requests().iter().any(|request| request.path.contains("escaped")));
}
