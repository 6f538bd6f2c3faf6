//! A device that is in use by another process. While the file named by `STANDIN_IN_USE` exists, the plugin fails to
//! initialize, with the same message as libtpu.

use std::path::PathBuf;

use crate::errors::Error;
use crate::layers::Layers;
use crate::{sys, variable};

const ABORTED: i32 = 10;

pub fn install(layers: &mut Layers) {
    let Some(lock) = variable::<PathBuf>("STANDIN_IN_USE") else { return };
    layers.hook(move |args: &mut sys::PJRT_Plugin_Initialize_Args, below| match lock.exists() {
        true => Err(Error::new(ABORTED, "The TPU is already in use by process with pid 4242.")),
        // SAFETY: the struct has no pointers.
        false => unsafe { below.call(args) },
    });
}
