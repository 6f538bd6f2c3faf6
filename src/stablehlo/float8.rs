//! Arithmetic on 8-bit floats, which is computed in f32 and rounded back.
//!
//! XLA's back ends otherwise differ in which operations they widen, and to which dtype. Also, e4m3fn has no infinity to
//! serve as the identity of a maximum.

use super::writer::{Value, Writer};
use crate::axis::Type;
use crate::dtype::DType;
use crate::ir::{Primitive, ScatterMode};

/// Whether the primitive is lowered directly on 8-bit floats. Widening these primitives would cost time, and change no
/// value.
fn takes_float8(primitive: &Primitive) -> bool {
    matches!(
        primitive,
        Primitive::Constant(..)
            | Primitive::Select
            | Primitive::Convert(_)
            | Primitive::Bitcast(_)
            | Primitive::Broadcast(_)
            | Primitive::Rename(_)
            | Primitive::Reshape { .. }
            | Primitive::Dot(_)
            | Primitive::Slice { .. }
            | Primitive::Pad(..)
            | Primitive::Concatenate(_)
            | Primitive::Reverse(_)
            | Primitive::Gather(_)
            | Primitive::Scatter(_, ScatterMode::Set)
            | Primitive::DynamicSlice(_)
            | Primitive::DynamicUpdate(_)
            | Primitive::StopGradient
            | Primitive::Shard(_)
            | Primitive::Barrier
            | Primitive::Materialize
            | Primitive::Control(_)
    )
}

impl Writer {
    /// Lowers an equation in f32 if it does arithmetic on 8-bit floats. Returns `None` for any other equation.
    pub(super) fn lower_float8_in_f32(
        &mut self,
        primitive: &Primitive,
        args: &[&Value],
        types: &[Type],
    ) -> Option<Vec<Value>> {
        let mut dtypes = args.iter().map(|arg| arg.dtype).chain(types.iter().map(Type::dtype));
        if !dtypes.any(DType::is_float8) || takes_float8(primitive) {
            return None;
        }
        let wide = |dtype: DType| if dtype.is_float8() { DType::F32 } else { dtype };
        let wide_types: Vec<Type> =
            types.iter().map(|ty| ty.with_dtype(wide(ty.dtype())).ok()).collect::<Option<_>>()?;
        let args: Vec<Value> = args.iter().map(|arg| self.convert(arg, wide(arg.dtype))).collect();
        let results = self.lower_equation(primitive, &args.iter().collect::<Vec<_>>(), &wide_types);
        Some(results.iter().zip(types).map(|(result, ty)| self.convert(result, ty.dtype())).collect())
    }
}
