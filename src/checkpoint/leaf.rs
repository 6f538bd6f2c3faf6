//! Making a leaf from byte ranges of files.

use crate::axis::Type;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::runtime::{Placement, Storage};
use crate::store::span::Span;
use crate::store::text::shown;
use crate::trace::NamedArray;

/// Short runs of a shard are taken from reads of this size, instead of costing a system call each.
const WINDOW: usize = 64 << 10;

/// The array of type `ty` whose row-major bytes are `parts`, one after another. They are read
/// straight into the array's memory, and shard by shard if it has a `placement`.
pub(crate) fn read_leaf(ty: &Type, parts: &[Span], placement: Option<Placement>) -> Result<NamedArray> {
    debug_assert_eq!(parts.iter().map(Span::len).sum::<u64>(), ty.bytes() as u64);
    let starts: Vec<usize> =
        parts.iter().scan(0, |end, part| Some(std::mem::replace(end, *end + part.len() as usize))).collect();
    let read = |mut offset: usize, mut out: &mut [u8]| {
        while !out.is_empty() {
            let index = starts.partition_point(|&start| start <= offset) - 1;
            let (part, within) = (&parts[index], offset - starts[index]);
            let (own, rest) = out.split_at_mut(out.len().min(part.len() as usize - within));
            part.read_at(within as u64, own)?;
            let valid = ty.dtype() != DType::Bool || own.iter().all(|&byte| byte <= 1);
            ensure!(valid, Checkpoint, "{} holds a bool that is neither 0 nor 1", shown(part.path()));
            (offset, out) = (offset + own.len(), rest);
        }
        Ok(())
    };
    if ty.axes().is_empty() && placement.is_none() {
        let mut bytes = vec![0; ty.bytes()];
        read(0, &mut bytes)?;
        return NamedArray::from_bytes(ty.clone(), &bytes);
    }
    let (mut start, mut window) = (0, Vec::new());
    let storage = Storage::gathered(ty, placement, |offset, out| {
        if placement.is_none() || out.len() > WINDOW / 16 {
            return read(offset, out);
        }
        if offset < start || offset + out.len() > start + window.len() {
            start = offset;
            window.resize(WINDOW.min(ty.bytes() - offset), 0);
            read(start, &mut window)?;
        }
        out.copy_from_slice(&window[offset - start..][..out.len()]);
        Ok(())
    })?;
    Ok(NamedArray::from_storage(ty.clone(), storage))
}
