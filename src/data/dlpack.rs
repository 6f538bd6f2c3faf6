//! DLPack 1: sharing memory with NumPy, PyTorch and other libraries in the same process.

use std::ffi::c_void;
use std::ptr::NonNull;

use super::naming::named_type;
use super::with_error_label;
use crate::axis::Type;
use crate::dtype::DType;
use crate::error::{Result, bail, ensure, err};
use crate::host::{HostArray, check_values};
use crate::pjrt::Buffer;
use crate::runtime::{Device, Storage, runtime};
use crate::trace::{NamedArray, barrier, is_tracing};

/// `DLManagedTensorVersioned` of `dlpack.h`, with the fields of its nested structs inlined.
#[repr(C)]
struct DlManagedTensor {
    major_version: u32,
    minor_version: u32,
    manager: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut DlManagedTensor)>,
    flags: u64,
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    rank: i32,
    type_code: u8,
    type_bits: u8,
    type_lanes: u16,
    shape: *const i64,
    /// The strides in elements, not bytes. Null means row-major.
    strides: *const i64,
    byte_offset: u64,
}

const CPU: i32 = 1;
const CUDA: i32 = 2;
/// Host memory that CUDA has pinned.
const CUDA_HOST: i32 = 3;
const READ_ONLY: u64 = 1;

/// DLPack's type code for each dtype. The code gives only the kind; a tensor stores the width separately.
const TYPE_CODES: [(DType, u8); 15] = [
    (DType::I8, 0),
    (DType::I16, 0),
    (DType::I32, 0),
    (DType::I64, 0),
    (DType::U8, 1),
    (DType::U16, 1),
    (DType::U32, 1),
    (DType::U64, 1),
    (DType::F16, 2),
    (DType::F32, 2),
    (DType::F64, 2),
    (DType::BF16, 4),
    (DType::Bool, 6),
    (DType::F8E4M3FN, 10),
    (DType::F8E5M2, 12),
];

fn row_major_strides(shape: &[i64]) -> Vec<i64> {
    (1..=shape.len()).map(|dim| shape[dim..].iter().product()).collect()
}

/// The memory that an exported tensor points into.
enum ExportedMemory {
    /// The array's buffer, which is pinned. This handle holds a reference to it, so it is never donated.
    Shared(NamedArray),
    /// A copy on the host, for an array whose buffer DLPack cannot describe.
    Copied(HostArray),
}

impl ExportedMemory {
    fn buffer(array: &NamedArray) -> Option<&Buffer> {
        array.storage()?.unsharded_buffer()
    }

    /// Waits for `array`, and shares its buffer if DLPack can describe it, or else copies it to the host. Also returns
    /// DLPack's device type and device id.
    fn of(array: &NamedArray) -> Result<(Self, i32, i32)> {
        array.wait()?;
        if let Some(buffer) = Self::buffer(array).filter(|buffer| array.size() > 0 && buffer.is_row_major(array.ty())) {
            let client = runtime()?.client;
            let device = match client.platform.as_str() {
                "cpu" => Some((CPU, 0)),
                "cuda" => {
                    let local_device = match array.placement() {
                        Some(placement) => placement.grid.local_devices()?[0].device,
                        None => 0,
                    };
                    Some((CUDA, client.hardware_id(local_device)?))
                }
                _ => None,
            };
            if let Some((device_type, device_id)) = device {
                buffer.pin()?;
                return Ok((Self::Shared(array.clone()), device_type, device_id));
            }
        }
        Ok((Self::Copied(array.to_host()?), CPU, 0))
    }

    fn address(&self) -> Result<*mut c_void> {
        match self {
            Self::Shared(array) => Self::buffer(array).map_or(Ok(std::ptr::null_mut()), Buffer::address),
            Self::Copied(host) if host.as_bytes().is_empty() => Ok(std::ptr::null_mut()),
            Self::Copied(host) => Ok(host.as_bytes().as_ptr().cast_mut().cast()),
        }
    }
}

impl Drop for ExportedMemory {
    fn drop(&mut self) {
        if let Self::Shared(array) = self {
            Self::buffer(array).into_iter().for_each(Buffer::unpin);
        }
    }
}

/// An exported tensor, together with the data, shape and strides that it points to.
#[repr(C)]
struct ExportedTensor {
    managed: DlManagedTensor,
    _owned: (ExportedMemory, Vec<i64>, Vec<i64>),
}

unsafe extern "C" fn delete_exported(managed: *mut DlManagedTensor) {
    // SAFETY: `managed` is the first field of a boxed `ExportedTensor`, and the consumer calls the deleter only once.
    drop(unsafe { Box::from_raw(managed.cast::<ExportedTensor>()) });
}

/// A tensor from another library. Dropping this calls the tensor's deleter.
struct ImportedTensor {
    managed: NonNull<DlManagedTensor>,
    /// The tensor's bytes. This is empty until they are known to be row-major and on the host.
    bytes: *const [u8],
}

