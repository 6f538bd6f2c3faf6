//! The device memory behind an array.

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

/// An array's elements on its devices. It knows no names, so renamed arrays share it.
pub(crate) struct Storage {
    /// One for each of this host's devices in the placement.
    pub buffers: SmallVec<[Buffer; 1]>,
    /// `None` is all of it on the first device.
    pub placement: Option<Placement>,
    /// Whether it was made from no data, as zeros and random numbers are. Then it is not tied to the
    /// first device, and is copied to wherever it is needed.
    pub follows: bool,
}

impl Storage {
    pub fn on_first_device(buffer: Buffer) -> Self {
        Self { buffers: smallvec![buffer], placement: None, follows: false }
    }

    /// Uploads several arrays at once, each shard by shard.
    pub fn uploaded(sources: &[UploadSource]) -> Result<Vec<Self>> {
        let all = if sources.is_empty() { Vec::new() } else { upload_all(sources)? };
        let stored =
            |(buffers, source): (_, &UploadSource)| Self { buffers, placement: source.placement, follows: false };
        Ok(all.into_iter().zip(sources).map(stored).collect())
    }

    /// Uploads the row-major bytes of a `ty`.
    pub fn from_bytes(ty: &Type, bytes: &[u8]) -> Result<Self> {
        Self::scattered(ty, None, bytes)
    }

    /// Uploads the shards of the row-major bytes of a `ty`.
    pub fn scattered(ty: &Type, placement: Option<Placement>, bytes: &[u8]) -> Result<Self> {
        if placement.is_some() || Self::is_large(ty) {
            return Ok(Self::uploaded(&[UploadSource::of_bytes(ty, placement, bytes)])?.remove(0));
        }
        let client = runtime()?.client;
        Buffer::from_bytes(client, &client.devices[0], ty, bytes).map(Self::on_first_device)
    }

    /// Uploads the bytes that `fill` writes. On the CPU a large array is written once, in place.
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

    /// On the CPU, the vector's memory becomes the array's.
    pub fn from_vec<T: Element>(ty: &Type, items: Vec<T>) -> Result<Self> {
        match runtime()?.client.is_cpu() && !items.is_empty() {
            true => Self::from_owned(ty, Aligned::new(items)),
            false => Self::from_bytes(ty, bytemuck::cast_slice(&items)),
        }
    }

    /// On the CPU, the array keeps `owner` and reads its bytes in place, if they are aligned.
    pub fn from_shared(ty: &Type, owner: impl AsRef<[u8]> + Send + 'static) -> Result<Self> {
        let (client, owner) = (runtime()?.client, Box::new(owner));
        let bytes = (*owner).as_ref();
        match client.is_cpu() && !bytes.is_empty() && bytes.as_ptr().addr().is_multiple_of(Buffer::ALIGNMENT) {
            true => Buffer::from_shared(client, &client.devices[0], ty, owner).map(Self::on_first_device),
            false => Self::from_bytes(ty, bytes),
        }
    }

    /// A copy that lies at `placement`. One between two other devices does not pass the host.
    pub fn moved(&self, ty: &Type, placement: Option<Placement>) -> Result<Self> {
        let (from, to) = (Placement::devices(self.placement)?, Placement::devices(placement)?);
        match (from, to) {
            ([from], &[to]) if *from != to => {
                let buffer = self.buffers[0].copy_to(&runtime()?.client.devices[to])?;
                Ok(Self { buffers: smallvec![buffer], placement, follows: false })
            }
            _ => Self::scattered(ty, placement, &self.read(ty)?),
        }
    }

    /// Whether page faults would dominate the time to write a fresh `ty`.
    pub fn is_large(ty: &Type) -> bool {
        ty.bytes() >= Pages::WORTHWHILE
    }

