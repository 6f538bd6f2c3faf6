//! The library, as its users call it. It is one binary, to keep builds short.

mod checkpoint;
mod nn;
mod optim;
mod primitives;
#[cfg(feature = "tokens")]
mod tokens;
