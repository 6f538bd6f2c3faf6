//! The library, as its users call it. It is one binary, to keep builds short.

mod checkpoint;
mod nn;
mod optim;
mod primitives;
#[cfg(feature = "tokens")]
mod tokens;
mod arrays;
mod common;
mod derive;
mod nn;
mod optim;
mod primitives;
mod resize;
mod stacked;
mod transforms;
mod trees;
