//! Learning rate schedules.

use std::fmt;

use crate::array::{Operand, Resolved, operation};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::origin::Origin;
use crate::trace::NamedArray;

/// A function of the step count, made of consecutive linear or cosine phases. After the last phase, it keeps its final
/// value.
///
/// When it is passed to an optimizer's `schedule` method, its value multiplies the learning rate. The first update is
/// step 0, as in Optax.
///
/// ```
/// # use axtree::{optim::Schedule, prelude::*};
/// let schedule = Schedule::warmup(10).then(Schedule::cosine(1.0, 0.25, 90));
/// let steps = NamedArray::from_slice(&[0, 5, 10, 1000], [("step", 4)])?;
/// assert_eq!(schedule.at(steps)?.to_vec::<f32>()?, [0.0, 0.5, 1.0, 0.25]);
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, PartialEq)]
#[must_use]
pub struct Schedule(Vec<SchedulePhase>);

/// One phase of a schedule, which goes from the value `from` to the value `to` in `steps` steps.
#[derive(Clone, Copy, PartialEq)]
struct SchedulePhase {
    is_cosine: bool,
    from: f64,
    to: f64,
    steps: usize,
}

impl Schedule {
    /// A linear warm-up from 0 to 1 over `steps` steps. See the example of [`Schedule`].
    pub fn warmup(steps: usize) -> Self {
        Self::linear(0.0, 1.0, steps)
    }

    /// A linear change from `from` to `to` over `steps` steps. If the two are equal, the phase is constant.
    pub fn linear(from: f64, to: f64, steps: usize) -> Self {
        Self(vec![SchedulePhase { is_cosine: false, from, to, steps }])
    }

    /// A cosine decay (half a period) from `from` to `to` over `steps` steps. See the example of [`Schedule`].
    pub fn cosine(from: f64, to: f64, steps: usize) -> Self {
        Self(vec![SchedulePhase { is_cosine: true, from, to, steps }])
    }

    /// Appends `next`, which starts at the step where this schedule ends. See the example of [`Schedule`].
    pub fn then(mut self, next: Self) -> Self {
        self.0.extend(next.0);
        self
    }

    /// Returns the f32 value of the schedule at `step`, which is a number or an array of step numbers. It also works
    /// inside [`jit`](crate::jit). See the example of [`Schedule`].
    ///
    /// # Errors
    ///
    /// Fails if one of the schedule's values is negative, or is not finite in f32.
    #[track_caller]
    pub fn at(&self, step: impl Operand) -> Result<NamedArray> {
        let _origin = Origin::enter_caller();
        let step = match step.resolve()? {
            Resolved::Number(step, _) => NamedArray::scalar(step.to_f64() as f32),
            Resolved::Array(step) => step,
        };
        operation("Schedule::at", || {
            self.check()?;
            let step = step.cast(DType::F32)?;
            let (mut value, mut start) = (self.0[0].at(&step)?, self.0[0].steps as f64);
            for phase in &self.0[1..] {
                value = step.ge(start)?.where_(phase.at(&(&step - start)?), value)?;
                start += phase.steps as f64;
            }
            Ok(value)
        })
    }

    pub(super) fn check(&self) -> Result<()> {
        for value in self.0.iter().flat_map(|phase| [phase.from, phase.to]) {
            let is_usable = (value as f32).is_finite() && value >= 0.0;
            ensure!(
                is_usable,
                InvalidArgument,
                "a schedule's values must be at least 0 and finite in f32, not {value}"
            );
        }
        Ok(())
    }
}

impl SchedulePhase {
    /// The value at `step`, which is counted from the start of this phase.
    fn at(&self, step: &NamedArray) -> Result<NamedArray> {
        if self.steps == 0 {
            return NamedArray::full(step.axes(), DType::F32, self.to);
        }
        let progress = (step / self.steps as f64)?.clip(0.0, 1.0)?;
        let remaining = match self.is_cosine {
            true => (((progress * std::f64::consts::PI)?.cos()? + 1.0)? * 0.5)?,
            false => (1.0 - progress)?,
        };
        (remaining * (self.from - self.to))? + self.to
    }
}

// Checkpoints store this text among an optimizer's settings, so it must not change.
impl fmt::Debug for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, SchedulePhase { is_cosine, from, to, steps }) in self.0.iter().enumerate() {
            let (separator, shape) =
                (if index == 0 { "" } else { " then " }, if *is_cosine { "cosine" } else { "linear" });
            write!(f, "{separator}{shape}({from}, {to}, {steps})")?;
        }
        Ok(())
    }
}
