//! Filling device memory from the host: many arrays at once, in pieces that threads share.
//!
//! A piece is written once on the host: into the array itself on the CPU, and into a staging buffer for an accelerator.

use smallvec::SmallVec;

use super::parallel::in_parallel;
use super::placement::Placement;
use super::region::Region;
use super::staging::staging;
use super::startup::runtime;
use crate::axis::Type;
use crate::error::Result;
use crate::host::filled_vec;
use crate::pjrt::{Assembly, Buffer, Client, Pages, Staging};

/// Without staging buffers, shards wait in the host's memory, and are sent on when there are this many bytes of them.
const BATCH: usize = 256 << 20;

type RegionReader<'a> = Box<dyn Fn(&Region, &mut [u8]) -> Result<()> + Sync + 'a>;

/// An array that is still to be uploaded.
pub(crate) struct UploadSource<'a> {
    pub ty: Type,
    pub placement: Option<Placement>,
    /// Fills a slice with the row-major bytes of a region, which is not empty.
    read: RegionReader<'a>,
    /// The number of elements that it is wasteful to read a part of.
    grain: usize,
}

impl<'a> UploadSource<'a> {
    pub fn new(
        ty: &Type,
        placement: Option<Placement>,
        read: impl Fn(&Region, &mut [u8]) -> Result<()> + Sync + 'a,
    ) -> Self {
        Self { ty: ty.clone(), placement, read: Box::new(read), grain: 0 }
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

    /// Asks for pieces of up to `elements`, even if those are larger than a staging buffer.
    pub fn in_grains_of(self, elements: usize) -> Self {
        Self { grain: elements, ..self }
    }

    fn pieces(&self, shard: &Region) -> Vec<Region> {
        shard.pieces(self.grain.max(Staging::BYTES / self.ty.dtype().size()))
    }
}

/// The part of a source that goes to one device.
struct DeviceShard<'a> {
    source: &'a UploadSource<'a>,
    device: usize,
    ty: Type,
    region: Region,
    target: UploadDestination,
}

/// Where a shard's pieces are put.
enum UploadDestination {
    /// It is read and uploaded in one go: through a staging buffer, or else because it is small.
    Whole(Option<&'static Staging>, Option<Buffer>),
    Pages(Pages),
    Assembled(Assembly),
}

type UploadTask<'a> = Box<dyn FnOnce() -> Result<()> + Send + 'a>;

impl UploadDestination {
    fn new(client: &Client, device: usize, ty: &Type) -> Result<Self> {
        if ty.bytes() < Pages::WORTHWHILE {
            return Ok(Self::Whole(None, None));
        }
        let assembly = match staging()? {
            Some(staging) if ty.bytes() <= Staging::BYTES => return Ok(Self::Whole(Some(staging), None)),
            Some(staging) => Assembly::begin(staging, &client.devices[device], ty)?,
            None => None,
        };
        assembly.map_or_else(|| Pages::new(ty.bytes()).map(Self::Pages), |assembly| Ok(Self::Assembled(assembly)))
    }
}

impl DeviceShard<'_> {
    fn add_jobs<'j>(&'j mut self, client: &'j Client, jobs: &mut Vec<UploadTask<'j>>) {
        let Self { source, device, ty, region, target } = self;
        let (read, width) = (&source.read, ty.dtype().size());
        let mut rest = match target {
            UploadDestination::Pages(pages) => pages.as_mut(),
            UploadDestination::Whole(staging, buffer) => {
                return jobs.push(Box::new(move || {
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
                    let (offset, len) = (end, piece.len() * width);
                    end += len;
                    jobs.push(Box::new(move || send(assembly, offset, len, |out| read(&piece, out))));
                }
                return;
            }
        };
        for piece in source.pieces(region) {
            let (out, later) = rest.split_at_mut(piece.len() * width);
            rest = later;
            jobs.push(Box::new(move || read(&piece, out)));
        }
    }

    fn finish(self, client: &Client) -> Result<Buffer> {
        let device = &client.devices[self.device];
        match self.target {
            UploadDestination::Pages(pages) => Buffer::from_owned(client, device, &self.ty, pages),
            UploadDestination::Whole(_, buffer) => Ok(buffer.expect("its job has succeeded")),
            UploadDestination::Assembled(assembly) => assembly.finish(),
        }
    }
}

/// Sends a piece. One that is larger than a staging buffer is put together in other memory first.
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

/// Reads a batch of shards, and adds their buffers to those of the earlier ones.
fn upload_batch(client: &Client, mut batch: Vec<DeviceShard>, buffers: &mut Vec<Buffer>) -> Result<()> {
    let (bytes, mut jobs) = (batch.iter().map(|shard| shard.ty.bytes()).sum(), Vec::new());
    batch.iter_mut().for_each(|shard| shard.add_jobs(client, &mut jobs));
    in_parallel(jobs.into_iter(), bytes, |job| job())?;
    batch.into_iter().try_for_each(|shard| shard.finish(client).map(|buffer| buffers.push(buffer)))
}

/// For each source, a buffer on each of this host's devices in its placement.
pub(super) fn upload_all(sources: &[UploadSource]) -> Result<Vec<SmallVec<[Buffer; 1]>>> {
    let client = runtime()?.client;
    let (mut buffers, mut counts, mut arrived) = (Vec::<Buffer>::new(), Vec::new(), 0);
    let (mut batch, mut copied_bytes) = (Vec::new(), 0);
    for source in sources {
        let (whole, placement) = (&source.ty, source.placement);
        let devices = placement.map_or(Ok(&[(0, 0)][..]), |placement| placement.grid.here())?;
        let ty = placement.map_or_else(|| Ok(whole.clone()), |placement| placement.share(whole))?;
        counts.push(devices.len());
        for &(index, device) in devices {
            if copied_bytes >= BATCH {
                // The host holds a copy until it has arrived, so only one batch is on its way while the next is read.
                buffers[arrived..].iter().try_for_each(Buffer::wait)?;
                (arrived, copied_bytes) = (buffers.len(), 0);
                upload_batch(client, std::mem::take(&mut batch), &mut buffers)?;
            }
            let region = placement.map_or_else(|| Region::whole(whole), |placement| placement.region(whole, index));
            let target = UploadDestination::new(client, device, &ty)?;
            copied_bytes +=
                if matches!(target, UploadDestination::Pages(_)) && !client.is_cpu() { ty.bytes() } else { 0 };
            batch.push(DeviceShard { source, device, ty: ty.clone(), region, target });
        }
    }
    upload_batch(client, batch, &mut buffers)?;
    let mut buffers = buffers.into_iter();
    Ok(counts.into_iter().map(|count| buffers.by_ref().take(count).collect()).collect())
}
