//! A substitute for NCCL: loopback connections over which processes send each other the arguments of a launch.

use std::collections::HashMap;
use std::ffi::c_int;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use crate::errors::{Error, Result};
use crate::events::finish;
use crate::layers::Below;
use crate::store::Store;
use crate::sys::{self, Call, Handle};
use crate::variable;

mod more {
    use super::*;

    structs! {
        PJRT_Buffer_ElementType_Args = 59 { buffer: Handle, type_: c_int }
        PJRT_Buffer_Dimensions_Args = 60 { buffer: Handle, dims: *const i64, num_dims: usize }
    }
}

/// One device's argument, copied to host memory.
pub struct Shard {
    type_: c_int,
    dims: Vec<i64>,
    bytes: Vec<u8>,
}

impl Shard {
    /// # Safety
    /// `buffer` must be a live buffer.
    pub unsafe fn download(buffer: Handle, below: Below) -> Result<Self> {
        let mut element = more::PJRT_Buffer_ElementType_Args { buffer, ..Default::default() };
        let mut shape = more::PJRT_Buffer_Dimensions_Args { buffer, ..Default::default() };
        let mut ready = sys::PJRT_Buffer_ReadyEvent_Args { buffer, ..Default::default() };
        let mut read = sys::PJRT_Buffer_ToHostBuffer_Args { src: buffer, ..Default::default() };
        // SAFETY: the caller guarantees a live buffer. A transfer with no destination only reports its size.
        unsafe {
            below.call(&mut element)?;
            below.call(&mut shape)?;
            below.call(&mut ready).and_then(|()| finish(below, ready.event))?;
            below.call(&mut read)?;
            let mut bytes = vec![0; read.dst_size];
            if !bytes.is_empty() {
                read.dst = bytes.as_mut_ptr();
                below.call(&mut read).and_then(|()| finish(below, read.event))?;
            }
            let dims = (0..shape.num_dims).map(|dim| *shape.dims.add(dim)).collect();
            Ok(Self { type_: element.type_, dims, bytes })
        }
    }

    /// # Safety
    /// `device` must be a device of the live `client`.
    pub unsafe fn upload(self, client: Handle, device: Handle, below: Below) -> Result<Handle> {
        let mut args = sys::PJRT_Client_BufferFromHostBuffer_Args {
            client,
            data: self.bytes.as_ptr(),
            type_: self.type_,
            dims: self.dims.as_ptr(),
            num_dims: self.dims.len(),
            host_buffer_semantics: sys::PJRT_HostBufferSemantics_kImmutableOnlyDuringCall,
            device,
            ..Default::default()
        };
        // SAFETY: the bytes have the size of the shape, and are read only during the call.
        unsafe { below.call(&mut args).and_then(|()| finish(below, args.done_with_host_buffer)).map(|()| args.buffer) }
    }
}

/// This process's connections to the other processes in one device assignment, each with the peer's rank.
pub struct Group(Vec<(usize, TcpStream)>);

impl Group {
    /// Connects at the group's first launch. Ports are exchanged through the key-value store, as NCCL's unique id is.
    pub fn connect(store: &Store, devices: &[usize], rank: usize, peers: &[usize]) -> Result<Self> {
        let key = |rank| format!("devices={devices:?}; stream=0/process {rank}");
        let failed = |cause: std::io::Error| Error::new(sys::PJRT_Error_Code_UNAVAILABLE, cause.to_string());
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).map_err(failed)?;
        store.put(&key(rank), &listener.local_addr().map_err(failed)?.port().to_le_bytes())?;
        let mut connections = Vec::new();
        for &peer in peers {
            let mut caller = [rank as u8];
            connections.push(if peer < rank {
                let port = store.get(&key(peer), Duration::from_secs(600))?;
                let address = (Ipv4Addr::LOCALHOST, u16::from_le_bytes([port[0], port[1]]));
                let mut stream = TcpStream::connect(address).map_err(failed)?;
                stream.write_all(&caller).map(|()| (peer, stream)).map_err(failed)?
            } else {
                let mut stream = listener.accept().map_err(failed)?.0;
                stream.read_exact(&mut caller).map(|()| (caller[0].into(), stream)).map_err(failed)?
            });
        }
        connections.iter().try_for_each(|(_, stream)| stream.set_nodelay(true)).map_err(failed)?;
        Ok(Self(connections))
    }

    /// Sends `mine` to every peer, and returns the shards of each peer by rank. A peer sends `count(peer)` lists of
    /// shards, each with the dtypes and shapes of `like`.
    ///
    /// The messages do not identify their program, so processes that launch different programs hang or receive garbage.
    /// The shards of a dead peer are zeros, and no error is raised. The returned flag is true if every peer's data
    /// arrived.
    pub fn exchange(
        &self,
        mine: &[Shard],
        like: &[Shard],
        count: impl Fn(usize) -> usize,
    ) -> (HashMap<usize, Vec<Shard>>, bool) {
        // Send one extra byte first, so that a launch with no arguments also waits for the peers.
        let sent: Vec<u8> =
            [&[0][..]].into_iter().chain(mine.iter().map(|shard| &shard.bytes[..])).collect::<Vec<_>>().concat();
        let (mut theirs, mut is_whole) = (HashMap::new(), true);
        std::thread::scope(|scope| {
            scope.spawn(|| self.0.iter().for_each(|(_, stream)| _ = (&*stream).write_all(&sent)));
            let receive = |peer: usize, mut stream: &TcpStream, count: usize| {
                let mut is_whole = stream.read_exact(&mut [0]).is_ok();
                let shard = |like: &Shard| {
                    let mut bytes = vec![0; like.bytes.len()];
                    is_whole &= stream.read_exact(&mut bytes).is_ok();
                    Shard { type_: like.type_, dims: like.dims.clone(), bytes }
                };
                (peer, (0..count).flat_map(|_| like).map(shard).collect(), is_whole)
            };
            let counted = self.0.iter().map(|(peer, stream)| (*peer, stream, count(*peer)));
            let receivers: Vec<_> =
                counted.map(|(peer, stream, count)| scope.spawn(move || receive(peer, stream, count))).collect();
            for (peer, shards, has_come) in receivers.into_iter().map(|receiver| receiver.join().unwrap()) {
                theirs.insert(peer, shards);
                is_whole &= has_come;
            }
        });
        if !is_whole {
            eprintln!("stand-in: aborted the communicator");
        }
        (theirs, is_whole)
    }

    pub fn die_if_it_is_time(&self) {
        const SIGKILL: c_int = 9;
        const SIGSTOP: c_int = 19;
        unsafe extern "C" {
            safe fn raise(signal: c_int) -> c_int;
        }
        static LAUNCHES: AtomicUsize = AtomicUsize::new(0);
        if variable("STANDIN_DEATH_AT") == Some(LAUNCHES.fetch_add(1, Ordering::Relaxed) + 1) {
            self.0.iter().for_each(|(_, stream)| _ = stream.shutdown(Shutdown::Both));
            raise(if variable::<String>("STANDIN_DEATH").as_deref() == Some("freeze") { SIGSTOP } else { SIGKILL });
        }
    }
}
