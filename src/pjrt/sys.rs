//! The part of `pjrt_c_api.h` that we use, as of version 0.81. Later versions only append fields to its structs, so
//! these layouts also work with newer plugins.

#![allow(non_camel_case_types)]

use std::ffi::{c_int, c_void};

/// A pointer to one of PJRT's opaque objects.
pub type Handle = *mut c_void;

/// The function with which a callback creates a plugin error, from a code and a message.
pub type PJRT_CallbackError = unsafe extern "C" fn(c_int, *const u8, usize) -> Handle;

/// The head of the table that `GetPjrtApi` returns. The function pointers follow it.
#[repr(C)]
pub struct Api {
    pub struct_size: usize,
    pub extension_start: Handle,
    version_struct_size: usize,
    version_extension_start: Handle,
    pub major_version: c_int,
    pub minor_version: c_int,
}

/// The argument struct of one function of the table.
pub trait Call {
    /// The function's index in the table.
    const SLOT: usize;
}

/// Declares structs that start with PJRT's common header. `= slot` marks a struct as the argument of the function at
/// that index.
macro_rules! structs {
    ($($name:ident $(= $slot:literal)? { $($field:ident: $ty:ty),* $(,)? })*) => {
        $(
            #[repr(C)]
            pub struct $name {
                pub struct_size: usize,
                pub extension_start: Handle,
                $(pub $field: $ty,)*
            }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: every field is an integer, a bool, a raw pointer or an optional
                    // function pointer, and zero is a value of each.
                    Self { struct_size: size_of::<Self>(), ..unsafe { std::mem::zeroed() } }
                }
            }

            $(impl Call for $name { const SLOT: usize = $slot; })?
        )*

        /// C assertions that hold if these declarations agree with the header.
        #[cfg(test)]
        fn layout_assertions() -> Vec<String> {
            let mut facts = Vec::new();
            $(
                let name = stringify!($name);
                facts.push(format!("sizeof({name}) == {}", size_of::<$name>()));
                $(
                    let field = stringify!($field).trim_end_matches('_');
                    facts.push(format!("offsetof({name}, {field}) == {}", std::mem::offset_of!($name, $field)));
                    if field != "tiled" {
                        facts.push(format!("sizeof((({name}*)0)->{field}) == {}", size_of::<$ty>()));
                    }
                )*
                $(
                    let offset = size_of::<Api>() + size_of::<Handle>() * $slot;
                    facts.push(format!("offsetof(PJRT_Api, {}) == {offset}", name.trim_end_matches("_Args")));
                )?
            )*
            facts
        }
    };
}

