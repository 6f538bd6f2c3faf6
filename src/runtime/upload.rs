//! Uploading arrays from the host to devices: many arrays at once, in pieces that several threads work on.
//!
//! The host writes each piece only once: directly into the array's memory on the CPU, or into a staging buffer for an
//! accelerator.

use smallvec::SmallVec;

use super::parallel::in_parallel;
use super::placement::{LocalDevice, Placement};
use super::region::Region;
use super::staging::staging;
use super::startup::runtime;
use crate::axis::Type;
use crate::error::Result;
use crate::host::filled_vec;
use crate::pjrt::{Assembly, Buffer, Client, Pages, Staging};

/// Without staging buffers, shards are collected in host memory, and are sent to the devices once they reach this size.
const BATCH_BYTES: usize = 256 << 20;

type RegionReader<'a> = Box<dyn Fn(&Region, &mut [u8]) -> Result<()> + Sync + 'a>;

/// An array to upload, as a function that reads any region of it.
pub(crate) struct UploadSource<'a> {
    pub ty: Type,
    pub placement: Option<Placement>,
    /// Fills a slice with the row-major bytes of a region. It is never called with an empty region.
    read: RegionReader<'a>,
    /// The source reads this many elements at a time, so smaller pieces would repeat work.
    read_unit: usize,
}

impl<'a> UploadSource<'a> {
    pub fn new(
        ty: &Type,
        placement: Option<Placement>,
        read: impl Fn(&Region, &mut [u8]) -> Result<()> + Sync + 'a,
    ) -> Self {
        Self { ty: ty.clone(), placement, read: Box::new(read), read_unit: 0 }
    }

    /// An array whose row-major bytes are in memory.
    pub fn of_bytes(ty: &Type, placement: Option<Placement>, bytes: &'a [u8]) -> Self {
        let whole = ty.clone();
        Self::new(ty, placement, move |region, out| {
            let (len, offsets) = region.runs(&whole);
            out.chunks_mut(len).zip(offsets).for_each(|(run, offset)| run.copy_from_slice(&bytes[offset..][..len]));
            Ok(())
        })
    }

    /// Allows pieces of up to `elements` elements, even if they are larger than a staging buffer.
    pub fn with_read_unit(self, elements: usize) -> Self {
        Self { read_unit: elements, ..self }
    }

    fn pieces(&self, shard: &Region) -> Vec<Region> {
        shard.pieces(self.read_unit.max(Staging::BYTES / self.ty.dtype().size()))
    }
}

/// The part of a source that goes to one device.
struct DeviceShard<'a> {
    source: &'a UploadSource<'a>,
    device: usize,
    ty: Type,
    region: Region,
    destination: UploadDestination,
}

/// Where the pieces of a shard are written.
enum UploadDestination {
    /// The shard is small, or fits in one staging buffer, so a single task reads and uploads it and sets `buffer`.
    OnePiece { staging: Option<&'static Staging>, buffer: Option<Buffer> },
    /// Host memory. The CPU uses it in place, and an accelerator copies it at the end.
    Pages(Pages),
    /// A device buffer that receives each piece through a staging buffer.
    Assembled(Assembly),
}

type UploadTask<'a> = Box<dyn FnOnce() -> Result<()> + Send + 'a>;

impl UploadDestination {
    fn new(client: &Client, device: usize, ty: &Type) -> Result<Self> {
        if ty.bytes() < Pages::WORTHWHILE {
            return Ok(Self::OnePiece { staging: None, buffer: None });
        }
        let assembly = match staging()? {
            Some(staging) if ty.bytes() <= Staging::BYTES => {
                return Ok(Self::OnePiece { staging: Some(staging), buffer: None });
            }
            Some(staging) => Assembly::begin(staging, &client.devices[device], ty)?,
            None => None,
        };
        assembly.map_or_else(|| Pages::new(ty.bytes()).map(Self::Pages), |assembly| Ok(Self::Assembled(assembly)))
    }
}

impl DeviceShard<'_> {
    /// Adds one task for each piece of the shard.
    fn add_tasks<'j>(&'j mut self, client: &'j Client, tasks: &mut Vec<UploadTask<'j>>) {
        let Self { source, device, ty, region, destination } = self;
        let (read, element_size) = (&source.read, ty.dtype().size());
        let mut unfilled = match destination {
            UploadDestination::Pages(pages) => pages.as_mut(),
            UploadDestination::OnePiece { staging, buffer } => {
                return tasks.push(Box::new(move || {
                    let device = &client.devices[*device];
                    let fill = |out: &mut [u8]| if out.is_empty() { Ok(()) } else { read(region, out) };
                    *buffer = Some(match staging {
                        Some(staging) => staging.upload(device, ty, fill)?,
                        None => Buffer::from_bytes(client, device, ty, &filled_vec(ty.bytes(), fill)?)?,
                    });
                    Ok(())
                }));
            }
            UploadDestination::Assembled(assembly) => {
                let (assembly, mut end) = (&*assembly, 0);
                for piece in source.pieces(region) {
                    let (offset, len) = (end, piece.len() * element_size);
                    end += len;
                    tasks.push(Box::new(move || send(assembly, offset, len, |out| read(&piece, out))));
                }
                return;
            }
        };
        for piece in source.pieces(region) {
            let (out, remainder) = unfilled.split_at_mut(piece.len() * element_size);
            unfilled = remainder;
            tasks.push(Box::new(move || read(&piece, out)));
        }
    }

    /// The shard's buffer, once all its tasks have succeeded.
    fn finish(self, client: &Client) -> Result<Buffer> {
        let device = &client.devices[self.device];
        match self.destination {
            UploadDestination::Pages(pages) => Buffer::from_owned(client, device, &self.ty, pages),
            UploadDestination::OnePiece { buffer, .. } => Ok(buffer.expect("the shard's task has succeeded")),
            UploadDestination::Assembled(assembly) => assembly.finish(),
        }
    }
}

