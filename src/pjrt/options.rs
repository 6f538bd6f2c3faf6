//! Options in the forms that PJRT takes: named values for clients, and a protobuf for compiling.

use prost::Message;

use super::sys;

/// The value of an option of a client or a topology.
pub(crate) enum OptionValue {
    Text(&'static str),
    Integer(i64),
    Integers(Vec<i64>),
    Float(f32),
    Flag(bool),
}

/// Converts options to PJRT's form. The result points into `settings`.
pub(super) fn named_values(settings: &[(&'static str, OptionValue)]) -> Vec<sys::PJRT_NamedValue> {
    let named = |(name, setting): &(&'static str, OptionValue)| {
        // The value is a C union. All its members start at its first byte, which is the least significant byte of the
        // integer.
        let (type_, int64_value, value_size) = match *setting {
            OptionValue::Text(text) => {
                (sys::PJRT_NamedValue_kString, text.as_ptr().expose_provenance() as i64, text.len())
            }
            OptionValue::Integer(value) => (sys::PJRT_NamedValue_kInt64, value, 1),
            OptionValue::Integers(ref values) => {
                (sys::PJRT_NamedValue_kInt64List, values.as_ptr().expose_provenance() as i64, values.len())
            }
            OptionValue::Float(value) => (sys::PJRT_NamedValue_kFloat, value.to_bits().into(), 1),
            OptionValue::Flag(value) => (sys::PJRT_NamedValue_kBool, value.into(), 1),
        };
        let (name, name_size) = (name.as_ptr(), name.len());
        sys::PJRT_NamedValue { name, name_size, type_, int64_value, value_size, ..Default::default() }
    };
    settings.iter().map(named).collect()
}

/// The fields of XLA's `CompileOptionsProto` that we set. The structs below mirror its nested messages.
#[derive(Message)]
struct CompileOptions {
    #[prost(bool, tag = "2")]
    arguments_are_tupled: bool,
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
    #[prost(bool, tag = "6")]
    spmd: bool,
    #[prost(message, optional, tag = "9")]
    assignment: Option<DeviceAssignment>,
    #[prost(bool, tag = "19")]
    shardy: bool,
}

#[derive(Message)]
struct DeviceAssignment {
    #[prost(int32, tag = "1")]
    replicas: i32,
    #[prost(int32, tag = "2")]
    partitions: i32,
    #[prost(message, repeated, tag = "3")]
    devices: Vec<PartitionDevices>,
}

#[derive(Message)]
struct PartitionDevices {
    #[prost(int64, repeated, tag = "1")]
    ids: Vec<i64>,
}

/// An override of one of XLA's debug flags. Setting a flag through `debug_options` instead would reset the defaults of
/// all other flags.
#[derive(Message)]
struct Override {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, optional, tag = "2")]
    value: Option<OverrideValue>,
}

#[derive(Message)]
struct OverrideValue {
    #[prost(string, optional, tag = "1")]
    text: Option<String>,
    #[prost(bool, optional, tag = "2")]
    flag: Option<bool>,
}

/// A pseudo-flag that makes the program take its arguments as one tuple. The caller still passes them one by one.
pub(crate) const TUPLED_ARGUMENTS: (&str, &str) = ("parameter_is_tupled_arguments", "true");

/// The serialized compile options for a program with these debug flags, and with one partition on each of the devices
/// `ids`. The replica and partition counts are always set, since XLA aborts without them.
pub(crate) fn compile_options(flags: &[(&str, &str)], ids: &[i64]) -> Vec<u8> {
    let flag = |&(name, value): &(&str, &str)| {
        let flag = value.parse().ok();
        Override { name: name.into(), value: Some(OverrideValue { text: flag.is_none().then(|| value.into()), flag }) }
    };
    let overrides = flags.iter().filter(|&&flag| flag != TUPLED_ARGUMENTS).map(flag).collect();
    let devices = ids.iter().map(|&id| PartitionDevices { ids: vec![id] }).collect();
    let build = BuildOptions {
        device_ordinal: -1,
        replicas: 1,
        partitions: ids.len() as i64,
        spmd: ids.len() > 1,
        assignment: Some(DeviceAssignment { replicas: 1, partitions: ids.len() as i32, devices }),
        shardy: ids.len() > 1,
    };
    CompileOptions { arguments_are_tupled: flags.contains(&TUPLED_ARGUMENTS), build: Some(build), overrides }
        .encode_to_vec()
}
