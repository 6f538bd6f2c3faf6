//! The PJRT function table: a copy of the real plugin's table, with the hooks of each behaviour layered on top.

use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::sync::OnceLock;

use crate::errors::{self, Error, Result, UNIMPLEMENTED};
use crate::sys::{Api, Call, Handle, PJRT_Buffer_OnDeviceSizeInBytes_Args};

/// The number of machine words in a table before its first function.
const HEAD: usize = size_of::<Api>() / size_of::<usize>();

type Hook = Box<dyn Fn(Handle, Below) -> Result + Send + Sync>;

pub struct Layers {
    real: Vec<usize>,
    table: Vec<usize>,
    /// The hooks of each function by slot, lowest layer first, each with the depth of its behaviour.
    hooks: HashMap<usize, Vec<(usize, Hook)>>,
    /// The depth of the behaviour that is being installed.
    depth: usize,
}

static LAYERS: OnceLock<Layers> = OnceLock::new();

/// Loads the real plugin, and returns its function table with `behaviours` installed.
pub fn table(real_plugin: impl FnOnce() -> String, behaviours: &[fn(&mut Layers)]) -> *const Api {
    let layers = LAYERS.get_or_init(|| {
        // SAFETY: the library is a PJRT plugin, which is never unloaded, and its table starts with its own size.
        let real = unsafe {
            let library = ManuallyDrop::new(libloading::Library::new(real_plugin()).expect("STANDIN_PLUGIN must load"));
            let api = library.get::<unsafe extern "C" fn() -> *const Api>(b"GetPjrtApi").expect("a PJRT plugin")();
            std::slice::from_raw_parts(api.cast::<usize>(), (*api).struct_size / size_of::<usize>()).to_vec()
        };
        let mut layers = Layers { table: real.clone(), real, hooks: HashMap::new(), depth: 0 };
        errors::install(&mut layers);
        for install in behaviours {
            install(&mut layers);
            layers.depth += 1;
        }
        layers
    });
    layers.table.as_ptr().cast()
}

impl Layers {
    /// Installs `hook` for the PJRT function that takes `A`. The hook receives the layers below it, and may call them.
    pub fn hook<A: Call>(&mut self, hook: impl Fn(&mut A, Below) -> Result + Send + Sync + 'static) {
        unsafe extern "C" fn entry<A: Call>(args: *mut A) -> Handle {
            // SAFETY: the plugin's caller passes valid arguments.
            errors::hand_over(unsafe { Below(usize::MAX).call(&mut *args) })
        }
        // SAFETY: a function's hooks are called only with its own arguments.
        let erased = move |args: Handle, below| hook(unsafe { &mut *args.cast::<A>() }, below);
        self.hooks.entry(A::SLOT).or_default().push((self.depth, Box::new(erased)));
        self.replace::<A, Handle>(Some(entry::<A>));
    }

    /// Puts `function` in the table. With `None`, the plugin appears not to have that function.
    pub fn replace<A: Call, R>(&mut self, function: Option<unsafe extern "C" fn(*mut A) -> R>) {
        self.table[HEAD + A::SLOT] = function.map_or(0, |function| function as usize);
    }
}

/// The real plugin's function that takes `A`.
///
/// # Safety
/// `R` must be its return type.
pub unsafe fn real<A: Call, R>() -> Option<unsafe extern "C" fn(*mut A) -> R> {
    let address = LAYERS.wait().real.get(HEAD + A::SLOT)?;
    // SAFETY: a slot holds a function or null.
    unsafe { std::ptr::from_ref(address).cast::<Option<_>>().read() }
}

/// The plugin as one behaviour sees it: the real plugin, plus the behaviours that were installed earlier.
#[derive(Clone, Copy)]
pub struct Below(usize);

impl Below {
    /// # Safety
    /// The pointers in `args` must meet the requirements that `pjrt_c_api.h` states for that function.
    pub unsafe fn call<A: Call>(self, args: &mut A) -> Result {
        let hooks = LAYERS.wait().hooks.get(&A::SLOT).into_iter().flatten();
        if let Some((depth, hook)) = hooks.rev().find(|(depth, _)| *depth < self.0) {
            return hook(std::ptr::from_mut(args).cast(), Self(*depth));
        }
        // SAFETY: the caller guarantees that `args` is valid. Every function except `PJRT_Error_Destroy` and
        // `PJRT_Error_Message` returns null or an error that we then own.
        unsafe {
            let function = real::<A, Handle>().ok_or_else(|| Error::new(UNIMPLEMENTED, std::any::type_name::<A>()))?;
            errors::take(function(args))
        }
    }

    /// # Safety
    /// `buffer` must be live.
    pub unsafe fn size_of(self, buffer: Handle) -> Result<usize> {
        let mut args = PJRT_Buffer_OnDeviceSizeInBytes_Args { buffer, ..Default::default() };
        // SAFETY: the caller meets this function's safety requirements.
        unsafe { self.call(&mut args) }.map(|()| args.on_device_size_in_bytes)
    }
}

/// Boxes an object of the stand-in, and returns a handle to it. The handle's lowest bit is set, which distinguishes it
/// from the real plugin's pointers.
pub fn own_handle<T>(object: T) -> Handle {
    const { assert!(align_of::<T>() > 1) };
    Box::into_raw(Box::new(object)).map_addr(|address| address | 1).cast()
}

/// The box behind a handle, if [`own_handle`] made it.
pub fn own_object<T>(handle: Handle) -> Option<*mut T> {
    (handle.addr() & 1 == 1).then(|| handle.map_addr(|address| address & !1).cast())
}
