//! Copying one device buffer to the host: from its own memory on the CPU, through the staging buffers, or by a plain
//! PJRT transfer.

use super::parallel::{copy, in_parallel};
use super::staging::staging;
use super::startup::runtime;
use crate::axis::Type;
use crate::error::Result;
use crate::host::filled_vec;
use crate::pjrt::{Buffer, Pages, Staging};

/// Receives a byte offset in an array, and the bytes at that offset. It is called from several threads, in any order.
pub(crate) type ByteSink<'a> = &'a (dyn Fn(usize, &[u8]) -> Result<()> + Sync);

/// How a buffer's bytes reach the host.
enum DownloadRoute<'a> {
    /// The buffer is in host memory already.
    InPlace(&'a [u8]),
    Staged(&'static Staging),
    Plain,
}

/// Chooses how to read a buffer of type `ty`. If the buffer is large, this waits until it is computed.
fn choose_route<'a>(buffer: &'a Buffer, ty: &Type) -> Result<DownloadRoute<'a>> {
    if ty.bytes() < Pages::WORTHWHILE {
        return Ok(DownloadRoute::Plain);
    }
    if let Some(bytes) = buffer.host_bytes(runtime()?.client, ty)? {
        return Ok(DownloadRoute::InPlace(bytes));
    }
    Ok(staging()?.filter(|_| buffer.is_row_major(ty)).map_or(DownloadRoute::Plain, DownloadRoute::Staged))
}

/// Fills `out` with the row-major bytes of a buffer of type `ty`.
pub(super) fn download_into(buffer: &Buffer, ty: &Type, out: &mut [u8]) -> Result<()> {
    match choose_route(buffer, ty)? {
        DownloadRoute::InPlace(bytes) => copy(bytes, out),
        DownloadRoute::Staged(staging) => {
            let pieces = out.chunks_mut(Staging::BYTES).zip((0..).step_by(Staging::BYTES));
            in_parallel(pieces, ty.bytes(), |(out, offset)| {
                staging.download(buffer, offset..offset + out.len(), |bytes| {
                    out.copy_from_slice(bytes);
                    Ok(())
                })
            })
        }
        DownloadRoute::Plain => buffer.read(ty, out),
    }
}

/// Passes the row-major bytes of a buffer to `sink`. Only a plain transfer makes a full copy on the host.
pub(super) fn download(buffer: &Buffer, ty: &Type, sink: ByteSink) -> Result<()> {
    let len = ty.bytes();
    match choose_route(buffer, ty)? {
        DownloadRoute::InPlace(bytes) => sink(0, bytes),
        DownloadRoute::Staged(staging) => in_parallel((0..len).step_by(Staging::BYTES), len, |offset| {
            staging.download(buffer, offset..len.min(offset + Staging::BYTES), |bytes| sink(offset, bytes))
        }),
        DownloadRoute::Plain => sink(0, &filled_vec(len, |out| buffer.read(ty, out))?),
    }
}