/// Sends one piece. A piece that is larger than a staging buffer is first read into other memory, and then sent in
/// parts.
fn send(assembly: &Assembly, offset: usize, len: usize, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
    if len <= Staging::BYTES {
        return assembly.send(offset, len, fill);
    }
    let mut pages = Pages::new(len)?;
    fill(pages.as_mut())?;
    pages.as_mut().chunks(Staging::BYTES).zip((offset..).step_by(Staging::BYTES)).try_for_each(|(part, offset)| {
        assembly.send(offset, part.len(), |out| {
            out.copy_from_slice(part);
            Ok(())
        })
    })
}

/// Uploads a batch of shards, and appends their buffers to `buffers`.
fn upload_batch(client: &Client, mut batch: Vec<DeviceShard>, buffers: &mut Vec<Buffer>) -> Result<()> {
    let (bytes, mut tasks) = (batch.iter().map(|shard| shard.ty.bytes()).sum(), Vec::new());
    batch.iter_mut().for_each(|shard| shard.add_tasks(client, &mut tasks));
    in_parallel(tasks.into_iter(), bytes, |task| task())?;
    batch.into_iter().try_for_each(|shard| shard.finish(client).map(|buffer| buffers.push(buffer)))
}

/// Uploads the sources. Returns, for each source, one buffer for each of this host's devices in its placement.
pub(super) fn upload_all(sources: &[UploadSource]) -> Result<Vec<SmallVec<[Buffer; 1]>>> {
    let client = runtime()?.client;
    let (mut buffers, mut counts) = (Vec::<Buffer>::new(), Vec::new());
    // The buffers from this index on may still be in transit.
    let mut first_in_transit = 0;
    let (mut batch, mut copied_bytes) = (Vec::new(), 0);
    for source in sources {
        let (whole, placement) = (&source.ty, source.placement);
        let devices = Placement::local_devices(placement)?;
        let ty = placement.map_or_else(|| Ok(whole.clone()), |placement| placement.shard_type(whole))?;
        counts.push(devices.len());
        for &LocalDevice { index, device } in devices {
            if copied_bytes >= BATCH_BYTES {
                // The host keeps its copy of a shard until the transfer ends. To bound that memory, only one batch is
                // in transit while the next is read.
                buffers[first_in_transit..].iter().try_for_each(Buffer::wait)?;
                (first_in_transit, copied_bytes) = (buffers.len(), 0);
                upload_batch(client, std::mem::take(&mut batch), &mut buffers)?;
            }
            let region = placement.map_or_else(|| Region::whole(whole), |placement| placement.region(whole, index));
            let destination = UploadDestination::new(client, device, &ty)?;
            if matches!(destination, UploadDestination::Pages(_)) && !client.is_cpu() {
                copied_bytes += ty.bytes();
            }
            batch.push(DeviceShard { source, device, ty: ty.clone(), region, destination });
        }
    }
    upload_batch(client, batch, &mut buffers)?;
    let mut buffers = buffers.into_iter();
    Ok(counts.into_iter().map(|count| buffers.by_ref().take(count).collect()).collect())
}