// SAFETY: DLPack lets any thread call a deleter.
unsafe impl Send for ImportedTensor {}

impl AsRef<[u8]> for ImportedTensor {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the bytes stay valid and unchanged until the deleter is called.
        unsafe { &*self.bytes }
    }
}

impl Drop for ImportedTensor {
    fn drop(&mut self) {
        // SAFETY: we own the tensor, and every version of DLPack has the deleter at this offset.
        unsafe { (*self.managed.as_ptr()).deleter.into_iter().for_each(|delete| delete(self.managed.as_ptr())) }
    }
}

impl NamedArray {
    /// Waits until the array is computed, and exports it as a read-only `DLManagedTensorVersioned` whose dimensions are
    /// the axes in their current order. The consumer of the pointer must call its deleter exactly once. In Python, the
    /// pointer goes into a capsule named `dltensor_versioned`.
    ///
    /// On the CPU and on CUDA the tensor shares the array's memory. An array on another platform, or a sharded array,
    /// is copied to the host.
    ///
    /// ```
    /// # use axtree::prelude::*;
    /// let tensor = NamedArray::from_slice(&[1, 2, 3], [("i", 3)])?.to_dlpack()?;
    /// // SAFETY: the tensor is valid and computed, and nothing else deletes it.
    /// let x = unsafe { NamedArray::from_dlpack(tensor, &["time"]) }?;
    /// assert_eq!(x.to_string(), "i32[time=3] [1, 2, 3]");
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`DType`](crate::ErrorKind::DType) if the array holds random keys.
    /// - The errors of [`to_host`](Self::to_host).
    #[track_caller]
    pub fn to_dlpack(&self) -> Result<NonNull<c_void>> {
        with_error_label("to_dlpack", || {
            let Some(&(dtype, type_code)) = TYPE_CODES.iter().find(|(dtype, _)| *dtype == self.dtype()) else {
                bail!(DType, "DLPack has no type for {self:?}");
            };
            let (memory, device_type, device_id) = ExportedMemory::of(self)?;
            let shape = self.ty().dims().to_vec();
            let strides = row_major_strides(&shape);
            let managed = DlManagedTensor {
                major_version: 1,
                minor_version: 1,
                manager: std::ptr::null_mut(),
                deleter: Some(delete_exported),
                flags: READ_ONLY,
                data: memory.address()?,
                device_type,
                device_id,
                rank: shape.len() as i32,
                type_code,
                type_bits: 8 * dtype.size() as u8,
                type_lanes: 1,
                shape: shape.as_ptr(),
                strides: strides.as_ptr(),
                byte_offset: 0,
            };
            Ok(NonNull::from(Box::leak(Box::new(ExportedTensor { managed, _owned: (memory, shape, strides) }))).cast())
        })
    }

    /// Takes ownership of a `DLManagedTensorVersioned`. `names` has one axis name for each dimension. The tensor's
    /// deleter is called exactly once, on any thread, even if this function fails. See the example of
    /// [`to_dlpack`](Self::to_dlpack).
    ///
    /// The CPU reads a row-major tensor in place, as [`from_bytes`](Self::from_bytes) does, and copies any other
    /// tensor. A tensor on a CUDA device must be row-major, and is copied within that device.
    ///
    /// # Errors
    /// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the tensor is not of DLPack version 1 or has a
    ///   negative size, or if it is on a GPU and either is not row-major or is imported inside `jit`.
    /// - [`DType`](crate::ErrorKind::DType) if no dtype matches its elements, or a boolean is neither 0 nor 1.
    /// - [`Axis`](crate::ErrorKind::Axis) unless `names` has one distinct, non-empty name for each dimension.
    /// - [`Device`](crate::ErrorKind::Device) if the tensor is on a device that axtree is not using.
    ///
    /// # Safety
    /// `tensor` must be valid as `dlpack.h` specifies, and nothing else may delete it. Its elements must already be
    /// computed, and must not change until the deleter is called.
    #[track_caller]
    pub unsafe fn from_dlpack(tensor: NonNull<c_void>, names: &[&str]) -> Result<Self> {
        let imported = ImportedTensor { managed: tensor.cast(), bytes: &[] };
        // SAFETY: the caller's promise.
        with_error_label("from_dlpack", || unsafe { import(imported, names) })
    }
}

