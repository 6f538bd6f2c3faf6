//! [`Settings`], and the builder methods that all optimizers share.

use super::config::{CommonConfig, GroupConfig, LeafFilter, RecipeConfig};
use super::rule::{AnyRule, Rule};
use super::state::Optimizer;
use crate::error::Result;
use crate::origin::Origin;
use crate::tree::Tree;

/// Defines the shared builder methods, for a type that has a field `common: CommonConfig`.
macro_rules! common_methods {
    () => {
        /// Adds decoupled weight decay, as in AdamW: every step also subtracts `learning_rate * rate * param` from each
        /// parameter. The decay does not enter the gradient or the moments. See the example of
        /// [`Settings`](crate::optim::Settings).
        pub fn weight_decay(mut self, rate: f64) -> Self {
            self.common.tuning.weight_decay = rate;
            self
        }

        /// Applies weight decay only to the leaves for which `filter` returns true. By default it applies to all
        /// leaves. See the example of [`Settings`](crate::optim::Settings).
        pub fn decay_only(
            mut self,
            filter: impl Fn(&$crate::tree::Path, &$crate::trace::NamedArray) -> bool + Send + Sync + 'static,
        ) -> Self {
            self.common.decay_filter = $crate::optim::config::LeafFilter::new(filter);
            self
        }

        /// Clips the gradients before the rule sees them, as [`clip_by_global_norm`](crate::optim::clip_by_global_norm)
        /// does. In a [`Recipe`](crate::optim::Recipe), the norm covers only the gradients of this rule's group. See
        /// the example of [`Settings`](crate::optim::Settings).
        pub fn clip_norm(mut self, max_norm: f64) -> Self {
            self.common.tuning.clip_norm = Some(max_norm);
            self
        }

        /// Multiplies the learning rate by the value of `schedule` at the number of steps taken so far. See the example
        /// of [`Settings`](crate::optim::Settings).
        pub fn schedule(mut self, schedule: &$crate::optim::schedule::Schedule) -> Self {
            self.common.tuning.schedule = Some(schedule.clone());
            self
        }
    };
}

/// Defines the shared builder methods, `init` and the conversion to [`Settings`] for a built-in optimizer. The type
/// must have the fields `rule` and `common`.
macro_rules! built_in {
    ($name:ident) => {
        impl $name {
            $crate::optim::settings::common_methods!();

            /// Creates an optimizer for the float leaves of `params`. Its moments start at zero.
            ///
            /// # Errors
            ///
            /// The same as for [`Settings::init`](crate::optim::Settings::init).
            #[track_caller]
            pub fn init(&self, params: &dyn $crate::tree::Tree) -> Result<$crate::optim::state::Optimizer> {
                $crate::optim::settings::Settings::from(self.clone()).init(params)
            }
        }

        impl From<$name> for $crate::optim::settings::Settings {
            fn from(settings: $name) -> Self {
                Self { rule: $crate::optim::rule::AnyRule::new(settings.rule), common: settings.common }
            }
        }
    };
}

pub(super) use {built_in, common_methods};

/// Any [`Rule`], together with its learning rate, schedule, weight decay and gradient clipping. [`Adam`](super::Adam)
/// and the other built-in optimizers convert into this type, and have the same builder methods.
///
/// ```
/// use axtree::optim::{Schedule, Settings, Sgd};
/// use axtree::prelude::*;
///
/// let settings = Settings::from(Sgd::new(1.0))
///     .schedule(&Schedule::linear(0.5, 0.0, 100))
///     .clip_norm(5.0)
///     .weight_decay(0.25)
///     .decay_only(|path, _| path.ends_with("0"));
/// let mut params = [NamedArray::scalar(8.0f32), NamedArray::scalar(8.0f32)];
/// let mut optimizer = settings.init(&params)?;
///
/// // The gradients are clipped to 3 and 4, the first parameter decays by 0.25 * 8, and the schedule starts at 0.5.
/// optimizer.update(&mut params, &[NamedArray::scalar(6.0f32), NamedArray::scalar(8.0f32)])?;
/// assert_eq!([params[0].item::<f32>()?, params[1].item()?], [8.0 - 0.5 * (3.0 + 2.0), 8.0 - 0.5 * 4.0]);
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Settings {
    pub(super) rule: AnyRule,
    pub(super) common: CommonConfig,
}

impl Settings {
    /// Creates settings for a custom rule. [`jit`](crate::jit) compares rules with `PartialEq`, and reuses a compiled
    /// program for equal ones. See the example of [`Rule`].
    pub fn new(rule: impl Rule + PartialEq, learning_rate: f64) -> Self {
        Self { rule: AnyRule::custom(rule), common: CommonConfig::new(learning_rate) }
    }

    common_methods!();

    /// Creates an optimizer for the float leaves of `params`. Its moments start at zero.
    ///
    /// # Errors
    ///
    /// Fails if a setting is out of range, if `params` have no float leaf, or if [`Muon`](super::Muon) cannot tell the
    /// inputs of a leaf from its outputs.
    #[track_caller]
    pub fn init(&self, params: &dyn Tree) -> Result<Optimizer> {
        let _origin = Origin::enter_caller();
        Optimizer::new(&[self.clone().into_group(None)], &RecipeConfig::default(), params)
    }

    /// A group with these settings that selects all leaves. The main group has no name.
    pub(super) fn into_group(self, name: Option<String>) -> GroupConfig {
        GroupConfig { name, rule: self.rule, common: self.common, filter: LeafFilter::default(), layers: None }
    }
}
