//! XLA's foreign function interface, through which a CPU program calls our kernels.
//!
//! The structs mirror `xla/ffi/api/c_api.h` and `pjrt_c_api_ffi_extension.h`, up to the last field that we use.

use std::ffi::{CString, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::plugin::Plugin;
use super::sys::Handle;
use crate::error::{Result, err};

const FFI_EXTENSION: c_int = 5;
const METADATA_EXTENSION: c_int = 1;
const INTERNAL_ERROR: c_int = 13;
/// The version of the interface that we use. Later plugins accept it too.
const VERSION: (c_int, c_int) = (0, 1);

#[repr(C)]
struct ExtensionHead {
    struct_size: usize,
    kind: c_int,
    next: *const ExtensionHead,
}

#[repr(C)]
struct FfiExtension {
    head: ExtensionHead,
    unused: [Handle; 2],
    register_handler: Option<unsafe extern "C" fn(*mut RegisterArgs) -> Handle>,
}

#[repr(C)]
struct RegisterArgs {
    struct_size: usize,
    name: *const u8,
    name_size: usize,
    handler: unsafe extern "C" fn(*const CallFrame) -> Handle,
    platform: *const u8,
    platform_size: usize,
    traits: u32,
}

#[repr(C)]
struct Version {
    struct_size: usize,
    extension_start: Handle,
    major: c_int,
    minor: c_int,
}

#[repr(C)]
struct MetadataExtension {
    head: ExtensionHead,
    metadata: *mut HandlerMetadata,
}

#[repr(C)]
struct HandlerMetadata {
    struct_size: usize,
    version: Version,
    traits: u32,
}

#[repr(C)]
struct FfiApi {
    struct_size: usize,
    extension_start: Handle,
    version: Version,
    internal: Handle,
    create_error: unsafe extern "C" fn(*mut ErrorArgs) -> Handle,
}

#[repr(C)]
struct ErrorArgs {
    struct_size: usize,
    extension_start: Handle,
    message: *const c_char,
    code: c_int,
}

#[repr(C)]
struct CallFrame {
    struct_size: usize,
    extension_start: *const ExtensionHead,
    api: *const FfiApi,
    context: Handle,
    stage: c_int,
    operands: FfiBuffers,
    results: FfiBuffers,
}

#[repr(C)]
struct FfiBuffers {
    struct_size: usize,
    extension_start: Handle,
    len: usize,
    kinds: *const c_int,
    buffers: *const *const RawBuffer,
}

#[repr(C)]
struct RawBuffer {
    struct_size: usize,
    extension_start: Handle,
    dtype: c_int,
    data: *mut c_void,
    rank: usize,
    dims: *const usize,
}

/// An element type of a kernel's buffers.
pub(crate) trait KernelElement: bytemuck::Pod {
    /// The type's value in XLA's `PrimitiveType` enum.
    const CODE: c_int;
}

impl KernelElement for i32 {
    const CODE: c_int = 4;
}

impl KernelElement for i64 {
    const CODE: c_int = 5;
}

impl KernelElement for u8 {
    const CODE: c_int = 6;
}

/// A `u16` holds the bits of a bf16.
impl KernelElement for u16 {
    const CODE: c_int = 16;
}

impl KernelElement for f32 {
    const CODE: c_int = 11;
}

impl KernelElement for f64 {
    const CODE: c_int = 12;
}

impl RawBuffer {
    fn dims(&self) -> &[usize] {
        // SAFETY: XLA gives `rank` sizes, none negative, for as long as the call lasts.
        if self.rank == 0 { &[] } else { unsafe { std::slice::from_raw_parts(self.dims, self.rank) } }
    }

    fn elements<T: KernelElement>(&self) -> *mut [T] {
        assert_eq!(self.dtype, T::CODE, "a kernel's buffer does not have the expected dtype");
        let len = self.dims().iter().product();
        std::ptr::slice_from_raw_parts_mut(if len == 0 { std::ptr::dangling_mut() } else { self.data.cast() }, len)
    }
}

/// A row-major operand of a kernel.
pub(crate) struct KernelOperand<'call> {
    buffer: &'call RawBuffer,
    /// Whether a result shares the operand's memory, to update it in place.
    is_aliased: bool,
}

/// A row-major result of a kernel. Its initial contents are arbitrary.
pub(crate) struct KernelResult<'call>(&'call RawBuffer);

