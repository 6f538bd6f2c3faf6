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

const MAX_REDIRECTS: usize = 10;
/// The number of retries and the waits between them match `huggingface_hub`.
const MAX_RETRIES: u32 = 5;
const FIRST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(8);
/// The hub's rate limits use five-minute windows. If a server asks for a longer wait than this, an error is more
/// useful.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

pub(super) struct HubClient {
    agent: Agent,
    endpoint: String,
    authorization: Option<HeaderValue>,
    metadata_timeout: Timeout,
    download_timeout: Timeout,
}

/// What a request asks for.
#[derive(Clone, Copy)]
pub(super) enum RequestKind {
    /// A JSON response from the hub's API.
    Json,
    /// A file's size and hash.
    Head,
    /// A file, from this byte offset to its end.
    From(u64),
    /// This many bytes from the start of a file.
    First(u64),
}

/// A successful response, whose body has not been read yet.
pub(super) struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    body: BodyReader<'static>,
    /// The host, and the proxy if there is one, for error messages.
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
            // `send` follows redirects itself, so that it can choose the token and the proxy for each host.
            .max_redirects(0);
        Ok(Self {
            agent: config.build().into(),
            endpoint: settings::endpoint()?,
            authorization: settings::authorization()?,
            metadata_timeout: Timeout::read("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: Timeout::read("HF_HUB_DOWNLOAD_TIMEOUT")?,
        })
    }

    /// Requests `path`, relative to the endpoint, and follows redirects.
    ///
    /// `subject` names the requested thing in error messages. They never show a redirect's URL, since it may contain a
    /// signature.
    pub fn send(&self, kind: RequestKind, path: &str, subject: &str) -> Result<Reply, RequestFailure> {
        let no_url = || RequestFailure::Malformed(format!("the hub gave no valid URL for {subject}"));
        let first: Uri = format!("{}/{path}", self.endpoint).parse().map_err(|_| no_url())?;
        let (mut uri, mut linked_etag) = (first.clone(), None);
        for _ in 0..=MAX_REDIRECTS {
            let mut reply = self.send_once(kind, &uri, may_receive_token(&first, &uri), subject)?;
            // The hub's redirect carries the file's hash. The storage server's ETag is not that hash.
            linked_etag = linked_etag.or_else(|| reply.headers.get("x-linked-etag").cloned());
            let describes_file = matches!(kind, RequestKind::Head) && reply.headers.contains_key("x-linked-size");
            if !reply.status.is_redirection() || describes_file {
                reply.headers.extend(linked_etag.map(|etag| (http::header::ETAG, etag)));
                return Ok(reply);
            }
            uri = header(&reply.headers, "location")
                .and_then(|location| resolve_redirect(&uri, location))
                .ok_or_else(no_url)?;
        }
        Err(RequestFailure::Malformed(format!(
            "the hub redirected the request for {subject} more than {MAX_REDIRECTS} times"
        )))
    }

    /// Makes a single HTTP request, without following a redirect.
    fn send_once(
        &self,
        kind: RequestKind,
        uri: &Uri,
        with_token: bool,
        subject: &str,
    ) -> Result<Reply, RequestFailure> {
        let (method, timeout, range) = match kind {
            RequestKind::Json => (Method::GET, self.metadata_timeout, None),
            RequestKind::Head => (Method::HEAD, self.metadata_timeout, None),
            RequestKind::From(start) => {
                (Method::GET, self.download_timeout, (start > 0).then(|| format!("bytes={start}-")))
            }
            RequestKind::First(len) => {
                (Method::GET, self.download_timeout, Some(format!("bytes=0-{}", len.saturating_sub(1))))
            }
        };
        let mut request = http::Request::builder().method(method).uri(uri).header(ACCEPT_ENCODING, "identity");
        if let Some(range) = range {
            request = request.header(RANGE, range);
        }
        if let Some(authorization) = self.authorization.as_ref().filter(|_| with_token) {
            request = request.header(AUTHORIZATION, authorization);
        }
        let (proxy, host) = (settings::proxy(uri)?, uri.host().unwrap_or_default());
        let peer = proxy.as_ref().map_or(host.into(), |proxy| format!("{host} (through the proxy {})", proxy.host()));
        let failed = |cause| RequestFailure::from_transport(cause, &peer, timeout);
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

/// Whether the token may be sent to `next`: it must have the same host and port as `first`, and be at least as secure.
fn may_receive_token(first: &Uri, next: &Uri) -> bool {
    let same_server = first.host() == next.host() && first.port_u16() == next.port_u16();
    same_server && (next.scheme() == first.scheme() || next.scheme_str() == Some("https"))
}

/// Resolves the `Location` header of a response against the URL of its request.
fn resolve_redirect(base: &Uri, location: &str) -> Option<Uri> {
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

    /// The offset in the file at which the body starts. A server may ignore a range and send the whole file.
    pub fn start(&self) -> Option<u64> {
        match header(&self.headers, "content-range").filter(|_| self.status == StatusCode::PARTIAL_CONTENT) {
            Some(range) => range.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok(),
            None => Some(0),
        }
    }

    fn failure(&self, cause: io::Error) -> RequestFailure {
        RequestFailure::from_transport(cause.into(), &self.peer, self.timeout)
    }
}

/// Which failures of a request are retried.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RetryPolicy {
    /// No failure is retried, because the cached model can be used instead.
    Never,
    /// Temporary failures are retried, but a failure to connect is not: a mistyped path on a machine without a network
    /// should fail immediately.
    IfReachable,
    /// Every failure that may be temporary is retried, because the hub has already answered once.
    Always,
}

/// The retry state of one request.
pub(super) struct Retries {
    retry_policy: RetryPolicy,
    count: u32,
}

impl Retries {
    pub fn new(retry_policy: RetryPolicy) -> Self {
        Self { retry_policy, count: 0 }
    }

    /// Calls `attempt` until it succeeds, or fails in a way that is not retried.
    pub fn run<T>(mut self, mut attempt: impl FnMut() -> Result<T, RequestFailure>) -> Result<T, RequestFailure> {
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(failure) => self.wait_after(failure)?,
            }
        }
    }

    /// Sleeps until the next retry, or returns `failure` if there will be none.
    pub fn wait_after(&mut self, failure: RequestFailure) -> Result<(), RequestFailure> {
        let backoff = LONGEST_BACKOFF.min(FIRST_WAIT * 2u32.pow(self.count));
        let wait = match &failure {
            _ if self.retry_policy == RetryPolicy::Never || self.count == MAX_RETRIES => None,
            RequestFailure::Refused(refusal) if refusal.is_temporary() => Some(refusal.retry_after.unwrap_or(backoff)),
            RequestFailure::Unreachable(_) if self.retry_policy == RetryPolicy::Always => Some(backoff),
            RequestFailure::Interrupted(_) => Some(FIRST_WAIT),
            _ => None,
        };
        let Some(wait) = wait.filter(|wait| *wait <= LONGEST_WAIT) else { return Err(failure) };
        self.count += 1;
        notify(format_args!("{failure}; retry {} of {MAX_RETRIES} in {} s", self.count, wait.as_secs()));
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
            let next = resolve_redirect(&hub, location).unwrap();
            assert_eq!((next.to_string().as_str(), may_receive_token(&hub, &next)), (expected, keeps_token));
        }
    }
}
