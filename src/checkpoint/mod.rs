//! Checkpoints in the safetensors format: saving and loading trees, and inspecting, comparing and resizing published
//! models.
//!
//! ```
//! use axtree::prelude::*;
//!
//! # let folder = tempfile::tempdir().unwrap();
//! # let path = folder.path().join("table.safetensors");
//! let table = NamedArray::ones([("vocab", 4), ("embed", 2)], DType::F32)?;
//! checkpoint::save(&vec![table], &path)?;
//!
//! // Axis names and dtypes come from the template, and sizes come from the file.
//! let template = vec![NamedArray::placeholder([("vocab", 0), ("embed", 2)], DType::F32)?];
//! let loaded = checkpoint::load(&template, &path)?;
//! assert_eq!(loaded[0].axis("vocab")?.size(), 4);
//! # Ok::<(), axtree::Error>(())
//! ```

mod across_hosts;
mod ages;
mod background;
mod diff;
mod draft;
mod leaf;
mod load;
mod load_all;
mod manifest;
mod matcher;
mod overlap;
mod published;
mod save;
mod settings;
mod slabs;

pub use background::{Saving, save_in_background};
pub use diff::{AxisDifference, Difference, TensorDifference, diff};
pub use draft::SaveOptions;
pub use load::{LoadOptions, load, load_with};
pub use load_all::load_all;
pub use published::{Layout, Published};
pub use save::{save, save_with};

pub use crate::axis_map::AxisMap;
pub use crate::axis_map::inspect::{Summary, TensorSummary, inspect};
pub use crate::surgery::{
    AxisChange, Certainty, Change, FillRule, Impact, MergeOptions, Ranking, Resize, ResizeReport, Rope, SettingChange,
    Severity, merge_adapter, resize,
};
