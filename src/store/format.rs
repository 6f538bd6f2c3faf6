//! The versions of the formats that axtree itself defines.

use crate::error::{Result, ensure};

/// The version of checkpoints that this release writes, and the newest that it reads.
pub(crate) const FORMAT: u64 = 1;

/// Refuses a checkpoint or an axis map of a format that this release does not know.
pub(crate) fn check_format(format: u64, newest: u64) -> Result<()> {
    ensure!(format > 0, Checkpoint, "there is no format 0; the first is 1");
    ensure!(
        format <= newest,
        Checkpoint,
        "it is in format {format}, and axtree {} reads formats up to {newest}; upgrade axtree",
        env!("CARGO_PKG_VERSION")
    );
    Ok(())
}
