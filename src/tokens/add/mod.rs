//! Adding tokens to a model folder, which updates its tokenizer files and its weights in one pass.

mod choose;
mod list;
mod plan;
mod register;
mod report;
mod request;
mod roles;
mod round_trip;
mod rows;
mod words;

use std::path::Path;

pub use list::{parse_list, parse_list_with_texts};
pub use report::{AddTokensReport, NewToken, RoundTripFailure, SkipReason, Skipped};
pub use request::AddTokens;
pub use roles::TokenRole;
pub use rows::Init;

use crate::axis_map::Role;
use crate::checkpoint::Change;
use crate::error::Result;
use crate::surgery::rewrite;

/// Writes a copy of the model folder `source` to `output`, with new tokens in both the tokenizer and the weights.
///
/// Each new token is a single id, which is the same in every tokenizer file. Text that contains no new token is
/// tokenized as before, unless the report warns otherwise. New tokens use the padding rows of the `vocab` axis first.
/// The axis grows only as far as needed, and never shrinks.
///
/// As with [`resize`](crate::checkpoint::resize), tensors are streamed, everything else is copied byte for byte, and
/// the output is written atomically.
///
/// ```
/// use axtree::prelude::*;
/// use axtree::tokens::{AddTokens, Init, TokenRole, Tokenizer, add_tokens};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let [source, output] = ["source", "output"].map(|name| folder.path().join(name));
/// # let table = NamedArray::from_slice(&[0.0f32, 1.0, 5.0], [("vocab", 3)])?;
/// # checkpoint::save(&vec![table], source.join("model.safetensors"))?;
/// # let model = r#"{"type": "WordLevel", "unk_token": "?", "vocab": {"?": 0, "cat": 1, "dog": 2}}"#;
/// # std::fs::write(source.join("tokenizer.json"), format!(r#"{{"model": {model}}}"#)).unwrap();
/// // The source has the tokens `?`, `cat` and `dog`, whose embeddings are 0, 1 and 5.
/// let request = AddTokens::new(["<tool>", "puppy"]).init(Init::Mean).like("puppy", "dog");
/// let report = add_tokens(&source, &output, &request.role(TokenRole::Pad, "<pad>"))?;
/// assert_eq!(report.added.iter().map(|token| token.id).collect::<Vec<_>>(), [3, 4, 5]);
/// assert_eq!(Tokenizer::load(&output)?.encode("puppy")?, [4]);
/// assert_eq!(checkpoint::load_all(&output)?["0"].to_vec::<f32>()?, [0.0, 1.0, 5.0, 2.0, 5.0, 2.0]);
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
///
/// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the request has no tokens, contradicts itself, or
///   assigns a role that the token or the model cannot take.
/// - [`Tokenizer`](crate::ErrorKind::Tokenizer) if `tokenizer.json` is missing or damaged, the tokenizer's files
///   disagree about an id, or a new token would not encode as a single id.
/// - Any error of [`resize`](crate::checkpoint::resize), such as an output that already exists.
pub fn add_tokens(source: impl AsRef<Path>, output: impl AsRef<Path>, request: &AddTokens) -> Result<AddTokensReport> {
    let mut resize = request.resize.clone();
    let model = resize.open(source.as_ref())?;
    let vocab = model.map.main_axis(Role::Vocab);
    let rows = model.required_size(vocab)?;
    let folder = if model.weights.is_folder { &model.weights.path } else { source.as_ref() };
    let (edits, mut report) = plan::plan(&model, folder, rows, request)?;

    let needed_rows = edits.rows.iter().map(|block| block.rows.end).fold(rows, usize::max);
    let resize = resize.axis(vocab, Change::To(needed_rows));
    report.resize = rewrite(&model, output.as_ref(), &resize, edits)?.with_remarks_of(report.resize);
    Ok(report)
}
