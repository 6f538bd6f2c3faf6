//! The real CUDA and TPU compilers, on a machine that needs neither device. `cargo test` leaves this out.
//! .ci/steps/devices.sh runs all tests but those in `tpu`, and .ci/tpu runs those. Both install the plugin first.

mod costs;
mod dtypes;
mod programs;

// Its own tests come along, and are skipped by name.
#[path = "../api/primitives.rs"]
mod primitives;

#[path = "../api/cudnn/calls.rs"]
#[allow(dead_code, reason = "only the cases are needed here")]
mod cudnn;

/// The names of the targets for which one compiler is tested.
pub struct Targets {
    /// The target of programs that are not sharded.
    unsharded: &'static str,
    four_devices: &'static str,
}

/// Defines the tests that every compiler must pass.
macro_rules! test_compiler {
    ($targets:expr) => {
        test_compiler!(
            $targets,
            programs::every_primitive_and_its_gradient_compile,
            programs::every_primitive_compiles_sharded,
            programs::an_absent_target_holds_no_values_and_has_only_its_own_devices,
            programs::prints_and_checks_compile,
            dtypes::every_dtype_compiles,
            costs::portable_attention_takes_memory_in_proportion_to_the_length,
            costs::the_blocked_loss_never_holds_all_logits,
            costs::collectives_are_counted
        );
    };
    ($targets:expr, $($module:ident::$test:ident),+) => {
        $(#[test]
        fn $test() -> axtree::Result<()> {
            crate::$module::$test(&$targets)
        })+
    };
}

// These come after the macro, which they use.
mod cuda;
mod tpu;
