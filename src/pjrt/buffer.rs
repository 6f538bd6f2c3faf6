//! Device buffers, and transfers to and from them.

use std::ffi::c_int;
use std::io::Write;
use std::sync::Once;

use smallvec::smallvec;

use super::client::{Client, PjrtDevice};
use super::event::Event;
use super::in_flight;
use super::plugin::Plugin;
use super::sys::{self, Handle};
use crate::axis::Type;
use crate::dtype::DType;
use crate::error::{Result, ensure};

/// An array on one device.
pub(crate) struct Buffer {
    pub(super) plugin: Plugin,
    pub(super) handle: Handle,
}

// SAFETY: PJRT buffers are thread-safe.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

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

/// Where `bytes` start, if they are as many as a `ty` has.
fn start_of(ty: &Type, bytes: *const [u8]) -> Result<*const u8> {
    ensure!(bytes.len() == ty.bytes(), InvalidArgument, "{} bytes cannot fill {ty}", bytes.len());
    Ok(bytes.cast())
}

/// No other upload changes a value, so a user would not look for the cause here.
fn warn_of_rounded_f64() {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        let warning = "a TPU holds an f64 as two f32, with about 48 bits of precision and the range of f32, so the \
                       values that are read or saved may differ from those put in. To keep them exact, use a \
                       `HostArray`, or AXTREE_PLATFORM=cpu.";
        tracing::warn!("{warning}");
        let _ = writeln!(std::io::stderr(), "axtree: {warning}");
    });
}

impl Buffer {
    /// The CPU uses memory in place only if its address is a multiple of this.
    pub const ALIGNMENT: usize = 64;

    /// Copies row-major `bytes` to `device`.
    pub fn from_bytes(client: &Client, device: &PjrtDevice, ty: &Type, bytes: &[u8]) -> Result<Self> {
        // SAFETY: the bytes are a `ty`, and are borrowed for the call.
        unsafe { Self::from_strided(client, device, ty, start_of(ty, bytes)?, &[]) }
    }

    /// Copies to `device` the elements that lie `strides` bytes apart along each axis, or else in row-major order.
    ///
    /// # Safety
    /// They must be readable during the call, and the first must be at `first`.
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

    /// Hands the bytes of `owner` to `device`. The CPU uses them in place, also for an output that they are donated
    /// to. Another device copies them in the background, and `owner` is dropped when it has.
    pub fn from_owned(
        client: &Client,
        device: &PjrtDevice,
        ty: &Type,
        owner: impl AsMut<[u8]> + Send + 'static,
    ) -> Result<Self> {
        let mut owner = Box::new(owner);
        let (first, in_place) = (start_of(ty, (*owner).as_mut())?, sys::PJRT_HostBufferSemantics_kMutableZeroCopy);
        // SAFETY: the bytes are a `ty`, are writable, and do not move with their box.
        unsafe { Self::lend(client, device, ty, first, in_place, owner) }
    }

    /// As [`Self::from_owned`], for bytes that must not be written. Donating the buffer copies them.
    pub fn from_shared(
        client: &Client,
        device: &PjrtDevice,
        ty: &Type,
        owner: Box<impl AsRef<[u8]> + Send + 'static>,
    ) -> Result<Self> {
        let (first, in_place) = (start_of(ty, (*owner).as_ref())?, sys::PJRT_HostBufferSemantics_kImmutableZeroCopy);
        // SAFETY: the bytes are a `ty`, and do not move with their box.
        unsafe { Self::lend(client, device, ty, first, in_place, owner) }
    }

    /// # Safety
    /// While `owner` lives, a row-major `ty` must lie at `first` that may be used as the semantics `in_place` say.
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
            // Counted as a launch, it cannot pile up host memory behind a busy device, nor be in flight at exit.
            in_flight::launch(1, || Ok(smallvec![buffer.ready()?]))?;
        }
        Ok(buffer)
    }

    /// # Safety
    /// The elements must stay valid as `semantics` asks.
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

    /// Waits for the buffer, which holds a `ty`, and fills `out` with its row-major bytes.
    pub fn read(&self, ty: &Type, out: &mut [u8]) -> Result<()> {
        // A failed launch leaves a buffer with no memory behind it, which a transfer would read.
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

    /// Copies it to `device`, which must not be the buffer's own.
    pub fn copy_to(&self, device: &PjrtDevice) -> Result<Self> {
        let mut args =
            sys::PJRT_Buffer_CopyToDevice_Args { buffer: self.handle, dst_device: device.handle, ..Default::default() };
        // Waiting on both sides keeps a failed launch from being read, and a copy from being in
        // flight at exit.
        self.wait()?;
        // SAFETY: the buffer and the device are live, and the copy is ours.
        unsafe { self.plugin.call(&mut args) }?;
        let copy = Self { plugin: self.plugin, handle: args.dst_buffer };
        copy.wait().map(|()| copy)
    }

    /// The bytes that it takes on its device, padding included.
    pub fn size_on_device(&self) -> Result<usize> {
        let mut args = sys::PJRT_Buffer_OnDeviceSizeInBytes_Args { buffer: self.handle, ..Default::default() };
        // SAFETY: the buffer is live.
        unsafe { self.plugin.call(&mut args) }.map(|()| args.on_device_size_in_bytes)
    }

    /// Waits until the buffer is computed, and reports a failure of its launch.
    pub fn wait(&self) -> Result<()> {
        self.ready()?.wait_for_result()
    }

    /// The event of its being computed, or having failed.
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
