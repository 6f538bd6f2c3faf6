//! Tensors that are computed a block of rows at a time, when they are read.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use super::header::{StoredTensor, TensorHeader, array_type};
use super::span::Span;
use super::text::quoted;
use crate::axis::{Axis, Type};
use crate::dtype::DType;
use crate::error::{Result, err};
use crate::runtime::Storage;
use crate::trace::NamedArray;

/// About how many elements a block has.
const BLOCK: usize = 1 << 20;

/// How many rows of this many elements make a block.
pub(crate) fn rows_per_block(width: usize) -> usize {
    (BLOCK / width.max(1)).max(1)
}

/// The ranges of `step` rows each that cover `count` rows.
pub(crate) fn blocks(count: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..count).step_by(step).map(move |first| first..count.min(first + step))
}

/// The tensor `entry`, seen as rows of `width` elements whose bytes `compute` gives. It is always asked for the same
/// [`blocks`] of `step` rows, so the values do not depend on how they are read. Messages name the file of `origin`.
pub(crate) fn computed(
    origin: &Span,
    entry: TensorHeader,
    [width, step]: [usize; 2],
    compute: impl Fn(Range<usize>) -> Result<Vec<u8>> + Send + Sync + 'static,
) -> Result<StoredTensor> {
    let too_large = || err!(InvalidArgument, "a tensor would be {:?}, too large for any disk", entry.shape);
    let (len, row_bytes) = (entry.bytes().ok_or_else(too_large)?, width * entry.dtype.bitsize() / 8);
    // A block that was read only in part, with its first row.
    let unfinished: Mutex<Option<(usize, Vec<u8>)>> = Mutex::new(None);
    let read = move |mut offset: u64, mut out: &mut [u8]| {
        let mut unfinished = unfinished.lock().unwrap_or_else(PoisonError::into_inner);
        while !out.is_empty() {
            let first = offset as usize / (row_bytes * step) * step;
            let bytes = match unfinished.take() {
                Some((known, bytes)) if known == first => bytes,
                _ => compute(first..(len as usize / row_bytes).min(first + step))?,
            };
            let available = &bytes[offset as usize - first * row_bytes..];
            let (part, rest) = out.split_at_mut(out.len().min(available.len()));
            part.copy_from_slice(&available[..part.len()]);
            (offset, out) = (offset + part.len() as u64, rest);
            if part.len() < available.len() {
                *unfinished = Some((first, bytes));
            }
        }
        Ok(())
    };
    Ok(StoredTensor { data: Span::computed(origin, &entry.name, len, read), entry })
}

/// The type of a tensor that is to be computed with.
pub(crate) fn float_type(entry: &TensorHeader) -> Result<DType> {
    array_type(entry.dtype).filter(|dtype| dtype.is_float()).ok_or_else(|| {
        err!(
            DType,
            "{} holds {} values, and this needs floats that are not quantized",
            quoted(&entry.name),
            entry.dtype
        )
    })
}

/// The floats of `tensor` from number `first` on, as many as `axes` hold.
pub(crate) fn read_array<const N: usize>(tensor: &StoredTensor, first: usize, axes: [Axis; N]) -> Result<NamedArray> {
    let ty = Type::new(axes, float_type(&tensor.entry)?)?;
    let storage = Storage::filled(&ty, |out| tensor.data.read_at((first * ty.dtype().size()) as u64, out))?;
    Ok(NamedArray::from_storage(ty, storage))
}