impl KernelOperand<'_> {
    pub fn dims(&self) -> &[usize] {
        self.buffer.dims()
    }

    /// Whether the operand's dtype is `T`.
    pub fn holds<T: KernelElement>(&self) -> bool {
        self.buffer.dtype == T::CODE
    }

    pub fn elements<T: KernelElement>(&self) -> &[T] {
        assert!(!self.is_aliased, "an operand that is updated in place must be read through its result");
        // SAFETY: the buffer holds these elements, and no result shares its memory.
        unsafe { &*self.buffer.elements() }
    }
}

impl KernelResult<'_> {
    pub fn dims(&self) -> &[usize] {
        self.0.dims()
    }

    pub fn elements<T: KernelElement>(&mut self) -> &mut [T] {
        // SAFETY: the buffer holds these elements, and belongs to this result alone.
        unsafe { &mut *self.0.elements() }
    }
}

/// A function that programs call with `stablehlo.custom_call`. A panic in it becomes an error of the program.
pub(crate) trait Kernel {
    const NAME: &str;

    fn run(operands: &[KernelOperand], results: &mut [KernelResult]);
}

impl FfiBuffers {
    /// # Safety
    /// The buffers must belong to a call that is in progress.
    unsafe fn iter(&self) -> impl Iterator<Item = &RawBuffer> {
        // SAFETY: the caller's promise. Buffers are the only kind of operand and result that there is.
        (0..self.len).map(|index| unsafe { &**self.buffers.add(index) })
    }
}

/// The function that XLA calls for the kernel `K`: at registration to ask for its metadata, and then for each run.
unsafe extern "C" fn handler<K: Kernel>(frame: *const CallFrame) -> Handle {
    // SAFETY: XLA passes a frame that is valid during the call, and whose extension is of the kind that it states.
    unsafe {
        let frame = &*frame;
        if frame.extension_start.as_ref().is_some_and(|extension| extension.kind == METADATA_EXTENSION) {
            let (metadata, (major, minor)) = ((*frame.extension_start.cast::<MetadataExtension>()).metadata, VERSION);
            let version =
                Version { struct_size: size_of::<Version>(), extension_start: std::ptr::null_mut(), major, minor };
            (&raw mut (*metadata).version).write(version);
            (&raw mut (*metadata).traits).write(0);
            return std::ptr::null_mut();
        }
        let mut results: Vec<KernelResult> = frame.results.iter().map(KernelResult).collect();
        let is_aliased_to_result = |buffer: &RawBuffer| {
            !buffer.dims().contains(&0)
                && results.iter().any(|result| result.0.data == buffer.data && !result.dims().contains(&0))
        };
        let operands: Vec<KernelOperand> = frame
            .operands
            .iter()
            .map(|buffer| KernelOperand { buffer, is_aliased: is_aliased_to_result(buffer) })
            .collect();
        if catch_unwind(AssertUnwindSafe(|| K::run(&operands, &mut results))).is_ok() {
            return std::ptr::null_mut();
        }
        let message = CString::new(format!("the kernel {} failed", K::NAME)).unwrap_or_default();
        let (struct_size, extension_start) = (size_of::<ErrorArgs>(), std::ptr::null_mut());
        ((*frame.api).create_error)(&mut ErrorArgs {
            struct_size,
            extension_start,
            message: message.as_ptr(),
            code: INTERNAL_ERROR,
        })
    }
}

impl Plugin {
    /// Registers the kernel `K`, so that this plugin's CPU programs can call it.
    pub fn register<K: Kernel>(self) -> Result<()> {
        let (name, platform) = (K::NAME, "Host");
        let mut args = RegisterArgs {
            struct_size: size_of::<RegisterArgs>(),
            name: name.as_ptr(),
            name_size: name.len(),
            handler: handler::<K>,
            platform: platform.as_ptr(),
            platform_size: platform.len(),
            traits: 0,
        };
        // SAFETY: the extensions form a list that lives as long as the plugin, and each is as large as it states.
        // The names are static, and a returned error is ours.
        unsafe {
            let mut extension = self.extensions().cast::<ExtensionHead>().cast_const();
            while extension.as_ref().is_some_and(|head| head.kind != FFI_EXTENSION) {
                extension = (*extension).next;
            }
            let is_large_enough = extension.as_ref().is_some_and(|head| head.struct_size >= size_of::<FfiExtension>());
            let register = is_large_enough.then(|| (*extension.cast::<FfiExtension>()).register_handler).flatten();
            let register =
                register.ok_or_else(|| err!(Plugin, "the plugin lacks XLA's FFI extension for custom calls"))?;
            self.take_error(register(&mut args)).map_or(Ok(()), Err)
        }
    }
}
