//! The update rule of an optimizer, which turns a gradient into a step direction.

use std::any::Any;
use std::fmt::Debug;
use std::ops::Deref;
use std::sync::Arc;

use crate::axis::{Axis, Name};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::origin::Origin;
use crate::trace::NamedArray;

/// The update rule of an optimizer, for a single parameter. Implement it for a custom optimizer, and pass it to
/// [`Settings::new`](super::Settings::new), which adds the learning rate, schedule, weight decay and clipping.
///
/// For a parameter inside a [`Stacked`](crate::Stacked), the rule sees one layer at a time.
///
/// ```
/// use axtree::optim::{Rule, Settings, Step};
/// use axtree::prelude::*;
///
/// #[derive(Debug, PartialEq)]
/// struct RmsProp(f64);
///
/// impl Rule for RmsProp {
///     fn moments(&self, param: &[Axis]) -> Vec<Vec<Axis>> {
///         vec![param.to_vec()]
///     }
///
///     fn direction(&self, step: &Step, moments: &mut [NamedArray]) -> Result<NamedArray> {
///         moments[0] = ((&moments[0] * self.0)? + step.grad.square()? * (1.0 - self.0))?;
///         step.grad * (&moments[0] + 1e-8)?.rsqrt()
///     }
/// }
///
/// let mut weight = NamedArray::scalar(1.0f32);
/// let mut optimizer = Settings::new(RmsProp(0.75), 0.25).init(&weight)?;
/// optimizer.update(&mut weight, &NamedArray::scalar(4.0f32))?;
/// assert!((weight.item::<f32>()? - 0.5).abs() < 1e-6);
/// # Ok::<(), axtree::Error>(())
/// ```
pub trait Rule: Debug + Send + Sync + 'static {
    /// Returns the axes of each moment (an array of optimizer state) that the rule keeps for a parameter with the axes
    /// `param`.
    ///
    /// Moments start as zeros, and a resize fills their new entries with zeros. This method is called only when the
    /// optimizer is initialized: a resize keeps the axis names of each moment, and changes only their sizes.
    fn moments(&self, param: &[Axis]) -> Vec<Vec<Axis>>;

    /// Updates `moments`, and returns the step direction. The new parameter is `param - learning_rate * direction`.
    ///
    /// The direction must have the axes and the dtype of the gradient, and each moment must keep its axes and dtype.
    fn direction(&self, step: &Step, moments: &mut [NamedArray]) -> Result<NamedArray>;
}

/// The inputs of a [`Rule`] for one parameter in one step. These arrays and the moments all have the same dtype, f32 or
/// f64.
#[derive(Debug)]
pub struct Step<'a> {
    /// The gradient, after accumulation and clipping.
    pub grad: &'a NamedArray,
    /// The current value of the parameter.
    pub param: &'a NamedArray,
    /// The optimizer's step count, followed by the per-entry step counts of each axis that has grown.
    pub(super) counts: &'a [NamedArray],
}

impl Step<'_> {
    /// Returns the number of the current step, starting from 1, for each entry of `moment`. Use it for bias correction:
    /// entries that a resize added count from the step at which they were added.
    ///
    /// The result has the dtype of the gradient. It is a scalar until an axis of `moment` grows, and then has only the
    /// axes that have grown.
    ///
    /// ```
    /// use axtree::optim::{Rule, Settings, Step};
    /// use axtree::prelude::*;
    ///
    /// /// Divides the gradient of step n by n.
    /// #[derive(Debug, PartialEq)]
    /// struct Harmonic;
    ///
    /// impl Rule for Harmonic {
    ///     fn moments(&self, _: &[Axis]) -> Vec<Vec<Axis>> {
    ///         Vec::new()
    ///     }
    ///
    ///     fn direction(&self, step: &Step, _: &mut [NamedArray]) -> Result<NamedArray> {
    ///         step.grad / step.count(step.grad)?
    ///     }
    /// }
    ///
    /// let mut weight = NamedArray::scalar(0.0f32);
    /// let mut optimizer = Settings::new(Harmonic, 1.0).init(&weight)?;
    /// (0..2).try_for_each(|_| optimizer.update(&mut weight, &NamedArray::scalar(1.0f32)))?;
    /// assert_eq!(weight.item::<f32>()?, -1.5);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    #[track_caller]
    pub fn count(&self, moment: &NamedArray) -> Result<NamedArray> {
        let _origin = Origin::enter_caller();
        steps_per_entry(self.counts, moment, self.grad.dtype())
    }
}

