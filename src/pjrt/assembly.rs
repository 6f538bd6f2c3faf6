//! A device buffer that is uploaded piece by piece, in any order.

use std::sync::{Mutex, PoisonError};

use super::buffer::{Buffer, element_type};
use super::client::PjrtDevice;
use super::event::Event;
use super::in_flight;
use super::plugin::Plugin;
use super::staging::Staging;
use super::sys::{self, Handle};
use crate::axis::Type;
use crate::error::{Result, ensure};

/// A device buffer that is being filled through the staging buffers.
pub(crate) struct Assembly {
    staging: &'static Staging,
    // Declared before the buffer so that it is dropped first, which marks an unfinished buffer as failed.
    manager: TransferManager,
    buffer: Buffer,
    len: usize,
    /// How many bytes have not been sent yet, or `None` after a failure.
    missing_bytes: Mutex<Option<usize>>,
}

/// Owns a `PJRT_AsyncHostToDeviceTransferManager`.
struct TransferManager {
    plugin: Plugin,
    handle: Handle,
}

// SAFETY: PJRT's transfer managers are thread-safe.
unsafe impl Send for TransferManager {}
// SAFETY: as above.
unsafe impl Sync for TransferManager {}

impl Assembly {
    /// Allocates an array of type `ty` on `device`. Pieces are copied as raw bytes, so this returns `None` if the
    /// device would not store the array in row-major order.
    pub fn begin(staging: &'static Staging, device: &PjrtDevice, ty: &Type) -> Result<Option<Self>> {
        let (client, dims) = (staging.client, ty.dims());
        let plugin = client.plugin;
        let shape = sys::PJRT_ShapeSpec {
            dims: dims.as_ptr(),
            num_dims: dims.len(),
            element_type: element_type(ty.dtype()),
            ..Default::default()
        };
        let mut memory = sys::PJRT_Device_DefaultMemory_Args { device: device.handle, ..Default::default() };
        let mut create = sys::PJRT_Client_CreateBuffersForAsyncHostToDevice_Args {
            client: client.handle,
            shape_specs: &raw const shape,
            num_shape_specs: 1,
            ..Default::default()
        };
        let mut retrieve = sys::PJRT_AsyncHostToDeviceTransferManager_RetrieveBuffer_Args::default();
        // SAFETY: the shape outlives the call. The manager is ours, and so is its one buffer, which is retrieved once.
        let manager = unsafe {
            plugin.call(&mut memory)?;
            create.memory = memory.memory;
            plugin.call(&mut create)?;
            let manager = TransferManager { plugin, handle: create.transfer_manager };
            retrieve.transfer_manager = manager.handle;
            plugin.call(&mut retrieve)?;
            manager
        };
        let (buffer, len) = (Buffer { plugin, handle: retrieve.buffer_out }, ty.bytes());
        let assembly = Self { staging, manager, buffer, len, missing_bytes: Mutex::new(Some(len)) };
        Ok(assembly.buffer.is_row_major(ty).then_some(assembly))
    }

    /// Uploads the `len` bytes that `fill` writes to `offset` in the buffer. They must fit in one staging buffer, and
    /// no byte may be sent twice.
    pub fn send(&self, offset: usize, len: usize, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        assert!(len > 0 && offset + len <= self.len, "the plugin does not check a piece's range");
        let mut lease = self.staging.lease(len);
        fill(lease.as_mut())?;
        // XLA aborts if a piece follows a failed one, so pieces are sent one at a time. The device has only one upload
        // stream anyway. After a failure, only the thread whose piece failed reports it.
        let mut missing_bytes = self.missing_bytes.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(remaining) = missing_bytes.take().map(|missing_bytes| missing_bytes - len) else { return Ok(()) };
        let mut args = sys::PJRT_AsyncHostToDeviceTransferManager_TransferData_Args {
            transfer_manager: self.manager.handle,
            data: lease.as_mut().as_ptr(),
            offset: offset as i64,
            transfer_size: len as i64,
            is_last_transfer: remaining == 0,
            ..Default::default()
        };
        let (plugin, working) = (self.manager.plugin, in_flight::working());
        // SAFETY: the range lies in the buffer, and the lease lasts until the transfer is over.
        unsafe {
            plugin.call(&mut args)?;
            Event::new(plugin, args.done_with_h2d_transfer).wait()?;
        }
        drop(working);
        // The transfer's event never reports a failure. Only the buffer's event does.
        let ready = self.buffer.ready()?;
        if remaining == 0 || ready.is_ready() {
            ready.wait()?;
        }
        *missing_bytes = Some(remaining);
        Ok(())
    }

    /// The finished buffer, or an error if some bytes were not sent.
    pub fn finish(self) -> Result<Buffer> {
        let is_complete = matches!(self.missing_bytes.lock().as_deref(), Ok(Some(0)));
        ensure!(is_complete, Xla, "an upload of {} bytes did not finish", self.len);
        Ok(self.buffer)
    }
}

impl Drop for TransferManager {
    fn drop(&mut self) {
        let mut args = sys::PJRT_AsyncHostToDeviceTransferManager_Destroy_Args {
            transfer_manager: self.handle,
            ..Default::default()
        };
        // SAFETY: we own the manager, and each of its transfers was waited for.
        let _ = unsafe { self.plugin.call(&mut args) };
    }
}
