//! Reading one device buffer: in place on the CPU, through the staging buffers, or by a plain transfer.

use super::parallel::{copy, in_parallel};
use super::staging::staging;
use super::startup::runtime;
use crate::axis::Type;
use crate::error::Result;
use crate::host::filled_vec;
use crate::pjrt::{Buffer, Pages, Staging};

/// Is shown some bytes of an array, with their offset. It is called from several threads, in any order.
pub(crate) type ByteSink<'a> = &'a (dyn Fn(usize, &[u8]) -> Result<()> + Sync);

enum Route<'a> {
    InPlace(&'a [u8]),
    Staged(&'static Staging),
    Plain,
}

/// Waits for a buffer that holds a `ty`, and chooses how to read it.
fn route<'a>(buffer: &'a Buffer, ty: &Type) -> Result<Route<'a>> {
    if ty.bytes() < Pages::WORTHWHILE {
        return Ok(Route::Plain);
    }
    if let Some(bytes) = buffer.host_bytes(runtime()?.client, ty)? {
        return Ok(Route::InPlace(bytes));
    }
    Ok(staging()?.filter(|_| buffer.is_row_major(ty)).map_or(Route::Plain, Route::Staged))
}

/// Fills `out` with the row-major bytes of a buffer that holds a `ty`.
pub(super) fn download_into(buffer: &Buffer, ty: &Type, out: &mut [u8]) -> Result<()> {
    match route(buffer, ty)? {
        Route::InPlace(bytes) => copy(bytes, out),
        Route::Staged(staging) => {
            let pieces = out.chunks_mut(Staging::BYTES).zip((0..).step_by(Staging::BYTES));
            in_parallel(pieces, ty.bytes(), |(out, offset)| {
                staging.download(buffer, offset..offset + out.len(), |bytes| {
                    out.copy_from_slice(bytes);
                    Ok(())
                })
            })
        }
        Route::Plain => buffer.read(ty, out),
    }
}

/// Shows `sink` those bytes. Only a plain transfer makes a whole copy of them.
pub(super) fn download(buffer: &Buffer, ty: &Type, sink: ByteSink) -> Result<()> {
    let len = ty.bytes();
    match route(buffer, ty)? {
        Route::InPlace(bytes) => sink(0, bytes),
        Route::Staged(staging) => in_parallel((0..len).step_by(Staging::BYTES), len, |offset| {
            staging.download(buffer, offset..len.min(offset + Staging::BYTES), |bytes| sink(offset, bytes))
        }),
        Route::Plain => sink(0, &filled_vec(len, |out| buffer.read(ty, out))?),
    }
}
