//! Putting arrays on devices.

use std::sync::Arc;

use super::innermost::is_tracing;
use super::stack::apply;
use super::value::{Data, NamedArray};
use crate::axis::Type;
use crate::error::Result;
use crate::ir::Primitive;
use crate::runtime::{Constraint, Placement, Storage};

impl NamedArray {
    pub(crate) fn from_storage(ty: Type, mut storage: Storage) -> Self {
        // A table that a traced function makes is a constant of its program, wherever that runs.
        storage.follows |= storage.placement.is_none() && is_tracing();
        Self::new(ty, Data::Device(Arc::new(storage)))
    }

    pub(crate) fn constrained(&self, constraint: Arc<Constraint>) -> Result<Self> {
        Ok(apply(Primitive::Shard(constraint), &[self])?.swap_remove(0))
    }

    /// This array with its axes split as those of `other` are, if it is known where that lies.
    pub(crate) fn spread_like(self, other: &Self) -> Result<Self> {
        match other.placement() {
            Some(placement) => self.sharded(Constraint::of(&other.ty, placement)),
            None => Ok(self),
        }
    }

    /// Moves the array or, in a trace, says how it lies at this point.
    pub(crate) fn sharded(&self, constraint: Constraint) -> Result<Self> {
        let placement = constraint.placement(&self.ty)?;
        let on_its_grid = self.placement().is_some_and(|own| own != placement && own.grid == placement.grid);
        if is_tracing() || on_its_grid { self.constrained(Arc::new(constraint)) } else { self.moved(Some(placement)) }
    }

    pub(crate) fn moved(&self, placement: Option<Placement>) -> Result<Self> {
        let storage = match &self.data {
            Data::Device(storage) if storage.placement == placement && !storage.follows => return Ok(self.clone()),
            Data::Placeholder(_) => return Ok(Self::new(self.ty.clone(), Data::Placeholder(placement))),
            Data::Device(storage) => storage.moved(&self.ty, placement)?,
            _ => Storage::scattered(&self.ty, placement, &self.read()?)?,
        };
        Ok(Self::from_storage(self.ty.clone(), storage))
    }
}
