//! Adding tokens to a model folder: its tokenizer files and its weights, in one pass.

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

/// Writes a copy of the model folder `source` with more tokens to `output`.
///
/// Each new token is one id, the same in every tokenizer file, and text without it is split as
/// before, or the report says where it is not. New tokens take the padding rows of the `vocab` axis first; it grows only as far as
/// needed, and never shrinks. As with [`resize`](crate::checkpoint::resize), tensors are streamed,
/// all else keeps its bytes, and the output appears whole or not at all.
///
/// ```no_run
/// use axtree::tokens::{AddTokens, Init, add_tokens};
///
/// let request = AddTokens::new(["<tool>", "</tool>"]).special().init(Init::Pieces);
/// let report = add_tokens("models/distilgpt2", "models/with-tools", &request)?;
/// assert_eq!(report.added[0].id, 50257);
/// # Ok::<(), axtree::Error>(())
/// ```
pub fn add_tokens(source: impl AsRef<Path>, output: impl AsRef<Path>, request: &AddTokens) -> Result<AddTokensReport> {
    let mut resize = request.resize.clone();
    let model = resize.open(source.as_ref())?;
    let vocab = model.map.main_axis(Role::Vocab);
    let rows = model.required_size(vocab)?;
    let folder = if model.weights.is_folder { &model.weights.path } else { source.as_ref() };
    let (edits, mut report) = plan::plan(&model, folder, rows, request)?;

    let needed = edits.rows.iter().map(|block| block.rows.end).fold(rows, usize::max);
    let resize = resize.axis(vocab, Change::To(needed));
    report.resize = rewrite(&model, output.as_ref(), &resize, edits)?.with_remarks_of(report.resize);
    Ok(report)
}
