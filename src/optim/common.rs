//! The settings that all optimizers have.

use std::fmt;
use std::sync::Arc;

use crate::trace::NamedArray;
use crate::tree::Path;

type Filter = dyn Fn(&Path, &NamedArray) -> bool + Send + Sync;

/// What all optimizers can be told.
#[derive(Clone)]
pub(super) struct Common {
    pub learning_rate: f64,
    pub weight_decay: f64,
    pub decays: Arc<Filter>,
    pub clip_norm: Option<f64>,
}

impl Common {
    pub fn new(learning_rate: f64) -> Self {
        Self { learning_rate, weight_decay: 0.0, decays: Arc::new(|_, _| true), clip_norm: None }
    }
}

impl fmt::Debug for Common {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { learning_rate, weight_decay, clip_norm, .. } = self;
        write!(f, "{{ learning_rate: {learning_rate}, weight_decay: {weight_decay}, clip_norm: {clip_norm:?}, .. }}")
    }
}
