//! The ways in which a request to the hub fails, and the errors that the user sees for them.

use std::io::{ErrorKind, Read};
use std::time::{Duration, SystemTime};

use ureq::Body;
use ureq::http::{HeaderMap, Response, StatusCode};

use super::id::ModelId;
use super::settings::Timeout;
use crate::error::{Error, err};
use crate::store::text::{Plain, quoted};

/// The limit on how much of an error response is read and shown.
const MAX_REASON_LEN: usize = 2000;

#[derive(Debug, thiserror::Error)]
pub(super) enum RequestFailure {
    /// No connection could be made.
    #[error("{0}")]
    Unreachable(String),
    /// The connection broke or timed out, or the body was truncated.
    #[error("{0}")]
    Interrupted(String),
    /// The server answered with an error status.
    #[error(transparent)]
    Refused(Refusal),
    /// The response is not one that a hub would send.
    #[error("{0}")]
    Malformed(String),
    /// A download has the wrong size or hash.
    #[error("{0}")]
    Damaged(String),
    /// Something failed on this machine, or the model itself is unusable.
    #[error(transparent)]
    Local(#[from] Error),
}

/// A response with an error status.
#[derive(Debug, thiserror::Error)]
#[error("the hub answered {status} for {subject}{}", self.details())]
pub(super) struct Refusal {
    status: StatusCode,
    /// The hub's name for the error, such as `GatedRepo`.
    code: String,
    /// The server's message.
    reason: Option<String>,
    pub retry_after: Option<Duration>,
    /// The thing that was requested.
    subject: String,
}

pub(super) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    std::str::from_utf8(headers.get(name)?.as_bytes()).ok().map(str::trim)
}

impl Refusal {
    pub fn read(response: Response<Body>, subject: &str) -> Self {
        let (head, body) = response.into_parts();
        let from_body = || {
            let mut text = String::new();
            body.into_reader().take(MAX_REASON_LEN as u64).read_to_string(&mut text).ok()?;
            match serde_json::from_str::<serde_json::Value>(&text) {
                Ok(json) => json["error"].as_str().map(str::to_owned),
                Err(_) => Some(text.trim().to_owned()).filter(|text| !text.is_empty() && !text.starts_with('<')),
            }
        };
        let from_header =
            header(&head.headers, "x-error-message").map(|text| text.chars().take(MAX_REASON_LEN).collect());
        Self {
            status: head.status,
            code: header(&head.headers, "x-error-code").unwrap_or_default().into(),
            reason: from_header.or_else(from_body),
            retry_after: retry_after(&head.headers, SystemTime::now()),
            subject: subject.into(),
        }
    }

    /// The end of the message: the wait that the server asks for, and its reason.
    fn details(&self) -> String {
        let wait = self.retry_after.map(|wait| wait.as_secs()).filter(|&seconds| seconds > 0);
        let wait = wait.map(|seconds| format!(" and asks for a wait of {seconds} seconds"));
        wait.into_iter().chain(self.reason.iter().map(|reason| format!(": {}", Plain(reason)))).collect()
    }

    /// Whether a retry may succeed.
    pub fn is_temporary(&self) -> bool {
        matches!(self.status.as_u16(), 408 | 429 | 500 | 502..=504)
    }
}

/// The wait that the server asks for. It comes from `Retry-After`, in seconds or as a date, or else from the hub's
/// `RateLimit: "api";r=0;t=55`, where `r` is the number of requests left and `t` the seconds until the next window.
fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let seconds = |text: &str| text.parse().ok().map(Duration::from_secs);
    let until = |text| Some(httpdate::parse_http_date(text).ok()?.duration_since(now).unwrap_or_default());
    header(headers, "retry-after").and_then(|text| seconds(text).or_else(|| until(text))).or_else(|| {
        let field = |name| header(headers, "ratelimit")?.split(';').find_map(|field| field.trim().strip_prefix(name));
        if field("r=")? == "0" { seconds(field("t=")?) } else { None }
    })
}

