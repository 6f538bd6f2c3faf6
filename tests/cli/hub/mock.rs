//! A hub on the loopback interface. As on the real one, weights are redirected to a storage server.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex};

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    headers: BTreeMap<String, String>,
    pub to_storage: bool,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }

    /// The file whose bytes it asks for, once all redirects are followed.
    pub fn download(&self) -> Option<&str> {
        self.path.strip_prefix("/content/").filter(|_| self.method == "GET")
    }

    pub fn is_for_the_model(&self) -> bool {
        self.path.starts_with("/api/")
    }
}

pub struct Response {
    status: u16,
    headers: BTreeMap<&'static str, String>,
    pub body: Vec<u8>,
    ending: Ending,
}

enum Ending {
    Close,
    /// Stays silent after the body, until the client leaves.
    StallAfterBody,
    StallAtOnce,
}

impl Response {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: BTreeMap::new(), body: body.into(), ending: Ending::Close }
    }

    /// An error that may be retried at once.
    pub fn error(status: u16) -> Self {
        Self::new(status, r#"{"error": "come back later"}"#).with("Retry-After", "0")
    }

    pub fn silence() -> Self {
        Self { ending: Ending::StallAtOnce, ..Self::new(200, "") }
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.insert(name, value.to_string());
        self
    }

    pub fn edited(mut self, edit: impl FnOnce(&mut Vec<u8>)) -> Self {
        edit(&mut self.body);
        self
    }

    /// Announces the whole body, sends `len` bytes of it, and closes the connection.
    pub fn broken_after(self, len: usize) -> Self {
        let announced = self.body.len();
        self.with("Content-Length", announced).edited(|body| body.truncate(len))
    }

    pub fn stalled_after(self, len: usize) -> Self {
        Self { ending: Ending::StallAfterBody, ..self.broken_after(len) }
    }

    fn send(mut self, request: &Request, mut stream: &TcpStream) {
        self.headers.entry("Content-Length").or_insert(self.body.len().to_string());
        let headers: String = self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let head = format!("HTTP/1.1 {} X\r\n{headers}Connection: close\r\n\r\n", self.status);
        // The client may have left, as it does when it has read enough.
        if !matches!(self.ending, Ending::StallAtOnce) {
            let _ =
                stream.write_all(&[head.as_bytes(), if request.method == "GET" { &self.body } else { &[] }].concat());
        }
        if !matches!(self.ending, Ending::Close) {
            let _ = stream.read(&mut [0]);
        }
    }
}

/// Turns the right response to a request into a faulty one.
type Fault = Box<dyn FnMut(&Request, Response) -> Response + Send>;

#[derive(Default)]
struct State {
    commit: String,
    files: BTreeMap<String, Vec<u8>>,
    storage: String,
    fault: Option<Fault>,
    requests: Vec<Request>,
}

/// Serves `owner/model` at the revisions `main` and `refs/pr/1`.
pub struct Server {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

fn hexadecimal(bytes: impl AsRef<[u8]>) -> String {
    bytes.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The SHA-256 of weights, and git's hash of any other file.
pub fn etag(name: &str, bytes: &[u8]) -> String {
    hexadecimal(match name.ends_with(".safetensors") {
        true => digest(&SHA256, bytes),
        false => digest(&SHA1_FOR_LEGACY_USE_ONLY, &[format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat()),
    })
}

/// The files in and below `folder`, by their paths in it.
pub fn files_in(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let mut files = BTreeMap::new();
    for entry in folder.read_dir().into_iter().flatten().map(Result::unwrap) {
        let (name, path) = (entry.file_name().into_string().unwrap(), entry.path());
        match path.is_dir() {
            true => files.extend(files_in(&path).into_iter().map(|(inner, bytes)| (format!("{name}/{inner}"), bytes))),
            false => drop(files.insert(name, std::fs::read(path).unwrap())),
        }
    }
    files
}

impl Server {
    pub fn start() -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        let listen = |is_storage| {
            let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), state.clone());
            let address = format!("http://{}", listener.local_addr().unwrap());
            std::thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    let state = state.clone();
                    std::thread::spawn(move || serve(&stream, is_storage, &state));
                }
            });
            address
        };
        let (endpoint, storage) = (listen(false), listen(true));
        state.lock().unwrap().storage = storage;
        Self { endpoint, state }
    }

    /// Makes the files of `folder` the newest commit.
    pub fn publish(&self, folder: &Path) {
        let (mut state, files) = (self.state.lock().unwrap(), files_in(folder));
        let etags: String = files.iter().map(|(name, bytes)| etag(name, bytes)).collect();
        (state.commit, state.files) = (etag("commit", etags.as_bytes()), files);
    }

    pub fn commit(&self) -> String {
        self.state.lock().unwrap().commit.clone()
    }

    pub fn set_fault(&self, fault: impl FnMut(&Request, Response) -> Response + Send + 'static) {
        self.state.lock().unwrap().fault = Some(Box::new(fault));
    }

    /// Applies `fault` to the next `times` downloads of the file `name`.
    pub fn spoil(&self, name: &'static str, mut times: usize, fault: impl Fn(Response) -> Response + Send + 'static) {
        self.set_fault(move |request, response| {
            if request.download() != Some(name) || times == 0 {
                return response;
            }
            times -= 1;
            fault(response)
        });
    }

    pub fn mend(&self) {
        self.state.lock().unwrap().fault = None;
    }

    /// The requests since the last call.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }

    /// The files that were asked for to their end since the last call.
    pub fn take_downloads(&self) -> Vec<String> {
        let requests = self.take_requests();
        let to_the_end =
            requests.iter().filter(|request| request.header("range").is_none_or(|range| range.ends_with('-')));
        to_the_end.filter_map(|request| request.download().map(str::to_owned)).collect()
    }
}

