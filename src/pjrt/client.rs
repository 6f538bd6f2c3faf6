//! Clients and their devices.

use super::ffi::Kernel;
use super::options::{Setting, named_values};
use super::plugin::{Plugin, copied, string};
use super::sys::{self, Handle};
use crate::error::{Result, ensure};

/// A plugin's connection to its devices.
pub(crate) struct Client {
    pub(super) plugin: Plugin,
    pub(super) handle: Handle,
    pub platform: String,
    pub version: String,
    /// Never empty.
    pub devices: Vec<Device>,
}

pub(crate) struct Device {
    pub(super) handle: Handle,
    /// What a device assignment calls it.
    pub id: i64,
    pub kind: String,
}

// SAFETY: PJRT clients and their devices are thread-safe.
unsafe impl Send for Client {}
// SAFETY: as above.
unsafe impl Sync for Client {}

impl Client {
    /// Creates a client that lives for the rest of the process.
    pub fn create(plugin: Plugin, settings: &[(&'static str, Setting)]) -> Result<&'static Self> {
        let options = named_values(settings);
        let mut create = sys::PJRT_Client_Create_Args {
            create_options: options.as_ptr(),
            num_options: options.len(),
            ..Default::default()
        };
        // SAFETY: the options outlive the call, and no callbacks are passed.
        unsafe { plugin.call(&mut create) }?;
        let client = create.client;
        let mut name = sys::PJRT_Client_PlatformName_Args { client, ..Default::default() };
        let mut version = sys::PJRT_Client_PlatformVersion_Args { client, ..Default::default() };
        let mut devices = sys::PJRT_Client_AddressableDevices_Args { client, ..Default::default() };
        // SAFETY: the client is live, and owns the strings and the list that it returns.
        let (platform, version, handles) = unsafe {
            plugin.call(&mut name)?;
            plugin.call(&mut version)?;
            plugin.call(&mut devices)?;
            (
                string(name.platform_name, name.platform_name_size),
                string(version.platform_version, version.platform_version_size),
                copied(devices.addressable_devices, devices.num_addressable_devices),
            )
        };
        ensure!(!handles.is_empty(), Plugin, "the {platform} plugin found no device");
        let describe = |handle| {
            let mut description = sys::PJRT_Device_GetDescription_Args { device: handle, ..Default::default() };
            let mut kind = sys::PJRT_DeviceDescription_Kind_Args::default();
            // SAFETY: the device and its description live as long as the client.
            unsafe {
                plugin.call(&mut description)?;
                kind.device_description = description.device_description;
                plugin.call(&mut kind)?;
                let id = device_id(plugin, description.device_description)?;
                Ok(Device { handle, id, kind: string(kind.device_kind, kind.device_kind_size) })
            }
        };
        let devices = handles.into_iter().map(describe).collect::<Result<_>>()?;
        Ok(Box::leak(Box::new(Self { plugin, handle: client, platform, version, devices })))
    }

    pub fn api_version(&self) -> (i32, i32) {
        self.plugin.api_version()
    }

    /// Lets programs on this CPU client call `K`.
    pub fn register<K: Kernel>(&self) -> Result<()> {
        self.plugin.register::<K>()
    }

    pub fn is_cpu(&self) -> bool {
        self.platform == "cpu"
    }
}

/// # Safety
/// `device_description` must be a live description of `plugin`.
pub(super) unsafe fn device_id(plugin: Plugin, device_description: Handle) -> Result<i64> {
    let mut args = sys::PJRT_DeviceDescription_Id_Args { device_description, ..Default::default() };
    // SAFETY: the caller's promise.
    unsafe { plugin.call(&mut args) }.map(|()| args.id.into())
}
