//! HTTP requests to the hub: timeouts, redirects, the token, and retries.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use ureq::http::header::{ACCEPT_ENCODING, AUTHORIZATION, RANGE};
use ureq::http::{self, HeaderMap, HeaderValue, Method, StatusCode, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, BodyReader};

use super::failure::{Refusal, RequestFailure, header};
use super::notice::notify;
use super::settings::{self, Timeout};
use crate::error::Result;

const MOST_REDIRECTS: usize = 10;
/// The number of retries and the waits between them are those of `huggingface_hub`.
const MOST_RETRIES: u32 = 5;
const FIRST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(8);
/// The hub's rate limits have windows of five minutes. Beyond this, an error serves better than a wait.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

pub(super) struct HubClient {
    agent: Agent,
    endpoint: String,
    authorization: Option<HeaderValue>,
    metadata_timeout: Timeout,
    download_timeout: Timeout,
}

/// What a request asks of a path.
#[derive(Clone, Copy)]
pub(super) enum Ask {
    /// An answer of the hub's API.
    Json,
    /// A file's size and hash.
    Head,
    /// A file from this byte on.
    From(u64),
    /// This many bytes from a file's start.
    First(u64),
}

/// A successful response. Reading it gives its body.
pub(super) struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    body: BodyReader<'static>,
    peer: String,
    timeout: Timeout,
}

impl HubClient {
    pub fn new() -> Result<Self> {
        let roots = rustls_native_certs::load_native_certs().certs;
        let roots: Vec<_> = roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
        #[allow(deprecated, reason = "it only lacks post-quantum key exchange, and aws-lc takes minutes to build")]
        let cryptography = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::Specific(roots.into()))
            .unversioned_rustls_crypto_provider(Arc::new(cryptography));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("axtree/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // Redirects are followed in `send`, which chooses the token and the proxy anew for each host.
            .max_redirects(0);
        Ok(Self {
            agent: config.build().into(),
            endpoint: settings::endpoint()?,
            authorization: settings::authorization()?,
            metadata_timeout: Timeout::read("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: Timeout::read("HF_HUB_DOWNLOAD_TIMEOUT")?,
        })
    }

    /// Makes one request for `path` below the endpoint, and follows its redirects. `subject` says in
    /// messages what was asked for: a redirect's URL is never shown, since it may be signed.
    pub fn send(&self, ask: Ask, path: &str, subject: &str) -> Result<Reply, RequestFailure> {
        let no_url = || RequestFailure::Malformed(format!("the hub gave no valid URL for {subject}"));
        let first: Uri = format!("{}/{path}", self.endpoint).parse().map_err(|_| no_url())?;
        let (mut uri, mut linked_etag) = (first.clone(), None);
        for _ in 0..=MOST_REDIRECTS {
            let mut reply = self.exchange(ask, &uri, may_see_token(&first, &uri), subject)?;
            // The hub's redirect has the file's hash, and a storage server's ETag is something else.
            linked_etag = linked_etag.or_else(|| reply.headers.get("x-linked-etag").cloned());
            let describes_file = matches!(ask, Ask::Head) && reply.headers.contains_key("x-linked-size");
            if !reply.status.is_redirection() || describes_file {
                reply.headers.extend(linked_etag.map(|etag| (http::header::ETAG, etag)));
                return Ok(reply);
            }
            uri = header(&reply.headers, "location").and_then(|location| join(&uri, location)).ok_or_else(no_url)?;
        }
        Err(RequestFailure::Malformed(format!(
            "the hub redirected the request for {subject} more than {MOST_REDIRECTS} times"
        )))
    }

    fn exchange(&self, ask: Ask, uri: &Uri, with_token: bool, subject: &str) -> Result<Reply, RequestFailure> {
        let (method, timeout, range) = match ask {
            Ask::Json => (Method::GET, self.metadata_timeout, None),
            Ask::Head => (Method::HEAD, self.metadata_timeout, None),
            Ask::From(start) => (Method::GET, self.download_timeout, (start > 0).then(|| format!("bytes={start}-"))),
            Ask::First(len) => (Method::GET, self.download_timeout, Some(format!("bytes=0-{}", len.saturating_sub(1)))),
        };
        let mut request = http::Request::builder().method(method).uri(uri).header(ACCEPT_ENCODING, "identity");
        if let Some(range) = range {
            request = request.header(RANGE, range);
        }
        if let Some(authorization) = self.authorization.as_ref().filter(|_| with_token) {
            request = request.header(AUTHORIZATION, authorization);
        }
        let (proxy, host) = (settings::proxy(uri)?, uri.host().unwrap_or_default());
        let peer = proxy.as_ref().map_or(host.into(), |proxy| format!("{host} (by the proxy {})", proxy.host()));
        let failed = |cause| RequestFailure::of_transport(cause, &peer, timeout);
        let limit = Some(timeout.duration);
        let request = self.agent.configure_request(request.body(()).map_err(|cause| failed(cause.into()))?);
        let request = request.proxy(proxy).timeout_resolve(limit).timeout_connect(limit).timeout_recv_response(limit);
        let response =
            self.agent.run(request.timeout_per_read(limit).timeout_per_write(limit).build()).map_err(failed)?;
        if !matches!(response.status().as_u16(), 200 | 206 | 301..=303 | 307 | 308) {
            return Err(RequestFailure::Refused(Refusal::read(response, subject)));
        }
        let (head, body) = response.into_parts();
        Ok(Reply { status: head.status, headers: head.headers, body: body.into_reader(), peer, timeout })
    }
}

/// Whether `next` is on the host and port of `first`, and no less secure.
fn may_see_token(first: &Uri, next: &Uri) -> bool {
    let same_server = first.host() == next.host() && first.port_u16() == next.port_u16();
    same_server && (next.scheme() == first.scheme() || next.scheme_str() == Some("https"))
}

/// Where a `Location` header in the answer for `base` leads.
fn join(base: &Uri, location: &str) -> Option<Uri> {
    let (scheme, authority) = (base.scheme_str()?, base.authority()?);
    let joined = match location {
        _ if location.starts_with("https://") || location.starts_with("http://") => location.to_owned(),
        _ if location.starts_with("//") => format!("{scheme}:{location}"),
        _ if location.starts_with('/') => format!("{scheme}://{authority}{location}"),
        _ => format!("{scheme}://{authority}{}/{location}", base.path().rsplit_once('/')?.0),
    };
    joined.parse().ok()
}

impl Reply {
    /// Reads the next part of the body, as [`Read::read`] does.
    pub fn read(&mut self, buffer: &mut [u8]) -> Result<usize, RequestFailure> {
        self.body.read(buffer).map_err(|cause| self.failure(cause))
    }

