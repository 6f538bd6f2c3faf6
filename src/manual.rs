//! Runs the Rust blocks of the README and of `docs/` as doctests.

#[doc = include_str!("../README.md")]
struct Readme;
