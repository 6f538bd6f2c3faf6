//! Comparing trees in tests.

use super::signature::{LeafMatch, matching_leaves};
use super::visit::Tree;
use super::walk::leaves;
use crate::error::{Result, err};

/// How far a float may be from the expected value: `absolute + relative * |expected|`, like `atol` and `rtol` in
/// NumPy's `allclose`.
///
/// Integers, booleans and infinities must be equal, and NaN is close only to NaN. See the example of [`assert_close`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tolerance {
    absolute: f64,
    relative: f64,
}

impl Tolerance {
    /// Allows no difference at all.
    pub const EXACT: Self = Self::new(0.0, 0.0);

    /// A tolerance of `absolute + relative * |expected|`.
    pub const fn new(absolute: f64, relative: f64) -> Self {
        Self { absolute, relative }
    }

    fn allows(self, actual: f64, expected: f64) -> bool {
        match expected.is_finite() {
            true => (actual - expected).abs() <= self.absolute + self.relative * expected.abs(),
            false => actual == expected || actual.is_nan() && expected.is_nan(),
        }
    }
}

/// 1e-5, both absolute and relative, which covers the usual rounding errors of f32 arithmetic.
impl Default for Tolerance {
    fn default() -> Self {
        Self::new(1e-5, 1e-5)
    }
}

/// Asserts that two trees have the same structure, and that their leaves are equal within `tolerance`. Axes are matched
/// by name, so their order may differ.
///
/// ```
/// # use axtree::{Tolerance, assert_close, prelude::*};
/// let (actual, expected) = (vec![NamedArray::scalar(2.5f32)], vec![NamedArray::scalar(2.0f32)]);
/// assert_close(&actual, &expected, Tolerance::new(0.5, 0.0));
///
/// let too_strict = std::panic::AssertUnwindSafe(|| assert_close(&actual, &expected, Tolerance::default()));
/// assert!(std::panic::catch_unwind(too_strict).is_err());
/// ```
///
/// # Panics
/// Panics if the trees differ. The message gives the path of the first leaf that differs, the position and both values
/// of its first differing element, and how many of its elements differ.
#[track_caller]
pub fn assert_close<T: Tree>(actual: &T, expected: &T, tolerance: Tolerance) {
    if let Err(error) = compare(actual, expected, tolerance) {
        panic!("assert_close: the actual tree is not close to the expected one: {error}");
    }
}

fn compare(actual: &dyn Tree, expected: &dyn Tree, tolerance: Tolerance) -> Result<()> {
    let mut expected = matching_leaves(&[expected, actual], LeafMatch::Axes)?.swap_remove(0).into_iter();
    leaves(actual, |_, leaf| {
        let Some(expected) = expected.next() else { return Ok(()) };
        let difference = leaf.to_host()?.difference(&expected.to_host()?, |a, b| tolerance.allows(a, b));
        difference.map_or(Ok(()), |difference| Err(err!(Structure, "{difference}")))
    })
}
