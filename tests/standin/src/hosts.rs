//! Multi-process jobs, modelled on XLA's CUDA plugin. This behaviour is on when the client option `num_nodes` is above
//! 1.
//!
//! Each process runs a real CPU client that has the devices of all processes, and reports only its own as addressable.
//! To launch a program that spans processes, the processes exchange their arguments. Each then runs the entire program,
//! and keeps the results of its own devices.
//!
//! The stand-in reproduces two pitfalls that were observed on a GPU. By default, a compilation waits until the other
//! processes compile the same program. And if a peer has died, a launch returns a partial result and no error.
//!
//! | variable | effect |
//! |---|---|
//! | `STANDIN_HOST_DEVICES` | the number of this process's devices, unless the option `visible_devices` lists them |
//! | `STANDIN_DEAD_PEER` | what a launch does when a peer has died: `partial` (the default), `pending` (it never finishes) or `stuck` (the call never returns) |
//! | `STANDIN_DEATH` | `kill` or `freeze`: how this process dies. A frozen process leaves the collectives but keeps its other connections open, which is how a machine that has lost power looks to its peers. |
//! | `STANDIN_DEATH_AT` | the multi-process launch during which this process dies, counted from 1 |

use std::collections::{HashMap, HashSet};
use std::ffi::c_int;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{LazyLock, Mutex, OnceLock};
use std::time::Duration;

use crate::collectives::{Group, Shard};
use crate::errors::{Error, Result};
use crate::events::Promise;
use crate::layers::{Below, Layers};
use crate::store::Store;
use crate::sys::{self, Call, Handle};
use crate::variable;

const INVALID_ARGUMENT: c_int = 3;
const MINUTE: Duration = Duration::from_secs(60);

mod more {
    use super::*;

    structs! {
        PJRT_LoadedExecutable_AddressableDevices_Args = 52 { executable: Handle, devices: *const Handle, count: usize }
    }
}

struct Cluster {
    rank: usize,
    store: Store,
    client: Handle,
    /// The devices of the real client, each with the rank of the process that owns it.
    devices: Vec<(Handle, usize)>,
    own: Vec<Handle>,
    /// The connections of each group of devices that has launched a program.
    groups: Mutex<HashMap<Vec<usize>, Group>>,
}

// SAFETY: a PJRT client and its devices are thread-safe.
unsafe impl Send for Cluster {}
// SAFETY: as above.
unsafe impl Sync for Cluster {}

static CLUSTER: OnceLock<Cluster> = OnceLock::new();
/// The addresses of the buffers that will never be ready.
static PENDING: LazyLock<Mutex<HashSet<usize>>> = LazyLock::new(Mutex::default);

/// # Safety
/// `items` must point at `len` items, unless there are none.
pub unsafe fn slice<'a, T>(items: *const T, len: usize) -> &'a [T] {
    // SAFETY: the caller meets this function's safety requirements.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(items, len) } }
}

/// Installs a hook that takes effect only after a multi-process client has been created.
fn in_cluster<A: Call + 'static>(layers: &mut Layers, hook: unsafe fn(&Cluster, &mut A, Below) -> Result) {
    // SAFETY: the plugin's caller passes valid arguments.
    layers.hook(move |args: &mut A, below| unsafe {
        match CLUSTER.get() {
            Some(cluster) => hook(cluster, args, below),
            None => below.call(args),
        }
    });
}

pub fn install(layers: &mut Layers) {
    // SAFETY: the plugin's caller passes valid arguments.
    layers.hook(|args, below| unsafe { create(args, below) });
    in_cluster(layers, |cluster, args: &mut sys::PJRT_Client_AddressableDevices_Args, _| {
        (args.addressable_devices, args.num_addressable_devices) = (cluster.own.as_ptr(), cluster.own.len());
        Ok(())
    });
    in_cluster(layers, Cluster::process_index);
    in_cluster(layers, Cluster::upload);
    in_cluster(layers, Cluster::copy);
    in_cluster(layers, Cluster::compile);
    in_cluster(layers, Cluster::execute);
    in_cluster(layers, Cluster::ready_event);
}