/// Returns the number of steps that each entry of `moment` has had, which is the minimum of its counts along its axes.
/// `counts` is the optimizer's step count, followed by the per-entry counts of each axis that has grown.
pub(super) fn steps_per_entry(counts: &[NamedArray], moment: &NamedArray, dtype: DType) -> Result<NamedArray> {
    let mut ages = counts[1..].iter().filter(|ages| moment.ty().includes(ages.ty()));
    ages.try_fold(counts[0].clone(), |least, ages| least.broadcast(ages.axes())?.minimum(ages))?.cast(dtype)
}

/// One update of an exponential moving average: `decay * average + (1 - decay) * value`.
pub(super) fn moving_average(average: &NamedArray, value: &NamedArray, decay: f64) -> Result<NamedArray> {
    (average * decay)? + value * (1.0 - decay)
}

/// Removes the bias towards zero from a moving `average` that started at zero `count` steps ago.
pub(super) fn bias_corrected(average: &NamedArray, decay: f64, count: &NamedArray) -> Result<NamedArray> {
    // This divides by 1 - βⁿ, computed as -expm1(n ln β) so that it stays accurate when β is near 1.
    average * (-1.0 / (count * decay.ln())?.expm1()?)
}

/// Checks that the decay rate of a moving average is in `[0, 1)`.
pub(super) fn check_decay(name: &str, value: f64) -> Result<()> {
    ensure!((0.0..1.0).contains(&value), InvalidArgument, "{name} must be at least 0 and below 1, not {value}");
    Ok(())
}

/// Settings as pairs of a name and a value. Each is named after the method that sets it.
pub(super) type SettingList = Vec<(&'static str, String)>;

/// The properties of a rule that the library needs in addition to the public [`Rule`] trait.
pub(super) trait RuleProperties: Rule + RuleEq {
    /// The rule's name, under the key `rule`, and its settings. Checkpoints store these, so they must not change.
    fn describe(&self) -> SettingList;

    /// Checks that the rule's settings are in range.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Whether the rule treats every entry independently. If so, it is applied to all layers of a stack as one array.
    fn is_elementwise(&self) -> bool {
        false
    }

    /// Returns the rule to use for a leaf with these axes, or `None` to use this rule unchanged. If the leaf is the
    /// weight of a `Linear`, the second argument has that layer's input axes.
    fn for_leaf(&self, _axes: &[Axis], _linear_inputs: Option<&[Name]>) -> Result<Option<AnyRule>> {
        Ok(None)
    }
}

/// `PartialEq` for rules behind a trait object.
pub(super) trait RuleEq: Any {
    fn equals(&self, other: &dyn Any) -> bool;
}

impl<T: Rule + PartialEq> RuleEq for T {
    fn equals(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }
}

/// A built-in or custom rule, with its type erased.
#[derive(Clone, Debug)]
pub(super) struct AnyRule(Arc<dyn RuleProperties>);

impl AnyRule {
    pub fn new(rule: impl RuleProperties) -> Self {
        Self(Arc::new(rule))
    }

    pub fn custom(rule: impl Rule + PartialEq) -> Self {
        Self::new(CustomRule(rule))
    }
}

impl Deref for AnyRule {
    type Target = dyn RuleProperties;

    fn deref(&self) -> &dyn RuleProperties {
        &*self.0
    }
}

impl PartialEq for AnyRule {
    fn eq(&self, other: &Self) -> bool {
        self.0.equals(&*other.0 as &dyn Any)
    }
}

/// Gives a user's rule the default [`RuleProperties`]. Its `Debug` output is its description.
#[derive(Debug, PartialEq)]
struct CustomRule<R>(R);

impl<R: Rule> Rule for CustomRule<R> {
    fn moments(&self, param: &[Axis]) -> Vec<Vec<Axis>> {
        self.0.moments(param)
    }

    fn direction(&self, step: &Step, moments: &mut [NamedArray]) -> Result<NamedArray> {
        self.0.direction(step, moments)
    }
}

impl<R: Rule + PartialEq> RuleProperties for CustomRule<R> {
    fn describe(&self) -> SettingList {
        vec![("rule", format!("{:?}", self.0))]
    }
}
