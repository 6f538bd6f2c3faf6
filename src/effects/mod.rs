//! Implements prints and runtime checks as extra outputs of a program, much like JAX's `checkify`.
//!
//! Just before a graph is compiled, [`instrument`] rewrites it (`rewrite.rs`). Each effect becomes a write to a log
//! (`log.rs`), which is threaded through loops and branches, and floats are checked for NaN if that is enabled
//! (`floats.rs`). It also returns a [`Watch`] (`sites.rs`), which decodes the extra outputs into printed lines and
//! errors after the program has run (`report.rs`).
//!
//! So effects need no host callbacks, and XLA is free to reorder the work: each print records its own timestamp.

mod builder;
mod floats;
mod log;
mod report;
mod rewrite;
mod setting;
mod sites;

pub(crate) use report::{capturing, show};
pub(crate) use rewrite::{instrument, is_watched};
pub(crate) use setting::current_checks;
pub(crate) use sites::Watch;
