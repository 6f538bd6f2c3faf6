//! The device memory that backs an array.

use std::sync::{Arc, Mutex, PoisonError};

use smallvec::{SmallVec, smallvec};

use super::download::{ByteSink, download, download_into};
use super::placement::{DeviceGrid, Placement};
use super::staging::staging;
use super::startup::runtime;
use super::upload::{UploadSource, upload_all};
use crate::axis::Type;
use crate::dtype::{DType, Element};
use crate::error::Result;
use crate::host::filled_vec;
use crate::pjrt::{Aligned, Buffer, Pages};

/// An array's buffers on its devices. It has no axis names, so arrays that differ only in their names can share it.
pub(crate) struct Storage {
    /// One buffer for each of this host's devices in the placement.
    pub buffers: SmallVec<[Buffer; 1]>,
    /// `None` means unsharded on the first device.
    pub placement: Option<Placement>,
    /// Whether the array was created from no data, as zeros and random numbers are. Like an uncommitted array in JAX,
    /// it is then not tied to the first device, and is copied to wherever it is needed.
    pub is_uncommitted: bool,
}

impl Storage {
    pub fn on_first_device(buffer: Buffer) -> Self {
        Self { buffers: smallvec![buffer], placement: None, is_uncommitted: false }
    }

    /// Uploads several arrays together, each one shard by shard.
    pub fn uploaded(sources: &[UploadSource]) -> Result<Vec<Self>> {
        let buffer_lists = if sources.is_empty() { Vec::new() } else { upload_all(sources)? };
        let into_storage = |(buffers, source): (_, &UploadSource)| Self {
            buffers,
            placement: source.placement,
            is_uncommitted: false,
        };
        Ok(buffer_lists.into_iter().zip(sources).map(into_storage).collect())
    }

    /// Uploads the row-major bytes of an array of type `ty` to the first device.
    pub fn from_bytes(ty: &Type, bytes: &[u8]) -> Result<Self> {
        Self::placed_from_bytes(ty, None, bytes)
    }

    /// Uploads the row-major bytes of an array of type `ty`, sending each device its shard.
    pub fn placed_from_bytes(ty: &Type, placement: Option<Placement>, bytes: &[u8]) -> Result<Self> {
        if placement.is_some() || Self::is_large(ty) {
            return Ok(Self::uploaded(&[UploadSource::of_bytes(ty, placement, bytes)])?.remove(0));
        }
        let client = runtime()?.client;
        Buffer::from_bytes(client, &client.devices[0], ty, bytes).map(Self::on_first_device)
    }

