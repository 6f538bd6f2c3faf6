//! Safe wrappers of PJRT, XLA's C interface. All foreign calls are made here.
//!
//! A buffer or executable that outlives its client crashes the process, so plugins and clients are `'static` and never
//! dropped.

mod aligned;
mod assembly;
mod buffer;
mod client;
mod collectives;
mod description;
mod elf;
mod event;
mod executable;
mod ffi;
mod hlo;
mod in_flight;
mod key_value;
mod leaving;
mod options;
mod pages;
mod plugin;
mod process;
mod queue;
mod sharing;
mod staging;
mod statistics;
mod sys;
#[cfg(target_os = "linux")]
mod temporaries;
mod topology;

pub(crate) use aligned::Aligned;
pub(crate) use assembly::Assembly;
pub(crate) use buffer::Buffer;
pub(crate) use client::Client;
pub use collectives::Collective;
pub(crate) use description::DeviceDescription;
pub(crate) use elf::Elf;
pub(crate) use executable::Executable;
pub(crate) use ffi::{Kernel, KernelOperand, KernelResult};
pub(crate) use in_flight::working;
pub(crate) use leaving::{end_if_stuck, leave_at_exit};
pub(crate) use options::{OptionValue, TUPLED_ARGUMENTS, compile_options};
pub(crate) use pages::Pages;
pub(crate) use plugin::{LoadError, Plugin, preload};
pub(crate) use process::{set_variables_if_alone, share_one_heap, status};
pub(crate) use staging::Staging;
pub(crate) use statistics::Statistics;
#[cfg(test)]
pub(crate) use sys::header_check;
#[cfg(target_os = "linux")]
pub(crate) use temporaries::use_huge_pages_for_temporaries;
pub(crate) use topology::Topology;
