//! A shared library that exchanges tensors with Python through DLPack. `tests/peers/dlpack.py` loads it with `ctypes`.
//! With PyO3, you would wrap the same pointers in a `PyCapsule`.
//!
//! ```sh
//! cargo build --release --example dlpack
//! ```

use std::ffi::c_void;
use std::ptr::NonNull;

use axtree::prelude::*;

/// A `DLManagedTensorVersioned`, or null after an error.
type Tensor = Option<NonNull<c_void>>;

/// Imports `matrix`, applies `function`, and exports the result. On an error, it prints the message and returns null.
///
/// # Safety
/// `matrix` must meet the requirements of `NamedArray::from_dlpack`.
unsafe fn apply(matrix: NonNull<c_void>, function: impl FnOnce(NamedArray) -> Result<NamedArray>) -> Tensor {
    // SAFETY: the caller guarantees that `matrix` meets those requirements.
    let matrix = unsafe { NamedArray::from_dlpack(matrix, &["row", "column"]) };
    matrix.and_then(function).and_then(|result| result.to_dlpack()).inspect_err(|error| eprintln!("{error}")).ok()
}

/// Takes ownership of a matrix, and returns the sum of each row in f32.
///
/// # Safety
/// `matrix` must meet the requirements of `NamedArray::from_dlpack`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn row_sums(matrix: NonNull<c_void>) -> Tensor {
    // SAFETY: the caller guarantees that `matrix` meets those requirements.
    unsafe { apply(matrix, |matrix| matrix.cast(DType::F32)?.sum("column")) }
}

/// Takes ownership of a matrix, and returns it after a round trip through a `NamedArray`.
///
/// # Safety
/// `matrix` must meet the requirements of `NamedArray::from_dlpack`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn identity(matrix: NonNull<c_void>) -> Tensor {
    // SAFETY: the caller guarantees that `matrix` meets those requirements.
    unsafe { apply(matrix, Ok) }
}
