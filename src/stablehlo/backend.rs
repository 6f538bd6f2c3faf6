//! The compilers that a graph can be lowered for.

/// The name and value of one of XLA's debug flags, spelled as in `XLA_FLAGS`.
pub(crate) type Flag = (&'static str, &'static str);

/// The platform whose special lowerings and workarounds apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Backend {
    Cpu,
    Cuda,
    Tpu,
    /// Any other platform. No platform-specific lowerings are used.
    Portable,
}

impl Backend {
    /// The back end for a PJRT client's platform name.
    pub fn of_platform(name: &str) -> Self {
        match name {
            "cpu" => Self::Cpu,
            "cuda" => Self::Cuda,
            "tpu" => Self::Tpu,
            _ => Self::Portable,
        }
    }

    /// The flags that every program needs.
    pub(super) fn flags(self) -> Vec<Flag> {
        match self {
            Self::Cpu => vec![
                // With fast min and max, the CPU does not propagate NaN.
                ("xla_cpu_enable_fast_min_max", "false"),
                // This pass scrambles the elements of transposed constants. Little is lost without it: arrays are
                // always arguments, and other passes before and after it also fold scalars.
                ("xla_disable_hlo_passes", "constant_folding"),
            ],
            Self::Cuda | Self::Tpu | Self::Portable => Vec::new(),
        }
    }
}

/// The target of a lowering.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Compiler {
    pub backend: Backend,
    /// Whether the program may call fused kernels. Even compiling those requires the real device.
    pub fuses: bool,
}
