//! Events, which are PJRT's futures.

use std::ffi::c_void;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use super::plugin::Plugin;
use super::sys::{self, Handle};
use crate::error::{Error, Result};
use crate::job::member;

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

    /// Waits for an event that may depend on other hosts. It gives up if the job fails, since the event may then never
    /// fire.
    pub fn wait_unless_job_fails(&self) -> Result<()> {
        if let Some(member) = member().filter(|_| !self.is_ready()) {
            member.check()?;
            let (fired, has_fired) = channel::<()>();
            self.then(move |_| drop(fired))?;
            while has_fired.recv_timeout(Duration::from_millis(100)) == Err(RecvTimeoutError::Timeout) {
                member.check()?;
            }
        }
        self.wait()
    }

    /// Waits for an event that marks an array as ready. In a job, it then confirms that no host has died in the
    /// meantime.
    pub fn wait_for_result(&self) -> Result<()> {
        self.wait_unless_job_fails()?;
        member().map_or(Ok(()), |member| member.confirm())
    }

    /// Keeps `owner` alive until the event fires. If the plugin cannot register the callback, `owner` is leaked.
    pub fn hold<T: Send + 'static>(self, owner: T) -> Result<()> {
        self.then(move |_| drop(owner))
    }

    /// Calls `callback` on an arbitrary thread when the event fires, with the event's error if it has one.
    pub fn then<F: FnOnce(Option<Error>) + Send + 'static>(&self, callback: F) -> Result<()> {
        unsafe extern "C" fn fire<F: FnOnce(Option<Error>)>(error: Handle, held: *mut c_void) {
            // SAFETY: `held` is the box below, and PJRT calls back once and hands over the error.
            unsafe {
                let (plugin, callback) = *Box::from_raw(held.cast::<(Plugin, F)>());
                callback(plugin.take_error(error));
            }
        }
        let mut args = sys::PJRT_Event_OnReady_Args {
            event: self.handle,
            callback: Some(fire::<F>),
            user_arg: Box::into_raw(Box::new((self.plugin, callback))).cast(),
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
