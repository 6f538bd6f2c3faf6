//! How a connection begins: each side proves that it knows the job's token, without sending it.

use std::io::{self, Read};
use std::net::TcpStream;

use prost::Message;
use sha2::{Digest, Sha256};

use super::settings::JobSettings;
use super::wire::{receive, send};

/// All that a stranger can make either side read.
const MOST_BYTES: usize = 256;
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The three messages have one form. The coordinator sends a challenge, the host its place, a proof and a challenge of
/// its own, and the coordinator a proof, or none if the host's was wrong.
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
    /// Why a host that greets in this way does not fit in the job, if it does not.
    pub fn misfit(&self, hosts: usize) -> Option<String> {
        let rank = self.rank;
        if self.hosts != hosts as u64 || rank >= self.hosts {
            return Some(format!(
                "host {rank} was told that there are {} hosts, and host 0 that there are {hosts}",
                self.hosts
            ));
        }
        let version = self.version.escape_debug();
        (self.version != VERSION).then(|| format!("host {rank} runs axtree {version}, and host 0 runs {VERSION}"))
    }
}

fn challenge() -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; 32];
    std::fs::File::open("/dev/urandom")?.read_exact(&mut bytes).map(|()| bytes)
}

/// The side is in it, so that one side's proof is of no use as the other's.
fn proof(side: &str, challenge: &[u8], token: &str) -> Vec<u8> {
    let parts = [side.as_bytes(), challenge, token.as_bytes()];
    parts.iter().fold(Sha256::new(), |proof, part| proof.chain_update(Sha256::digest(part))).finalize().to_vec()
}

/// The coordinator's side. It gives the host's greeting, if the host knows the token.
pub(super) fn admit(stream: &TcpStream, token: &str) -> io::Result<Option<Greeting>> {
    let challenge = challenge()?;
    send(stream, &Greeting { challenge: challenge.clone(), ..Default::default() })?;
    let host: Greeting = receive(stream, MOST_BYTES)?;
    let knows_token = host.proof == proof("host", &challenge, token);
    let proof = if knows_token { proof("coordinator", &host.challenge, token) } else { Vec::new() };
    send(stream, &Greeting { proof, ..Default::default() })?;
    Ok(knows_token.then_some(host))
}

/// A host's side. It tells whether the coordinator has the same token.
pub(super) fn introduce(stream: &TcpStream, settings: &JobSettings) -> io::Result<bool> {
    let (coordinator, challenge): (Greeting, _) = (receive(stream, MOST_BYTES)?, challenge()?);
    let greeting = Greeting {
        challenge: challenge.clone(),
        proof: proof("host", &coordinator.challenge, &settings.token),
        rank: settings.rank as u64,
        hosts: settings.hosts as u64,
        version: VERSION.into(),
    };
    send(stream, &greeting)?;
    Ok(receive::<Greeting>(stream, MOST_BYTES)?.proof == proof("coordinator", &challenge, &settings.token))
}
