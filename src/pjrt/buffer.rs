//! Device buffers, and transfers to and from them.

use std::ffi::c_int;
use std::sync::Once;

use smallvec::smallvec;

use super::client::{Client, PjrtDevice};
use super::event::Event;
use super::in_flight;
use super::plugin::Plugin;
use super::sys::{self, Handle};
use crate::axis::Type;
use crate::dtype::DType;
use crate::error::{Result, ensure, warn};

/// An array on one device.
pub(crate) struct Buffer {
    pub(super) plugin: Plugin,
    pub(super) handle: Handle,
}

// SAFETY: PJRT buffers are thread-safe.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

/// PJRT's code for a dtype.
pub(super) fn element_type(dtype: DType) -> c_int {
    match dtype {
        DType::Bool => sys::PJRT_Buffer_Type_PRED,
        DType::I8 => sys::PJRT_Buffer_Type_S8,
        DType::I16 => sys::PJRT_Buffer_Type_S16,
        DType::I32 => sys::PJRT_Buffer_Type_S32,
        DType::I64 => sys::PJRT_Buffer_Type_S64,
        DType::U8 => sys::PJRT_Buffer_Type_U8,
        DType::U16 => sys::PJRT_Buffer_Type_U16,
        DType::U32 => sys::PJRT_Buffer_Type_U32,
        DType::U64 | DType::Key => sys::PJRT_Buffer_Type_U64,
        DType::F16 => sys::PJRT_Buffer_Type_F16,
        DType::BF16 => sys::PJRT_Buffer_Type_BF16,
        DType::F32 => sys::PJRT_Buffer_Type_F32,
        DType::F64 => sys::PJRT_Buffer_Type_F64,
        DType::F8E4M3FN => sys::PJRT_Buffer_Type_F8E4M3FN,
        DType::F8E5M2 => sys::PJRT_Buffer_Type_F8E5M2,
    }
}

/// The address of `bytes`, after checking that their length is the size of `ty`.
fn checked_start(ty: &Type, bytes: *const [u8]) -> Result<*const u8> {
    ensure!(
        bytes.len() == ty.bytes(),
        InvalidArgument,
        "{ty} needs {} bytes, but {} were given",
        ty.bytes(),
        bytes.len()
    );
    Ok(bytes.cast())
}

/// Warns once that a TPU rounds f64. No other upload changes a value, so a user would not suspect this cause.
fn warn_of_rounded_f64() {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        let warning = "a TPU stores an f64 as two f32, with about 48 bits of precision and the range of f32, so values \
                       that you read or save may differ from those that you uploaded. To keep them exact, use a \
                       `HostArray`, or set AXTREE_PLATFORM=cpu.";
        warn(warning);
    });
}

impl Buffer {
    /// The CPU plugin uses memory in place only if its address is a multiple of this.
    pub const ALIGNMENT: usize = 64;

    /// Copies row-major `bytes` to `device`.
    pub fn from_bytes(client: &Client, device: &PjrtDevice, ty: &Type, bytes: &[u8]) -> Result<Self> {
        // SAFETY: the bytes are a `ty`, and are borrowed for the call.
        unsafe { Self::from_strided(client, device, ty, checked_start(ty, bytes)?, &[]) }
    }

    /// Copies strided elements to `device`. `strides` has the byte stride of each axis, or is empty for row-major
    /// order.
    ///
    /// # Safety
    /// The elements must be readable during the call, and the first one must be at `first`.
    pub unsafe fn from_strided(
        client: &Client,
        device: &PjrtDevice,
        ty: &Type,
        first: *const u8,
        strides: &[i64],
    ) -> Result<Self> {
        let semantics = sys::PJRT_HostBufferSemantics_kImmutableOnlyDuringCall;
        // SAFETY: with these semantics the plugin only reads the elements, and only during the call.
        Ok(unsafe { Self::upload(client, device, ty, first, strides, semantics) }?.0)
    }

    /// Hands the bytes of `owner` to `device`. The CPU uses them in place, and writes an output over them if the buffer
    /// is donated. Any other device copies them in the background, after which `owner` is dropped.
    pub fn from_owned(
        client: &Client,
        device: &PjrtDevice,
        ty: &Type,
        owner: impl AsMut<[u8]> + Send + 'static,
    ) -> Result<Self> {
        let mut owner = Box::new(owner);
        let (first, in_place) = (checked_start(ty, (*owner).as_mut())?, sys::PJRT_HostBufferSemantics_kMutableZeroCopy);
        // SAFETY: the bytes are a `ty`, are writable, and do not move with their box.
        unsafe { Self::lend(client, device, ty, first, in_place, owner) }
    }

    /// Like [`Self::from_owned`], for read-only bytes. Donating the buffer copies them.
    pub fn from_shared(
        client: &Client,
        device: &PjrtDevice,
        ty: &Type,
        owner: Box<impl AsRef<[u8]> + Send + 'static>,
    ) -> Result<Self> {
        let (first, in_place) =
            (checked_start(ty, (*owner).as_ref())?, sys::PJRT_HostBufferSemantics_kImmutableZeroCopy);
        // SAFETY: the bytes are a `ty`, and do not move with their box.
        unsafe { Self::lend(client, device, ty, first, in_place, owner) }
    }

