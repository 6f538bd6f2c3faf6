//! Static fields, and how their values are compared.

use std::any::Any;
use std::fmt::Debug;

use smallvec::SmallVec;

/// The bound on a `#[tree(static)]` field. It is implemented for every type that has the supertraits.
///
/// A static field holds a setting, never an array. [`jit`](crate::jit) traces a function again for each distinct value,
/// as with `static_argnums` in JAX.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a static field",
    label = "a static field must be `Clone + PartialEq + Debug + Send + Sync`",
    note = "if it holds arrays or keys, remove `#[tree(static)]`, because `tree_map` and `jit` would not see them",
    note = "otherwise, add `#[derive(Clone, PartialEq, Debug)]` to its type"
)]
pub trait Static: Clone + PartialEq + Debug + Send + Sync + 'static {}

#[diagnostic::do_not_recommend]
impl<T: Clone + PartialEq + Debug + Send + Sync + 'static> Static for T {}

/// For each floating-point zero in a value, whether it is negative.
pub(super) type ZeroSigns = SmallVec<[bool; 16]>;

/// A static field's value, with its type erased.
pub(super) trait StaticValue: Any + Debug + Send + Sync + dyn_clone::DynClone {
    fn equals(&self, other: &dyn StaticValue) -> bool;

    /// The sign of each float zero in the value. 0.0 and -0.0 compare equal but trace to different programs, and inside
    /// an arbitrary type only the `Debug` output tells them apart.
    fn zero_signs(&self) -> ZeroSigns;
}

impl<T: Static> StaticValue for T {
    fn equals(&self, other: &dyn StaticValue) -> bool {
        // A bare float is compared by its bits, so that NaN is equal to itself.
        (other as &dyn Any).downcast_ref::<T>().is_some_and(|other| match float_bits(self) {
            Some(bits) => Some(bits) == float_bits(other),
            None => self == other,
        })
    }

    fn zero_signs(&self) -> ZeroSigns {
        if float_bits(self).is_some() {
            return ZeroSigns::new();
        }
        // A `Vec<f64>` is read directly, because it may be too long to format on every call.
        if let Some(floats) = (self as &dyn Any).downcast_ref::<Vec<f64>>() {
            return floats.iter().filter(|&&float| float == 0.0).map(|zero| zero.is_sign_negative()).collect();
        }
        let text = format!("{self:?}");
        let numbers = text.split(|c: char| !c.is_ascii_digit() && c != '.' && c != '-').flat_map(|run| run.split(".."));
        numbers.filter(|number| matches!(*number, "0.0" | "-0.0")).map(|zero| zero.starts_with('-')).collect()
    }
}

/// The bits of `value`, if it is an `f32` or an `f64`.
fn float_bits(value: &dyn Any) -> Option<u64> {
    let f32_bits = value.downcast_ref::<f32>().map(|value| value.to_bits().into());
    f32_bits.or_else(|| value.downcast_ref::<f64>().map(|value| value.to_bits()))
}
