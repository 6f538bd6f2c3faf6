//! Compile options, as the protobuf that PJRT takes.

use prost::Message;

#[derive(Message)]
struct CompileOptions {
    #[prost(message, optional, tag = "3")]
    build: Option<BuildOptions>,
    #[prost(message, repeated, tag = "7")]
    overrides: Vec<Override>,
}

#[derive(Message)]
struct BuildOptions {
    #[prost(int64, tag = "1")]
    device_ordinal: i64,
    #[prost(int64, tag = "4")]
    replicas: i64,
    #[prost(int64, tag = "5")]
    partitions: i64,
}

/// One of XLA's debug flags. Setting them through `debug_options` would lose the other defaults.
#[derive(Message)]
struct Override {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, optional, tag = "2")]
    value: Option<OverrideValue>,
}

#[derive(Message)]
struct OverrideValue {
    #[prost(bool, optional, tag = "2")]
    flag: Option<bool>,
}

/// The options for a program on one device. XLA aborts if replicas and partitions are not set.
pub(crate) fn compile_options(cpu: bool) -> Vec<u8> {
    let flag = |name: &str, value| Override { name: name.into(), value: Some(OverrideValue { flag: Some(value) }) };
    // With fast min and max, the CPU drops NaN.
    let overrides = if cpu { vec![flag("xla_cpu_enable_fast_min_max", false)] } else { Vec::new() };
    let build = BuildOptions { device_ordinal: -1, replicas: 1, partitions: 1 };
    CompileOptions { build: Some(build), overrides }.encode_to_vec()
}