    /// Creates a buffer from memory that `owner` keeps alive, and drops `owner` once the plugin is done with it.
    ///
    /// # Safety
    /// While `owner` lives, `first` must point to a row-major array of type `ty` that may be used as the semantics
    /// `in_place` allow.
    unsafe fn lend(
        client: &Client,
        device: &PjrtDevice,
        ty: &Type,
        first: *const u8,
        in_place: c_int,
        owner: impl Send + 'static,
    ) -> Result<Self> {
        let copying = sys::PJRT_HostBufferSemantics_kImmutableUntilTransferCompletes;
        let semantics = if client.is_cpu() { in_place } else { copying };
        // SAFETY: the caller's promise, and the event keeps the owner until the plugin is done.
        let (buffer, done) = unsafe { Self::upload(client, device, ty, first, &[], semantics) }?;
        done.hold(owner)?;
        if !client.is_cpu() {
            // Counting the transfer as a launch keeps host memory from piling up behind a busy device, and makes the
            // process wait for the transfer at exit.
            in_flight::launch(1, || Ok(smallvec![buffer.ready()?]))?;
        }
        Ok(buffer)
    }

    /// Returns the new buffer, and an event that fires once the plugin no longer needs the host's memory.
    ///
    /// # Safety
    /// The elements must stay valid for as long as `semantics` requires.
    unsafe fn upload(
        client: &Client,
        device: &PjrtDevice,
        ty: &Type,
        first: *const u8,
        strides: &[i64],
        semantics: c_int,
    ) -> Result<(Self, Event)> {
        if ty.dtype() == DType::F64 && client.platform == "tpu" {
            warn_of_rounded_f64();
        }
        let dims = ty.dims();
        let mut args = sys::PJRT_Client_BufferFromHostBuffer_Args {
            client: client.handle,
            data: first,
            type_: element_type(ty.dtype()),
            dims: dims.as_ptr(),
            num_dims: dims.len(),
            byte_strides: if strides.is_empty() { std::ptr::null() } else { strides.as_ptr() },
            num_byte_strides: strides.len(),
            host_buffer_semantics: semantics,
            device: device.handle,
            ..Default::default()
        };
        let plugin = client.plugin;
        // SAFETY: the caller's promise, and the buffer and event that come back are ours.
        unsafe {
            plugin.call(&mut args)?;
            Ok((Self { plugin, handle: args.buffer }, Event::new(plugin, args.done_with_host_buffer)))
        }
    }

    /// Waits for the buffer, which has the type `ty`, and fills `out` with its row-major bytes.
    pub fn read(&self, ty: &Type, out: &mut [u8]) -> Result<()> {
        // A failed launch leaves a buffer with no memory behind it, which a transfer would try to read.
        self.wait()?;
        if out.is_empty() {
            return Ok(());
        }
        let minor_to_major: Vec<i64> = (0..ty.axes().len() as i64).rev().collect();
        let tiled = sys::PJRT_Buffer_MemoryLayout_Tiled {
            minor_to_major: minor_to_major.as_ptr(),
            minor_to_major_size: minor_to_major.len(),
            ..Default::default()
        };
        let mut layout = sys::PJRT_Buffer_MemoryLayout { tiled, ..Default::default() };
        let mut args = sys::PJRT_Buffer_ToHostBuffer_Args {
            src: self.handle,
            host_layout: &raw mut layout,
            dst: out.as_mut_ptr(),
            dst_size: out.len(),
            ..Default::default()
        };
        // SAFETY: the plugin checks `dst_size`, and `out` stays borrowed until the transfer is over.
        unsafe {
            self.plugin.call(&mut args)?;
            Event::new(self.plugin, args.event).wait()
        }
    }

    /// Copies the buffer to `device`, which must be a different device.
    pub fn copy_to(&self, device: &PjrtDevice) -> Result<Self> {
        let mut args =
            sys::PJRT_Buffer_CopyToDevice_Args { buffer: self.handle, dst_device: device.handle, ..Default::default() };
        // Waiting before the copy avoids reading the result of a failed launch. Waiting after it ensures that no copy
        // is in flight at exit.
        self.wait()?;
        // SAFETY: the buffer and the device are live, and the copy is ours.
        unsafe { self.plugin.call(&mut args) }?;
        let copy = Self { plugin: self.plugin, handle: args.dst_buffer };
        copy.wait().map(|()| copy)
    }

    /// The bytes that the buffer occupies on its device, including padding.
    pub fn size_on_device(&self) -> Result<usize> {
        let mut args = sys::PJRT_Buffer_OnDeviceSizeInBytes_Args { buffer: self.handle, ..Default::default() };
        // SAFETY: the buffer is live.
        unsafe { self.plugin.call(&mut args) }.map(|()| args.on_device_size_in_bytes)
    }

    /// Waits until the buffer is computed, and reports any failure of the launch that computes it.
    pub fn wait(&self) -> Result<()> {
        self.ready()?.wait_for_result()
    }

    /// The event that fires when the buffer has been computed, or its launch has failed.
    pub(super) fn ready(&self) -> Result<Event> {
        let mut args = sys::PJRT_Buffer_ReadyEvent_Args { buffer: self.handle, ..Default::default() };
        // SAFETY: the buffer is live, and the event is ours.
        unsafe { self.plugin.call(&mut args).map(|()| Event::new(self.plugin, args.event)) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let mut args = sys::PJRT_Buffer_Destroy_Args { buffer: self.handle, ..Default::default() };
        // SAFETY: we own the handle. Launches that still use the memory keep it alive themselves.
        let _ = unsafe { self.plugin.call(&mut args) };
    }
}
