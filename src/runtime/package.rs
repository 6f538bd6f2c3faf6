//! The Python wheels in which XLA's plugins are published. Using them does not run Python.

use std::env::consts::{ARCH, DLL_EXTENSION, OS};
use std::path::{Path, PathBuf};

use super::config::Platform;

/// The hashes of the CPU wheels for x86-64 and arm64.
const CPU_SHA256: [&str; 2] = [
    "55837b6b7b47daa717f2d9a5a03563ea0ceaa338d06a81a1e2d3f060d960decc",
    "8f613be6e891858f40d64f9799319502fff42689661944fc18a6ffd8210b30c9",
];

/// The wheel of one plugin.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Package {
    Cpu,
    Cuda12,
    Cuda13,
    Tpu,
}

/// How much of a package to install.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum InstallScope {
    Full,
    /// Only what compiling needs, without the large libraries for running programs.
    Compiler,
}

impl Package {
    pub fn platform(self) -> Platform {
        match self {
            Self::Cpu => Platform::Cpu,
            Self::Cuda12 | Self::Cuda13 => Platform::Cuda,
            Self::Tpu => Platform::Tpu,
        }
    }

    /// The pinned requirement, as pip takes it.
    pub fn requirement(self) -> &'static str {
        match self {
            Self::Cpu => "xla-cpu-pjrt==0.0.1",
            Self::Cuda12 => "jax-cuda12-pjrt==0.12.1",
            Self::Cuda13 => "jax-cuda13-pjrt==0.12.1",
            Self::Tpu => "libtpu==0.0.55",
        }
    }

    pub fn name(self) -> &'static str {
        self.requirement().split('=').next().unwrap_or_default()
    }

    /// The SHA-256 hashes that the wheel may have. If there are none, it is not checked.
    pub fn hashes(self) -> &'static [&'static str] {
        if self == Self::Cpu { &CPU_SHA256 } else { &[] }
    }

    /// The requirements of all wheels to install. They go in one folder, where the plugin looks for NVIDIA's libraries.
    pub fn requirements(self, scope: InstallScope) -> Vec<&'static str> {
        let (compiler, execution) = match self {
            Self::Cuda13 => (
                "nvidia-cuda-nvcc==13.5.37 nvidia-nvvm==13.5.79 nvidia-cuda-runtime==13.5.76 nvidia-nvjitlink==13.5.79",
                "nvidia-cublas~=13.0 nvidia-cuda-cupti~=13.0 nvidia-cuda-nvrtc~=13.0 nvidia-cudnn-cu13~=9.12 \
                 nvidia-cufft~=12.0 nvidia-cusolver~=12.0 nvidia-cusparse~=12.6 nvidia-nccl-cu13~=2.27 \
                 nvidia-nvshmem-cu13~=3.3",
            ),
            Self::Cuda12 => (
                "nvidia-cuda-nvcc-cu12~=12.6 nvidia-cuda-runtime-cu12~=12.1 nvidia-nvjitlink-cu12~=12.1",
                "nvidia-cublas-cu12~=12.1 nvidia-cuda-cupti-cu12~=12.1 nvidia-cuda-nvrtc-cu12~=12.1 \
                 nvidia-cudnn-cu12~=9.10 nvidia-cufft-cu12~=11.0 nvidia-cusolver-cu12~=11.4 \
                 nvidia-cusparse-cu12~=12.1 nvidia-nccl-cu12~=2.18 nvidia-nvshmem-cu12~=3.2",
            ),
            Self::Cpu | Self::Tpu => ("", ""),
        };
        let execution = if scope == InstallScope::Full { execution } else { "" };
        [self.requirement(), compiler, execution].into_iter().flat_map(str::split_whitespace).collect()
    }

    pub fn download_size(self, scope: InstallScope) -> &'static str {
        match (self.platform(), scope) {
            (Platform::Cpu, _) => "63 MB",
            (Platform::Tpu, _) => "150 MB",
            (Platform::Cuda, InstallScope::Compiler) => "300 MB",
            (Platform::Cuda, InstallScope::Full) => "a few GB",
        }
    }

    /// The name of the package's folder in axtree's cache.
    pub fn folder(self, scope: InstallScope) -> String {
        let is_compiler_only = scope == InstallScope::Compiler && self.platform() == Platform::Cuda;
        self.requirement().replace("==", "-") + if is_compiler_only { "-compiler" } else { "" }
    }

    /// The path of the plugin's library within its wheel.
    pub fn library(self) -> PathBuf {
        let stem = match self {
            Self::Cpu => "xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt",
            Self::Cuda12 => "jax_plugins/xla_cuda12/xla_cuda_plugin",
            Self::Cuda13 => "jax_plugins/xla_cuda13/xla_cuda_plugin",
            Self::Tpu => "libtpu/libtpu",
        };
        Path::new(stem).with_extension(DLL_EXTENSION)
    }

    /// The NVIDIA libraries that the plugin opens by name, each listed after its dependencies.
    pub fn nvidia_libraries(self, scope: InstallScope) -> Vec<&'static str> {
        let (compiler, execution) = match self {
            Self::Cuda13 => (
                "libcudart.so.13 libnvJitLink.so.13",
                "libnvrtc.so.13 libcublasLt.so.13 libcublas.so.13 libcupti.so.13 libcusparse.so.12 libcusolver.so.12 \
                 libcufft.so.12",
            ),
            Self::Cuda12 => (
                "libcudart.so.12 libnvJitLink.so.12",
                "libnvrtc.so.12 libcublasLt.so.12 libcublas.so.12 libcupti.so.12 libcusparse.so.12 libcusolver.so.11 \
                 libcufft.so.11",
            ),
            Self::Cpu | Self::Tpu => return Vec::new(),
        };
        let for_any_cuda = "libnccl.so.2 libnvshmem_host.so.3 libcudnn.so.9";
        let lists = if scope == InstallScope::Full { vec![compiler, execution, for_any_cuda] } else { vec![compiler] };
        lists.into_iter().flat_map(str::split_whitespace).collect()
    }

    /// The Python version to claim to pip, if the wheel is published only for some versions. The library in it needs no
    /// Python.
    pub fn python_version(self) -> Option<&'static str> {
        (self == Self::Tpu).then_some("3.11")
    }

    /// The libraries that programs on the device require, but that the plugin loads only on first use. cuDNN loads its
    /// sublibraries later still, and they need the system's zlib.
    pub fn needs(self) -> &'static [&'static str] {
        match self {
            Self::Cuda12 => &["libcublas.so.12", "libcudnn.so.9", "libz.so.1"],
            Self::Cuda13 => &["libcublas.so.13", "libcudnn.so.9", "libz.so.1"],
            Self::Cpu | Self::Tpu => &[],
        }
    }

    /// If no wheel is published for this system, a message that says what to do instead.
    pub fn unpublished(self) -> Option<String> {
        self.unpublished_for(OS, ARCH)
    }

    fn unpublished_for(self, os: &str, arch: &str) -> Option<String> {
        let published = os == "linux" && (arch == "x86_64" || arch == "aarch64" && self != Self::Tpu);
        (!published).then(|| {
            format!(
                "XLA's {} plugin is not published for {os} on {arch}. Build a PJRT plugin from OpenXLA's source, and \
                 set AXTREE_PLUGIN to the path of the library",
                self.platform()
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_system_with_no_wheel_is_told_how_to_supply_a_plugin() {
        assert_eq!(Package::Cpu.unpublished_for("linux", "aarch64"), None);
        for (package, os, arch) in [(Package::Cpu, "macos", "aarch64"), (Package::Tpu, "linux", "aarch64")] {
            let advice = package.unpublished_for(os, arch).unwrap();
            assert!(advice.contains(&format!("{os} on {arch}")) && advice.contains("AXTREE_PLUGIN"), "{advice}");
        }
    }
}
