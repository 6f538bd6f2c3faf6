//! The name of a model on the hub.

use crate::store::weights::stays_inside;

/// `owner/name` or `owner/name@revision`.
#[derive(Clone, Copy)]
pub(super) struct ModelId<'a> {
    pub repository: &'a str,
    pub revision: &'a str,
}

impl<'a> ModelId<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let (repository, revision) = text.split_once('@').unwrap_or((text, "main"));
        let is_name = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let fits = repository.split('/').count() <= 2 && repository.split('/').all(is_name);
        (fits && !repository.ends_with(".safetensors") && stays_inside(revision))
            .then_some(Self { repository, revision })
    }
}

/// Whether `text` can be a commit or a file's hash, and so is safe as a name in the cache.
pub(super) fn is_hexadecimal(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
