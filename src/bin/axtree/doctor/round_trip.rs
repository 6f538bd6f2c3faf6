//! Checking that large arrays reach an accelerator and come back unchanged, and measuring how fast.

use std::fmt;
use std::time::Instant;

use axtree::Error;
use axtree::devices::{Device, to_device};
use axtree::prelude::*;
use serde::Serialize;

/// With this many columns, a row takes just under 1 MiB.
const COLUMNS: usize = 262_139;
/// An array of this many rows fits into one transfer buffer.
const SMALL_ROWS: usize = 3;
/// An array of this many rows is larger than all the transfer buffers together.
const LARGE_ROWS: usize = 75;

/// The speeds of transferring the large array to and from the first device.
#[derive(Serialize)]
pub struct TransferSpeeds {
    upload_gb_per_s: f64,
    download_gb_per_s: f64,
}

impl fmt::Display for TransferSpeeds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "intact; {:.1} GB/s up and {:.1} GB/s down", self.upload_gb_per_s, self.download_gb_per_s)
    }
}

pub fn measure() -> Result<TransferSpeeds> {
    check_transfers(SMALL_ROWS)?;
    check_transfers(LARGE_ROWS)
}

/// Each transfer is compared with values that the receiving side generated itself, so that a bug in uploading cannot
/// cancel out a bug in downloading.
fn check_transfers(rows: usize) -> Result<TransferSpeeds> {
    let axes = [Axis::new("row", rows), Axis::new("column", COLUMNS)];
    let on_host: Vec<u32> = (0..(rows * COLUMNS) as u32).collect();
    let on_device = NamedArray::arange(("i", on_host.len()), DType::U32)?.unflatten_axis("i", axes)?;
    block_until_ready(&on_device)?;
    let speed_since = |started: Instant| size_of_val(&on_host[..]) as f64 / 1e9 / started.elapsed().as_secs_f64();
    let ensure_intact = |is_intact: bool, transfer: String| {
        if is_intact { Ok(()) } else { Err(Error::other(format!("{transfer} arrived with wrong values"))) }
    };

    let started = Instant::now();
    let uploaded = NamedArray::from_slice(&on_host, axes)?;
    block_until_ready(&uploaded)?;
    let upload_gb_per_s = speed_since(started);
    ensure_intact(uploaded.eq(&on_device)?.all(..)?.item()?, format!("an upload of {uploaded:?}"))?;

    let started = Instant::now();
    let downloaded = on_device.to_vec::<u32>()?;
    let download_gb_per_s = speed_since(started);
    ensure_intact(downloaded == on_host, format!("a download of {on_device:?}"))?;

    // The transfer buffers are mapped once for all devices, so check that the other devices can use them too.
    for &device in &Device::all()?[1..] {
        let downloaded = to_device(&uploaded, device)?.to_vec::<u32>()?;
        ensure_intact(downloaded == on_host, format!("a download of {uploaded:?} from {device}"))?;
    }
    Ok(TransferSpeeds { upload_gb_per_s, download_gb_per_s })
}
