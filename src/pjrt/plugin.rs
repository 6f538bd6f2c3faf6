//! Loading a plugin, and calling its functions.

use std::path::Path;

use super::sys::{self, Call, Handle};
use crate::error::{Error, Result, ensure, err};

/// The oldest minor version of the C API whose layouts `sys` matches.
const OLDEST_MINOR_VERSION: i32 = 81;

/// A loaded PJRT plugin.
#[derive(Clone, Copy)]
pub(crate) struct Plugin(&'static sys::Api);

// SAFETY: the table is immutable, and PJRT's functions may be called from any thread.
unsafe impl Send for Plugin {}
// SAFETY: as above.
unsafe impl Sync for Plugin {}

impl Plugin {
    /// Loads and initializes the library at `path`, for the rest of the process.
    pub fn load(path: &Path) -> Result<Self> {
        let failed = |cause: &dyn std::error::Error| {
            let detail = cause.source().map_or_else(|| cause.to_string(), ToString::to_string);
            err!(Plugin, "cannot load the XLA plugin {}: {detail}", path.display())
        };
        if std::env::var_os("TF_CPP_MIN_LOG_LEVEL").is_none() {
            // SAFETY: XLA offers no other way to keep its INFO lines off stderr. Rust's readers of
            // the environment take the same lock as this write, which happens once, before any
            // thread of XLA exists.
            unsafe { std::env::set_var("TF_CPP_MIN_LOG_LEVEL", "1") };
        }
        // SAFETY: loading runs the library's initializers. It is XLA's own, or one that the user named.
        let library = unsafe { libloading::Library::new(path) }.map_err(|e| failed(&e))?;
        let library = Box::leak(Box::new(library));
        // SAFETY: this is the signature that the PJRT specification gives the symbol.
        let entry = unsafe { library.get::<unsafe extern "C" fn() -> *const sys::Api>(b"GetPjrtApi") };
        let entry = entry.map_err(|e| failed(&e))?;
        // SAFETY: the table lives as long as the library, which is never unloaded.
        let api = unsafe { entry().as_ref() }.ok_or_else(|| err!(Plugin, "{} has no PJRT API", path.display()))?;
        let (major, minor) = (api.major_version, api.minor_version);
        ensure!(
            major == 0 && minor >= OLDEST_MINOR_VERSION,
            Plugin,
            "{} has PJRT C API {major}.{minor}; axtree needs 0.{OLDEST_MINOR_VERSION} or a later 0.x",
            path.display()
        );
        let plugin = Self(api);
        // SAFETY: the struct has no pointers.
        unsafe { plugin.call(&mut sys::PJRT_Plugin_Initialize_Args::default()) }?;
        Ok(plugin)
    }

    /// The function that takes `A`, with the return type `R`.
    ///
    /// # Safety
    /// `R` must be the function's return type.
    unsafe fn function<A: Call, R>(self) -> Option<unsafe extern "C" fn(*mut A) -> R> {
        let offset = size_of::<sys::Api>() + A::SLOT * size_of::<Handle>();
        if offset >= self.0.struct_size {
            return None;
        }
        // SAFETY: the slot lies within the table's stated size, and holds a function or null.
        unsafe { std::ptr::from_ref(self.0).byte_add(offset).cast::<Option<_>>().read() }
    }

    /// Calls the function that takes `args`.
    ///
    /// # Safety
    /// The pointers in `args` must be valid as `pjrt_c_api.h` asks for that function.
    pub(super) unsafe fn call<A: Call>(self, args: &mut A) -> Result<()> {
        // SAFETY: all functions but the two that `take_error` uses return an error pointer.
        let function = unsafe { self.function::<A, Handle>() };
        let function = function.ok_or_else(|| err!(Plugin, "the plugin lacks {}", std::any::type_name::<A>()))?;
        // SAFETY: the caller vouches for `args`; a returned error is ours to free.
        unsafe { self.take_error(function(args)).map_or(Ok(()), Err) }
    }

    /// Reads and frees an error.
    ///
    /// # Safety
    /// `error` must be null, or an error of this plugin that nothing else frees.
    pub(super) unsafe fn take_error(self, error: Handle) -> Option<Error> {
        if error.is_null() {
            return None;
        }
        let mut message = sys::PJRT_Error_Message_Args { error, ..Default::default() };
        let mut code = sys::PJRT_Error_GetCode_Args { error, ..Default::default() };
        // SAFETY: the error is live until its destruction here, and its message is copied before that.
        let text = unsafe {
            if let Some(read) = self.function::<_, ()>() {
                read(&raw mut message);
            }
            if let Some(read) = self.function::<_, Handle>() {
                read(&raw mut code);
            }
            let text = string(message.message, message.message_size);
            if let Some(destroy) = self.function::<_, ()>() {
                destroy(&mut sys::PJRT_Error_Destroy_Args { error, ..Default::default() });
            }
            text
        };
        // A temporary that does not fit is reported as INTERNAL, and only its text tells.
        let exhausted = code.code == sys::PJRT_Error_Code_RESOURCE_EXHAUSTED || text.contains("Out of memory");
        Some(if exhausted {
            err!(OutOfMemory, "out of memory in XLA: {text}")
        } else {
            err!(Xla, "XLA failed: {text}")
        })
    }
}

/// Copies an array out of the plugin.
///
/// # Safety
/// `items` must be null or point at `len` items.
pub(super) unsafe fn copied<T: Copy>(items: *const T, len: usize) -> Vec<T> {
    // SAFETY: the caller's promise.
    if items.is_null() { Vec::new() } else { unsafe { std::slice::from_raw_parts(items, len) }.to_vec() }
}

/// Copies a string out of the plugin.
///
/// # Safety
/// As for [`copied`].
pub(super) unsafe fn string(text: *const u8, len: usize) -> String {
    // SAFETY: the caller's promise.
    String::from_utf8_lossy(&unsafe { copied(text, len) }).into_owned()
}
