//! The versions of the formats that axtree itself defines.

use crate::error::{Result, ensure};

/// The checkpoint format that this release writes, which is also the newest that it reads.
pub(crate) const FORMAT: u64 = 1;

/// Fails if a checkpoint or an axis map has a format version that this release does not know.
pub(crate) fn check_format(format: u64, newest: u64) -> Result<()> {
    ensure!(format > 0, Checkpoint, "there is no format 0; format versions start at 1");
    ensure!(
        format <= newest,
        Checkpoint,
        "the file is in format {format}, but axtree {} only reads formats up to {newest}; upgrade axtree",
        env!("CARGO_PKG_VERSION")
    );
    Ok(())
}
