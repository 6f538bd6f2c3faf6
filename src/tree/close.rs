//! Comparing trees in tests.

use super::signature::{Likeness, check_alike};
use super::visit::Tree;
use super::walk::leaves;
use crate::error::{Result, err};

/// How far a float may be from the expected one: `absolute + relative * |expected|`.
///
/// Integers and booleans must be equal, and NaN is close only to NaN.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tolerance {
    absolute: f64,
    relative: f64,
}

impl Tolerance {
    /// No difference at all.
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

/// 1e-5, both absolute and relative: what f32 arithmetic usually keeps.
impl Default for Tolerance {
    fn default() -> Self {
        Self::new(1e-5, 1e-5)
    }
}

/// Asserts that two trees have one structure and close leaves. Axes are matched by name.
///
/// # Panics
/// If they do not, with the leaf's path and the element:
///
/// ```should_panic
/// # use axtree::{Tolerance, assert_close, prelude::*};
/// let tree = |x: f32| vec![NamedArray::from_slice(&[1.0, x], [("embed", 2)]).unwrap()];
/// // at `0`: element [embed=1] is 2.5 against 2.0 (1 of 2 differ)
/// assert_close(&tree(2.5), &tree(2.0), Tolerance::default());
/// ```
#[track_caller]
pub fn assert_close<T: Tree>(actual: &T, expected: &T, tolerance: Tolerance) {
    if let Err(error) = compare(actual, expected, tolerance) {
        panic!("not close (actual against expected): {error}");
    }
}

fn compare(actual: &dyn Tree, expected: &dyn Tree, tolerance: Tolerance) -> Result<()> {
    let mut expected = check_alike(&[actual, expected], Likeness::Axes)?.swap_remove(1).into_iter();
    leaves(actual, |_, leaf| {
        let Some(expected) = expected.next() else { return Ok(()) };
        let difference = leaf.to_host()?.difference(&expected.to_host()?, |a, b| tolerance.allows(a, b));
        difference.map_or(Ok(()), |difference| Err(err!(Structure, "{difference}")))
    })
}