fn read_request(stream: &TcpStream, to_storage: bool) -> Option<Request> {
    let mut lines = BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let first = lines.next()?;
    let mut words = first.split(' ').map(str::to_owned);
    let header = |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()));
    Some(Request {
        method: words.next()?,
        path: words.next()?,
        headers: lines.filter_map(header).collect(),
        to_storage,
    })
}

fn serve(mut stream: &TcpStream, is_storage: bool, state: &Mutex<State>) {
    while let Some(request) = read_request(stream, is_storage) {
        let mut state = state.lock().unwrap();
        state.requests.push(request.clone());
        // As a proxy, it answers the requests in the tunnel itself.
        if request.method == "CONNECT" {
            stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            continue;
        }
        let mut response = state.answer(&request);
        if let Some(fault) = &mut state.fault {
            response = fault(&request, response);
        }
        drop(state);
        return response.send(&request, stream);
    }
}

impl State {
    fn answer(&self, request: &Request) -> Response {
        let not_found = |code| Response::new(404, "").with("X-Error-Code", code);
        if let Some(revision) = request.path.strip_prefix("/api/models/owner/model/revision/") {
            let siblings: Vec<_> = self.files.keys().map(|name| json!({ "rfilename": name })).collect();
            return match ["main", "refs%2Fpr%2F1", &self.commit].contains(&revision) {
                true => Response::new(200, json!({ "sha": self.commit, "siblings": siblings }).to_string()),
                false => not_found("RevisionNotFound"),
            };
        }
        let resolved = request.path.strip_prefix(&format!("/owner/model/resolve/{}/", self.commit));
        let Some(encoded) = resolved.or(request.path.strip_prefix("/content/")) else {
            return not_found("RepoNotFound");
        };
        let name = percent_encoding::percent_decode_str(encoded).decode_utf8().unwrap();
        let Some(bytes) = self.files.get(&*name) else { return not_found("EntryNotFound") };
        let quoted_etag = format!("\"{}\"", etag(&name, bytes));
        match (resolved.is_some(), name.ends_with(".safetensors")) {
            (true, true) => Response::new(302, "Found")
                .with("Location", format!("{}/content/{encoded}", self.storage))
                .with("X-Linked-Etag", quoted_etag)
                .with("X-Linked-Size", bytes.len())
                .with("X-Xet-Hash", "ab".repeat(32)),
            (true, false) => Response::new(307, "Moved").with("Location", format!("/content/{encoded}")),
            (false, true) => part_of(bytes, request).with("ETag", format!("\"{}\"", "ab".repeat(32))),
            (false, false) => part_of(bytes, request).with("ETag", format!("W/{quoted_etag}")),
        }
    }
}

fn part_of(bytes: &[u8], request: &Request) -> Response {
    let Some((first, last)) = request.header("range").and_then(|range| range.strip_prefix("bytes=")?.split_once('-'))
    else {
        return Response::new(200, bytes);
    };
    let (first, last) = (first.parse().unwrap(), last.parse().unwrap_or(usize::MAX).min(bytes.len() - 1));
    Response::new(206, &bytes[first..=last]).with("Content-Range", format!("bytes {first}-{last}/{}", bytes.len()))
}
