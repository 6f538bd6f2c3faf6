//! Sorting, and the positions of extremes. NaN ranks above every number.

use super::operation;
use crate::error::{Result, ensure};
use crate::origin::Origin;
use crate::trace::{NamedArray, fused};

impl NamedArray {
    /// The i32 position of the first greatest element along `axis`, or of the first NaN.
    #[track_caller]
    pub fn argmax(&self, axis: &str) -> Result<Self> {
        operation("argmax", || self.arg_extreme(self.axis(axis)?.name, true))
    }

    /// The i32 position of the first least element along `axis`, or of the first NaN.
    #[track_caller]
    pub fn argmin(&self, axis: &str) -> Result<Self> {
        operation("argmin", || self.arg_extreme(self.axis(axis)?.name, false))
    }

    /// The i32 positions that sort `axis` in ascending order. Ties keep their order; NaN goes last.
    #[track_caller]
    pub fn argsort(&self, axis: &str) -> Result<Self> {
        operation("argsort", || self.sort_keys()?.sorting_order(self.axis(axis)?.name))
    }

    /// This array with one zero and one NaN. XLA's total order would tell -0 from 0, and put a NaN with
    /// its sign bit first.
    fn sort_keys(&self) -> Result<Self> {
        let keys = self.detached()?;
        if !self.dtype().is_float() {
            return Ok(keys);
        }
        let zero = keys.constant(0)?;
        keys.is_nan()?.select(&keys.constant(f64::NAN)?, &keys.eq(&zero)?.select(&zero, &keys)?)
    }

    /// Picks along `axis` by positions that have all of this array's axes.
    fn permuted(&self, axis: &str, positions: &Self) -> Result<Self> {
        match self.axis(axis)? {
            axis if axis.size == 0 => Ok(self.clone()),
            axis => self.gather(axis.name, positions)?.expanded(positions.axes()),
        }
    }

    /// Sorts along `axis` in ascending order.
    #[track_caller]
    pub fn sort(&self, axis: &str) -> Result<Self> {
        operation("sort", || self.permuted(axis, &self.argsort(axis)?))
    }

    /// The `k` greatest elements along `axis`, greatest first, and their i32 positions. Ties go to
    /// the earlier position.
    #[track_caller]
    pub fn top_k(&self, axis: &str, k: usize) -> Result<(Self, Self)> {
        let _origin = Origin::enter_operation("top_k");
        let top = fused(|| {
            let whole = self.axis(axis)?;
            ensure!(
                k <= whole.size,
                InvalidArgument,
                "cannot take the top {k} of {whole}; k must be at most the size of the axis"
            );
            let positions = self.sort_keys()?.top_positions(whole.name.sized(k))?;
            Ok([self.permuted(axis, &positions)?, positions])
        });
        top.map(Into::into).map_err(|error| error.during("top_k"))
    }
}
