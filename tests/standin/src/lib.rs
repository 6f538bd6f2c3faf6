//! A PJRT plugin for tests only. It is a thin layer over XLA's CPU plugin that imitates an accelerator or a cluster.
//!
//! Set `AXTREE_PLUGIN` to this plugin, and `STANDIN_PLUGIN` to the real CPU plugin. Each behaviour is in one file,
//! which lists the environment variables that turn it on. If none is set, every call is forwarded unchanged.

// A behaviour uses `structs!` to declare the PJRT structs that no other code needs.
#[macro_use]
#[allow(dead_code)]
#[path = "../../../src/pjrt/sys.rs"]
mod sys;

mod collectives;
mod dma;
mod errors;
mod events;
mod faults;
mod hosts;
mod identity;
mod in_use;
mod late;
mod layers;
mod layout;
mod log;
mod memory;
mod store;

use std::str::FromStr;

use layers::Layers;

/// The behaviours, from the one nearest to the real plugin to the one that is called first.
const BEHAVIOURS: &[fn(&mut Layers)] = &[
    events::install,
    hosts::install,
    late::install,
    faults::install,
    layout::install,
    memory::install,
    dma::install,
    in_use::install,
    identity::install,
];

/// The parsed value of an environment variable that configures a behaviour.
fn variable<T: FromStr>(name: &str) -> Option<T> {
    let value = std::env::var(name).ok().filter(|value| !value.is_empty())?;
    Some(value.parse().unwrap_or_else(|_| panic!("{name} cannot be {value:?}")))
}

/// The entry point of every PJRT plugin.
#[unsafe(no_mangle)]
extern "C" fn GetPjrtApi() -> *const sys::Api {
    layers::table(
        || variable::<String>("STANDIN_PLUGIN").expect("STANDIN_PLUGIN must name XLA's CPU plugin"),
        BEHAVIOURS,
    )
}
