//! Compiling, serializing and launching programs.

use smallvec::{SmallVec, smallvec};

use super::buffer::Buffer;
use super::client::Client;
use super::event::Event;
use super::in_flight;
use super::plugin::{Plugin, copied};
use super::statistics::{Statistics, statistics};
use super::sys::{self, Handle};
use crate::error::Result;
use crate::job::Member;

/// A compiled program, loaded on its devices.
pub(crate) struct Executable {
    plugin: Plugin,
    handle: Handle,
    /// The number of outputs on each device.
    outputs: usize,
}

// SAFETY: PJRT executables may be launched from several threads at once.
unsafe impl Send for Executable {}
// SAFETY: as above.
unsafe impl Sync for Executable {}

/// PJRT's description of an MLIR program. It borrows `text`.
pub(super) fn mlir_program(text: &str) -> sys::PJRT_Program {
    let format = "mlir";
    sys::PJRT_Program {
        code: text.as_ptr(),
        code_size: text.len(),
        format: format.as_ptr(),
        format_size: format.len(),
        ..Default::default()
    }
}

/// Calls `query` on an executable that is not loaded, and then destroys the executable.
///
/// # Safety
/// `executable` must be an executable of `plugin` that nothing else destroys.
pub(super) unsafe fn query_and_destroy<R>(
    plugin: Plugin,
    executable: Handle,
    query: impl FnOnce(Handle) -> Result<R>,
) -> Result<R> {
    let answer = query(executable);
    // SAFETY: the caller's promise, and the query is over.
    unsafe { plugin.call(&mut sys::PJRT_Executable_Destroy_Args { executable, ..Default::default() }) }?;
    answer
}

/// # Safety
/// `executable` must be a live executable of `plugin`.
pub(super) unsafe fn serialized(plugin: Plugin, executable: Handle) -> Result<Vec<u8>> {
    let mut args = sys::PJRT_Executable_Serialize_Args { executable, ..Default::default() };
    // SAFETY: the bytes are valid until their deleter runs, after the copy.
    unsafe {
        plugin.call(&mut args)?;
        let bytes = copied(args.serialized_bytes, args.serialized_bytes_size);
        if let Some(delete) = args.serialized_executable_deleter {
            delete(args.serialized_executable);
        }
        Ok(bytes)
    }
}

impl Executable {
    /// Compiles StableHLO text.
    pub fn compile(client: &Client, text: &str, options: &[u8]) -> Result<Self> {
        let _working = in_flight::working();
        let program = mlir_program(text);
        let mut args = sys::PJRT_Client_Compile_Args {
            client: client.handle,
            program: &raw const program,
            compile_options: options.as_ptr(),
            compile_options_size: options.len(),
            ..Default::default()
        };
        // SAFETY: the text and options outlive the call, and the executable is ours.
        unsafe {
            client.plugin.call(&mut args)?;
            Self::adopt(client.plugin, args.executable)
        }
    }

    /// Loads the output of [`Self::serialize`]. The bytes are machine code, which the plugin does not check, so they
    /// must be intact and must have been made by this plugin for this hardware.
    pub fn deserialize(client: &Client, bytes: &[u8]) -> Result<Self> {
        let _working = in_flight::working();
        let mut args = sys::PJRT_Executable_DeserializeAndLoad_Args {
            client: client.handle,
            serialized_executable: bytes.as_ptr(),
            serialized_executable_size: bytes.len(),
            ..Default::default()
        };
        // SAFETY: the bytes outlive the call, and the executable is ours.
        unsafe {
            client.plugin.call(&mut args)?;
            Self::adopt(client.plugin, args.loaded_executable)
        }
    }

    /// # Safety
    /// `handle` must be a loaded executable of `plugin` that nothing else destroys.
    unsafe fn adopt(plugin: Plugin, handle: Handle) -> Result<Self> {
        in_flight::drain_at_exit();
        let mut loaded = Self { plugin, handle, outputs: 0 };
        loaded.outputs = loaded.with_unloaded(|executable| {
            let mut args = sys::PJRT_Executable_NumOutputs_Args { executable, ..Default::default() };
            // SAFETY: the executable is live.
            unsafe { plugin.call(&mut args) }.map(|()| args.num_outputs)
        })?;
        Ok(loaded)
    }

