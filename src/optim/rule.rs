//! What turns a gradient into a direction.

use std::any::Any;
use std::fmt::Debug;
use std::ops::Deref;
use std::sync::Arc;

use crate::axis::{Axis, Name};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::origin::Origin;
use crate::trace::NamedArray;

/// The arithmetic of an optimizer, for one parameter. [`Settings::new`](super::Settings::new) adds all the rest.
///
/// Inside a [`Stacked`](crate::Stacked), a rule sees one layer at a time.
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
    /// The axes of each moment that the rule keeps for a parameter with these axes.
    ///
    /// Moments start as zeros, and grow with zeros. After a resize they keep the names of their axes, and this is not
    /// asked again.
    fn moments(&self, param: &[Axis]) -> Vec<Vec<Axis>>;

    /// Brings `moments` up to date, and gives the direction to step against. It has the gradient's axes and dtype, and
    /// the parameter moves by the learning rate times it.
    fn direction(&self, step: &Step, moments: &mut [NamedArray]) -> Result<NamedArray>;
}

/// What a [`Rule`] is told about one parameter. These arrays and the moments have one dtype: f32 or f64.
#[derive(Debug)]
pub struct Step<'a> {
    /// The gradient, after accumulation and clipping.
    pub grad: &'a NamedArray,
    /// The parameter.
    pub param: &'a NamedArray,
    /// The optimizer's step count, and the counts along those of the parameter's axes that have grown.
    pub(super) counts: &'a [NamedArray],
}

impl Step<'_> {
    /// For each entry of `moment`, the number of this step, from 1. Entries that a resize added count from when they
    /// came, so use this for a bias correction. It has only those of the moment's axes that have grown.
    #[track_caller]
    pub fn count(&self, moment: &NamedArray) -> Result<NamedArray> {
        let _origin = Origin::enter_caller();
        least_count(self.counts, moment, self.grad.dtype())
    }
}

/// An entry is as old as the youngest of its places along the axes.
pub(super) fn least_count(counts: &[NamedArray], moment: &NamedArray, dtype: DType) -> Result<NamedArray> {
    let mut ages = counts[1..].iter().filter(|ages| moment.ty().includes(ages.ty()));
    ages.try_fold(counts[0].clone(), |least, ages| least.broadcast(ages.axes())?.minimum(ages))?.cast(dtype)
}

/// Moves the moving `average` towards `value`.
pub(super) fn blended(average: &NamedArray, value: &NamedArray, decay: f64) -> Result<NamedArray> {
    (average * decay)? + value * (1.0 - decay)
}

/// A moving `average` that started at zero `count` steps ago, without its bias towards zero.
pub(super) fn debiased(average: &NamedArray, decay: f64, count: &NamedArray) -> Result<NamedArray> {
    // 1 - βⁿ, in a form that keeps its digits when β is near 1.
    average * (-1.0 / (count * decay.ln())?.expm1()?)
}

pub(super) fn check_decay(name: &str, value: f64) -> Result<()> {
    ensure!((0.0..1.0).contains(&value), InvalidArgument, "{name} must be at least 0 and below 1, not {value}");
    Ok(())
}

/// Settings as text, by the names of the methods that set them.
pub(super) type Described = Vec<(&'static str, String)>;

/// What the library needs to know of a rule, beyond its arithmetic.
pub(super) trait RuleProperties: Rule + Comparable {
    /// Its name, under `rule`, and its settings.
    fn describe(&self) -> Described;

    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Whether it treats each entry by itself, and so can take all layers as one array.
    fn is_elementwise(&self) -> bool {
        false
    }

    /// The rule for one leaf, if that is another. `inputs` are those of the `Linear` whose weight the leaf is.
    fn for_leaf(&self, _axes: &[Axis], _inputs: Option<&[Name]>) -> Result<Option<AnyRule>> {
        Ok(None)
    }
}

pub(super) trait Comparable: Any {
    fn equals(&self, other: &dyn Any) -> bool;
}

impl<T: Rule + PartialEq> Comparable for T {
    fn equals(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }
}

#[derive(Clone, Debug)]
pub(super) struct AnyRule(Arc<dyn RuleProperties>);

impl AnyRule {
    pub fn new(rule: impl RuleProperties) -> Self {
        Self(Arc::new(rule))
    }

    pub fn of_user(rule: impl Rule + PartialEq) -> Self {
        Self::new(OfUser(rule))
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

#[derive(Debug, PartialEq)]
struct OfUser<R>(R);

impl<R: Rule> Rule for OfUser<R> {
    fn moments(&self, param: &[Axis]) -> Vec<Vec<Axis>> {
        self.0.moments(param)
    }

    fn direction(&self, step: &Step, moments: &mut [NamedArray]) -> Result<NamedArray> {
        self.0.direction(step, moments)
    }
}

impl<R: Rule + PartialEq> RuleProperties for OfUser<R> {
    fn describe(&self) -> Described {
        vec![("rule", format!("{:?}", self.0))]
    }
}
