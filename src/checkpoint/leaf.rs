//! Making a leaf from byte ranges of files.

use super::span::Span;
use super::text::shown;
use crate::axis::Type;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::NamedArray;
use crate::runtime::Storage;

/// The array of type `ty` whose row-major bytes are `parts`, one after another. They are read
/// straight into the array's memory.
pub(crate) fn read_leaf(ty: &Type, parts: &[Span]) -> Result<NamedArray> {
    debug_assert_eq!(parts.iter().map(Span::len).sum::<u64>(), ty.bytes() as u64);
    let fill = |mut out: &mut [u8]| {
        for part in parts {
            let (own, rest) = out.split_at_mut(part.len() as usize);
            part.read_at(0, own)?;
            let valid = ty.dtype() != DType::Bool || own.iter().all(|&byte| byte <= 1);
            ensure!(valid, Checkpoint, "{} holds a bool that is neither 0 nor 1", shown(part.path()));
            out = rest;
        }
        Ok(())
    };
    if ty.axes().is_empty() {
        let mut bytes = vec![0; ty.bytes()];
        fill(&mut bytes)?;
        return NamedArray::from_bytes(ty.clone(), &bytes);
    }
    Ok(NamedArray::from_storage(ty.clone(), Storage::filled(ty, fill)?))
}
