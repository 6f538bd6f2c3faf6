//! Hub ids, against a hub of our own on the loopback interface.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex};

use serde_json::json;

use crate::checkpoints::fixture::{Folder, gpt2};
use crate::{axtree, run};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// Serves `owner/model` at the revision `v1` to those who have the token.
struct Hub {
    endpoint: String,
    home: tempfile::TempDir,
    /// The files that were sent whole.
    sent: Arc<Mutex<Vec<String>>>,
}

fn answer(mut stream: TcpStream, model: &Folder, sent: &Mutex<Vec<String>>) {
    let lines: Vec<String> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let Some([method, path, _]) =
        lines.first().and_then(|line| <[&str; 3]>::try_from(line.split(' ').collect::<Vec<_>>()).ok())
    else {
        return;
    };
    let header = |name: &str| lines.iter().find_map(|line| line.strip_prefix(name));
    let name = path.strip_prefix(&format!("/owner/model/resolve/{COMMIT}/"));
    let (status, body) = match (name, header("range: bytes=0-")) {
        _ if header("authorization: ") != Some("Bearer made-up") => (401, Vec::new()),
        (Some(name), Some(last)) => (206, model.read(name)[..=last.parse().unwrap()].to_vec()),
        (Some(name), None) => {
            sent.lock().unwrap().extend((method == "GET").then(|| name.to_owned()));
            (200, model.read(name))
        }
        _ if path.starts_with("/api/models/owner/model/revision/v1") => {
            let files: Vec<_> = model.names().iter().map(|name| json!({ "rfilename": name })).collect();
            (200, json!({ "id": "owner/model", "sha": COMMIT, "siblings": files }).to_string().into_bytes())
        }
        _ => (404, Vec::new()),
    };
    let (len, tag) = (body.len(), name.unwrap_or("none"));
    let head = format!(
        "HTTP/1.1 {status} X\r\nContent-Length: {len}\r\nETag: \"{tag}\"\r\nX-Repo-Commit: {COMMIT}\r\nConnection: close\r\n\r\n"
    );
    stream.write_all(&[head.as_bytes(), if method == "GET" { &body } else { &[] }].concat()).unwrap();
}

impl Hub {
    fn serving(model: Folder) -> Self {
        let (listener, sent) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(Vec::new())));
        let (endpoint, log) = (format!("http://{}", listener.local_addr().unwrap()), sent.clone());
        std::thread::spawn(move || listener.incoming().for_each(|stream| answer(stream.unwrap(), &model, &log)));
        Self { endpoint, home: tempfile::tempdir().unwrap(), sent }
    }

    fn axtree(&self, arguments: &str) -> assert_cmd::Command {
        let mut command = axtree();
        for name in [
            "HF_HUB_OFFLINE",
            "HF_HUB_CACHE",
            "HUGGINGFACE_HUB_CACHE",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN",
            "HF_TOKEN_PATH",
        ] {
            command.env_remove(name);
        }
        command.env("HF_ENDPOINT", &self.endpoint).env("HF_HOME", self.home.path()).env("HF_TOKEN", "made-up");
        command.env("NO_PROXY", "127.0.0.1").current_dir(self.home.path()).args(arguments.split(' '));
        command
    }

    fn take_sent(&self) -> Vec<String> {
        std::mem::take(&mut self.sent.lock().unwrap())
    }
}

#[test]
fn only_what_is_needed_is_fetched_and_only_once() {
    let model = gpt2().sharded().with("pytorch_model.bin", "old").with("picture.png", "").with("vocab.json", "{}");
    let expected = run(axtree().arg("inspect").arg(model.path()), 0);
    let hub = Hub::serving(model);
    assert_eq!(run(&mut hub.axtree("inspect owner/model@v1"), 0), expected);
    assert_eq!(hub.take_sent(), ["model.safetensors.index.json", "config.json"]);

    run(&mut hub.axtree("resize owner/model@v1 --axis position=4 -o out"), 0);
    assert_eq!(hub.take_sent(), ["vocab.json", "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]);
    let snapshot = Path::new("hub/models--owner--model/snapshots").join(COMMIT);
    assert!(hub.home.path().join(snapshot).join("config.json").is_symlink());
    assert!(run(&mut hub.axtree("diff owner/model@v1 out"), 0).contains("position: 3 -> 4"));
    assert_eq!(
        run(hub.axtree("inspect owner/model@v1").env("HF_HUB_OFFLINE", "1").env("HF_TOKEN", "wrong"), 0),
        expected
    );
    assert_eq!(hub.take_sent(), [""; 0]);
}

#[test]
fn a_model_out_of_reach_is_explained_and_a_local_path_wins() {
    let hub = Hub::serving(gpt2());
    assert!(run(hub.axtree("inspect owner/model@v1").env_remove("HF_TOKEN"), 1).contains("HF_TOKEN"));
    assert!(run(&mut hub.axtree("inspect owner/model@v2"), 1).contains("`v2`"));
    assert!(run(hub.axtree("inspect owner/model@v1").env("HF_HUB_OFFLINE", "1"), 1).contains("HF_HUB_OFFLINE"));
    std::fs::create_dir_all(hub.home.path().join("owner/model@v1")).unwrap();
    assert!(run(&mut hub.axtree("inspect owner/model@v1"), 1).contains("no safetensors"));
    assert_eq!(hub.take_sent(), [""; 0]);
}
