//! The part of an array that one host holds, and changes of mesh that leave it where it is.

use smallvec::SmallVec;

use super::device::Device;
use super::mesh::Sharding;
use super::placement::{DeviceGrid, Placement};
use super::region::Region;
use super::startup::runtime;
use super::storage::Storage;
use super::upload::UploadSource;
use crate::axis::{Axis, Type};
use crate::dtype::DType;
use crate::error::{Result, ensure};

/// How the blocks of an axis are dealt out among hosts. Two hosts hold the same blocks, or none in common.
struct Deal {
    /// This host's, in order.
    blocks: Vec<usize>,
    /// The number of different parts, and which of them is this host's.
    parts: usize,
    own: usize,
}

impl Deal {
    fn of(grid: DeviceGrid, split: &[usize], axis: &str) -> Result<Self> {
        let mut held = std::collections::BTreeMap::<usize, Vec<usize>>::new();
        for (index, &device) in grid.present()?.iter().enumerate() {
            held.entry(Device(device).host()).or_default().push(grid.block(split, index));
        }
        for blocks in held.values_mut() {
            blocks.sort_unstable();
            blocks.dedup();
        }
        let blocks = held[&Device(0).host()].clone();
        let mut parts: Vec<_> = held.into_values().collect();
        parts.sort_unstable();
        parts.dedup();
        ensure!(
            parts.len() * blocks.len() == grid.ways(split) && parts.iter().all(|part| part.len() == blocks.len()),
            Device,
            "`{axis}` does not fall into equal parts for the hosts of {grid:?}; choose a mesh whose last axes hold \
             whole hosts, or give every host the whole array and use `devices::shard`"
        );
        Ok(Self { own: parts.partition_point(|part| *part < blocks), parts: parts.len(), blocks })
    }
}

impl Sharding {
    /// Which part of the axis `name` this host feeds to [`shard_parts`](crate::devices::shard_parts), and how many
    /// equal parts there are. Hosts with the same part must feed the same data.
    ///
    /// With the axis split over all hosts, there is a part for each. If it is not split across hosts, this is `(0, 1)`.
    pub fn host_part(&self, name: &str) -> Result<(usize, usize)> {
        let constraint = self.constraint(&Type::new([Axis::new(name, 1)], DType::U8)?);
        Deal::of(constraint.grid, &constraint.splits[0].1, name).map(|deal| (deal.own, deal.parts))
    }
}

/// Where a host's part of an array lies in the whole.
pub(crate) struct HostPart {
    pub whole: Type,
    pub placement: Placement,
    part: Type,
    /// For each dimension, the blocks that the part is made of.
    blocks: Vec<Vec<usize>>,
}

impl HostPart {
    pub fn new(part: &Type, sharding: &Sharding) -> Result<Self> {
        let constraint = sharding.constraint(part);
        let deals = constraint.splits.iter().map(|(name, split)| Deal::of(constraint.grid, split, name.as_str()));
        let deals = deals.collect::<Result<Vec<_>>>()?;
        for (axis, deal) in part.axes().iter().zip(&deals) {
            let ways = deal.blocks.len();
            ensure!(
                axis.size.is_multiple_of(ways),
                Axis,
                "{axis} of this host's part, {part}, does not divide among its {ways} devices; pad it to {}",
                axis.size.next_multiple_of(ways)
            );
        }
        let axes =
            part.axes().iter().zip(&deals).map(|(axis, deal)| axis.name.sized(axis.size.saturating_mul(deal.parts)));
        let whole = Type::new(axes, part.dtype())?;
        let blocks = deals.into_iter().map(|deal| deal.blocks).collect();
        Ok(Self { placement: constraint.placement(&whole)?, whole, part: part.clone(), blocks })
    }

    /// Uploads this host's shards, from the row-major `bytes` of its part.
    pub fn upload(&self, bytes: &[u8]) -> Result<Storage> {
        // A region lies within one shard, so each of its ranges lies within one block.
        let read = |region: &Region, out: &mut [u8]| {
            let mut within = region.clone();
            for ((range, axis), blocks) in within.ranges.iter_mut().zip(self.part.axes()).zip(&self.blocks) {
                let size = (axis.size / blocks.len()).max(1);
                let start = blocks.partition_point(|&block| block < range.start / size) * size + range.start % size;
                *range = start..start + range.len();
            }
            let (len, offsets) = within.runs(&self.part);
            out.chunks_mut(len.max(1))
                .zip(offsets)
                .for_each(|(run, offset)| run.copy_from_slice(&bytes[offset..][..len]));
            Ok(())
        };
        Ok(Storage::uploaded(&[UploadSource::new(&self.whole, Some(self.placement), read)])?.remove(0))
    }
}

impl Storage {
    /// The same memory, said to lie at `placement`. Each device must hold the same block there as it does now, so a
    /// device that has none yet is allowed only if the array is whole on all. It gets a copy from another.
    pub fn replaced(self, placement: Option<Placement>) -> Result<Self> {
        let here =
            |placement: Option<Placement>| placement.map_or(Ok(&[(0, 0)][..]), |placement| placement.grid.here());
        let (from, to, client) = (here(self.placement)?, here(placement)?, runtime()?.client);
        let mut buffers = std::collections::HashMap::new();
        for &(_, device) in to.iter().filter(|(_, device)| from.iter().all(|held| held.1 != *device)) {
            buffers.insert(device, self.buffers[0].copy_to(&client.devices[device])?);
        }
        buffers.extend(from.iter().map(|held| held.1).zip(self.buffers));
        let buffers: SmallVec<_> = to.iter().filter_map(|(_, device)| buffers.remove(device)).collect();
        Ok(Self { buffers, placement, follows: false })
    }
}
