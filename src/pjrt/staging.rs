//! Staging buffers: a few DMA-mapped buffers of host memory that an accelerator reads and writes directly.
//!
//! To upload from any other memory, XLA first copies the array into its own pinned memory, on a single thread.

use std::ops::Range;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use super::buffer::Buffer;
use super::client::{Client, PjrtDevice};
use super::event::Event;
use super::pages::Pages;
use super::{in_flight, sys};
use crate::axis::Type;
use crate::error::Result;

/// The pool of staging buffers.
pub(crate) struct Staging {
    pub(super) client: &'static Client,
    free: Mutex<Vec<&'static mut [u8]>>,
    returned: Condvar,
}

/// Exclusive use of one staging buffer. Dropping it returns the buffer to the pool.
pub(super) struct Lease {
    staging: &'static Staging,
    bytes: &'static mut [u8],
    len: usize,
}

impl AsMut<[u8]> for Lease {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[..self.len]
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.staging.free().push(std::mem::take(&mut self.bytes));
        self.staging.returned.notify_one();
    }
}

impl Staging {
    /// The number of buffers. One thread copies about 5 GB a second, and the bus to an H100 carries about 50.
    pub const BUFFERS: usize = 8;
    /// The size of each buffer. The bus takes 0.2 ms to carry it, which is long compared with the time to start a
    /// transfer.
    pub const BYTES: usize = 8 << 20;

    /// Maps the buffers for all of the client's devices, for the rest of the process.
    pub fn map(client: &'static Client) -> Result<&'static Self> {
        let mut pages = Pages::new(Self::BUFFERS * Self::BYTES)?;
        let bytes = pages.as_mut();
        let (data, size) = (bytes.as_mut_ptr(), bytes.len());
        // SAFETY: the range is ours, and once it is mapped it is never freed.
        unsafe {
            client.plugin.call(&mut sys::PJRT_Client_DmaMap_Args {
                client: client.handle,
                data,
                size,
                ..Default::default()
            })
        }?;
        let free = Box::leak(Box::new(pages)).as_mut().chunks_mut(Self::BYTES).collect();
        Ok(Box::leak(Box::new(Self { client, free: Mutex::new(free), returned: Condvar::new() })))
    }

    fn free(&self) -> MutexGuard<'_, Vec<&'static mut [u8]>> {
        self.free.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for a free buffer, and leases its first `len` bytes. This cannot deadlock, since no thread asks for a
    /// buffer while it holds another.
    pub(super) fn lease(&'static self, len: usize) -> Lease {
        let mut free = self.free();
        loop {
            match free.pop() {
                Some(bytes) => return Lease { staging: self, bytes, len },
                None => free = self.returned.wait(free).unwrap_or_else(PoisonError::into_inner),
            }
        }
    }

    /// Uploads the row-major bytes that `fill` writes, which must fit in one staging buffer. It does not wait for the
    /// device.
    pub fn upload(
        &'static self,
        device: &PjrtDevice,
        ty: &Type,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Buffer> {
        let mut lease = self.lease(ty.bytes());
        fill(lease.as_mut())?;
        Buffer::from_owned(self.client, device, ty, lease)
    }

    /// Calls `take` with a `range` of a finished buffer's bytes, in the device's layout. The range must fit in one
    /// staging buffer.
    pub fn download(
        &'static self,
        buffer: &Buffer,
        range: Range<usize>,
        take: impl FnOnce(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut lease = self.lease(range.len());
        let mut args = sys::PJRT_Buffer_CopyRawToHost_Args {
            buffer: buffer.handle,
            dst: lease.as_mut().as_mut_ptr(),
            offset: range.start as i64,
            transfer_size: range.len() as i64,
            ..Default::default()
        };
        let working = in_flight::working();
        // SAFETY: the plugin checks the range, and the lease lasts until the transfer is over.
        unsafe {
            buffer.plugin.call(&mut args)?;
            Event::new(buffer.plugin, args.event).wait()?;
        }
        drop(working);
        take(lease.as_mut())
    }
}
