//! A lowered program, and its compilation to an executable.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use crate::error::{ErrorKind, Result, warn};
use crate::pjrt::Executable;
use crate::runtime::{ProgramId, runtime};
use crate::stablehlo::{Compiler, Module, without_locations};

/// The StableHLO of a program, with its key in the executable cache.
pub(super) struct Code {
    pub module: Module,
    id: ProgramId,
    shared_id: OnceLock<ProgramId>,
    /// Present if the module calls a fused kernel that the compiler may reject.
    fallback: Option<Box<PortableFallback>>,
}

/// The same program, lowered without fused kernels.
struct PortableFallback {
    code: Code,
    /// Set once the compiler has rejected the fused form.
    is_active: AtomicBool,
}

impl Code {
    pub fn new(compiler: Compiler, devices: &[usize], lower: &dyn Fn(Compiler) -> Module) -> Self {
        let module = lower(compiler);
        let id = ProgramId::of(&without_locations(&module.text), &module.flags, devices);
        let portable = || {
            let code = Self::new(Compiler { fuses: false, ..compiler }, devices, lower);
            Box::new(PortableFallback { code, is_active: AtomicBool::new(false) })
        };
        Self { fallback: module.may_be_refused.then(portable), module, id, shared_id: OnceLock::new() }
    }

    /// The form that [`Self::executable`] compiles: the fused one, or the portable one after a rejection.
    pub fn in_use(&self) -> &Self {
        match &self.fallback {
            Some(fallback) if fallback.is_active.load(Ordering::Relaxed) => &fallback.code,
            _ => self,
        }
    }

    /// A digest of the text and the global device ids. Unlike `id`, it is the same on every host that runs this
    /// program.
    pub fn shared_id(&self, devices: &[usize]) -> Result<ProgramId> {
        let client = runtime()?.client;
        let ids = devices.iter().map(|&device| client.description(device).id as usize);
        Ok(*self
            .shared_id
            .get_or_init(|| ProgramId::of(&without_locations(&self.module.text), &[], &Vec::from_iter(ids))))
    }

    /// Returns the cached executable or compiles it, falling back to the portable form if XLA rejects a fused kernel.
    pub fn executable(&self, devices: &[usize]) -> Result<Arc<Executable>> {
        let compile = || runtime()?.executables.get(self.id, &self.module.text, &self.module.flags, devices);
        let Some(fallback) = &self.fallback else { return compile() };
        if !fallback.is_active.load(Ordering::Relaxed) {
            match compile() {
                Err(error) if error.kind() == ErrorKind::Xla => {
                    warn(format_args!("using the slower, portable form of a fused kernel that XLA rejected: {error}"));
                    fallback.is_active.store(true, Ordering::Relaxed);
                }
                compiled => return compiled,
            }
        }
        fallback.code.executable(devices)
    }
}