/// # Safety
/// As for [`NamedArray::from_dlpack`].
unsafe fn import(mut imported: ImportedTensor, names: &[&str]) -> Result<NamedArray> {
    // SAFETY: every version of the struct begins with its version number.
    let major = unsafe { (*imported.managed.as_ptr()).major_version };
    ensure!(major == 1, InvalidArgument, "the tensor has DLPack version {major}, but axtree reads only version 1");
    // SAFETY: the tensor is valid and of this version.
    let DlManagedTensor {
        data,
        device_type,
        device_id,
        rank,
        type_code,
        type_bits,
        type_lanes,
        shape,
        strides,
        byte_offset,
        ..
    } = *unsafe { imported.managed.as_ref() };
    let matches_tensor =
        |&&(dtype, code): &&(DType, u8)| (code, 8 * dtype.size(), 1) == (type_code, type_bits.into(), type_lanes);
    let Some(&(dtype, _)) = TYPE_CODES.iter().find(matches_tensor) else {
        bail!(
            DType,
            "no dtype matches the tensor's DLPack type of code {type_code}, {type_bits} bits and {type_lanes} lanes; \
             cast the tensor first"
        );
    };
    let per_dimension = |items: *const i64| {
        // SAFETY: each list is null or has an entry for each dimension.
        (rank > 0 && !items.is_null()).then(|| unsafe { std::slice::from_raw_parts(items, rank as usize) })
    };
    let shape = per_dimension(shape).unwrap_or_default();
    let sizes = shape.iter().map(|&size| size.try_into()).collect::<Result<Vec<usize>, _>>();
    let ty = named_type(
        &sizes.map_err(|_| err!(InvalidArgument, "the tensor's shape is {shape:?}, but a size cannot be negative"))?,
        names,
        dtype,
    )?;
    if ty.len() == 0 {
        return NamedArray::uploaded(ty, &[]);
    }
    let dense_strides = row_major_strides(shape);
    let strides = per_dimension(strides).unwrap_or(&dense_strides);
    let is_row_major = (0..shape.len()).all(|dim| shape[dim] == 1 || strides[dim] == dense_strides[dim]);
    let first_element = data.wrapping_byte_add(byte_offset as usize);
    match device_type {
        CPU | CUDA_HOST if is_row_major => {
            imported.bytes = std::ptr::slice_from_raw_parts(first_element.cast(), ty.bytes());
            check_values(imported.as_ref(), dtype)?;
            NamedArray::from_shared_bytes(ty, imported)
        }
        CPU | CUDA_HOST => {
            if dtype == DType::Bool {
                let byte_at = |index: usize| {
                    let (mut remaining, mut offset) = (index as i64, 0i64);
                    for (&size, &stride) in shape.iter().zip(strides).rev() {
                        offset += remaining % size * stride;
                        remaining /= size;
                    }
                    // SAFETY: it is one of the tensor's elements, which have one byte each.
                    unsafe { first_element.cast::<u8>().wrapping_offset(offset as isize).read() }
                };
                check_values(&[(0..ty.len()).map(byte_at).max().unwrap_or(0)], dtype)?;
            }
            let (client, width) = (runtime()?.client, dtype.size() as i64);
            let strides: Vec<i64> = strides.iter().map(|stride| stride.wrapping_mul(width)).collect();
            // SAFETY: the tensor lives until this function returns.
            let buffer =
                unsafe { Buffer::from_strided(client, &client.devices[0], &ty, first_element.cast(), &strides) }?;
            Ok(NamedArray::from_storage(ty, Storage::on_first_device(buffer)))
        }
        CUDA => {
            ensure!(is_row_major, InvalidArgument, "a tensor on a GPU must be row-major; make it contiguous first");
            // SAFETY: the tensor is row-major, and lives until this function returns.
            unsafe { copy_on_gpu(ty, device_id, first_element) }
        }
        _ => bail!(
            Device,
            "the tensor is on a device of DLPack type {device_type}, but only the CPU and CUDA are supported; move it \
             to the CPU first"
        ),
    }
}

/// Copies another library's GPU tensor within its device. An array cannot simply be a view of that memory, because XLA
/// would overwrite it if the array were donated.
///
/// # Safety
/// Until this function returns, `address` must point to computed, row-major data of type `ty` on the GPU that has the
/// CUDA device number `ordinal`.
unsafe fn copy_on_gpu(ty: Type, ordinal: i32, address: *mut c_void) -> Result<NamedArray> {
    ensure!(
        !is_tracing(),
        InvalidArgument,
        "a tensor on a GPU cannot be imported inside `jit`; import it first, and pass it as an argument"
    );
    let client = runtime()?.client;
    let holds_tensor =
        |&device: &usize| client.platform == "cuda" && client.hardware_id(device).is_ok_and(|id| id == ordinal);
    let Some(device) = (0..client.devices.len()).find(holds_tensor) else {
        bail!(Device, "the tensor is on CUDA device {ordinal}, which axtree is not using; move it to the CPU first");
    };
    // SAFETY: the caller's promise. The view is only read, by a program that finishes before this function returns.
    let view = unsafe { Buffer::view_of(client, &client.devices[device], &ty, address) }?;
    let view = NamedArray::from_storage(
        ty,
        Storage { placement: Device(device).placement(), ..Storage::on_first_device(view) },
    );
    let copy = barrier(&[&view])?.remove(0);
    copy.wait().map(|()| copy)
}
