//! The choices that make an optimizer.

use std::sync::Arc;

use super::common::Common;
use super::rule::Rule;
use super::state::Optimizer;
use crate::error::Result;
use crate::origin::Origin;
use crate::trace::NamedArray;
use crate::tree::{Path, Tree};

macro_rules! common_methods {
    () => {
        /// Also shrinks each parameter by `learning_rate * rate` of itself in every step, apart from
        /// the gradient and its moments.
        pub fn weight_decay(mut self, rate: f64) -> Self {
            self.common.weight_decay = rate;
            self
        }

        /// Limits weight decay to the leaves that `filter` accepts. Without it, all decay.
        pub fn decay_only(mut self, filter: impl Fn(&Path, &NamedArray) -> bool + Send + Sync + 'static) -> Self {
            self.common.decays = Arc::new(filter);
            self
        }

        /// First scales the gradients as [`clip_by_global_norm`](super::clip_by_global_norm) does.
        pub fn clip_norm(mut self, max_norm: f64) -> Self {
            self.common.clip_norm = Some(max_norm);
            self
        }

        /// An optimizer for the float leaves of `params`, with zero moments.
        #[track_caller]
        pub fn init(&self, params: &dyn Tree) -> Result<Optimizer> {
            let _origin = Origin::enter_caller();
            Optimizer::new(self.rule(), &self.common, params).map_err(|error| error.context("optimizer"))
        }
    };
}

/// Stochastic gradient descent, with momentum if it is asked for.
#[derive(Clone, Debug)]
#[must_use]
pub struct Sgd {
    common: Common,
    momentum: f64,
    nesterov: bool,
}

impl Sgd {
    /// Plain descent, which keeps no moments.
    pub fn new(learning_rate: f64) -> Self {
        Self { common: Common::new(learning_rate), momentum: 0.0, nesterov: false }
    }

    /// Steps along `velocity = momentum * velocity + gradient`.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Steps along `gradient + momentum * velocity` instead.
    pub fn nesterov(self) -> Self {
        Self { nesterov: true, ..self }
    }

    common_methods!();

    fn rule(&self) -> Rule {
        Rule::Sgd { momentum: self.momentum, nesterov: self.nesterov }
    }
}

/// Adam. With a [`weight_decay`](Self::weight_decay), it is AdamW.
#[doc(alias = "AdamW")]
#[derive(Clone, Debug)]
#[must_use]
pub struct Adam {
    common: Common,
    betas: (f64, f64),
    eps: f64,
}

impl Adam {
    /// Adam with betas of 0.9 and 0.999, and an eps of 1e-8.
    pub fn new(learning_rate: f64) -> Self {
        Self { common: Common::new(learning_rate), betas: (0.9, 0.999), eps: 1e-8 }
    }

    /// How much of the first and of the second moment each step keeps.
    pub fn betas(self, beta1: f64, beta2: f64) -> Self {
        Self { betas: (beta1, beta2), ..self }
    }

    /// What is added to the root of the second moment before dividing by it.
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    common_methods!();

    fn rule(&self) -> Rule {
        Rule::Adam { beta1: self.betas.0, beta2: self.betas.1, eps: self.eps }
    }
}
