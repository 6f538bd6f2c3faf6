//! The handshake that opens a connection: each side proves that it knows the job's token, without sending the token.

use std::io::{self, Read};
use std::net::TcpStream;

use prost::Message;
use sha2::{Digest, Sha256};

use super::settings::JobSettings;
use super::wire::{receive, send};

/// The most that an unauthenticated peer can make either side read in one message.
const MAX_GREETING_BYTES: usize = 256;
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// All three messages of the handshake use this type:
///
/// 1. The coordinator sends a challenge.
/// 2. The host sends its rank, the host count, its version, its proof, and a challenge for the coordinator.
/// 3. The coordinator sends its proof, which is empty if the host's proof was wrong.
#[derive(Message)]
pub(super) struct Greeting {
    #[prost(bytes, tag = "1")]
    challenge: Vec<u8>,
    #[prost(bytes, tag = "2")]
    proof: Vec<u8>,
    #[prost(uint64, tag = "3")]
    pub rank: u64,
    #[prost(uint64, tag = "4")]
    pub hosts: u64,
    #[prost(string, tag = "5")]
    version: String,
}

impl Greeting {
    /// Why the host that sent this greeting cannot join a job of `hosts` hosts, or `None` if it can.
    pub fn mismatch(&self, hosts: usize) -> Option<String> {
        let rank = self.rank;
        if self.hosts != hosts as u64 || rank >= self.hosts {
            return Some(format!(
                "host {rank} was told that there are {} hosts, but host 0 was told that there are {hosts}; give all \
                 hosts the same host count",
                self.hosts
            ));
        }
        let version = self.version.escape_debug();
        let advice = "run the same version on all hosts";
        (self.version != VERSION)
            .then(|| format!("host {rank} runs axtree {version}, but host 0 runs {VERSION}; {advice}"))
    }
}

/// Random bytes for the peer to hash with the token.
fn challenge() -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; 32];
    std::fs::File::open("/dev/urandom")?.read_exact(&mut bytes).map(|()| bytes)
}

/// The answer to a challenge. The hash includes `side`, so that one side's proof cannot be replayed as the other's.
fn proof(side: &str, challenge: &[u8], token: &str) -> Vec<u8> {
    let parts = [side.as_bytes(), challenge, token.as_bytes()];
    parts.iter().fold(Sha256::new(), |proof, part| proof.chain_update(Sha256::digest(part))).finalize().to_vec()
}

/// Runs the coordinator's side of the handshake. Returns the host's greeting if the host knows the token.
pub(super) fn authenticate_as_coordinator(stream: &TcpStream, token: &str) -> io::Result<Option<Greeting>> {
    let challenge = challenge()?;
    send(stream, &Greeting { challenge: challenge.clone(), ..Default::default() })?;
    let host: Greeting = receive(stream, MAX_GREETING_BYTES)?;
    let knows_token = host.proof == proof("host", &challenge, token);
    let proof = if knows_token { proof("coordinator", &host.challenge, token) } else { Vec::new() };
    send(stream, &Greeting { proof, ..Default::default() })?;
    Ok(knows_token.then_some(host))
}

/// Runs a host's side of the handshake. Returns whether the coordinator has the same token.
pub(super) fn authenticate_as_host(stream: &TcpStream, settings: &JobSettings) -> io::Result<bool> {
    let (coordinator, challenge): (Greeting, _) = (receive(stream, MAX_GREETING_BYTES)?, challenge()?);
    let greeting = Greeting {
        challenge: challenge.clone(),
        proof: proof("host", &coordinator.challenge, &settings.token),
        rank: settings.rank as u64,
        hosts: settings.hosts as u64,
        version: VERSION.into(),
    };
    send(stream, &greeting)?;
    Ok(receive::<Greeting>(stream, MAX_GREETING_BYTES)?.proof == proof("coordinator", &challenge, &settings.token))
}
