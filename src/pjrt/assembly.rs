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

pub(crate) struct Assembly {
    staging: &'static Staging,
    // Dropped before the buffer: that marks an unfinished buffer as failed.
    manager: Manager,
    buffer: Buffer,
    len: usize,
    /// The bytes that are still to come, or `None` after a failure.
    missing: Mutex<Option<usize>>,
}

struct Manager {
    plugin: Plugin,
    handle: Handle,
}

// SAFETY: PJRT's transfer managers are thread-safe.
unsafe impl Send for Manager {}
// SAFETY: as above.
unsafe impl Sync for Manager {}

impl Assembly {
    /// Takes room for a `ty` on `device`. Pieces are copied as they are, so it is `None` if the device would not keep
    /// the array in row-major order.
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
            let manager = Manager { plugin, handle: create.transfer_manager };
            retrieve.transfer_manager = manager.handle;
            plugin.call(&mut retrieve)?;
            manager
        };
        let (buffer, len) = (Buffer { plugin, handle: retrieve.buffer_out }, ty.bytes());
        let assembly = Self { staging, manager, buffer, len, missing: Mutex::new(Some(len)) };
        Ok(assembly.buffer.is_row_major(ty).then_some(assembly))
    }

    /// Uploads the `len` bytes that `fill` writes, to `offset`. They fit one staging buffer, and no byte is sent twice.
    pub fn send(&self, offset: usize, len: usize, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        assert!(len > 0 && offset + len <= self.len, "the plugin does not check a piece's range");
        let mut lease = self.staging.lease(len);
        fill(lease.as_mut())?;
        // XLA aborts if a piece follows one that has failed, so they go one at a time. The device has one stream for
        // uploads anyway. The thread whose piece failed reports it.
        let mut missing = self.missing.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(left) = missing.take().map(|missing| missing - len) else { return Ok(()) };
        let mut args = sys::PJRT_AsyncHostToDeviceTransferManager_TransferData_Args {
            transfer_manager: self.manager.handle,
            data: lease.as_mut().as_ptr(),
            offset: offset as i64,
            transfer_size: len as i64,
            is_last_transfer: left == 0,
            ..Default::default()
        };
        let (plugin, working) = (self.manager.plugin, in_flight::working());
        // SAFETY: the range lies in the buffer, and the lease lasts until the transfer is over.
        unsafe {
            plugin.call(&mut args)?;
            Event::new(plugin, args.done_with_h2d_transfer).wait()?;
        }
        drop(working);
        // That event never carries a failure. The buffer's own does.
        let ready = self.buffer.ready()?;
        if left == 0 || ready.is_ready() {
            ready.wait()?;
        }
        *missing = Some(left);
        Ok(())
    }

    pub fn finish(self) -> Result<Buffer> {
        let is_whole = matches!(self.missing.lock().as_deref(), Ok(Some(0)));
        ensure!(is_whole, Xla, "an upload of {} bytes did not finish", self.len);
        Ok(self.buffer)
    }
}

impl Drop for Manager {
    fn drop(&mut self) {
        let mut args = sys::PJRT_AsyncHostToDeviceTransferManager_Destroy_Args {
            transfer_manager: self.handle,
            ..Default::default()
        };
        // SAFETY: we own the manager, and each of its transfers was waited for.
        let _ = unsafe { self.plugin.call(&mut args) };
    }
}
