//! A small helper for building a graph equation by equation. Values are referred to by their variable numbers.

use std::ops::Range;

use smallvec::SmallVec;

use crate::axis::{Axis, Name, Type};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Binary, Compare, Graph, Primitive, Reduction};

#[derive(Default)]
pub(super) struct Builder {
    pub graph: Graph,
}

/// The only axis of a flattened array. No sharding mentions this name, so an output with this axis is replicated.
pub(super) fn flat(len: usize) -> Axis {
    Name::new("#element").sized(len)
}

impl Builder {
    pub fn ty(&self, var: usize) -> &Type {
        &self.graph.types[var]
    }

    /// Appends an equation after checking its operands, and returns the variables of its results.
    pub fn apply(&mut self, primitive: Primitive, args: &[usize]) -> Result<Range<usize>> {
        let types = primitive.result_types(&args.iter().map(|&arg| self.ty(arg)).collect::<SmallVec<[_; 4]>>())?;
        Ok(self.graph.add_equation(primitive, args.into(), types))
    }

    /// Like [`Self::apply`], for a primitive with a single result.
    pub fn apply_one(&mut self, primitive: Primitive, args: &[usize]) -> Result<usize> {
        Ok(self.apply(primitive, args)?.start)
    }

    pub fn constant(&mut self, dtype: DType, bits: u64) -> usize {
        self.graph.add_equation(Primitive::Constant(dtype, bits), SmallVec::new(), [Type::scalar(dtype)]).start
    }

    /// An i64 constant.
    pub fn integer(&mut self, value: i64) -> usize {
        self.constant(DType::I64, value as u64)
    }

    pub fn zeros(&mut self, axes: &[Axis], dtype: DType) -> Result<usize> {
        let zero = self.constant(dtype, 0);
        self.apply_one(Primitive::Broadcast(axes.into()), &[zero])
    }

    pub fn binary(&mut self, op: Binary, a: usize, b: usize) -> Result<usize> {
        self.apply_one(Primitive::Binary(op), &[a, b])
    }

    /// Like [`Self::binary`], for an i64 operand on the left and a constant on the right.
    pub fn binary_with(&mut self, op: Binary, a: usize, value: i64) -> Result<usize> {
        let b = self.integer(value);
        self.binary(op, a, b)
    }

    /// Compares an i64 operand with a constant.
    pub fn compare_with(&mut self, a: usize, op: Compare, value: i64) -> Result<usize> {
        let b = self.integer(value);
        self.apply_one(Primitive::Compare(op), &[a, b])
    }

    pub fn select(&mut self, condition: usize, if_true: usize, if_false: usize) -> Result<usize> {
        self.apply_one(Primitive::Select, &[condition, if_true, if_false])
    }

    /// Combines all of `vars` with `op`. Returns `None` if `vars` is empty.
    pub fn fold(&mut self, op: Binary, vars: impl IntoIterator<Item = usize>) -> Result<Option<usize>> {
        let mut combined = None;
        for var in vars {
            combined = Some(match combined {
                Some(earlier) => self.binary(op, earlier, var)?,
                None => var,
            });
        }
        Ok(combined)
    }

    /// The maximum over all axes.
    pub fn max_element(&mut self, var: usize) -> Result<usize> {
        let names = self.ty(var).names().collect();
        if self.ty(var).axes().is_empty() {
            Ok(var)
        } else {
            self.apply_one(Primitive::Reduce(Reduction::Max, names), &[var])
        }
    }

    /// The elements of `var` in row-major order, reshaped to `axes`.
    pub fn reshaped(&mut self, var: usize, axes: &[Axis]) -> Result<usize> {
        self.apply_one(Primitive::Reshape { from: self.ty(var).names().collect(), to: axes.into() }, &[var])
    }
}
