//! The callbacks through which a plugin uses the job's key-value store to find its peers.

use std::ffi::c_int;
use std::time::Duration;

use super::plugin::copied;
use super::sys::{self, Handle};
use crate::error::Result;
use crate::job::Member;

/// Adds the callbacks to the arguments for creating a client.
pub(super) fn provide(create: &mut sys::PJRT_Client_Create_Args, member: &'static Member) {
    let member: Handle = std::ptr::from_ref(member).cast_mut().cast();
    (create.kv_get_callback, create.kv_get_user_arg) = (get as Handle, member);
    (create.kv_try_get_callback, create.kv_try_get_user_arg) = (try_get as Handle, member);
    (create.kv_put_callback, create.kv_put_user_arg) = (put as Handle, member);
}

/// Creates a plugin error for a callback to return.
///
/// # Safety
/// `make_error` must be the `callback_error` of the callback that is running.
unsafe fn error(make_error: *const sys::PJRT_CallbackError, code: c_int, message: &str) -> Handle {
    // SAFETY: the caller's promise. The plugin copies the message.
    unsafe { (*make_error)(code, message.as_ptr(), message.len()) }
}

/// Converts the outcome of a lookup into a callback's error, value and value length. The plugin frees the value with
/// [`free`].
///
/// # Safety
/// As for [`error`].
unsafe fn answer(
    make_error: *const sys::PJRT_CallbackError,
    lookup: Result<Option<Vec<u8>>>,
    if_absent: impl FnOnce() -> (c_int, String),
) -> (Handle, *mut u8, usize) {
    let (code, message) = match lookup {
        Ok(Some(value)) => {
            // SAFETY: the allocation is checked, and has room for the value. The deleter is told no length, so the
            // memory is C's.
            unsafe {
                let copy = libc::malloc(value.len().max(1)).cast::<u8>();
                if !copy.is_null() {
                    copy.copy_from_nonoverlapping(value.as_ptr(), value.len());
                    return (std::ptr::null_mut(), copy, value.len());
                }
            }
            (sys::PJRT_Error_Code_RESOURCE_EXHAUSTED, "no memory for a value of the job's store".into())
        }
        Ok(None) => if_absent(),
        Err(failure) => (sys::PJRT_Error_Code_UNAVAILABLE, failure.to_string()),
    };
    // SAFETY: the caller's promise.
    (unsafe { error(make_error, code, &message) }, std::ptr::null_mut(), 0)
}

unsafe extern "C" fn free(value: *mut u8) {
    // SAFETY: the value came from `malloc` in `answer`, or is null.
    unsafe { libc::free(value.cast()) }
}

unsafe extern "C" fn get(args: *mut sys::PJRT_KeyValueGetCallback_Args) -> Handle {
    // SAFETY: the plugin passes valid arguments, with the member that `provide` gave it.
    unsafe {
        let args = &mut *args;
        let key = copied(args.key, args.key_size);
        // XLA truncates its longest timeouts to 32 bits, which can make them negative.
        let timeout = args.timeout_in_ms.try_into().map_or(Duration::MAX, Duration::from_millis);
        let late = || format!("no host put `{}` in the job's store within {timeout:?}", String::from_utf8_lossy(&key));
        let lookup = (*args.user_arg.cast::<Member>()).get(&key, timeout);
        let (error, value, len) =
            answer(args.callback_error, lookup, || (sys::PJRT_Error_Code_DEADLINE_EXCEEDED, late()));
        (args.value, args.value_size) = (value, len);
        args.value_deleter_callback = Some(free);
        error
    }
}

unsafe extern "C" fn try_get(args: *mut sys::PJRT_KeyValueTryGetCallback_Args) -> Handle {
    // SAFETY: as for `get`.
    unsafe {
        let args = &mut *args;
        let key = copied(args.key, args.key_size);
        let absent = || format!("the job's store has no `{}`", String::from_utf8_lossy(&key));
        let lookup = (*args.user_arg.cast::<Member>()).try_get(&key);
        let (error, value, len) = answer(args.callback_error, lookup, || (sys::PJRT_Error_Code_NOT_FOUND, absent()));
        (args.value, args.value_size) = (value, len);
        args.value_deleter_callback = Some(free);
        error
    }
}

unsafe extern "C" fn put(args: *mut sys::PJRT_KeyValuePutCallback_Args) -> Handle {
    // SAFETY: as for `get`.
    unsafe {
        let args = &*args;
        let (key, value) = (copied(args.key, args.key_size), copied(args.value, args.value_size));
        match (*args.user_arg.cast::<Member>()).put(&key, &value) {
            Ok(()) => std::ptr::null_mut(),
            Err(failure) => error(args.callback_error, sys::PJRT_Error_Code_UNAVAILABLE, &failure.to_string()),
        }
    }
}
