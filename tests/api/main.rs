//! The library, as its users call it. It is one binary, to keep builds short.

mod arrays;
mod checkpoint;
mod common;
mod derive;
mod nn;
mod nn;
mod optim;
mod optim;
mod primitives;
mod primitives;
mod resize;
mod stacked;
#[cfg(feature = "tokens")]
mod tokens;
mod transforms;
mod trees;
