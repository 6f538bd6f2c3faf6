//! Moving arrays between devices, and changing their shardings.

use std::sync::Arc;

use super::innermost::is_tracing;
use super::stack::apply;
use super::value::{Data, NamedArray};
use crate::axis::Type;
use crate::error::{Result, err};
use crate::ir::Primitive;
use crate::runtime::{Constraint, Placement, Storage};

impl NamedArray {
    pub(crate) fn from_storage(ty: Type, mut storage: Storage) -> Self {
        // An array that is created during tracing is a constant of the program, so it must be usable on any device.
        storage.is_uncommitted |= storage.placement.is_none() && is_tracing();
        Self::new(ty, Data::Device(Arc::new(storage)))
    }

    /// Applies a sharding constraint. Outside a trace, this runs a program that reshards the array.
    pub(crate) fn constrained(&self, constraint: Arc<Constraint>) -> Result<Self> {
        Ok(apply(Primitive::Shard(constraint), &[self])?.swap_remove(0))
    }

    /// Shards this array's axes like the same axes of `other`, if the placement of `other` is known.
    pub(crate) fn spread_like(self, other: &Self) -> Result<Self> {
        match other.placement() {
            Some(placement) => self.sharded(Constraint::of(&other.ty, placement)),
            None => Ok(self),
        }
    }

    /// Reshards the array. Inside a trace, adds a sharding constraint instead.
    pub(crate) fn sharded(&self, constraint: Constraint) -> Result<Self> {
        let placement = constraint.placement(&self.ty)?;
        let on_other_grid =
            self.placement().filter(|current| current.grid != placement.grid && placement.grid.spans_hosts());
        if let Some(current) = on_other_grid.filter(|_| self.spans_hosts() && !is_tracing()) {
            return self.regridded(current, placement)?.sharded(constraint);
        }
        let reshards_on_same_grid =
            self.placement().is_some_and(|current| current != placement && current.grid == placement.grid);
        if is_tracing() || reshards_on_same_grid {
            self.constrained(Arc::new(constraint))
        } else {
            self.moved(Some(placement))
        }
    }

    /// Transfers the array to `placement` without running a program. `None` means the first device.
    pub(crate) fn moved(&self, placement: Option<Placement>) -> Result<Self> {
        let storage = match &self.data {
            Data::Device(storage) if storage.placement == placement && !storage.is_uncommitted => {
                return Ok(self.clone());
            }
            Data::Placeholder(_) => return Ok(Self::new(self.ty.clone(), Data::Placeholder(placement))),
            Data::Device(storage) => storage.moved(&self.ty, placement)?,
            _ => Storage::placed_from_bytes(&self.ty, placement, &self.read()?)?,
        };
        Ok(Self::from_storage(self.ty.clone(), storage))
    }
}

/// An array that is sharded across hosts is moved by running programs, because no single host has all its data.
impl NamedArray {
    /// Whether the array has buffers on the devices of several hosts.
    pub(crate) fn spans_hosts(&self) -> bool {
        self.storage().and_then(|storage| storage.placement).is_some_and(|placement| placement.grid.spans_hosts())
    }

    /// Reshards the array to `from` on its current mesh, and then reinterprets the resulting buffers as having the
    /// placement `to`.
    pub(crate) fn replaced(&self, from: Placement, to: Option<Placement>) -> Result<Self> {
        let storage = match self.constrained(Arc::new(Constraint::of(&self.ty, from)))?.data {
            Data::Device(storage) => Arc::into_inner(storage),
            _ => None,
        };
        let storage = storage.ok_or_else(|| {
            err!(
                Device,
                "cannot move {} off its mesh inside a traced function; move it before or after the call",
                self.ty
            )
        })?;
        Ok(Self::new(self.ty.clone(), Data::Device(Arc::new(storage.relabelled(to)?))))
    }

    /// Moves the array from the placement `from` to the mesh of `to`. The caller must still reshard it there.
    ///
    /// A program has only one mesh, so the array crosses over in a sharding that both meshes can express. If the meshes
    /// list their devices in the same order, one axis is sharded over all devices. Otherwise, the array is replicated.
    fn regridded(&self, from: Placement, to: Placement) -> Result<Self> {
        let (devices, axes) = (from.grid.device_indices(), self.ty.axes());
        let can_stay_sharded = devices == to.grid.device_indices() && self.ty.len() > 0;
        let dim = axes.iter().position(|axis| can_stay_sharded && axis.size.is_multiple_of(devices.len()));
        let [from, to] = [from.grid, to.grid]
            .map(|grid| dim.map_or_else(|| Placement::replicated(grid), |dim| Placement::slabs(grid, dim)));
        self.replaced(from, Some(to))
    }
}
