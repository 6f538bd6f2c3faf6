//! Checkpoints as safetensors: saving and loading trees, and working on published models.
//!
//! ```
//! use axtree::prelude::*;
//!
//! # let folder = tempfile::tempdir().unwrap();
//! # let path = folder.path().join("table.safetensors");
//! let table = NamedArray::ones([("vocab", 4), ("embed", 2)], DType::F32)?;
//! checkpoint::save(&vec![table], &path)?;
//!
//! // Names and dtypes come from the template, and sizes from the file.
//! let template = vec![NamedArray::placeholder([("vocab", 0), ("embed", 2)], DType::F32)?];
//! let loaded = checkpoint::load(&template, &path)?;
//! assert_eq!(loaded[0].axis("vocab")?.size(), 4);
//! # Ok::<(), axtree::Error>(())
//! ```

mod diff;
mod draft;
pub(crate) mod files;
pub(crate) mod header;
mod inspect;
pub(crate) mod json;
mod leaf;
mod load;
pub(crate) mod map;
pub(crate) mod model;
mod native;
pub(crate) mod output;
mod overlap;
mod pattern;
mod published;
pub(crate) mod resize;
mod save;
pub(crate) mod span;
pub(crate) mod text;

pub use diff::{AxisDifference, Difference, TensorDifference, diff};
pub use inspect::{Summary, TensorSummary, inspect};
pub use load::{LoadOptions, load, load_with};
pub use map::AxisMap;
pub use published::{Layout, Published};
pub use resize::{AxisChange, Change, FillRule, Resize, ResizeReport, SettingChange, resize};
pub use save::save;

/// The version of checkpoints and axis maps that this release writes, and the newest that it reads.
const FORMAT: u64 = 1;

/// Refuses a checkpoint or an axis map of a format that this release does not know.
fn check_format(format: u64) -> crate::error::Result<()> {
    crate::error::ensure!(format > 0, Checkpoint, "there is no format 0; the first is 1");
    crate::error::ensure!(
        format <= FORMAT,
        Checkpoint,
        "it is in format {format}, and axtree {} reads formats up to {FORMAT}; upgrade axtree",
        env!("CARGO_PKG_VERSION")
    );
    Ok(())
}
