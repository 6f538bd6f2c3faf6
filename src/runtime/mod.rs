//! The process-wide XLA runtime: its plugin, its devices, their memory, and its executables.

mod address_space;
mod attempt;
mod config;
mod device;
mod disk_cache;
mod download;
mod environment;
mod executables;
mod hardware;
mod install;
mod integrity;
mod joining;
pub(crate) mod kernels;
mod mesh;
mod mesh_order;
mod nvidia;
mod package;
mod parallel;
mod parts;
mod placement;
mod python;
mod region;
mod search;
mod settings;
mod staging;
mod startup;
mod storage;
mod target;
mod upload;

pub(crate) use attempt::Attempt;
pub use config::{Config, Platform};
pub use device::Device;
pub(crate) use disk_cache::ProgramId;
pub(crate) use download::ByteSink;
pub(crate) use hardware::{Hardware, cpu_facts};
pub use mesh::{Mesh, Sharding};
pub(crate) use parts::HostPart;
pub(crate) use placement::{Constraint, DeviceGrid, Placement, Split};
pub(crate) use region::Region;
pub(crate) use settings::plugin_cache;
pub(crate) use staging::staging_or_reason;
pub(crate) use startup::{attempts, runtime};
pub(crate) use storage::Storage;
pub use target::Target;
pub(crate) use upload::UploadSource;

#[cfg(test)]
mod tests {
    use std::process::Command;

    #[test]
    fn declarations_match_the_header_in_the_cpu_wheel() {
        let include = super::Platform::Cpu.install().unwrap().with_file_name("include");
        let folder = tempfile::tempdir().unwrap();
        let source = folder.path().join("check.c");
        std::fs::write(&source, crate::pjrt::header_check()).unwrap();
        let compiler = Command::new("cc").arg("-fsyntax-only").arg("-I").arg(include).arg(source).output().unwrap();
        assert!(compiler.status.success(), "{}", String::from_utf8_lossy(&compiler.stderr));
    }
}
