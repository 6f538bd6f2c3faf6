//! Zero-copy sharing: accessing a buffer's memory in place, and wrapping another library's memory as a buffer.

use std::ffi::c_void;
use std::sync::{Mutex, PoisonError};

use super::buffer::{Buffer, element_type};
use super::client::{Client, PjrtDevice};
use super::plugin::copied;
use super::sys;
use crate::axis::Type;
use crate::error::Result;

/// Guards the list in which XLA counts a buffer's external references, which has no lock in XLA.
static EXTERNAL_REFERENCES: Mutex<()> = Mutex::new(());

impl Buffer {
    /// Whether the device is known to store this buffer of type `ty` as the host would: in row-major order, without
    /// tiles or padding.
    pub fn is_row_major(&self, ty: &Type) -> bool {
        let mut args = sys::PJRT_Buffer_GetMemoryLayout_Args { buffer: self.handle, ..Default::default() };
        // SAFETY: the buffer is live.
        if unsafe { self.plugin.call(&mut args) }.is_err()
            || args.layout.type_ != sys::PJRT_Buffer_MemoryLayout_Type_Tiled
        {
            return false;
        }
        let layout = &args.layout.tiled;
        // SAFETY: the list lives as long as the buffer.
        let minor_to_major = unsafe { copied(layout.minor_to_major, layout.minor_to_major_size) };
        minor_to_major.into_iter().eq((0..ty.axes().len() as i64).rev())
            && layout.num_tiles == 0
            && self.size_on_device().is_ok_and(|size| size == ty.bytes())
    }

    /// The address of the elements, in the device's address space.
    pub fn address(&self) -> Result<*mut c_void> {
        let mut args =
            sys::PJRT_Buffer_OpaqueDeviceMemoryDataPointer_Args { buffer: self.handle, ..Default::default() };
        // SAFETY: the buffer is live.
        unsafe { self.plugin.call(&mut args) }.map(|()| args.device_memory_ptr)
    }

    /// Waits for this buffer, which belongs to `client` and has the type `ty`, and borrows its bytes if they are
    /// row-major in host memory.
    pub fn host_bytes(&self, client: &Client, ty: &Type) -> Result<Option<&[u8]>> {
        self.wait()?;
        if !client.is_cpu() || ty.bytes() == 0 || !self.is_row_major(ty) {
            return Ok(None);
        }
        // SAFETY: the buffer is finished and has this size. The CPU never moves a buffer, and one that is borrowed is
        // never donated, so the bytes stay as they are.
        Ok(Some(unsafe { std::slice::from_raw_parts(self.address()?.cast(), ty.bytes()) }))
    }

    /// Prevents the device from moving the buffer's memory until [`Self::unpin`] is called.
    pub fn pin(&self) -> Result<()> {
        let _guard = EXTERNAL_REFERENCES.lock().unwrap_or_else(PoisonError::into_inner);
        let mut args =
            sys::PJRT_Buffer_IncreaseExternalReferenceCount_Args { buffer: self.handle, ..Default::default() };
        // SAFETY: the buffer is live.
        unsafe { self.plugin.call(&mut args) }
    }

    pub fn unpin(&self) {
        let _guard = EXTERNAL_REFERENCES.lock().unwrap_or_else(PoisonError::into_inner);
        let mut args =
            sys::PJRT_Buffer_DecreaseExternalReferenceCount_Args { buffer: self.handle, ..Default::default() };
        // SAFETY: the buffer is live, and the plugin checks the count.
        let _ = unsafe { self.plugin.call(&mut args) };
    }

    /// A buffer that views memory owned by another library.
    ///
    /// # Safety
    /// `address` must point to a finished, row-major array of type `ty` on `device`. The array must stay there until
    /// the buffer is dropped and all work that reads it has finished. The buffer must not be donated.
    pub unsafe fn view_of(client: &Client, device: &PjrtDevice, ty: &Type, address: *mut c_void) -> Result<Self> {
        let dims = ty.dims();
        let mut memory = sys::PJRT_Device_DefaultMemory_Args { device: device.handle, ..Default::default() };
        let mut args = sys::PJRT_Client_CreateViewOfDeviceBuffer_Args {
            client: client.handle,
            device_buffer_ptr: address,
            dims: dims.as_ptr(),
            num_dims: dims.len(),
            element_type: element_type(ty.dtype()),
            device: device.handle,
            on_delete_callback: Some(keep),
            ..Default::default()
        };
        extern "C" fn keep(_: *mut c_void, _: *mut c_void) {}
        // SAFETY: the caller's promise, and the buffer that comes back is ours.
        unsafe {
            client.plugin.call(&mut memory)?;
            args.memory = memory.memory;
            client.plugin.call(&mut args)?;
        }
        Ok(Self { plugin: client.plugin, handle: args.buffer })
    }
}

impl Client {
    /// The driver's number for one of this process's devices, such as its CUDA ordinal.
    pub fn hardware_id(&self, device: usize) -> Result<i32> {
        let mut args =
            sys::PJRT_Device_LocalHardwareId_Args { device: self.devices[device].handle, ..Default::default() };
        // SAFETY: the device lives as long as the client.
        unsafe { self.plugin.call(&mut args) }.map(|()| args.local_hardware_id)
    }
}
