//! A device that does not store arrays in row-major order.
//!
//! `STANDIN_COLUMN_MAJOR` is a size in bytes. An array of at least that size, with two or more dimensions, is reported
//! as column-major. Any call that depends on its byte order, and would scramble it on such a device, returns an error.

use std::sync::Mutex;

use crate::errors::{Error, Result};
use crate::layers::{Below, Layers};
use crate::sys::{self, Handle};
use crate::variable;

const FAILED_PRECONDITION: i32 = 9;
static FIRST_IS_FASTEST: [i64; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

/// The transfer managers whose buffer is column-major.
static MANAGERS: Mutex<Vec<usize>> = Mutex::new(Vec::new());

fn scrambled(what: &str) -> Result {
    Err(Error::new(FAILED_PRECONDITION, format!("{what} would be column-major")))
}

pub fn install(layers: &mut Layers) {
    let Some(least) = variable::<usize>("STANDIN_COLUMN_MAJOR") else { return };
    let is_column_major = move |below: Below, buffer: Handle| -> Result<bool> {
        let mut args = sys::PJRT_Buffer_GetMemoryLayout_Args { buffer, ..Default::default() };
        // SAFETY: here and below, the plugin's caller passes valid arguments, including the buffer.
        unsafe { below.call(&mut args).and_then(|()| below.size_of(buffer)) }
            .map(|bytes| args.layout.tiled.minor_to_major_size > 1 && bytes >= least)
    };
    layers.hook(move |args: &mut sys::PJRT_Buffer_GetMemoryLayout_Args, below| {
        // SAFETY: as above.
        unsafe { below.call(args) }?;
        if is_column_major(below, args.buffer)? {
            args.layout.tiled.minor_to_major = FIRST_IS_FASTEST[..args.layout.tiled.minor_to_major_size].as_ptr();
        }
        Ok(())
    });
    // SAFETY: as above.
    layers.hook(move |args: &mut sys::PJRT_Buffer_ToHostBuffer_Args, below| unsafe {
        let asks_for_rows = args.host_layout.as_ref().is_some_and(|layout| {
            let rank = layout.tiled.minor_to_major_size;
            (0..rank).all(|index| *layout.tiled.minor_to_major.add(index) == (rank - 1 - index) as i64)
        });
        if !asks_for_rows && is_column_major(below, args.src)? { scrambled("this download") } else { below.call(args) }
    });
    // SAFETY: as above.
    layers.hook(move |args: &mut sys::PJRT_Buffer_CopyRawToHost_Args, below| unsafe {
        if is_column_major(below, args.buffer)? { scrambled("these raw bytes") } else { below.call(args) }
    });
    // SAFETY: as above.
    layers.hook(move |args: &mut sys::PJRT_Buffer_OpaqueDeviceMemoryDataPointer_Args, below| unsafe {
        if is_column_major(below, args.buffer)? { scrambled("this memory") } else { below.call(args) }
    });
    layers.hook(move |args: &mut sys::PJRT_AsyncHostToDeviceTransferManager_RetrieveBuffer_Args, below| {
        // SAFETY: as above.
        unsafe { below.call(args) }?;
        let mut managers = MANAGERS.lock().unwrap();
        managers.retain(|&earlier| earlier != args.transfer_manager.addr());
        managers.extend(is_column_major(below, args.buffer_out)?.then_some(args.transfer_manager.addr()));
        Ok(())
    });
    // SAFETY: as above.
    layers.hook(|args: &mut sys::PJRT_AsyncHostToDeviceTransferManager_TransferData_Args, below| unsafe {
        let is_scrambled = MANAGERS.lock().unwrap().contains(&args.transfer_manager.addr());
        if is_scrambled { scrambled("this piece") } else { below.call(args) }
    });
}
