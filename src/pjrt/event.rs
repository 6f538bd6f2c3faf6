//! Events: PJRT's futures.

use std::ffi::c_void;

use super::plugin::Plugin;
use super::sys::{self, Handle};
use crate::error::Result;

pub(super) struct Event {
    plugin: Plugin,
    handle: Handle,
}

// SAFETY: an event belongs to no thread.
unsafe impl Send for Event {}

impl Event {
    /// # Safety
    /// `handle` must be an event of `plugin` that nothing else destroys.
    pub unsafe fn new(plugin: Plugin, handle: Handle) -> Self {
        Self { plugin, handle }
    }

    pub fn is_ready(&self) -> bool {
        let mut args = sys::PJRT_Event_IsReady_Args { event: self.handle, ..Default::default() };
        // SAFETY: the event is live.
        unsafe { self.plugin.call(&mut args) }.is_ok() && args.is_ready
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is live.
        unsafe { self.plugin.call(&mut sys::PJRT_Event_Await_Args { event: self.handle, ..Default::default() }) }
    }

    /// Keeps `owner` alive until the event fires. It is leaked if the plugin can't say when that is.
    pub fn hold<T: Send + 'static>(self, owner: T) -> Result<()> {
        unsafe extern "C" fn release<T>(error: Handle, held: *mut c_void) {
            // SAFETY: `held` is the box below, and PJRT calls back once and hands over the error.
            unsafe {
                let held = Box::from_raw(held.cast::<(Plugin, T)>());
                held.0.take_error(error);
            }
        }
        let mut args = sys::PJRT_Event_OnReady_Args {
            event: self.handle,
            callback: Some(release::<T>),
            user_arg: Box::into_raw(Box::new((self.plugin, owner))).cast(),
            ..Default::default()
        };
        // SAFETY: the event is live, and the callback matches its argument.
        unsafe { self.plugin.call(&mut args) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let mut args = sys::PJRT_Event_Destroy_Args { event: self.handle, ..Default::default() };
        // SAFETY: we own the event, and never use it again.
        let _ = unsafe { self.plugin.call(&mut args) };
    }
}
