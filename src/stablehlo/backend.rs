//! The compilers that a program can be written for.

/// One of XLA's debug flags, with its value as `XLA_FLAGS` would spell it.
pub(crate) type Flag = (&'static str, &'static str);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Backend {
    Cpu,
    Cuda,
    Tpu,
    /// Any compiler: the program has no platform's special forms.
    Portable,
}

impl Backend {
    /// The back end of a PJRT client, by the name of its platform.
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
                // With fast min and max, the CPU drops NaN.
                ("xla_cpu_enable_fast_min_max", "false"),
                // This pass scrambles the elements of transposed constants. It has little else to do here:
                // arrays are always arguments, and scalars are also folded before it and after it.
                ("xla_disable_hlo_passes", "constant_folding"),
            ],
            Self::Cuda | Self::Tpu | Self::Portable => Vec::new(),
        }
    }
}

/// What a program is written for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Compiler {
    pub backend: Backend,
    /// Whether the program may call fused kernels. They need the device, even to be compiled.
    pub fuses: bool,
}
