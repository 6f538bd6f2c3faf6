//! The part of a sharded array that one host holds, and changing an array's mesh without moving its data.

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

/// How the blocks of one sharded axis are assigned to hosts. A part is the set of blocks that one host holds. Two hosts
/// have either the same part, or no block in common.
struct HostBlocks {
    /// This host's blocks, in order.
    blocks: Vec<usize>,
    /// The index of this host's part.
    part_index: usize,
    /// The number of distinct parts.
    part_count: usize,
}

impl HostBlocks {
    fn of(grid: DeviceGrid, split: &[usize], axis: &str) -> Result<Self> {
        let mut blocks_by_host = std::collections::BTreeMap::<usize, Vec<usize>>::new();
        for (index, &device) in grid.attached_devices()?.iter().enumerate() {
            blocks_by_host.entry(Device(device).host()).or_default().push(grid.block(split, index));
        }
        for blocks in blocks_by_host.values_mut() {
            blocks.sort_unstable();
            blocks.dedup();
        }
        let this_host = Device(0).host();
        let blocks = blocks_by_host[&this_host].clone();
        let mut parts: Vec<_> = blocks_by_host.into_values().collect();
        parts.sort_unstable();
        parts.dedup();
        ensure!(
            parts.len() * blocks.len() == grid.block_count(split)
                && parts.iter().all(|part| part.len() == blocks.len()),
            Device,
            "the axis `{axis}` does not divide into equal parts for the hosts of {grid:?}; choose a mesh whose last \
             axes cover whole hosts, or give every host the full array and use `devices::shard`"
        );
        Ok(Self { part_index: parts.partition_point(|part| *part < blocks), part_count: parts.len(), blocks })
    }
}

impl Sharding {
    /// Returns `(part, parts)`: the axis `name` is divided into `parts` equal parts, and this host must supply the one
    /// with the index `part` to [`shard_parts`](crate::devices::shard_parts), whose example shows how. Hosts with the
    /// same part must supply the same data.
    ///
    /// If the axis is sharded over all hosts, each host has a different part. If it is not sharded across hosts, the
    /// result is `(0, 1)`.
    ///
    /// # Errors
    /// - The mesh does not divide the axis into equal parts for the hosts.
    /// - The mesh is that of a [`Target`](super::Target).
    pub fn host_part(&self, name: &str) -> Result<(usize, usize)> {
        let constraint = self.constraint(&Type::new([Axis::new(name, 1)], DType::U8)?);
        let (_, split) = &constraint.splits[0];
        let assignment = HostBlocks::of(constraint.grid, split, name)?;
        Ok((assignment.part_index, assignment.part_count))
    }
}

/// How one host's local part of an array maps into the global array.
pub(crate) struct HostPart {
    /// The type of the global array.
    pub global: Type,
    pub placement: Placement,
    /// The type of the local part.
    part: Type,
    /// For each dimension, the blocks of the global array that make up the local part.
    blocks: Vec<Vec<usize>>,
}

impl HostPart {
    pub fn new(part: &Type, sharding: &Sharding) -> Result<Self> {
        let constraint = sharding.constraint(part);
        let assignments =
            constraint.splits.iter().map(|(name, split)| HostBlocks::of(constraint.grid, split, name.as_str()));
        let assignments = assignments.collect::<Result<Vec<_>>>()?;
        for (axis, assignment) in part.axes().iter().zip(&assignments) {
            let block_count = assignment.blocks.len();
            ensure!(
                axis.size.is_multiple_of(block_count),
                Axis,
                "{axis} of this host's part, {part}, is not divisible by the {block_count} devices that this host \
                 shards it over; pad it to {}",
                axis.size.next_multiple_of(block_count)
            );
        }
        let global_axis =
            |(axis, assignment): (&Axis, &HostBlocks)| axis.name.sized(axis.size.saturating_mul(assignment.part_count));
        let global = Type::new(part.axes().iter().zip(&assignments).map(global_axis), part.dtype())?;
        let blocks = assignments.into_iter().map(|assignment| assignment.blocks).collect();
        Ok(Self { placement: constraint.placement(&global)?, global, part: part.clone(), blocks })
    }

    /// Uploads this host's shards from `bytes`, the row-major bytes of its local part.
    pub fn upload(&self, bytes: &[u8]) -> Result<Storage> {
        // Translate a region of the global array to the local part. A region is within one shard, so each of its ranges
        // is within one block.
        let read = |region: &Region, out: &mut [u8]| {
            let mut local_region = region.clone();
            for ((range, axis), blocks) in local_region.ranges.iter_mut().zip(self.part.axes()).zip(&self.blocks) {
                let block_size = (axis.size / blocks.len()).max(1);
                let local_block = blocks.partition_point(|&block| block < range.start / block_size);
                let start = local_block * block_size + range.start % block_size;
                *range = start..start + range.len();
            }
            let (len, offsets) = local_region.runs(&self.part);
            for (run, offset) in out.chunks_mut(len.max(1)).zip(offsets) {
                run.copy_from_slice(&bytes[offset..][..len]);
            }
            Ok(())
        };
        Ok(Storage::uploaded(&[UploadSource::new(&self.global, Some(self.placement), read)])?.remove(0))
    }
}

impl Storage {
    /// The same buffers, relabelled with a new `placement` in which each device holds the same block as it does now.
    ///
    /// The new placement may add a device only if the array is replicated. That device gets a copy from another device.
    pub fn relabelled(self, placement: Option<Placement>) -> Result<Self> {
        let (from, to) = (Placement::local_devices(self.placement)?, Placement::local_devices(placement)?);
        let client = runtime()?.client;
        let mut buffer_by_device = std::collections::HashMap::new();
        for added in to.iter().filter(|new| from.iter().all(|old| old.device != new.device)) {
            buffer_by_device.insert(added.device, self.buffers[0].copy_to(&client.devices[added.device])?);
        }
        buffer_by_device.extend(from.iter().map(|old| old.device).zip(self.buffers));
        let buffers: SmallVec<_> = to.iter().filter_map(|new| buffer_by_device.remove(&new.device)).collect();
        Ok(Self { buffers, placement, is_uncommitted: false })
    }
}
