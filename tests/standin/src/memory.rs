//! A device with little memory. `STANDIN_MEMORY` is the limit, in bytes, on the total size of all buffers.
//!
//! An upload that would exceed the limit fails. So does a launch whose outputs exceed it, unless an input was donated.

use std::collections::BTreeMap;
use std::sync::Mutex;

use crate::errors::{Error, Result};
use crate::events::finish;
use crate::layers::{Below, Layers};
use crate::sys::{self, Call, Handle};
use crate::variable;

structs! {
    PJRT_Buffer_IsDeleted_Args = 68 { buffer: Handle, is_deleted: bool }
}

/// The size of each buffer, by its handle.
static LIVE: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

fn check_room(limit: usize, bytes: usize) -> Result {
    match LIVE.lock().unwrap().values().sum::<usize>() + bytes <= limit {
        true => Ok(()),
        false => Err(Error::new(sys::PJRT_Error_Code_RESOURCE_EXHAUSTED, format!("cannot allocate {bytes} bytes"))),
    }
}

/// # Safety
/// `dims` must point at `rank` sizes.
unsafe fn bytes_of(dims: *const i64, rank: usize, element_type: i32) -> usize {
    let width = match element_type {
        sys::PJRT_Buffer_Type_S64 | sys::PJRT_Buffer_Type_U64 | sys::PJRT_Buffer_Type_F64 => 8,
        sys::PJRT_Buffer_Type_S32 | sys::PJRT_Buffer_Type_U32 | sys::PJRT_Buffer_Type_F32 => 4,
        sys::PJRT_Buffer_Type_S16
        | sys::PJRT_Buffer_Type_U16
        | sys::PJRT_Buffer_Type_F16
        | sys::PJRT_Buffer_Type_BF16 => 2,
        _ => 1,
    };
    // SAFETY: the caller meets this function's safety requirements.
    (0..rank).map(|dim| unsafe { *dims.add(dim) } as usize).product::<usize>() * width
}

/// # Safety
/// `buffer` must be live.
unsafe fn count(below: Below, buffer: Handle) -> Result {
    // SAFETY: the caller meets this function's safety requirements.
    unsafe { below.size_of(buffer) }.map(|bytes| _ = LIVE.lock().unwrap().insert(buffer.addr(), bytes))
}

/// # Safety
/// There must be a list of `len` handles for each of the `devices`.
unsafe fn flattened(lists: *const *const Handle, devices: usize, len: usize) -> Vec<Handle> {
    // SAFETY: the caller meets this function's safety requirements.
    (0..devices * len).map(|index| unsafe { *(*lists.add(index / len)).add(index % len) }).collect()
}

pub fn install(layers: &mut Layers) {
    let Some(limit) = variable::<usize>("STANDIN_MEMORY") else { return };
    // SAFETY: here and below, the caller passes valid arguments.
    layers.hook(move |args: &mut sys::PJRT_Client_BufferFromHostBuffer_Args, below| unsafe {
        check_room(limit, bytes_of(args.dims, args.num_dims, args.type_))?;
        below.call(args).and_then(|()| count(below, args.buffer))
    });
    // SAFETY: as above.
    layers.hook(move |args: &mut sys::PJRT_Client_CreateBuffersForAsyncHostToDevice_Args, below| unsafe {
        let shape = &*args.shape_specs;
        check_room(limit, bytes_of(shape.dims, shape.num_dims, shape.element_type)).and_then(|()| below.call(args))
    });
    // SAFETY: as above.
    layers.hook(|args: &mut sys::PJRT_AsyncHostToDeviceTransferManager_RetrieveBuffer_Args, below| unsafe {
        below.call(args).and_then(|()| count(below, args.buffer_out))
    });
    layers.hook(|args: &mut sys::PJRT_Buffer_Destroy_Args, below| {
        LIVE.lock().unwrap().remove(&args.buffer.addr());
        // SAFETY: as above.
        unsafe { below.call(args) }
    });
    // SAFETY: as above. We must destroy the outputs and events that the caller will not receive.
    layers.hook(move |args: &mut sys::PJRT_LoadedExecutable_Execute_Args, below| unsafe {
        let mut get =
            sys::PJRT_LoadedExecutable_GetExecutable_Args { loaded_executable: args.executable, ..Default::default() };
        below.call(&mut get)?;
        let mut outputs = sys::PJRT_Executable_NumOutputs_Args { executable: get.executable, ..Default::default() };
        below.call(&mut outputs)?;
        below.call(&mut sys::PJRT_Executable_Destroy_Args { executable: get.executable, ..Default::default() })?;
        below.call(args)?;

        let mut has_donation = false;
        for buffer in flattened(args.argument_lists, args.num_devices, args.num_args) {
            let mut query = PJRT_Buffer_IsDeleted_Args { buffer, ..Default::default() };
            below.call(&mut query)?;
            has_donation |= query.is_deleted;
        }
        let outputs = flattened(args.output_lists.cast(), args.num_devices, outputs.num_outputs);
        let bytes = outputs.iter().map(|&buffer| below.size_of(buffer)).sum::<Result<usize>>()?;
        let Some(error) = check_room(limit, bytes).err().filter(|_| !has_donation) else {
            return outputs.into_iter().try_for_each(|buffer| count(below, buffer));
        };
        (0..args.num_devices).try_for_each(|device| finish(below, *args.device_complete_events.add(device)))?;
        for buffer in outputs {
            below.call(&mut sys::PJRT_Buffer_Destroy_Args { buffer, ..Default::default() })?;
        }
        Err(error)
    });
}