/// Creates the client, and discovers the other processes as the CUDA plugin does. Each process writes its devices to
/// the key-value store, and process 0 writes the combined topology.
unsafe fn create(args: &mut sys::PJRT_Client_Create_Args, below: Below) -> Result {
    // SAFETY: the caller's options are valid, and so are its callbacks for as long as the client lives.
    unsafe {
        let options = slice(args.create_options, args.num_options);
        let option = |name: &str, type_| {
            options
                .iter()
                .find(|option| slice(option.name, option.name_size) == name.as_bytes() && option.type_ == type_)
        };
        let integer = |name| option(name, sys::PJRT_NamedValue_kInt64).map(|option| option.int64_value as usize);
        let Some(processes) = integer("num_nodes").filter(|&count| count > 1) else { return below.call(args) };
        let rank = integer("node_id").ok_or_else(|| Error::new(INVALID_ARGUMENT, "num_nodes needs node_id"))?;
        let gpus: Vec<i64> = match option("visible_devices", sys::PJRT_NamedValue_kInt64List) {
            Some(list) => slice(std::ptr::with_exposed_provenance(list.int64_value as usize), list.value_size).to_vec(),
            // Give each process different GPU ids, as if it ran on a separate machine.
            None => {
                (0..variable("STANDIN_HOST_DEVICES").unwrap_or(1)).map(|gpu| 100 + 16 * rank as i64 + gpu).collect()
            }
        };
        let store = Store::of(args)?;
        if store.try_get("a key [that/nobody] has put")?.is_some() {
            return Err(Error::new(INVALID_ARGUMENT, "the store has a value for a missing key"));
        }
        // Each device is two bytes: the rank and the GPU id. This also tests that the store accepts zero bytes.
        store.put(
            &format!("local_topology/cuda/{rank}"),
            &Vec::from_iter(gpus.iter().flat_map(|&gpu| [rank as u8, gpu as u8])),
        )?;
        if rank == 0 {
            let local = |rank| store.get(&format!("local_topology/cuda/{rank}"), 2 * MINUTE);
            store.put("global_topology/cuda", &(0..processes).map(local).collect::<Result<Vec<_>>>()?.concat())?;
        }
        let topology = store.get("global_topology/cuda", 5 * MINUTE)?;
        if topology.chunks(2).map(|device| device[1]).collect::<HashSet<_>>().len() < topology.len() / 2 {
            return Err(Error::new(INVALID_ARGUMENT, "two processes have taken the same GPU"));
        }

        let name = "cpu_device_count";
        let count = sys::PJRT_NamedValue {
            name: name.as_ptr(),
            name_size: name.len(),
            type_: sys::PJRT_NamedValue_kInt64,
            int64_value: topology.len() as i64 / 2,
            value_size: 1,
            ..Default::default()
        };
        let mut real =
            sys::PJRT_Client_Create_Args { create_options: &raw const count, num_options: 1, ..Default::default() };
        below.call(&mut real)?;
        let mut all = sys::PJRT_Client_Devices_Args { client: real.client, ..Default::default() };
        below.call(&mut all)?;
        let owners = topology.chunks(2).map(|device| usize::from(device[0]));
        let devices: Vec<_> = slice(all.devices, all.num_devices).iter().copied().zip(owners).collect();
        let own = devices.iter().filter(|device| device.1 == rank).map(|device| device.0).collect();
        args.client = real.client;
        CLUSTER.get_or_init(|| Cluster { rank, store, client: real.client, devices, own, groups: Mutex::default() });
    }
    Ok(())
}

impl Cluster {
    unsafe fn process_index(&self, args: &mut sys::PJRT_DeviceDescription_ProcessIndex_Args, below: Below) -> Result {
        let mut id =
            sys::PJRT_DeviceDescription_Id_Args { device_description: args.device_description, ..Default::default() };
        // SAFETY: the caller's description is live.
        unsafe { below.call(&mut id) }?;
        args.process_index = self.devices[id.id as usize].1 as c_int;
        Ok(())
    }