    /// A scalar on the first device, or on all of `grid`. The last few are remembered: a map over
    /// a tree uses the same ones for every leaf.
    pub fn scalar(ty: &Type, bits: u64, grid: Option<DeviceGrid>) -> Result<Arc<Self>> {
        type Identity = (DType, u64, Option<DeviceGrid>);
        const REMEMBERED: usize = 16;
        static RECENT: Mutex<Vec<(Identity, Arc<Storage>)>> = Mutex::new(Vec::new());
        // An upload may wait for the device, so the lock is not held across it.
        let recent = || RECENT.lock().unwrap_or_else(PoisonError::into_inner);
        let identity = (ty.dtype(), bits, grid);
        if let Some((_, storage)) = recent().iter().find(|known| known.0 == identity) {
            return Ok(storage.clone());
        }
        let storage = Arc::new(Self::scattered(ty, grid.map(Placement::whole), &bits.to_le_bytes()[..ty.bytes()])?);
        let forgotten = {
            let mut recent = recent();
            recent.insert(0, (identity, storage.clone()));
            (recent.len() > REMEMBERED).then(|| recent.pop())
        };
        drop(forgotten);
        Ok(storage)
    }

    /// The placement, if no one buffer holds all of the array.
    fn split(&self) -> Option<Placement> {
        self.placement.filter(|placement| placement.shards() > 1)
    }

    /// A buffer that holds all of the array, if there is one.
    pub fn whole(&self) -> Option<&Buffer> {
        self.buffers.first().filter(|_| self.split().is_none())
    }

    /// Waits for the elements, and copies them out in row-major order.
    pub fn read(&self, ty: &Type) -> Result<Vec<u8>> {
        filled_vec(ty.bytes(), |out| self.read_into(ty, out))
    }

    /// As [`Self::read`], into memory of the right size.
    pub fn read_into(&self, ty: &Type, out: &mut [u8]) -> Result<()> {
        let Some(placement) = self.split() else { return download_into(&self.buffers[0], ty, out) };
        let (share, mut shard) = (placement.share(ty)?, Vec::new());
        for (buffer, index) in placement.blocks_here(ty)? {
            let (buffer, (len, mut offsets)) = (&self.buffers[buffer], placement.runs(ty, index));
            if len == share.bytes() {
                offsets.try_for_each(|offset| download_into(buffer, &share, &mut out[offset..][..len]))?;
                continue;
            }
            if shard.is_empty() {
                shard = filled_vec(share.bytes(), |_| Ok(()))?;
            }
            download_into(buffer, &share, &mut shard)?;
            shard.chunks(len).zip(offsets).for_each(|(run, offset)| out[offset..][..len].copy_from_slice(run));
        }
        Ok(())
    }

    /// Waits for the elements, and shows `sink` their row-major bytes in long runs, without a copy of all of them if
    /// that can be done.
    pub fn stream(&self, ty: &Type, sink: ByteSink) -> Result<()> {
        const LONG_RUN: usize = 64 << 10;
        let Some(placement) = self.split() else { return download(&self.buffers[0], ty, sink) };
        if placement.runs(ty, 0).0 < LONG_RUN {
            return sink(0, &self.read(ty)?);
        }
        placement
            .blocks_here(ty)?
            .into_iter()
            .try_for_each(|(buffer, index)| self.stream_block(ty, buffer, index, sink))
    }

    /// As [`Self::stream`], for the one `buffer` that the device at `index` of the grid has.
    pub fn stream_block(&self, ty: &Type, buffer: usize, index: usize, sink: ByteSink) -> Result<()> {
        let Some(placement) = self.split() else { return download(&self.buffers[buffer], ty, sink) };
        let (len, offsets) = placement.runs(ty, index);
        let offsets: Vec<usize> = offsets.collect();
        download(&self.buffers[buffer], &placement.share(ty)?, &|mut start, mut bytes| {
            while !bytes.is_empty() {
                let (run, rest) = bytes.split_at(bytes.len().min(len - start % len));
                sink(offsets[start / len] + start % len, run)?;
                (start, bytes) = (start + run.len(), rest);
            }
            Ok(())
        })
    }

    /// Waits for the elements, and gives their row-major bytes if those lie together in the host's memory.
    pub fn in_place(&self, ty: &Type) -> Result<Option<&[u8]>> {
        self.whole().map_or(Ok(None), |buffer| buffer.host_bytes(runtime()?.client, ty))
    }

    pub fn wait(&self) -> Result<()> {
        self.buffers.iter().try_for_each(Buffer::wait)
    }
}