    /// The body, or its first `limit` bytes.
    pub fn bytes(mut self, limit: u64) -> Result<Vec<u8>, RequestFailure> {
        let mut bytes = Vec::new();
        self.body.by_ref().take(limit).read_to_end(&mut bytes).map_err(|cause| self.failure(cause))?;
        Ok(bytes)
    }

    /// Where in the file the body starts. A server may ignore a range, and send the whole file.
    pub fn start(&self) -> Option<u64> {
        match header(&self.headers, "content-range").filter(|_| self.status == StatusCode::PARTIAL_CONTENT) {
            Some(range) => range.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok(),
            None => Some(0),
        }
    }

    fn failure(&self, cause: io::Error) -> RequestFailure {
        RequestFailure::of_transport(cause.into(), &self.peer, self.timeout)
    }
}

/// Which failures of a request are worth another try.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Patience {
    /// None, because the cached model can be used at once.
    OneTry,
    /// Not the lack of a connection: a mistyped path on a machine with no network should fail at once.
    RetryIfReached,
    /// All that may pass, because the hub has answered before.
    Retry,
}

/// The retries of one request.
pub(super) struct Retries {
    patience: Patience,
    count: u32,
}

impl Retries {
    pub fn new(patience: Patience) -> Self {
        Self { patience, count: 0 }
    }

    /// Calls `attempt` until it succeeds, or fails for good.
    pub fn run<T>(mut self, mut attempt: impl FnMut() -> Result<T, RequestFailure>) -> Result<T, RequestFailure> {
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(failure) => self.wait_after(failure)?,
            }
        }
    }

    /// Waits until it is time for another try, or gives `failure` back if there is to be none.
    pub fn wait_after(&mut self, failure: RequestFailure) -> Result<(), RequestFailure> {
        let backoff = LONGEST_BACKOFF.min(FIRST_WAIT * 2u32.pow(self.count));
        let wait = match &failure {
            _ if self.patience == Patience::OneTry || self.count == MOST_RETRIES => None,
            RequestFailure::Refused(refusal) if refusal.is_temporary() => Some(refusal.retry_after.unwrap_or(backoff)),
            RequestFailure::Unreachable(_) if self.patience == Patience::Retry => Some(backoff),
            RequestFailure::Interrupted(_) => Some(FIRST_WAIT),
            _ => None,
        };
        let Some(wait) = wait.filter(|wait| *wait <= LONGEST_WAIT) else { return Err(failure) };
        self.count += 1;
        notify(format_args!("{failure}; retry {} of {MOST_RETRIES} in {} s", self.count, wait.as_secs()));
        std::thread::sleep(wait);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redirect_keeps_the_token_only_on_the_same_server() {
        let hub: Uri = "https://hub.test/owner/model/resolve/main/file".parse().unwrap();
        for (location, expected, keeps_token) in [
            ("/api/file?etag=1", "https://hub.test/api/file?etag=1", true),
            ("other", "https://hub.test/owner/model/resolve/main/other", true),
            ("//cdn.hub.test/file", "https://cdn.hub.test/file", false),
            ("https://hub.test:8443/file", "https://hub.test:8443/file", false),
            ("http://hub.test/file", "http://hub.test/file", false),
            ("https://hub.test@other.test/file", "https://hub.test@other.test/file", false),
        ] {
            let next = join(&hub, location).unwrap();
            assert_eq!((next.to_string().as_str(), may_see_token(&hub, &next)), (expected, keeps_token));
        }
    }
}