    /// Calls `query` with the `PJRT_Executable` that underlies this loaded executable.
    fn with_unloaded<R>(&self, query: impl FnOnce(Handle) -> Result<R>) -> Result<R> {
        let mut get_executable =
            sys::PJRT_LoadedExecutable_GetExecutable_Args { loaded_executable: self.handle, ..Default::default() };
        // SAFETY: the loaded executable is live, and the handle that comes back is ours.
        unsafe {
            self.plugin.call(&mut get_executable)?;
            query_and_destroy(self.plugin, get_executable.executable, query)
        }
    }

    pub fn serialize(&self) -> Result<Vec<u8>> {
        let _working = in_flight::working();
        // SAFETY: the executable is live during the query.
        self.with_unloaded(|executable| unsafe { serialized(self.plugin, executable) })
    }

    pub fn statistics(&self, devices: usize) -> Result<Statistics> {
        let _working = in_flight::working();
        // SAFETY: the executable is live during the query.
        self.with_unloaded(|executable| unsafe { statistics(self.plugin, executable, devices) })
    }

    /// Launches the program on `devices` devices, and returns its outputs without waiting for them. Arguments and
    /// outputs are grouped by device: all those of the first device, then all those of the second, and so on.
    ///
    /// Arguments that the program aliases to outputs are donated, unless `kept` lists their indices. The plugin checks
    /// only byte sizes, so the caller must check types.
    ///
    /// In a multi-host launch, `devices` counts only this host's devices, and `job` is notified as each one finishes.
    pub fn execute<'a>(
        &self,
        devices: usize,
        arguments: impl Iterator<Item = &'a Buffer>,
        kept: &[i64],
        job: Option<&'static Member>,
    ) -> Result<SmallVec<[Buffer; 2]>> {
        let inputs: SmallVec<[Handle; 4]> = arguments.map(|buffer| buffer.handle).collect();
        let mut outputs: SmallVec<[Handle; 4]> = smallvec![std::ptr::null_mut(); devices * self.outputs];
        let mut done: SmallVec<[Handle; 1]> = smallvec![std::ptr::null_mut(); devices];
        let mut options = sys::PJRT_ExecuteOptions {
            non_donatable_input_indices: kept.as_ptr(),
            num_non_donatable_input_indices: kept.len(),
            ..Default::default()
        };
        let (num_args, first_output) = (inputs.len() / devices, outputs.as_mut_ptr());
        let input_lists: SmallVec<[_; 1]> = (0..devices).map(|device| inputs[device * num_args..].as_ptr()).collect();
        let output_lists: SmallVec<[_; 1]> =
            (0..devices).map(|device| first_output.wrapping_add(device * self.outputs)).collect();
        let mut args = sys::PJRT_LoadedExecutable_Execute_Args {
            executable: self.handle,
            options: &raw mut options,
            argument_lists: input_lists.as_ptr(),
            num_devices: devices,
            num_args,
            output_lists: output_lists.as_ptr(),
            device_complete_events: done.as_mut_ptr(),
            ..Default::default()
        };
        let plugin = self.plugin;
        // SAFETY: the lists outlive the call, each output list has the length that the executable
        // reported, the plugin checks the number of devices, and the events and buffers that come
        // back are ours.
        in_flight::launch(devices, || unsafe {
            plugin.call(&mut args)?;
            let events: SmallVec<[Event; 1]> = done.iter().map(|&event| Event::new(plugin, event)).collect();
            if let Some(member) = job {
                for event in &events {
                    member.device_started();
                    event.then(|failure| member.device_finished(failure.as_ref()))?;
                }
            }
            Ok(events)
        })?;
        Ok(outputs.into_iter().map(|handle| Buffer { plugin, handle }).collect())
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        let mut args = sys::PJRT_LoadedExecutable_Destroy_Args { executable: self.handle, ..Default::default() };
        // SAFETY: we own the handle. Launches in flight keep the code alive themselves.
        let _ = unsafe { self.plugin.call(&mut args) };
    }
}
