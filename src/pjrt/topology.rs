//! Topologies: descriptions of devices that this machine need not have, and ahead-of-time compilation for them.

use super::description::DeviceDescription;
use super::executable::{mlir_program, query_and_destroy, serialized};
use super::in_flight;
use super::options::{OptionValue, named_values};
use super::plugin::{Plugin, copied};
use super::statistics::{Statistics, statistics};
use super::sys::{self, Handle};
use crate::error::Result;

pub(crate) struct Topology {
    plugin: Plugin,
    handle: Handle,
    pub devices: Vec<DeviceDescription>,
}

// SAFETY: a topology is immutable, and belongs to no thread.
unsafe impl Send for Topology {}
// SAFETY: as above.
unsafe impl Sync for Topology {}

impl Topology {
    pub fn new(plugin: Plugin, name: &str, settings: &[(&'static str, OptionValue)]) -> Result<Self> {
        let options = named_values(settings);
        let mut create = sys::PJRT_TopologyDescription_Create_Args {
            topology_name: name.as_ptr(),
            topology_name_size: name.len(),
            create_options: options.as_ptr(),
            num_options: options.len(),
            ..Default::default()
        };
        // SAFETY: the name and the options outlive the call, and the topology is ours.
        unsafe { plugin.call(&mut create) }?;
        let mut topology = Self { plugin, handle: create.topology, devices: Vec::new() };
        let mut devices = sys::PJRT_TopologyDescription_GetDeviceDescriptions_Args {
            topology: topology.handle,
            ..Default::default()
        };
        // SAFETY: the topology is live, and owns the descriptions and their list.
        topology.devices = unsafe {
            plugin.call(&mut devices)?;
            let descriptions = copied(devices.descriptions, devices.num_descriptions);
            descriptions
                .into_iter()
                .map(|description| DeviceDescription::read(plugin, description))
                .collect::<Result<_>>()?
        };
        Ok(topology)
    }

    /// Compiles StableHLO text, and serializes the executable.
    pub fn compile(&self, text: &str, options: &[u8]) -> Result<Vec<u8>> {
        // SAFETY: the executable is live during the query.
        self.with_compiled(text, options, |executable| unsafe { serialized(self.plugin, executable) })
    }

    /// Compiles StableHLO text for `devices` devices, and returns the executable's statistics.
    pub fn statistics(&self, text: &str, options: &[u8], devices: usize) -> Result<Statistics> {
        // SAFETY: the executable is live during the query.
        self.with_compiled(text, options, |executable| unsafe { statistics(self.plugin, executable, devices) })
    }

    fn with_compiled<R>(&self, text: &str, options: &[u8], query: impl FnOnce(Handle) -> Result<R>) -> Result<R> {
        let _working = in_flight::working();
        let (plugin, program) = (self.plugin, mlir_program(text));
        let mut args = sys::PJRT_Compile_Args {
            topology: self.handle,
            program: &raw const program,
            compile_options: options.as_ptr(),
            compile_options_size: options.len(),
            ..Default::default()
        };
        // SAFETY: the text and options outlive the call, the client may be null, and the executable is ours.
        unsafe {
            plugin.call(&mut args)?;
            query_and_destroy(plugin, args.executable, query)
        }
    }
}

impl Drop for Topology {
    fn drop(&mut self) {
        let mut args = sys::PJRT_TopologyDescription_Destroy_Args { topology: self.handle, ..Default::default() };
        // SAFETY: we own the handle, and never use it again.
        let _ = unsafe { self.plugin.call(&mut args) };
    }
}
