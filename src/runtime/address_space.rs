//! Checking that XLA can start within the process's memory limits. XLA aborts if it cannot create a thread.

use std::path::Path;

use rustix::process::{Resource, getrlimit};

use crate::pjrt::{Elf, share_one_heap, status};

const MIB: u64 = 1 << 20;
/// The address space that glibc reserves for each thread that allocates.
const HEAP_BYTES_PER_THREAD: u64 = 64 * MIB;

/// The threads that the CPU plugin starts, as measured on its version 0.0.1.
struct PluginThreads {
    count: u64,
    stack_bytes: u64,
}

impl PluginThreads {
    fn for_devices(devices: usize) -> Self {
        // XLA counts the cores in the process's affinity mask, and ignores any CPU quota.
        let mask = status("Cpus_allowed").unwrap_or_default();
        let cores = u64::from(mask.chars().filter_map(|digit| digit.to_digit(16)).map(u32::count_ones).sum::<u32>());
        let (workers, compilers) = (2 * cores.max(devices as u64), cores.min(32));
        let default_stack = getrlimit(Resource::Stack).current.unwrap_or(8 * MIB);
        Self {
            count: workers + compilers + 1,
            stack_bytes: (workers * (8 * MIB + MIB / 8) + compilers * 4 * MIB).saturating_add(default_stack),
        }
    }
}

/// Checks that `ulimit -v` and `ulimit -d` leave enough room to start `library`, and otherwise returns the reason. If
/// the room is tight, it also makes the threads share one heap.
///
/// `cpu_devices` is given for the CPU plugin. For other plugins, only the size of their code is known.
pub(super) fn make_room(library: &Path, cpu_devices: Option<usize>) -> Result<(), String> {
    /// Enough to compile a small program.
    const WORKING_BYTES: u64 = 40 * MIB;
    let limits = [(Resource::As, "VmSize", "address space", "-v"), (Resource::Data, "VmData", "data memory", "-d")];
    for (resource, field, resource_name, flag) in limits {
        let Some(limit) = getrlimit(resource).current else { continue };
        let used = status(field).and_then(|text| text.strip_suffix(" kB")?.parse::<u64>().ok()).unwrap_or(0) * 1024;
        let code = Elf::open(library).filter(|_| resource == Resource::As).map_or(0, |elf| elf.mapped_bytes());
        let threads = cpu_devices.map_or(PluginThreads { count: 0, stack_bytes: 0 }, PluginThreads::for_devices);
        let needed = [used, code, threads.stack_bytes, WORKING_BYTES].into_iter().fold(0, u64::saturating_add);
        if limit < needed {
            let fewer_cores = if cpu_devices.is_some() { ", or run on fewer cores with `taskset`" } else { "" };
            return Err(format!(
                "XLA needs at least {} MiB of {resource_name} to start, but the limit is {} MiB; raise it with \
                 `ulimit {flag}`{fewer_cores}",
                needed.div_ceil(MIB),
                limit / MIB
            ));
        }
        // Otherwise the heaps of the first threads would take the address space that later threads need for their
        // stacks.
        if resource == Resource::As && limit - needed < 2 * threads.count * HEAP_BYTES_PER_THREAD {
            share_one_heap();
        }
    }
    Ok(())
}
