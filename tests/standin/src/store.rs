//! The key-value store that is passed to a client. The stand-in calls it in the same way as a real plugin does.

use std::ffi::c_int;
use std::time::Duration;

use crate::errors::{self, Error, Result};
use crate::sys::{self, Handle};

/// A callback and its argument.
type Callback = (Handle, Handle);

pub struct Store {
    get: Callback,
    try_get: Callback,
    put: Callback,
}

static MAKE_ERROR: sys::PJRT_CallbackError = make_error;

unsafe extern "C" fn make_error(code: c_int, message: *const u8, len: usize) -> Handle {
    // SAFETY: the callback passes its message.
    let message = String::from_utf8_lossy(unsafe { std::slice::from_raw_parts(message, len) });
    errors::hand_over(Err(Error::new(code, message)))
}

/// # Safety
/// `function` must be a callback that takes `A`, and `args` must be valid for it.
unsafe fn call<A>(function: Handle, args: &mut A) -> Result {
    // SAFETY: the caller meets this function's safety requirements.
    // A callback returns null, or an error from `make_error`.
    unsafe { errors::take(std::mem::transmute::<Handle, unsafe extern "C" fn(*mut A) -> Handle>(function)(args)) }
}

/// # Safety
/// All three arguments must come from one successful call of a callback.
unsafe fn take_value(value: *mut u8, len: usize, delete: Option<unsafe extern "C" fn(*mut u8)>) -> Vec<u8> {
    // SAFETY: the value is valid until it is deleted.
    unsafe {
        let copy = std::slice::from_raw_parts(value, len).to_vec();
        delete.expect("a value comes with its deleter")(value);
        copy
    }
}

impl Store {
    /// # Safety
    /// The callbacks in `args` must stay valid for as long as the store is used.
    pub unsafe fn of(args: &sys::PJRT_Client_Create_Args) -> Result<Self> {
        let get = (args.kv_get_callback, args.kv_get_user_arg);
        let try_get = (args.kv_try_get_callback, args.kv_try_get_user_arg);
        let put = (args.kv_put_callback, args.kv_put_user_arg);
        match [get, try_get, put].iter().any(|callback| callback.0.is_null()) {
            true => Err(Error::new(sys::PJRT_Error_Code_UNAVAILABLE, "several processes need the three callbacks")),
            false => Ok(Self { get, try_get, put }),
        }
    }

    pub fn put(&self, key: &str, value: &[u8]) -> Result {
        let mut args = sys::PJRT_KeyValuePutCallback_Args {
            key: key.as_ptr(),
            key_size: key.len(),
            value: value.as_ptr(),
            value_size: value.len(),
            callback_error: &raw const MAKE_ERROR,
            user_arg: self.put.1,
            ..Default::default()
        };
        // SAFETY: the key and the value outlive the call.
        unsafe { call(self.put.0, &mut args) }
    }

    pub fn get(&self, key: &str, timeout: Duration) -> Result<Vec<u8>> {
        let mut args = sys::PJRT_KeyValueGetCallback_Args {
            key: key.as_ptr(),
            key_size: key.len(),
            timeout_in_ms: timeout.as_millis() as c_int,
            callback_error: &raw const MAKE_ERROR,
            user_arg: self.get.1,
            ..Default::default()
        };
        // SAFETY: the key outlives the call.
        unsafe {
            call(self.get.0, &mut args).map(|()| take_value(args.value, args.value_size, args.value_deleter_callback))
        }
    }

    /// Only the error `NOT_FOUND` means that the key is missing.
    pub fn try_get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let mut args = sys::PJRT_KeyValueTryGetCallback_Args {
            key: key.as_ptr(),
            key_size: key.len(),
            callback_error: &raw const MAKE_ERROR,
            user_arg: self.try_get.1,
            ..Default::default()
        };
        // SAFETY: the key outlives the call.
        unsafe {
            match call(self.try_get.0, &mut args) {
                Err(error) if error.code == sys::PJRT_Error_Code_NOT_FOUND => Ok(None),
                outcome => outcome.map(|()| Some(take_value(args.value, args.value_size, args.value_deleter_callback))),
            }
        }
    }
}