    fn check_own(&self, device: Handle) -> Result {
        let is_foreign = self.devices.iter().any(|known| known.0 == device && known.1 != self.rank);
        if is_foreign { Err(Error::new(INVALID_ARGUMENT, "the device is not addressable")) } else { Ok(()) }
    }

    unsafe fn upload(&self, args: &mut sys::PJRT_Client_BufferFromHostBuffer_Args, below: Below) -> Result {
        // SAFETY: the caller passes valid arguments.
        self.check_own(args.device).and_then(|()| unsafe { below.call(args) })
    }

    unsafe fn copy(&self, args: &mut sys::PJRT_Buffer_CopyToDevice_Args, below: Below) -> Result {
        // SAFETY: the caller passes valid arguments.
        self.check_own(args.dst_device).and_then(|()| unsafe { below.call(args) })
    }

    unsafe fn ready_event(&self, args: &mut sys::PJRT_Buffer_ReadyEvent_Args, below: Below) -> Result {
        if !PENDING.lock().unwrap().contains(&args.buffer.addr()) {
            // SAFETY: the caller passes valid arguments.
            return unsafe { below.call(args) };
        }
        args.event = Promise::default().event();
        Ok(())
    }

    /// The ids of the devices that a loaded executable runs on, in order.
    unsafe fn assignment(&self, executable: Handle, below: Below) -> Result<Vec<usize>> {
        let mut args = more::PJRT_LoadedExecutable_AddressableDevices_Args { executable, ..Default::default() };
        // SAFETY: the executable is live, and owns the list. To the real client, all devices are addressable.
        let devices = unsafe { below.call(&mut args).map(|()| slice(args.devices, args.count)) }?;
        Ok(devices.iter().filter_map(|&device| self.devices.iter().position(|known| known.0 == device)).collect())
    }

    fn peers(&self, assignment: &[usize]) -> Vec<usize> {
        let mut peers: Vec<usize> =
            assignment.iter().map(|&id| self.devices[id].1).filter(|&rank| rank != self.rank).collect();
        peers.sort_unstable();
        peers.dedup();
        peers
    }

    /// Compiles, and then waits for the peers to compile the same program, as sharded autotuning does on a GPU. The
    /// compile options can turn this off.
    unsafe fn compile(&self, args: &mut sys::PJRT_Client_Compile_Args, below: Below) -> Result {
        // The serialized override `xla_gpu_shard_autotuning = false`.
        const ALONE: &[u8] = b"xla_gpu_shard_autotuning\x12\x02\x10\x00";
        // SAFETY: the caller passes valid arguments, and the executable has just been made.
        let (options, code, assignment) = unsafe {
            below.call(args)?;
            let code = slice((*args.program).code, (*args.program).code_size);
            (slice(args.compile_options, args.compile_options_size), code, self.assignment(args.executable, below)?)
        };
        if options.windows(ALONE.len()).any(|bytes| bytes == ALONE) {
            return Ok(());
        }
        let mut program = DefaultHasher::new();
        code.hash(&mut program);
        let key = |rank| format!("gemm_fusion_autotuning_results_{:x}_{rank}", program.finish());
        self.store.put(&key(self.rank), b"")?;
        self.peers(&assignment).into_iter().try_for_each(|peer| self.store.get(&key(peer), 24 * 60 * MINUTE).map(drop))
    }

