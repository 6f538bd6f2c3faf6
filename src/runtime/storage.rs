//! The device memory behind an array.

use std::sync::{Arc, Mutex, PoisonError};

use super::runtime;
use crate::axis::Type;
use crate::dtype::DType;
use crate::error::Result;
use crate::host::try_vec;
use crate::pjrt::{Buffer, Pages};

/// An array's elements on a device. It knows no names, so renamed arrays share it.
pub(crate) struct Storage {
    pub buffer: Buffer,
}

impl Storage {
    /// Uploads the row-major bytes of a `ty`.
    pub fn from_bytes(ty: &Type, bytes: &[u8]) -> Result<Self> {
        if Self::is_large(ty) {
            return Self::filled(ty, |out| {
                out.copy_from_slice(bytes);
                Ok(())
            });
        }
        let client = runtime()?.client;
        Ok(Self { buffer: Buffer::from_bytes(client, &client.devices[0], ty, bytes)? })
    }

    /// Uploads the bytes that `fill` writes. On the CPU a large array is written once, in place.
    pub fn filled(ty: &Type, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Self> {
        if !Self::is_large(ty) {
            let mut bytes = vec![0; ty.bytes()];
            fill(&mut bytes)?;
            return Self::from_bytes(ty, &bytes);
        }
        let client = runtime()?.client;
        let mut pages = Pages::new(ty.bytes())?;
        fill(pages.bytes_mut())?;
        Ok(Self { buffer: Buffer::from_pages(client, &client.devices[0], ty, pages)? })
    }

    /// Whether page faults would dominate the time to write a fresh `ty`.
    pub fn is_large(ty: &Type) -> bool {
        ty.bytes() >= Pages::WORTHWHILE
    }

    /// A scalar on the device. The last few are remembered: a map over a tree uses the same ones
    /// for every leaf.
    pub fn scalar(ty: &Type, bits: u64) -> Result<Arc<Self>> {
        const REMEMBERED: usize = 16;
        static RECENT: Mutex<Vec<(DType, u64, Arc<Storage>)>> = Mutex::new(Vec::new());
        let mut recent = RECENT.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((.., storage)) = recent.iter().find(|known| (known.0, known.1) == (ty.dtype(), bits)) {
            return Ok(storage.clone());
        }
        let storage = Arc::new(Self::from_bytes(ty, &bits.to_le_bytes()[..ty.bytes()])?);
        recent.truncate(REMEMBERED - 1);
        recent.insert(0, (ty.dtype(), bits, storage.clone()));
        Ok(storage)
    }

    /// Waits for the elements, and copies them out in row-major order.
    pub fn read(&self, ty: &Type) -> Result<Vec<u8>> {
        let mut bytes = try_vec(ty.bytes())?;
        self.buffer.read(ty, &mut bytes)?;
        Ok(bytes)
    }

    pub fn wait(&self) -> Result<()> {
        self.buffer.wait()
    }
}
