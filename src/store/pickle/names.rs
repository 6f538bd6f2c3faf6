//! The Python globals that a pickle of tensors is allowed to refer to.

use crate::error::{Result, bail};
use crate::store::header::StoredType;
use crate::store::text::quoted;

/// An allowed class, function or dtype.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Global {
    OrderedDict,
    /// `torch.Size` or `set`, which are built from a sequence.
    Sequence,
    /// A function that rebuilds a tensor from a storage.
    Tensor {
        has_dtype: bool,
    },
    /// A function that wraps a tensor in a `Parameter`.
    Parameter,
    /// The function that wraps a [`Global::Tensor`] call when the tensor has Python attributes.
    WithAttributes,
    TensorClass,
    /// A dtype, or the storage class for that dtype.
    Type(StoredType),
}

/// Each dtype, with its name in PyTorch and the name of its storage class. Newer dtypes have only untyped storages.
const TYPES: [(StoredType, &str, Option<&str>); 17] = [
    (StoredType::F32, "float32", Some("FloatStorage")),
    (StoredType::F16, "float16", Some("HalfStorage")),
    (StoredType::BF16, "bfloat16", Some("BFloat16Storage")),
    (StoredType::F64, "float64", Some("DoubleStorage")),
    (StoredType::I64, "int64", Some("LongStorage")),
    (StoredType::I32, "int32", Some("IntStorage")),
    (StoredType::I16, "int16", Some("ShortStorage")),
    (StoredType::I8, "int8", Some("CharStorage")),
    (StoredType::U8, "uint8", Some("ByteStorage")),
    (StoredType::BOOL, "bool", Some("BoolStorage")),
    (StoredType::C64, "complex64", Some("ComplexFloatStorage")),
    (StoredType::U16, "uint16", None),
    (StoredType::U32, "uint32", None),
    (StoredType::U64, "uint64", None),
    (StoredType::F8_E4M3, "float8_e4m3fn", None),
    (StoredType::F8_E5M2, "float8_e5m2", None),
    (StoredType::F8_E8M0, "float8_e8m0fnu", None),
];

impl Global {
    pub fn named(module: &str, name: &str) -> Result<Self> {
        let element_type = TYPES.iter().find(|(_, dtype, storage)| *dtype == name || *storage == Some(name));
        Ok(match (module, name) {
            ("collections", "OrderedDict") => Self::OrderedDict,
            ("torch", "Size") | ("builtins" | "__builtin__", "set") => Self::Sequence,
            ("torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2") => Self::Tensor { has_dtype: false },
            ("torch._utils", "_rebuild_tensor_v3") => Self::Tensor { has_dtype: true },
            ("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state") => Self::Parameter,
            ("torch._tensor", "_rebuild_from_type_v2") => Self::WithAttributes,
            ("torch", "Tensor") => Self::TensorClass,
            ("torch.storage" | "torch", "UntypedStorage") => Self::Type(StoredType::U8),
            ("torch" | "torch.cuda", _) if let Some(&(dtype, ..)) = element_type => Self::Type(dtype),
            _ => bail!(
                Checkpoint,
                "the pickle refers to {}, but only dense tensors and plain containers can be read; nothing was run. \
                 If you trust the file, load it in Python and save only its `state_dict()`",
                quoted(format!("{module}.{name}"))
            ),
        })
    }
}
