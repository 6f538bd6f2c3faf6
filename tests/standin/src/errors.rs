//! Errors created by the stand-in. The error functions handle both these and the real plugin's errors.

use std::ffi::c_int;

use crate::layers::{Layers, own_handle, own_object, real};
use crate::sys::{Handle, PJRT_Error_Destroy_Args, PJRT_Error_GetCode_Args, PJRT_Error_Message_Args};

pub const UNIMPLEMENTED: c_int = 12;

#[derive(Clone, Debug)]
pub struct Error {
    pub code: c_int,
    pub message: String,
}

pub type Result<T = ()> = std::result::Result<T, Error>;

impl Error {
    pub fn new(code: c_int, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }
}

/// Converts a result to PJRT's form: null for success, or an error that the receiver must destroy.
pub fn hand_over(outcome: Result) -> Handle {
    outcome.err().map_or(std::ptr::null_mut(), own_handle)
}

/// The inverse of [`hand_over`]. It also accepts the real plugin's errors, and destroys the handle.
///
/// # Safety
/// `error` must be null, or an error that nothing else destroys.
pub unsafe fn take(error: Handle) -> Result {
    if error.is_null() {
        return Ok(());
    }
    let mut text = PJRT_Error_Message_Args { error, ..Default::default() };
    let mut kind = PJRT_Error_GetCode_Args { error, ..Default::default() };
    // SAFETY: the error is live until its destruction here, and its message is copied before that.
    unsafe {
        message(&raw mut text);
        code(&raw mut kind);
        let message = String::from_utf8_lossy(std::slice::from_raw_parts(text.message, text.message_size)).into_owned();
        destroy(&mut PJRT_Error_Destroy_Args { error, ..Default::default() });
        Err(Error::new(kind.code, message))
    }
}

pub fn install(layers: &mut Layers) {
    layers.replace(Some(destroy));
    layers.replace(Some(message));
    layers.replace(Some(code));
}

unsafe extern "C" fn destroy(args: *mut PJRT_Error_Destroy_Args) {
    // SAFETY: the caller gives up a live error, and the real function returns nothing.
    unsafe {
        match own_object::<Error>((*args).error) {
            Some(error) => drop(Box::from_raw(error)),
            None => real::<_, ()>().expect("every plugin has it")(args),
        }
    }
}

unsafe extern "C" fn message(args: *mut PJRT_Error_Message_Args) {
    // SAFETY: the caller passes a live error, and the real function returns nothing.
    unsafe {
        match own_object::<Error>((*args).error).map(|error| &(*error).message) {
            Some(message) => ((*args).message, (*args).message_size) = (message.as_ptr(), message.len()),
            None => real::<_, ()>().expect("every plugin has it")(args),
        }
    }
}

unsafe extern "C" fn code(args: *mut PJRT_Error_GetCode_Args) -> Handle {
    // SAFETY: the caller passes a live error, and the real function returns an error.
    unsafe {
        let Some(error) = own_object::<Error>((*args).error) else {
            return real().expect("every plugin has it")(args);
        };
        (*args).code = (*error).code;
    }
    std::ptr::null_mut()
}