structs! {
    PJRT_NamedValue { name: *const u8, name_size: usize, type_: c_int, int64_value: i64, value_size: usize }
    PJRT_Program { code: *const u8, code_size: usize, format: *const u8, format_size: usize }
    PJRT_ExecuteOptions {
        send_callbacks: Handle, recv_callbacks: Handle, num_send_ops: usize, num_recv_ops: usize, launch_id: c_int,
        non_donatable_input_indices: *const i64, num_non_donatable_input_indices: usize, context: Handle,
        call_location: *const u8, num_tasks: usize, task_ids: Handle, incarnation_ids: Handle,
    }
    PJRT_Buffer_MemoryLayout_Tiled {
        minor_to_major: *const i64, minor_to_major_size: usize, tile_dims: *const i64, tile_dim_sizes: *const usize,
        num_tiles: usize,
    }
    PJRT_ShapeSpec { dims: *const i64, num_dims: usize, element_type: c_int }
    PJRT_Buffer_MemoryLayout { tiled: PJRT_Buffer_MemoryLayout_Tiled, type_: c_int }
    PJRT_KeyValueGetCallback_Args {
        key: *const u8, key_size: usize, timeout_in_ms: c_int, callback_error: *const PJRT_CallbackError,
        user_arg: Handle, value: *mut u8, value_size: usize,
        value_deleter_callback: Option<unsafe extern "C" fn(*mut u8)>,
    }
    PJRT_KeyValueTryGetCallback_Args {
        key: *const u8, key_size: usize, callback_error: *const PJRT_CallbackError, user_arg: Handle, value: *mut u8,
        value_size: usize, value_deleter_callback: Option<unsafe extern "C" fn(*mut u8)>,
    }
    PJRT_KeyValuePutCallback_Args {
        key: *const u8, key_size: usize, value: *const u8, value_size: usize,
        callback_error: *const PJRT_CallbackError, user_arg: Handle,
    }

    PJRT_Error_Destroy_Args = 0 { error: Handle }
    PJRT_Error_Message_Args = 1 { error: Handle, message: *const u8, message_size: usize }
    PJRT_Error_GetCode_Args = 2 { error: Handle, code: c_int }
    PJRT_Plugin_Initialize_Args = 3 {}
    PJRT_Event_Destroy_Args = 5 { event: Handle }
    PJRT_Event_IsReady_Args = 6 { event: Handle, is_ready: bool }
    PJRT_Event_Await_Args = 8 { event: Handle }
    PJRT_Event_OnReady_Args = 9 {
        event: Handle, callback: Option<unsafe extern "C" fn(Handle, *mut c_void)>, user_arg: *mut c_void,
    }
    PJRT_Client_Create_Args = 10 {
        create_options: *const PJRT_NamedValue, num_options: usize, kv_get_callback: Handle, kv_get_user_arg: Handle,
        kv_put_callback: Handle, kv_put_user_arg: Handle, client: Handle, kv_try_get_callback: Handle,
        kv_try_get_user_arg: Handle,
    }
    PJRT_Client_PlatformName_Args = 12 { client: Handle, platform_name: *const u8, platform_name_size: usize }
    PJRT_Client_PlatformVersion_Args = 14 { client: Handle, platform_version: *const u8, platform_version_size: usize }
    PJRT_Client_Devices_Args = 15 { client: Handle, devices: *const Handle, num_devices: usize }
    PJRT_Client_AddressableDevices_Args = 16 {
        client: Handle, addressable_devices: *const Handle, num_addressable_devices: usize,
    }
    PJRT_Client_Compile_Args = 20 {
        client: Handle, program: *const PJRT_Program, compile_options: *const u8, compile_options_size: usize,
        executable: Handle,
    }
    PJRT_Client_BufferFromHostBuffer_Args = 22 {
        client: Handle, data: *const u8, type_: c_int, dims: *const i64, num_dims: usize, byte_strides: *const i64,
        num_byte_strides: usize, host_buffer_semantics: c_int, device: Handle, memory: Handle, device_layout: Handle,
        done_with_host_buffer: Handle, buffer: Handle,
    }
    PJRT_DeviceDescription_Id_Args = 23 { device_description: Handle, id: c_int }
    PJRT_DeviceDescription_ProcessIndex_Args = 24 { device_description: Handle, process_index: c_int }
    PJRT_DeviceDescription_Attributes_Args = 25 {
        device_description: Handle, num_attributes: usize, attributes: *const PJRT_NamedValue,
    }
    PJRT_DeviceDescription_Kind_Args = 26 { device_description: Handle, device_kind: *const u8, device_kind_size: usize }
    PJRT_Device_GetDescription_Args = 29 { device: Handle, device_description: Handle }
    PJRT_Device_LocalHardwareId_Args = 31 { device: Handle, local_hardware_id: c_int }
    PJRT_Device_DefaultMemory_Args = 33 { device: Handle, memory: Handle }
    PJRT_Executable_Destroy_Args = 40 { executable: Handle }
    PJRT_Executable_NumOutputs_Args = 44 { executable: Handle, num_outputs: usize }
    PJRT_Executable_OptimizedProgram_Args = 48 { executable: Handle, program: *mut PJRT_Program }
    PJRT_Executable_Serialize_Args = 49 {
        executable: Handle, serialized_bytes: *const u8, serialized_bytes_size: usize, serialized_executable: Handle,
        serialized_executable_deleter: Option<unsafe extern "C" fn(Handle)>,
    }
    PJRT_LoadedExecutable_Destroy_Args = 50 { executable: Handle }
    PJRT_LoadedExecutable_GetExecutable_Args = 51 { loaded_executable: Handle, executable: Handle }
    PJRT_LoadedExecutable_Execute_Args = 55 {
        executable: Handle, options: *mut PJRT_ExecuteOptions, argument_lists: *const *const Handle,
        num_devices: usize, num_args: usize, output_lists: *const *mut Handle, device_complete_events: *mut Handle,
        execute_device: Handle,
    }
    PJRT_Executable_DeserializeAndLoad_Args = 56 {
        client: Handle, serialized_executable: *const u8, serialized_executable_size: usize, loaded_executable: Handle,
        overridden_serialized_compile_options: *const u8, overridden_serialized_compile_options_size: usize,
    }
    PJRT_Buffer_Destroy_Args = 58 { buffer: Handle }
    PJRT_Buffer_GetMemoryLayout_Args = 63 { buffer: Handle, layout: PJRT_Buffer_MemoryLayout }
    PJRT_Buffer_OnDeviceSizeInBytes_Args = 64 { buffer: Handle, on_device_size_in_bytes: usize }
    PJRT_Buffer_CopyToDevice_Args = 69 { buffer: Handle, dst_device: Handle, dst_buffer: Handle }
    PJRT_Buffer_ToHostBuffer_Args = 70 {
        src: Handle, host_layout: *mut PJRT_Buffer_MemoryLayout, dst: *mut u8, dst_size: usize, event: Handle,
    }
    PJRT_Buffer_ReadyEvent_Args = 72 { buffer: Handle, event: Handle }
    PJRT_Buffer_IncreaseExternalReferenceCount_Args = 74 { buffer: Handle }
    PJRT_Buffer_DecreaseExternalReferenceCount_Args = 75 { buffer: Handle }
    PJRT_Buffer_OpaqueDeviceMemoryDataPointer_Args = 76 { buffer: Handle, device_memory_ptr: Handle }
    PJRT_TopologyDescription_Create_Args = 82 {
        topology_name: *const u8, topology_name_size: usize, create_options: *const PJRT_NamedValue,
        num_options: usize, topology: Handle,
    }
    PJRT_TopologyDescription_Destroy_Args = 83 { topology: Handle }
    PJRT_TopologyDescription_GetDeviceDescriptions_Args = 86 {
        topology: Handle, descriptions: *const Handle, num_descriptions: usize,
    }
    PJRT_Compile_Args = 89 {
        topology: Handle, program: *const PJRT_Program, compile_options: *const u8, compile_options_size: usize,
        client: Handle, executable: Handle,
    }
    PJRT_Client_CreateViewOfDeviceBuffer_Args = 93 {
        client: Handle, device_buffer_ptr: Handle, dims: *const i64, num_dims: usize, element_type: c_int,
        layout: *mut PJRT_Buffer_MemoryLayout, device: Handle, on_delete_callback: Option<extern "C" fn(Handle, Handle)>,
        on_delete_callback_arg: Handle, stream: isize, buffer: Handle, memory: Handle,
    }
    PJRT_Executable_GetCompiledMemoryStats_Args = 96 {
        executable: Handle, generated_code_size_in_bytes: i64, argument_size_in_bytes: i64, output_size_in_bytes: i64,
        alias_size_in_bytes: i64, temp_size_in_bytes: i64, host_generated_code_size_in_bytes: i64,
        host_argument_size_in_bytes: i64, host_output_size_in_bytes: i64, host_alias_size_in_bytes: i64,
        host_temp_size_in_bytes: i64, peak_memory_in_bytes: i64,
    }
    PJRT_Buffer_CopyRawToHost_Args = 100 { buffer: Handle, dst: *mut u8, offset: i64, transfer_size: i64, event: Handle }
    PJRT_AsyncHostToDeviceTransferManager_Destroy_Args = 101 { transfer_manager: Handle }
    PJRT_AsyncHostToDeviceTransferManager_TransferData_Args = 102 {
        transfer_manager: Handle, buffer_index: c_int, data: *const u8, offset: i64, transfer_size: i64,
        is_last_transfer: bool, done_with_h2d_transfer: Handle,
    }
    PJRT_Client_CreateBuffersForAsyncHostToDevice_Args = 103 {
        client: Handle, shape_specs: *const PJRT_ShapeSpec, num_shape_specs: usize, device_layouts: Handle,
        num_device_layouts: usize, memory: Handle, transfer_manager: Handle,
    }
    PJRT_AsyncHostToDeviceTransferManager_RetrieveBuffer_Args = 104 {
        transfer_manager: Handle, buffer_index: c_int, buffer_out: Handle,
    }
    PJRT_Client_DmaMap_Args = 110 { client: Handle, data: *mut u8, size: usize }
}

