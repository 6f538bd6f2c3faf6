//! Derivatives. Each primitive has one rule, for reverse mode; forward mode transposes it.
//!
//! The steps of a derivative are ordinary primitives, so every transform applies to them again.

mod cotangents;
mod forward;
mod linalg;
mod loops;
mod reverse;
mod rules;
mod selecting;
mod split;
mod windows;

pub(crate) use forward::push_forward;
pub(crate) use reverse::pull_back;
pub(crate) use split::Backward;
