//! XLA's statistics about a compiled program.

use super::collectives::{Collective, collectives};
use super::plugin::{Plugin, string};
use super::sys::{self, Handle};
use crate::error::Result;

/// The bytes of memory that a program needs on one device, and its collectives.
pub(crate) struct Statistics {
    pub arguments: u64,
    pub results: u64,
    /// The bytes of the results that reuse the memory of donated arguments.
    pub aliased: u64,
    pub temporaries: u64,
    pub code: u64,
    pub collectives: Vec<Collective>,
}

/// # Safety
/// `executable` must be a live executable of `plugin`.
pub(super) unsafe fn statistics(plugin: Plugin, executable: Handle, devices: usize) -> Result<Statistics> {
    let mut memory = sys::PJRT_Executable_GetCompiledMemoryStats_Args { executable, ..Default::default() };
    // SAFETY: the caller's promise.
    unsafe { plugin.call(&mut memory) }?;
    let bytes = |size: i64| size.max(0) as u64;
    Ok(Statistics {
        arguments: bytes(memory.argument_size_in_bytes),
        results: bytes(memory.output_size_in_bytes),
        aliased: bytes(memory.alias_size_in_bytes),
        temporaries: bytes(memory.temp_size_in_bytes),
        code: bytes(memory.generated_code_size_in_bytes),
        collectives: match devices {
            1 => Vec::new(),
            // SAFETY: the caller's promise.
            _ => unsafe { optimized_program(plugin, executable) }
                .and_then(|(format, code)| collectives(&format, &code))?,
        },
    })
}

/// The optimized program for one device, as the name of its format and its serialized code.
///
/// # Safety
/// As for [`statistics`].
unsafe fn optimized_program(plugin: Plugin, executable: Handle) -> Result<(String, Vec<u8>)> {
    let mut program = sys::PJRT_Program::default();
    let query = |program: &mut sys::PJRT_Program| {
        let mut args = sys::PJRT_Executable_OptimizedProgram_Args { executable, program, ..Default::default() };
        // SAFETY: the executable is live, and `code` is null or has room for `code_size` bytes.
        unsafe { plugin.call(&mut args) }
    };
    // Called without a buffer, the plugin reports the size that it needs.
    query(&mut program)?;
    let mut code = vec![0u8; program.code_size];
    program.code = code.as_mut_ptr();
    query(&mut program)?;
    // SAFETY: the plugin owns the format's name.
    Ok((unsafe { string(program.format, program.format_size) }, code))
}
