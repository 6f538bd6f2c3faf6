//! A traced function that is not yet compiled.

use std::fmt;

use crate::error::Result;
use crate::exec::Program;
use crate::origin::Origin;
use crate::runtime::{Placement, Target};
use crate::stablehlo::{Backend, Compiler};
use crate::trace::{NamedArray, run_program};

/// A function traced for some arguments, which may be shapes alone, and not yet compiled.
pub struct Lowered {
    pub(super) program: Program,
    /// Where each input lies.
    pub(super) placements: Vec<Option<Placement>>,
}

impl Lowered {
    /// The program as StableHLO text, with none of the special forms that one platform gets.
    #[track_caller]
    pub fn stablehlo(&self) -> Result<String> {
        let _origin = Origin::enter_caller();
        Ok(self.program.lower(&self.placements, Compiler { backend: Backend::Portable, fuses: false })?.0.text)
    }

    /// Runs the real compiler of `target`, whose devices need not be here, and gives XLA's
    /// serialized executable. For a sharded program, shard the shapes over [`Target::mesh`].
    /// Attention takes its portable form, since cuDNN cannot plan without a device.
    #[track_caller]
    pub fn compile_for(&self, target: &Target) -> Result<Vec<u8>> {
        let _origin = Origin::enter_caller();
        self.compile(target, false)
    }

    fn compile(&self, target: &Target, fuses: bool) -> Result<Vec<u8>> {
        let backend = Backend::of_platform(&target.platform.to_string());
        let (module, devices) = self.program.lower(&self.placements, Compiler { backend, fuses })?;
        target.compile(&module.text, &module.flags, devices)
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

/// What the tests do with programs that are written for a device that is not there.
pub mod for_tests {
    use super::*;

    /// The text for a platform, with its fused kernels.
    pub fn fused_stablehlo(lowered: &Lowered, platform: &str) -> Result<String> {
        let compiler = Compiler { backend: Backend::of_platform(platform), fuses: true };
        Ok(lowered.program.lower(&lowered.placements, compiler)?.0.text)
    }

    /// Gives that text to the platform's compiler.
    pub fn compile_fused(lowered: &Lowered, target: &Target) -> Result<Vec<u8>> {
        lowered.compile(target, true)
    }

    /// Runs the program that a GPU would get, on this process's first device. The function must capture no array.
    pub fn run_as_for_cuda(lowered: &Lowered, inputs: &[&NamedArray]) -> Result<Vec<NamedArray>> {
        lowered.program.write_for(Compiler { backend: Backend::Cuda, fuses: true })?;
        run_program(&lowered.program, inputs)
    }
}
