//! Mapping host memory for DMA, which the real CPU plugin does not support.
//!
//! | `STANDIN_DMA` | the plugin |
//! |---|---|
//! | `present` | maps memory |
//! | `refused` | has `DmaMap`, but the call fails |
//! | `absent` | has no `DmaMap` |
//! | `alone` | maps memory, but has no `CopyRawToHost` to download part of a buffer |
//!
//! In every mode, each transfer is logged as `up` or `down`, then `mapped` or `plain`, then its size in bytes. A
//! successful mapping is logged as `map BYTES`.

use std::ops::Range;
use std::sync::Mutex;

use crate::layers::Layers;
use crate::log::log;
use crate::sys::{self, Handle};
use crate::variable;

static MAPPED: Mutex<Vec<Range<usize>>> = Mutex::new(Vec::new());

fn note(direction: &str, start: *const u8, len: usize) {
    let is_mapped =
        MAPPED.lock().unwrap().iter().any(|range| range.start <= start.addr() && start.addr() + len <= range.end);
    log(format!("{direction} {} {len}", if is_mapped { "mapped" } else { "plain" }));
}

pub fn install(layers: &mut Layers) {
    let Some(mode) = variable::<String>("STANDIN_DMA") else { return };
    // SAFETY: here and below, the caller passes valid arguments.
    layers.hook(|args: &mut sys::PJRT_Client_BufferFromHostBuffer_Args, below| unsafe {
        below.call(args)?;
        below.size_of(args.buffer).map(|len| note("up", args.data, len))
    });
    layers.hook(|args: &mut sys::PJRT_AsyncHostToDeviceTransferManager_TransferData_Args, below| {
        note("up", args.data, args.transfer_size as usize);
        // SAFETY: as above.
        unsafe { below.call(args) }
    });
    layers.hook(|args: &mut sys::PJRT_Buffer_ToHostBuffer_Args, below| {
        note("down", args.dst, args.dst_size);
        // SAFETY: as above.
        unsafe { below.call(args) }
    });
    layers.hook(|args: &mut sys::PJRT_Buffer_CopyRawToHost_Args, below| {
        note("down", args.dst, args.transfer_size as usize);
        // SAFETY: as above.
        unsafe { below.call(args) }
    });
    match mode.as_str() {
        "refused" => return,
        "absent" => return layers.replace::<sys::PJRT_Client_DmaMap_Args, Handle>(None),
        "alone" => layers.replace::<sys::PJRT_Buffer_CopyRawToHost_Args, Handle>(None),
        other => assert_eq!(other, "present", "STANDIN_DMA"),
    }
    layers.hook(|args: &mut sys::PJRT_Client_DmaMap_Args, _| {
        MAPPED.lock().unwrap().push(args.data.addr()..args.data.addr() + args.size);
        log(format!("map {}", args.size));
        Ok(())
    });
}
