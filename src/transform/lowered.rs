//! [`Lowered`]: a traced function that can be inspected, or compiled for other devices.

use std::fmt;

use super::cost::Cost;
use crate::error::Result;
use crate::exec::Program;
use crate::origin::Origin;
use crate::runtime::{Placement, Target};
use crate::stablehlo::{Backend, Compiler, Module};
use crate::trace::{NamedArray, run_program};

/// A function that has been traced but not compiled, from `Jit::lower`. It corresponds to `jax.stages.Lowered`.
///
/// ```
/// # use axtree::prelude::*;
/// let x = NamedArray::placeholder([("batch", 8), ("embed", 64)], DType::F32)?;
/// let weight = NamedArray::placeholder([("embed", 64), ("mlp", 256)], DType::F32)?;
/// let lowered = jit(|x: &NamedArray, weight: &NamedArray| x.dot(weight, "embed")).lower(&x, &weight)?;
/// assert!(lowered.stablehlo()?.contains("stablehlo.dot_general"));
///
/// let cost = lowered.cost()?;
/// assert_eq!((cost.flops, cost.result_bytes), (2.0 * 8.0 * 64.0 * 256.0, 8 * 256 * 4));
/// # Ok::<(), axtree::Error>(())
/// ```
pub struct Lowered {
    pub(super) program: Program,
    /// The placement of each input, if it has one.
    pub(super) placements: Vec<Option<Placement>>,
}

impl Lowered {
    /// Returns the program as portable StableHLO text, without any platform-specific kernels or rewrites. See the
    /// example of [`Lowered`].
    #[track_caller]
    pub fn stablehlo(&self) -> Result<String> {
        let _origin = Origin::enter_caller();
        Ok(self.program.lower(&self.placements, Compiler { backend: Backend::Portable, fuses: false })?.0.text)
    }

    /// Compiles the program with the real compiler for `target`, and returns XLA's serialized executable. The target's
    /// devices do not have to be present.
    ///
    /// For a sharded program, shard the placeholders over [`Target::mesh`] before lowering. Attention is compiled in
    /// its portable form, because cuDNN needs a device to choose its kernels.
    ///
    /// ```no_run
    /// # use axtree::{devices::Target, prelude::*};
    /// // This needs the plugin from `axtree install tpu`, but no TPU.
    /// let target = Target::new("tpu:v5e:2x2")?;
    /// let x = NamedArray::placeholder([("embed", 1024)], DType::F32)?;
    /// let lowered = jit(|x: &NamedArray| x.tanh()).lower(&x)?;
    /// assert!(!lowered.compile_for(&target)?.is_empty());
    /// assert!(Some(lowered.cost_for(&target)?.memory()) <= target.device_memory());
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// Fails if the inputs are on incompatible meshes, or if the target's compiler rejects the program. A TPU's
    /// compiler rejects a program that does not fit in memory, with an [`OutOfMemory`](crate::ErrorKind::OutOfMemory)
    /// error that says how many bytes it needs.
    #[track_caller]
    pub fn compile_for(&self, target: &Target) -> Result<Vec<u8>> {
        let _origin = Origin::enter_caller();
        self.compile(target, false)
    }

    /// Compiles the program for this process's devices, and returns the cost of one call. Nothing is run.
    ///
    /// See the example of [`Lowered`].
    ///
    /// # Errors
    ///
    /// Fails if the inputs are on incompatible meshes or on the mesh of a [`Target`], or if XLA cannot compile the
    /// program.
    #[track_caller]
    pub fn cost(&self) -> Result<Cost> {
        let _origin = Origin::enter_caller();
        Ok(Cost::new(self.program.statistics(&self.placements)?, self.program.graph()))
    }

    /// Compiles the program as [`compile_for`](Self::compile_for) does, and returns the cost of one call on `target`.
    /// See the example and the errors there.
    ///
    /// A GPU's compiler accepts a program that does not fit, so compare [`Cost::memory`] with [`Target::device_memory`]
    /// yourself.
    #[track_caller]
    pub fn cost_for(&self, target: &Target) -> Result<Cost> {
        let _origin = Origin::enter_caller();
        let (module, devices) = self.module_for(target, false)?;
        Ok(Cost::new(target.statistics(&module.text, &module.flags, devices)?, self.program.graph()))
    }

    fn compile(&self, target: &Target, fuses: bool) -> Result<Vec<u8>> {
        let (module, devices) = self.module_for(target, fuses)?;
        target.compile(&module.text, &module.flags, devices)
    }

    /// The StableHLO module for `target`, and the devices that it runs on. `fuses` enables the platform's fused
    /// kernels.
    fn module_for(&self, target: &Target, fuses: bool) -> Result<(Module, &'static [usize])> {
        let backend = Backend::of_platform(&target.platform.to_string());
        self.program.lower(&self.placements, Compiler { backend, fuses })
    }
}

/// The names of the primitives in a program, for the tests.
pub fn primitives_of(lowered: &Lowered) -> Vec<String> {
    lowered.program.graph().primitive_names()
}

impl fmt::Debug for Lowered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lowered").finish_non_exhaustive()
    }
}

/// Lets the tests inspect, compile and run programs that were lowered for a device that is not present.
pub mod for_tests {
    use super::*;

    /// The StableHLO for `platform`, including its fused kernels.
    pub fn fused_stablehlo(lowered: &Lowered, platform: &str) -> Result<String> {
        let compiler = Compiler { backend: Backend::of_platform(platform), fuses: true };
        Ok(lowered.program.lower(&lowered.placements, compiler)?.0.text)
    }

    /// Compiles the program for `target`, including its fused kernels.
    pub fn compile_fused(lowered: &Lowered, target: &Target) -> Result<Vec<u8>> {
        lowered.compile(target, true)
    }

    /// Lowers the program as for a GPU, and runs it on this process's first device. The function must not capture
    /// arrays.
    pub fn run_as_for_cuda(lowered: &Lowered, inputs: &[&NamedArray]) -> Result<Vec<NamedArray>> {
        lowered.program.write_for(Compiler { backend: Backend::Cuda, fuses: true })?;
        run_program(&lowered.program, inputs)
    }
}
