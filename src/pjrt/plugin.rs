//! Loading a plugin, and calling its functions.

use std::mem::ManuallyDrop;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use super::elf::Elf;
use super::sys::{self, Call, Handle};
use crate::error::{Error, Result, err};

/// The oldest minor version of the C API whose struct layouts match those in `sys`.
const OLDEST_MINOR_VERSION: i32 = 81;

/// A loaded PJRT plugin.
#[derive(Clone, Copy)]
pub(crate) struct Plugin(&'static sys::Api);

// SAFETY: the table is immutable, and PJRT's functions may be called from any thread.
unsafe impl Send for Plugin {}
// SAFETY: as above.
unsafe impl Sync for Plugin {}

/// Why a library cannot be used as a plugin.
pub(crate) enum LoadError {
    /// It needs another library that is missing or too old.
    Dependency(String),
    /// It implements an unsupported version of the C API.
    Version(String),
    /// It is corrupt, is not a plugin, or failed to initialize.
    Broken(String),
}

/// Loads a shared library, which is never unloaded.
fn open(path: &Path) -> Result<ManuallyDrop<libloading::Library>, LoadError> {
    if Elf::open(path).is_some_and(|elf| elf.is_truncated()) {
        return Err(LoadError::Broken("the file is truncated".into()));
    }
    // SAFETY: loading runs the library's initializers. It is XLA's or NVIDIA's, or one that the user named.
    let library = unsafe { libloading::Library::new(path) }.map_err(|error| {
        let detail = std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
        let dependency_signs = ["cannot open shared object file", "not found (required by", "Library not loaded"];
        match dependency_signs.iter().any(|sign| detail.contains(sign)) {
            true => LoadError::Dependency(detail),
            false => LoadError::Broken(detail),
        }
    })?;
    Ok(ManuallyDrop::new(library))
}

/// Loads a library that a plugin will later open by name, and returns whether that worked.
pub(crate) fn preload(path: &Path) -> bool {
    open(path).is_ok()
}

impl Plugin {
    /// Loads and initializes the library at the absolute `path`, for the rest of the process.
    pub fn load(path: &Path) -> Result<Self, LoadError> {
        static INITIALIZED: Mutex<Vec<Plugin>> = Mutex::new(Vec::new());
        let mut initialized = INITIALIZED.lock().unwrap_or_else(PoisonError::into_inner);
        let no_api = || LoadError::Broken("it is not a PJRT plugin: it does not provide `GetPjrtApi`".into());
        let library = open(path)?;
        // SAFETY: this is the signature that the PJRT specification gives the symbol.
        let entry = unsafe { library.get::<unsafe extern "C" fn() -> *const sys::Api>(b"GetPjrtApi") };
        let entry = entry.map_err(|_| no_api())?;
        // SAFETY: the table lives as long as the library, which is never unloaded.
        let plugin = Self(unsafe { entry().as_ref() }.ok_or_else(no_api)?);
        let (major, minor) = plugin.api_version();
        if major != 0 || minor < OLDEST_MINOR_VERSION {
            let needed = format!("axtree needs 0.{OLDEST_MINOR_VERSION} or a later 0.x");
            return Err(LoadError::Version(format!("it has PJRT C API {major}.{minor}; {needed}")));
        }
        if !initialized.iter().any(|earlier| std::ptr::eq(earlier.0, plugin.0)) {
            // SAFETY: the struct has no pointers.
            let started = unsafe { plugin.call(&mut sys::PJRT_Plugin_Initialize_Args::default()) };
            started.map_err(|error| LoadError::Broken(error.to_string()))?;
            initialized.push(plugin);
        }
        Ok(plugin)
    }

    pub fn api_version(self) -> (i32, i32) {
        (self.0.major_version, self.0.minor_version)
    }

    /// The head of the linked list of the plugin's extensions, or null.
    pub(super) fn extensions(self) -> Handle {
        self.0.extension_start
    }

    /// The plugin's function that takes the argument struct `A` and returns `R`, if the plugin has it.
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
        // XLA reports a failure to allocate a temporary with the code INTERNAL, so only the text identifies it.
        let is_out_of_memory = code.code == sys::PJRT_Error_Code_RESOURCE_EXHAUSTED || text.contains("Out of memory");
        Some(if is_out_of_memory {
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
