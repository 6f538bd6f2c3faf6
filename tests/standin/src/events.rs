//! Events created by the stand-in. The event functions handle both these and the real plugin's events. This behaviour
//! is always on.

use std::sync::{Arc, Condvar, Mutex};

use crate::errors::{Result, hand_over};
use crate::layers::{Below, Layers, own_handle, own_object};
use crate::sys::{self, Handle};

/// A result that some thread will provide later. Any number of events may refer to one promise.
#[derive(Clone, Default)]
pub struct Promise(Arc<(Mutex<State>, Condvar)>);

#[derive(Default)]
struct State {
    outcome: Option<Result>,
    callbacks: Vec<Box<dyn FnOnce(Result) + Send>>,
}

impl Promise {
    /// A new event for this promise. The receiver must destroy it.
    pub fn event(&self) -> Handle {
        own_handle(self.clone())
    }

    pub fn fulfil(&self, outcome: Result) {
        let callbacks = {
            let mut state = self.0.0.lock().unwrap();
            state.outcome = Some(outcome.clone());
            std::mem::take(&mut state.callbacks)
        };
        self.0.1.notify_all();
        callbacks.into_iter().for_each(|callback| callback(outcome.clone()));
    }

    pub fn wait(&self) -> Result {
        let state = self.0.1.wait_while(self.0.0.lock().unwrap(), |state| state.outcome.is_none()).unwrap();
        state.outcome.clone().expect("it was waited for")
    }

    pub fn is_ready(&self) -> bool {
        self.0.0.lock().unwrap().outcome.is_some()
    }

    fn on_ready(&self, callback: impl FnOnce(Result) + Send + 'static) {
        let mut state = self.0.0.lock().unwrap();
        let Some(outcome) = state.outcome.clone() else { return state.callbacks.push(Box::new(callback)) };
        drop(state);
        callback(outcome);
    }
}

/// Waits for an event of the layers below, and destroys it.
///
/// # Safety
/// `event` must be a live event that nothing else destroys.
pub unsafe fn finish(below: Below, event: Handle) -> Result {
    // SAFETY: the caller meets this function's safety requirements.
    unsafe {
        let outcome = below.call(&mut sys::PJRT_Event_Await_Args { event, ..Default::default() });
        below.call(&mut sys::PJRT_Event_Destroy_Args { event, ..Default::default() }).and(outcome)
    }
}

pub fn install(layers: &mut Layers) {
    /// Handles a PJRT function for the stand-in's events, and forwards the call for all other events.
    macro_rules! answer {
        ($arguments:ident, |$args:ident, $promise:ident| $answer:expr) => {
            // SAFETY: the plugin's caller passes a live event.
            layers.hook(|$args: &mut sys::$arguments, below| unsafe {
                let Some($promise) = own_object::<Promise>($args.event) else { return below.call($args) };
                $answer
            })
        };
    }
    answer!(PJRT_Event_Await_Args, |args, promise| (*promise).wait());
    answer!(PJRT_Event_Destroy_Args, |args, promise| {
        drop(Box::from_raw(promise));
        Ok(())
    });
    answer!(PJRT_Event_IsReady_Args, |args, promise| {
        args.is_ready = (*promise).is_ready();
        Ok(())
    });
    answer!(PJRT_Event_OnReady_Args, |args, promise| {
        let (callback, argument) = (args.callback.expect("a callback"), args.user_arg.expose_provenance());
        (*promise)
            .on_ready(move |outcome| callback(hand_over(outcome), std::ptr::with_exposed_provenance_mut(argument)));
        Ok(())
    });
}
