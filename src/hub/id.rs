//! The id of a model on the hub.

use crate::store::weights::stays_inside;

/// `owner/name` or `owner/name@revision`.
#[derive(Clone, Copy)]
pub(super) struct ModelId<'a> {
    pub repository: &'a str,
    pub revision: &'a str,
}

impl<'a> ModelId<'a> {
    /// Returns `None` if `text` cannot be an id, and so must have been meant as a path. The default revision is `main`.
    pub fn parse(text: &'a str) -> Option<Self> {
        let (repository, revision) = text.split_once('@').unwrap_or((text, "main"));
        let is_name = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let is_repository = repository.split('/').count() <= 2 && repository.split('/').all(is_name);
        (is_repository && !repository.ends_with(".safetensors") && stays_inside(revision))
            .then_some(Self { repository, revision })
    }
}

/// Whether `text` could be a commit hash or a file hash, which also makes it safe as a file name in the cache.
pub(super) fn is_hexadecimal(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