impl RequestFailure {
    /// Classifies a failure below the HTTP layer. `peer` names the host, and the proxy if there is one.
    pub fn from_transport(cause: ureq::Error, peer: &str, timeout: Timeout) -> Self {
        use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, TimedOut, UnexpectedEof};
        let text = match &cause {
            ureq::Error::Io(cause) => cause.to_string(),
            cause => cause.to_string(),
        };
        let text = Plain(&text).to_string();
        match cause {
            ureq::Error::Timeout(_) => {
                let Timeout { duration, variable } = timeout;
                Self::Interrupted(format!("{peer} sent nothing for {duration:?} (to wait longer, raise {variable})"))
            }
            ureq::Error::Io(cause)
                if matches!(
                    cause.kind(),
                    BrokenPipe | ConnectionAborted | ConnectionReset | TimedOut | UnexpectedEof
                ) =>
            {
                Self::Interrupted(format!("the connection to {peer} broke: {text}"))
            }
            ureq::Error::Protocol(_) => Self::Interrupted(format!("{peer} sent an invalid HTTP response: {text}")),
            _ if text.contains("UnknownIssuer") => Self::Unreachable(format!(
                "the certificate of {peer} is not signed by an authority that this system trusts; install that \
                 authority's certificate, or set SSL_CERT_FILE to its path"
            )),
            _ => Self::Unreachable(format!("{peer} cannot be reached: {text}")),
        }
    }

    /// Whether the cached model may be used after this failure, as in `huggingface_hub`. It may not if the hub says
    /// that the revision or the file no longer exists.
    pub fn allows_cache_fallback(&self) -> bool {
        match self {
            Self::Unreachable(_) | Self::Interrupted(_) | Self::Malformed(_) => true,
            Self::Refused(refusal) => !["RevisionNotFound", "EntryNotFound"].contains(&refusal.code.as_str()),
            Self::Damaged(_) | Self::Local(_) => false,
        }
    }

    /// The error for the user who asked for `id`.
    pub fn into_user_error(self, ModelId { repository, revision }: ModelId) -> Error {
        let (code, status) = match self {
            Self::Local(error) => return error,
            Self::Refused(ref refusal) => (refusal.code.as_str(), refusal.status.as_u16()),
            _ => ("", 0),
        };
        let revision = quoted(revision);
        match (code, status) {
            ("RevisionNotFound", _) => {
                err!(Io, "{repository} has no revision {revision}; expected a branch, tag or commit")
            }
            ("GatedRepo", _) => err!(
                Io,
                "{repository} is a gated model: request access on its page on the hub, and set HF_TOKEN to a token of \
                 the account that has access; {self}"
            ),
            ("RepoNotFound" | "", 401 | 403 | 404) => err!(
                Io,
                "{repository} is not a file or folder, and the hub has no such model with a revision {revision} that \
                 you can read; check the name, and set a valid HF_TOKEN if the model is private or gated; {self}"
            ),
            _ => err!(Io, "{repository} is not a file or folder, and fetching it failed: {self}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_is_read_from_seconds_a_date_or_a_spent_rate_limit() {
        // The example date of RFC 9110 is 784,111,777 seconds after the epoch.
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(784_111_777 - 30);
        let wait = |name: &'static str, value: &str| {
            let headers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
            retry_after(&headers, now).map(|wait| wait.as_secs())
        };
        assert_eq!(wait("retry-after", "7"), Some(7));
        assert_eq!(wait("retry-after", "Sun, 06 Nov 1994 08:49:37 GMT"), Some(30));
        assert_eq!(wait("retry-after", "Sat, 05 Nov 1994 08:49:37 GMT"), Some(0));
        assert_eq!(wait("retry-after", "soon"), None);
        assert_eq!(wait("ratelimit", "\"api\";r=0;t=55"), Some(55));
        assert_eq!(wait("ratelimit", "\"api\";r=9;t=55"), None);
    }
}
