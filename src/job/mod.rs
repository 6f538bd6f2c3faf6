//! Jobs: processes, called hosts, that run one program together. This module does not depend on XLA.
//!
//! Host 0 runs the [coordinator](coordinator). Every host, including host 0, is a [`Member`] with one connection to it.
//! Only the key-value store, heartbeats and the names of steps go through the coordinator. Arrays move by XLA's
//! collectives.

mod coordinator;
mod gpus;
mod handshake;
mod launcher;
mod member;
mod settings;
mod state;
#[cfg(test)]
mod tests;
mod wire;

pub(crate) use gpus::own_gpus;
pub(crate) use member::{Member, member};
pub use settings::Job;
