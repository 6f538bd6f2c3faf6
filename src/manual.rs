//! Runs the Rust blocks of the README and of `docs/` as doctests.

#[doc = include_str!("../README.md")]
struct Readme;

#[doc = include_str!("../docs/arrays.md")]
struct Arrays;

#[doc = include_str!("../docs/attention.md")]
struct Attention;

#[doc = include_str!("../docs/axis-maps.md")]
struct AxisMaps;

#[doc = include_str!("../docs/checkpoints.md")]
struct Checkpoints;

#[doc = include_str!("../docs/context.md")]
struct Context;

#[doc = include_str!("../docs/convolution.md")]
struct Convolution;

#[doc = include_str!("../docs/data.md")]
struct Data;

#[doc = include_str!("../docs/debugging.md")]
struct Debugging;

#[doc = include_str!("../docs/devices.md")]
struct Devices;

#[doc = include_str!("../docs/haliax.md")]
struct Haliax;

#[doc = include_str!("../docs/linear-algebra.md")]
struct LinearAlgebra;

#[doc = include_str!("../docs/models.md")]
struct Models;

#[doc = include_str!("../docs/optimizers.md")]
struct Optimizers;

#[doc = include_str!("../docs/hosts.md")]
struct Hosts;

#[doc = include_str!("../docs/reshaping.md")]
struct Reshaping;

#[doc = include_str!("../docs/resizing.md")]
struct Resizing;

#[cfg(all(feature = "hub", feature = "tokens"))]
#[doc = include_str!("../docs/tokens.md")]
struct Tokens;

#[cfg(all(feature = "hub", feature = "tokens"))]
#[doc = include_str!("../docs/trim.md")]
struct Trim;

#[doc = include_str!("../docs/transforms.md")]
struct Transforms;

#[doc = include_str!("../docs/trees.md")]
struct Trees;

#[doc = include_str!("../docs/tutorial.md")]
struct Tutorial;

#[doc = include_str!("../docs/arenas.md")]
struct Arenas;

#[doc = include_str!("../docs/planning.md")]
struct Planning;

#[doc = include_str!("../docs/ragged.md")]
struct Ragged;
#[cfg(feature = "tokens")]
#[doc = include_str!("../docs/triggers.md")]
struct Triggers;
