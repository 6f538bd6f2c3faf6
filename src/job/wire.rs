//! The messages between a host and the coordinator. Each is a protobuf, preceded by its length.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use prost::{Message, Oneof};

/// The limit on a value in the store. XLA stores device descriptions and NCCL ids.
pub(super) const MAX_VALUE_BYTES: usize = 32 << 20;
/// The limit on a key. NCCL's keys list all devices of a group.
pub(super) const MAX_KEY_BYTES: usize = 1 << 20;
/// The limit on a note: the value that a host contributes to a step, or the cause of a failure.
pub(super) const MAX_NOTE_BYTES: usize = 4000;
pub(super) const MAX_MESSAGE_BYTES: usize = MAX_VALUE_BYTES + MAX_KEY_BYTES + 64;
/// How often each side sends a heartbeat.
pub(super) const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Message)]
pub(super) struct ToCoordinator {
    /// The id that the reply will carry, if the request has a reply.
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(oneof = "Request", tags = "2, 3, 4, 5, 6, 7, 8, 9, 10")]
    pub request: Option<Request>,
}

#[derive(Oneof)]
pub(super) enum Request {
    /// A heartbeat, with the number of the last roll call that the host received. It has no reply.
    #[prost(uint64, tag = "2")]
    Heartbeat(u64),
    #[prost(message, tag = "3")]
    Put(NamedBytes),
    /// Answered when the key has a value.
    #[prost(bytes, tag = "4")]
    Get(Vec<u8>),
    /// Answered immediately, with one value or none.
    #[prost(bytes, tag = "5")]
    TryGet(Vec<u8>),
    /// Answered with the values of all hosts, once all have reached a step with this name.
    #[prost(message, tag = "6")]
    Step(NamedBytes),
    /// Like `Step`, in a second sequence that is independent of the first.
    #[prost(message, tag = "10")]
    SideStep(NamedBytes),
    /// Answered once every host has answered a roll call that began after this request arrived.
    #[prost(message, tag = "7")]
    RollCall(()),
    /// The host will take no more steps. Answered once all hosts have sent this.
    #[prost(message, tag = "8")]
    Leave(()),
    /// Fails the job with this cause. It has no reply.
    #[prost(string, tag = "9")]
    Fail(String),
}

/// A key of the store or the name of a step, with a value.
#[derive(Message)]
pub(super) struct NamedBytes {
    #[prost(bytes, tag = "1")]
    pub name: Vec<u8>,
    #[prost(bytes, tag = "2")]
    pub value: Vec<u8>,
}

/// A reply, a roll call or a failure. With no field set, it is a heartbeat.
#[derive(Message)]
pub(super) struct ToHost {
    /// The id of the request that this replies to, or 0.
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(bytes, repeated, tag = "2")]
    pub values: Vec<Vec<u8>>,
    /// The number of a roll call to answer, or 0.
    #[prost(uint64, tag = "3")]
    pub roll_call: u64,
    #[prost(string, optional, tag = "4")]
    pub failure: Option<String>,
}

pub(super) fn send(mut stream: impl Write, message: &impl Message) -> io::Result<()> {
    let mut bytes = (message.encoded_len() as u32).to_le_bytes().to_vec();
    message.encode(&mut bytes)?;
    stream.write_all(&bytes)
}

pub(super) fn receive<M: Message + Default>(mut stream: impl Read, max_bytes: usize) -> io::Result<M> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length) as usize;
    if length > max_bytes {
        let problem = format!("a message has {length} bytes, but the limit is {max_bytes}");
        return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
    }
    let mut bytes = vec![0; length];
    stream.read_exact(&mut bytes)?;
    Ok(M::decode(&bytes[..])?)
}

/// The start of `text` that fits in a note.
pub(super) fn truncate_note(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_NOTE_BYTES)]
}

/// The failure message for the host at the other end of a broken connection.
pub(super) fn describe_lost_host(rank: usize, cause: &io::Error, heartbeat_timeout: Duration) -> String {
    match cause.kind() {
        io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => {
            format!("host {rank} has sent no heartbeat for {heartbeat_timeout:?}")
        }
        io::ErrorKind::InvalidData => format!("host {rank} sent an invalid message: {cause}"),
        _ => format!("host {rank} has died, or its connection was cut"),
    }
}

/// Resolves `name:port` to at least one socket address.
pub(super) fn resolve(address: &str) -> io::Result<Vec<SocketAddr>> {
    let addresses: Vec<SocketAddr> = address.to_socket_addrs()?.collect();
    if addresses.is_empty() { Err(io::Error::other("the name resolves to no address")) } else { Ok(addresses) }
}