    /// Uploads the bytes that `fill` writes. On the CPU, `fill` writes a large array directly into its final memory.
    pub fn filled(ty: &Type, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Self> {
        if !Self::is_large(ty) {
            return Self::from_bytes(ty, &filled_vec(ty.bytes(), fill)?);
        }
        let mut pages = Pages::new(ty.bytes())?;
        fill(pages.as_mut())?;
        Self::from_owned(ty, pages)
    }

    fn from_owned(ty: &Type, mut owner: impl AsMut<[u8]> + Send + 'static) -> Result<Self> {
        let client = runtime()?.client;
        if Self::is_large(ty) && staging()?.is_some() {
            return Self::from_bytes(ty, owner.as_mut());
        }
        Buffer::from_owned(client, &client.devices[0], ty, owner).map(Self::on_first_device)
    }

    /// Uploads a vector. On the CPU, the array takes over the vector's memory.
    pub fn from_vec<T: Element>(ty: &Type, items: Vec<T>) -> Result<Self> {
        match runtime()?.client.is_cpu() && !items.is_empty() {
            true => Self::from_owned(ty, Aligned::new(items)),
            false => Self::from_bytes(ty, bytemuck::cast_slice(&items)),
        }
    }

    /// Uploads shared bytes. On the CPU, if they are aligned, the array keeps `owner` alive and reads them in place.
    pub fn from_shared(ty: &Type, owner: impl AsRef<[u8]> + Send + 'static) -> Result<Self> {
        let (client, owner) = (runtime()?.client, Box::new(owner));
        let bytes = (*owner).as_ref();
        match client.is_cpu() && !bytes.is_empty() && bytes.as_ptr().addr().is_multiple_of(Buffer::ALIGNMENT) {
            true => Buffer::from_shared(client, &client.devices[0], ty, owner).map(Self::on_first_device),
            false => Self::from_bytes(ty, bytes),
        }
    }

    /// A copy with another `placement`. A copy from one single device to another does not go through the host.
    pub fn moved(&self, ty: &Type, placement: Option<Placement>) -> Result<Self> {
        let (from, to) = (Placement::devices(self.placement)?, Placement::devices(placement)?);
        match (from, to) {
            ([from], &[to]) if *from != to => {
                let buffer = self.buffers[0].copy_to(&runtime()?.client.devices[to])?;
                Ok(Self { buffers: smallvec![buffer], placement, is_uncommitted: false })
            }
            _ => Self::placed_from_bytes(ty, placement, &self.read(ty)?),
        }
    }

    /// Whether page faults would dominate the time to write a new array of type `ty`.
    pub fn is_large(ty: &Type) -> bool {
        ty.bytes() >= Pages::WORTHWHILE
    }

    /// A scalar on the first device, or replicated on `grid`. The most recent scalars are cached, since a tree map uses
    /// the same ones for every leaf.
    pub fn scalar(ty: &Type, bits: u64, grid: Option<DeviceGrid>) -> Result<Arc<Self>> {
        type ScalarKey = (DType, u64, Option<DeviceGrid>);
        const CACHED_SCALARS: usize = 16;
        static RECENT: Mutex<Vec<(ScalarKey, Arc<Storage>)>> = Mutex::new(Vec::new());
        // An upload may wait for the device, so the lock is not held across it.
        let recent = || RECENT.lock().unwrap_or_else(PoisonError::into_inner);
        let key = (ty.dtype(), bits, grid);
        if let Some((_, storage)) = recent().iter().find(|(cached_key, _)| *cached_key == key) {
            return Ok(storage.clone());
        }
        let storage =
            Arc::new(Self::placed_from_bytes(ty, grid.map(Placement::replicated), &bits.to_le_bytes()[..ty.bytes()])?);
        let evicted = {
            let mut recent = recent();
            recent.insert(0, (key, storage.clone()));
            (recent.len() > CACHED_SCALARS).then(|| recent.pop())
        };
        drop(evicted);
        Ok(storage)
    }

    /// The placement if the array is sharded, so that no single buffer holds all of it.
    fn sharded_placement(&self) -> Option<Placement> {
        self.placement.filter(|placement| placement.shards() > 1)
    }

    /// A buffer that holds the entire array, unless the array is sharded.
    pub fn unsharded_buffer(&self) -> Option<&Buffer> {
        self.buffers.first().filter(|_| self.sharded_placement().is_none())
    }

    /// Waits until the array is computed, and copies its bytes to the host in row-major order.
    pub fn read(&self, ty: &Type) -> Result<Vec<u8>> {
        filled_vec(ty.bytes(), |out| self.read_into(ty, out))
    }

    /// Like [`Self::read`], but writes to `out`, which must have the array's size.
    pub fn read_into(&self, ty: &Type, out: &mut [u8]) -> Result<()> {
        let Some(placement) = self.sharded_placement() else { return download_into(&self.buffers[0], ty, out) };
        let (shard_ty, mut scratch) = (placement.shard_type(ty)?, Vec::new());
        for (buffer, index) in placement.local_shards(ty)? {
            let (buffer, (len, mut offsets)) = (&self.buffers[buffer], placement.runs(ty, index));
            let is_contiguous = len == shard_ty.bytes();
            if is_contiguous {
                offsets.try_for_each(|offset| download_into(buffer, &shard_ty, &mut out[offset..][..len]))?;
                continue;
            }
            if scratch.is_empty() {
                scratch = filled_vec(shard_ty.bytes(), |_| Ok(()))?;
            }
            download_into(buffer, &shard_ty, &mut scratch)?;
            scratch.chunks(len).zip(offsets).for_each(|(run, offset)| out[offset..][..len].copy_from_slice(run));
        }
        Ok(())
    }

    /// Waits until the array is computed, and passes its row-major bytes to `sink` in long runs. Where possible, it
    /// avoids a full copy on the host.
    pub fn stream(&self, ty: &Type, sink: ByteSink) -> Result<()> {
        const LONG_RUN: usize = 64 << 10;
        let Some(placement) = self.sharded_placement() else { return download(&self.buffers[0], ty, sink) };
        let (run_len, _) = placement.runs(ty, 0);
        if run_len < LONG_RUN {
            return sink(0, &self.read(ty)?);
        }
        for (buffer, index) in placement.local_shards(ty)? {
            self.stream_block(ty, buffer, index, sink)?;
        }
        Ok(())
    }

    /// Like [`Self::stream`], for a single `buffer`, whose device is at position `index` of the grid.
    pub fn stream_block(&self, ty: &Type, buffer: usize, index: usize, sink: ByteSink) -> Result<()> {
        let Some(placement) = self.sharded_placement() else { return download(&self.buffers[buffer], ty, sink) };
        let (len, offsets) = placement.runs(ty, index);
        let offsets: Vec<usize> = offsets.collect();
        download(&self.buffers[buffer], &placement.shard_type(ty)?, &|mut start, mut bytes| {
            while !bytes.is_empty() {
                let (run, remainder) = bytes.split_at(bytes.len().min(len - start % len));
                sink(offsets[start / len] + start % len, run)?;
                (start, bytes) = (start + run.len(), remainder);
            }
            Ok(())
        })
    }

    /// Waits until the array is computed, and borrows its row-major bytes if they are contiguous in host memory.
    pub fn in_place(&self, ty: &Type) -> Result<Option<&[u8]>> {
        self.unsharded_buffer().map_or(Ok(None), |buffer| buffer.host_bytes(runtime()?.client, ty))
    }

    /// Waits until the array is computed, and reports any failure of the launch that computes it.
    pub fn wait(&self) -> Result<()> {
        self.buffers.iter().try_for_each(Buffer::wait)
    }
}
