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

/// The approximate number of elements in a block.
const BLOCK: usize = 1 << 20;

/// The number of rows in a block, for rows of `width` elements.
pub(crate) fn rows_per_block(width: usize) -> usize {
    (BLOCK / width.max(1)).max(1)
}

/// Splits `count` rows into ranges of `step` rows. The last range may be shorter.
pub(crate) fn blocks(count: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..count).step_by(step).map(move |first| first..count.min(first + step))
}

/// A tensor with the header `entry` whose bytes are computed when they are read.
///
/// The tensor is treated as rows of `width` elements, and `compute` returns the bytes of a range of rows. It is always
/// called with the same [`blocks`] of `step` rows, so the values do not depend on the sizes of the reads. Error
/// messages name the file of `origin`.
pub(crate) fn computed(
    origin: &Span,
    entry: TensorHeader,
    [width, step]: [usize; 2],
    compute: impl Fn(Range<usize>) -> Result<Vec<u8>> + Send + Sync + 'static,
) -> Result<StoredTensor> {
    let too_large =
        || err!(InvalidArgument, "a tensor would have the shape {:?}, which is too large for any disk", entry.shape);
    let (len, row_bytes) = (entry.bytes().ok_or_else(too_large)?, width * entry.dtype.bitsize() / 8);
    // The first row and the bytes of a block that has been read only in part.
    let cached_block: Mutex<Option<(usize, Vec<u8>)>> = Mutex::new(None);
    let read = move |mut offset: u64, mut out: &mut [u8]| {
        let mut cached_block = cached_block.lock().unwrap_or_else(PoisonError::into_inner);
        while !out.is_empty() {
            let first_row = offset as usize / (row_bytes * step) * step;
            let bytes = match cached_block.take() {
                Some((cached_row, bytes)) if cached_row == first_row => bytes,
                _ => compute(first_row..(len as usize / row_bytes).min(first_row + step))?,
            };
            let available = &bytes[offset as usize - first_row * row_bytes..];
            let (part, unfilled) = out.split_at_mut(out.len().min(available.len()));
            part.copy_from_slice(&available[..part.len()]);
            (offset, out) = (offset + part.len() as u64, unfilled);
            if part.len() < available.len() {
                *cached_block = Some((first_row, bytes));
            }
        }
        Ok(())
    };
    Ok(StoredTensor { data: Span::computed(origin, &entry.name, len, read), entry })
}

/// The dtype of a tensor that is needed for arithmetic. It fails unless the tensor holds unquantized floats.
pub(crate) fn float_type(entry: &TensorHeader) -> Result<DType> {
    array_type(entry.dtype).filter(|dtype| dtype.is_float()).ok_or_else(|| {
        err!(
            DType,
            "{} holds {} values, but this operation needs floats that are not quantized; use an unquantized checkpoint",
            quoted(&entry.name),
            entry.dtype
        )
    })
}

/// Reads an array with these `axes` from a float tensor, starting at the flat index `first`.
pub(crate) fn read_array<const N: usize>(tensor: &StoredTensor, first: usize, axes: [Axis; N]) -> Result<NamedArray> {
    let ty = Type::new(axes, float_type(&tensor.entry)?)?;
    let storage = Storage::filled(&ty, |out| tensor.data.read_at((first * ty.dtype().size()) as u64, out))?;
    Ok(NamedArray::from_storage(ty, storage))
}