macro_rules! constants {
    ($($name:ident = $value:literal,)*) => {
        $(#[allow(non_upper_case_globals)] pub const $name: c_int = $value;)*

        #[cfg(test)]
        const CONSTANT_ASSERTIONS: &[&str] = &[$(concat!(stringify!($name), " == ", $value)),*];
    };
}

constants! {
    PJRT_Error_Code_RESOURCE_EXHAUSTED = 8,
    PJRT_Error_Code_DEADLINE_EXCEEDED = 4,
    PJRT_Error_Code_NOT_FOUND = 5,
    PJRT_Error_Code_UNAVAILABLE = 14,
    PJRT_NamedValue_kString = 0,
    PJRT_NamedValue_kInt64 = 1,
    PJRT_NamedValue_kInt64List = 2,
    PJRT_NamedValue_kFloat = 3,
    PJRT_NamedValue_kBool = 4,
    PJRT_HostBufferSemantics_kImmutableOnlyDuringCall = 0,
    PJRT_HostBufferSemantics_kImmutableUntilTransferCompletes = 1,
    PJRT_HostBufferSemantics_kImmutableZeroCopy = 2,
    PJRT_HostBufferSemantics_kMutableZeroCopy = 3,
    PJRT_Buffer_MemoryLayout_Type_Tiled = 0,
    PJRT_Buffer_Type_PRED = 1,
    PJRT_Buffer_Type_S8 = 2,
    PJRT_Buffer_Type_S16 = 3,
    PJRT_Buffer_Type_S32 = 4,
    PJRT_Buffer_Type_S64 = 5,
    PJRT_Buffer_Type_U8 = 6,
    PJRT_Buffer_Type_U16 = 7,
    PJRT_Buffer_Type_U32 = 8,
    PJRT_Buffer_Type_U64 = 9,
    PJRT_Buffer_Type_F16 = 10,
    PJRT_Buffer_Type_F32 = 11,
    PJRT_Buffer_Type_F64 = 12,
    PJRT_Buffer_Type_BF16 = 13,
    PJRT_Buffer_Type_F8E5M2 = 16,
    PJRT_Buffer_Type_F8E4M3FN = 17,
}

/// C source that compiles only if the declarations here agree with `pjrt_c_api.h`.
#[cfg(test)]
pub(crate) fn header_check() -> String {
    let facts = layout_assertions().into_iter().chain(CONSTANT_ASSERTIONS.iter().map(|fact| fact.to_string()));
    let asserts: String = facts.map(|fact| format!("_Static_assert({fact}, \"{fact}\");\n")).collect();
    format!("#include \"pjrt_c_api.h\"\n{asserts}")
}