    unsafe fn execute(&self, args: &mut sys::PJRT_LoadedExecutable_Execute_Args, below: Below) -> Result {
        // SAFETY: the caller's executable is live.
        let assignment = unsafe { self.assignment(args.executable, below) }?;
        let owners: Vec<usize> = assignment.iter().map(|&id| self.devices[id].1).collect();
        let (peers, own) = (self.peers(&assignment), owners.iter().filter(|&&rank| rank == self.rank).count());
        if args.num_devices != own {
            let fault = format!("{} lists of arguments, for {own} addressable devices", args.num_devices);
            return Err(Error::new(INVALID_ARGUMENT, fault));
        }
        if peers.is_empty() {
            // SAFETY: the caller passes valid arguments.
            return unsafe { below.call(args) };
        }

        // SAFETY: the caller passes a list of live buffers for each of its devices.
        let mine = unsafe {
            let buffers = slice(args.argument_lists, own).iter().flat_map(|&list| slice(list, args.num_args));
            buffers.map(|&buffer| Shard::download(buffer, below)).collect::<Result<Vec<_>>>()?
        };
        let mut groups = self.groups.lock().unwrap();
        if !groups.contains_key(&assignment) {
            groups.insert(assignment.clone(), Group::connect(&self.store, &assignment, self.rank, &peers)?);
        }
        let group = &groups[&assignment];
        group.die_if_it_is_time();
        let (like, count) = (&mine[..args.num_args], |peer| owners.iter().filter(|&&rank| rank == peer).count());
        let (mut theirs, is_whole) = group.exchange(&mine, like, count);
        let mode = variable::<String>("STANDIN_DEAD_PEER").filter(|_| !is_whole);
        while mode.as_deref() == Some("stuck") {
            std::thread::park();
        }

        // SAFETY: the lists outlive the call, and have the lengths that the executable expects. The outputs and events
        // of this process's devices go to the caller, and those of the other devices are destroyed.
        unsafe {
            let outputs = output_count(args.executable, below)?;
            let mut given = slice(args.argument_lists, own).iter();
            let mut inputs = Vec::new();
            for (&id, rank) in assignment.iter().zip(&owners) {
                inputs.push(match theirs.get_mut(rank) {
                    None => slice(*given.next().expect("they were counted"), args.num_args).to_vec(),
                    Some(shards) => (shards.drain(..args.num_args))
                        .map(|shard| shard.upload(self.client, self.devices[id].0, below))
                        .collect::<Result<_>>()?,
                });
            }
            let mut results = vec![vec![std::ptr::null_mut(); outputs]; assignment.len()];
            let mut events: Vec<Handle> = vec![std::ptr::null_mut(); assignment.len()];
            let input_lists: Vec<_> = inputs.iter().map(Vec::as_ptr).collect();
            let output_lists: Vec<_> = results.iter_mut().map(Vec::as_mut_ptr).collect();
            below.call(&mut sys::PJRT_LoadedExecutable_Execute_Args {
                argument_lists: input_lists.as_ptr(),
                num_devices: assignment.len(),
                output_lists: output_lists.as_ptr(),
                device_complete_events: events.as_mut_ptr(),
                ..*args
            })?;
            let mut slot = 0;
            for (((rank, inputs), results), mut event) in owners.iter().zip(inputs).zip(results).zip(events) {
                if *rank != self.rank {
                    below.call(&mut sys::PJRT_Event_Destroy_Args { event, ..Default::default() })?;
                    let destroy =
                        |buffer| below.call(&mut sys::PJRT_Buffer_Destroy_Args { buffer, ..Default::default() });
                    inputs.into_iter().chain(results).try_for_each(destroy)?;
                    continue;
                }
                if mode.as_deref() == Some("pending") {
                    PENDING.lock().unwrap().extend(results.iter().map(|buffer| buffer.addr()));
                    event = Promise::default().event();
                }
                (*args.output_lists.add(slot)).copy_from_nonoverlapping(results.as_ptr(), outputs);
                *args.device_complete_events.add(slot) = event;
                slot += 1;
            }
        }
        Ok(())
    }
}

unsafe fn output_count(loaded_executable: Handle, below: Below) -> Result<usize> {
    let mut get = sys::PJRT_LoadedExecutable_GetExecutable_Args { loaded_executable, ..Default::default() };
    // SAFETY: the caller's executable is live, and the one that comes back is ours.
    unsafe {
        below.call(&mut get)?;
        let mut count = sys::PJRT_Executable_NumOutputs_Args { executable: get.executable, ..Default::default() };
        below.call(&mut count)?;
        below.call(&mut sys::PJRT_Executable_Destroy_Args { executable: get.executable, ..Default::default() })?;
        Ok(count.num_outputs)
    }
}
