//! The environment variables of `huggingface_hub`, interpreted as it interprets them.

use std::path::PathBuf;
use std::time::Duration;

use ureq::Proxy;
use ureq::http::{HeaderValue, Uri};

use super::notice::notify;
use crate::error::{Error, Result, bail, err};
use crate::store::text::quoted;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// A longer timeout is effectively infinite, and could overflow a deadline.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(7 * 24 * 3600);

fn variable(name: &str) -> Option<String> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(|value| value.to_string_lossy().into_owned())
}

fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].iter().any(|on| value.eq_ignore_ascii_case(on)))
}

/// The path in a variable, with a leading `~` and any `$NAME` expanded.
fn path(name: &str) -> Option<PathBuf> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty())?;
    let Some(text) = value.to_str() else { return Some(value.into()) };
    let home = || std::env::home_dir()?.into_os_string().into_string().ok();
    Some(shellexpand::full_with_context_no_errors(text, home, |name| std::env::var(name).ok()).as_ref().into())
}

fn home() -> Option<PathBuf> {
    let caches = || path("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

pub(super) fn cache_folder() -> Result<PathBuf> {
    let folder = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).or_else(|| Some(home()?.join("hub")));
    folder.ok_or_else(|| err!(Io, "cannot find a home folder for the hub cache; set HF_HOME"))
}

/// The name of the variable that turns on offline mode, if it is on. Of the two variables, the first that is set
/// decides.
pub(super) fn offline_variable() -> Option<&'static str> {
    ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]
        .into_iter()
        .find(|name| variable(name).is_some())
        .filter(|name| is_on(name))
}

pub(super) fn symlinks_are_disabled() -> bool {
    is_on("HF_HUB_DISABLE_SYMLINKS")
}

/// The hub's URL, without a trailing slash.
pub(super) fn endpoint() -> Result<String> {
    let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
    let endpoint = endpoint.trim().trim_end_matches('/');
    match endpoint.parse::<Uri>().is_ok_and(|uri| matches!(uri.scheme_str(), Some("http" | "https"))) {
        true => Ok(endpoint.into()),
        false => {
            bail!(InvalidArgument, "HF_ENDPOINT must start with https:// or http://, but it is {}", quoted(endpoint))
        }
    }
}

/// The value of the `Authorization` header, if there is a token to send.
pub(super) fn authorization() -> Result<Option<HeaderValue>> {
    if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return Ok(None);
    }
    let clean =
        |token: String| Some(token.replace(['\r', '\n'], "").trim().to_owned()).filter(|token| !token.is_empty());
    let mut token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).and_then(clean);
    if token.is_none()
        && let Some(file) = path("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token"))).filter(|file| file.is_file())
    {
        match std::fs::read_to_string(&file) {
            Ok(text) => token = clean(text),
            // Another user's unreadable token in a shared HF_HOME must not prevent the download of a public model.
            Err(cause) => notify(format_args!("{}; continuing without a token", Error::io("read", &file, cause))),
        }
    }
    let Some(token) = token else { return Ok(None) };
    let mut value = HeaderValue::try_from(format!("Bearer {token}")).map_err(|_| {
        err!(InvalidArgument, "the hub token contains a control character; set HF_TOKEN to just the token")
    })?;
    value.set_sensitive(true);
    Ok(Some(value))
}

/// How long the hub may be silent, and the name of the variable that sets this limit.
#[derive(Clone, Copy, Debug)]
pub(super) struct Timeout {
    pub duration: Duration,
    pub variable: &'static str,
}

impl Timeout {
    pub fn read(name: &'static str) -> Result<Self> {
        let text = variable(name).unwrap_or_else(|| "0".into());
        let duration = match text.trim().parse::<f64>() {
            Ok(0.0) => DEFAULT_TIMEOUT,
            Ok(seconds) if seconds > 0.0 => {
                Duration::from_secs_f64(seconds.clamp(0.001, LONGEST_TIMEOUT.as_secs_f64()))
            }
            _ => bail!(InvalidArgument, "{name} must be a number of seconds, not {}", quoted(&text)),
        };
        Ok(Self { duration, variable: name })
    }
}

/// The proxy for `uri`, chosen as curl and Python choose it. ureq's rules would use `HTTP_PROXY` for HTTPS too, and
/// would not apply `NO_PROXY` to subdomains.
pub(super) fn proxy(uri: &Uri) -> Result<Option<Proxy>> {
    let in_either_case =
        |name: &str| [name.to_owned(), name.to_uppercase()].into_iter().find_map(|name| Some((variable(&name)?, name)));
    if in_either_case("no_proxy").is_some_and(|(list, _)| is_listed(uri, &list)) {
        return Ok(None);
    }
    let chosen = in_either_case(&format!("{}_proxy", uri.scheme_str().unwrap_or("https")));
    // The error omits the value, which may contain a password.
    let parse = |(value, name): (String, String)| {
        Proxy::new(&value).map_err(|_| err!(InvalidArgument, "{name} is not the URL of an HTTP or SOCKS proxy"))
    };
    chosen.or_else(|| in_either_case("all_proxy")).map(parse).transpose()
}

/// Whether `list`, the value of `NO_PROXY`, names the host of `uri` or one of its parent domains.
fn is_listed(uri: &Uri, list: &str) -> bool {
    let host = format!(".{}", uri.host().unwrap_or_default().trim_matches(['[', ']']).to_lowercase());
    let with_port = uri.port().map(|port| format!("{host}:{port}")).unwrap_or_default();
    list.to_lowercase().split(',').map(str::trim).any(|entry| {
        let suffix = format!(".{}", entry.trim_start_matches(['*', '.']));
        entry == "*" || host.ends_with(&suffix) || with_port.ends_with(&suffix)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_covers_a_host_and_its_subdomains_only() {
        let uri: Uri = "https://cdn.Example.org:8443/file".parse().unwrap();
        for list in ["*", "example.org", ".example.org", "a.test, cdn.example.org", "example.org:8443"] {
            assert!(is_listed(&uri, list), "{list}");
        }
        for list in ["", ",", "ample.org", "www.example.org", "example.org:443"] {
            assert!(!is_listed(&uri, list), "{list}");
        }
    }
}
