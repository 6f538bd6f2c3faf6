//! Clients and their devices.

use super::description::DeviceDescription;
use super::ffi::Kernel;
use super::key_value;
use super::options::{OptionValue, named_values};
use super::plugin::{Plugin, copied, string};
use super::sys::{self, Handle};
use crate::error::{Result, ensure};
use crate::job::member;

/// A plugin's connection to its devices.
pub(crate) struct Client {
    pub(super) plugin: Plugin,
    pub(super) handle: Handle,
    pub platform: String,
    pub version: String,
    /// The devices of this process. There is at least one.
    pub devices: Vec<PjrtDevice>,
    /// The devices of the job's other hosts. They are numbered after the local devices.
    pub remote_devices: Vec<DeviceDescription>,
}

/// A device of this process.
pub(crate) struct PjrtDevice {
    pub(super) handle: Handle,
    description: DeviceDescription,
}

impl std::ops::Deref for PjrtDevice {
    type Target = DeviceDescription;

    fn deref(&self) -> &DeviceDescription {
        &self.description
    }
}

// SAFETY: PJRT clients and their devices are thread-safe.
unsafe impl Send for Client {}
// SAFETY: as above.
unsafe impl Sync for Client {}

impl Client {
    /// Creates a client that lives for the rest of the process. In a job, this waits for the other hosts' clients.
    pub fn create(plugin: Plugin, settings: &[(&'static str, OptionValue)]) -> Result<&'static Self> {
        let options = named_values(settings);
        let mut create = sys::PJRT_Client_Create_Args {
            create_options: options.as_ptr(),
            num_options: options.len(),
            ..Default::default()
        };
        if let Some(member) = member() {
            key_value::provide(&mut create, member);
        }
        // SAFETY: the options outlive the call, and the callbacks and their argument last as long as the process.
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
            // SAFETY: the devices live as long as the client.
            let description = unsafe { DeviceDescription::of_device(plugin, handle) }?;
            Ok(PjrtDevice { handle, description })
        };
        let mut remote_devices = Vec::new();
        if member().is_some() {
            let mut all = sys::PJRT_Client_Devices_Args { client, ..Default::default() };
            // SAFETY: the client is live, and owns the list and the devices in it.
            unsafe {
                plugin.call(&mut all)?;
                for device in
                    copied(all.devices, all.num_devices).into_iter().filter(|device| !handles.contains(device))
                {
                    remote_devices.push(DeviceDescription::of_device(plugin, device)?);
                }
            }
        }
        let devices = handles.into_iter().map(describe).collect::<Result<_>>()?;
        Ok(Box::leak(Box::new(Self { plugin, handle: client, platform, version, devices, remote_devices })))
    }

    /// The description of the device with this number, which may belong to any host.
    pub fn description(&self, device: usize) -> &DeviceDescription {
        self.devices
            .get(device)
            .map_or_else(|| &self.remote_devices[device - self.devices.len()], |local| &local.description)
    }

    pub fn api_version(&self) -> (i32, i32) {
        self.plugin.api_version()
    }

    /// Registers the kernel `K`, so that programs on this CPU client can call it.
    pub fn register<K: Kernel>(&self) -> Result<()> {
        self.plugin.register::<K>()
    }

    pub fn is_cpu(&self) -> bool {
        self.platform == "cpu"
    }
}
