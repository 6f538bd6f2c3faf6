//! Numbers that change with the step count.

use std::fmt;

use crate::array::{Operand, Resolved, operation};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::origin::Origin;
use crate::trace::NamedArray;

/// A function of the step count, made of pieces that follow each other. After the last, it stays at its last value.
///
/// Given to an optimizer's `schedule`, it is a factor of the learning rate. The first update is step 0, as in Optax.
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

#[derive(Clone, Copy, PartialEq)]
struct SchedulePhase {
    is_cosine: bool,
    from: f64,
    to: f64,
    steps: usize,
}

impl Schedule {
    /// A straight line from 0 to 1.
    pub fn warmup(steps: usize) -> Self {
        Self::linear(0.0, 1.0, steps)
    }

    /// A straight line. With `from` equal to `to`, it is a plateau.
    pub fn linear(from: f64, to: f64, steps: usize) -> Self {
        Self(vec![SchedulePhase { is_cosine: false, from, to, steps }])
    }

    /// Half a wave of a cosine.
    pub fn cosine(from: f64, to: f64, steps: usize) -> Self {
        Self(vec![SchedulePhase { is_cosine: true, from, to, steps }])
    }

    /// This schedule, and from its end on `next`.
    pub fn then(mut self, next: Self) -> Self {
        self.0.extend(next.0);
        self
    }

    /// The value, in f32, at a step: a number, or an array of them. It works inside [`jit`](crate::jit).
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
            for piece in &self.0[1..] {
                value = step.ge(start)?.where_(piece.at(&(&step - start)?), value)?;
                start += piece.steps as f64;
            }
            Ok(value)
        })
    }

    pub(super) fn check(&self) -> Result<()> {
        for value in self.0.iter().flat_map(|piece| [piece.from, piece.to]) {
            let is_usable = (value as f32).is_finite() && value >= 0.0;
            ensure!(is_usable, InvalidArgument, "a schedule's values must be finite and at least 0, not {value}");
        }
        Ok(())
    }
}

impl SchedulePhase {
    fn at(&self, step: &NamedArray) -> Result<NamedArray> {
        if self.steps == 0 {
            return NamedArray::full(step.axes(), DType::F32, self.to);
        }
        let done = (step / self.steps as f64)?.clip(0.0, 1.0)?;
        let left = match self.is_cosine {
            true => (((done * std::f64::consts::PI)?.cos()? + 1.0)? * 0.5)?,
            false => (1.0 - done)?,
        };
        (left * (self.from - self.to))? + self.to
    }
}

impl fmt::Debug for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, SchedulePhase { is_cosine, from, to, steps }) in self.0.iter().enumerate() {
            let (joint, shape) = (if index == 0 { "" } else { " then " }, if *is_cosine { "cosine" } else { "linear" });
            write!(f, "{joint}{shape}({from}, {to}, {steps})")?;
        }
        Ok(())
    }
}
