//! The lowering rule of each primitive.

use super::backend::Backend;
use super::writer::{Value, Writer};
use crate::axis::{Axis, AxisList, Name, Type};
use crate::dtype::DType;
use crate::ir::replaced;
use crate::ir::{Binary, Primitive, Reduction, Unary};

impl Writer {
    /// Lowers one equation, whose results have `types`.
    pub(super) fn lower_equation(&mut self, primitive: &Primitive, args: &[&Value], types: &[Type]) -> Vec<Value> {
        if let Some(results) = self.lower_float8_in_f32(primitive, args, types) {
            return results;
        }
        // Primitives with several results return early from their match arms.
        let (axes, dtype) = (types[0].axes(), types[0].dtype());
        let result = match primitive {
            Primitive::Control(control) => return self.control(control, args, types),
            Primitive::Effect(_) => unreachable!("effects become outputs before a graph becomes a program"),
            Primitive::Barrier => {
                let results: Vec<Value> = args.iter().map(|arg| self.fresh(&arg.axes, arg.dtype)).collect();
                self.define(&results, "optimization_barrier", args, "");
                return results;
            }
            // An empty result needs no computation, and some StableHLO operations reject empty windows.
            _ if types.iter().all(|ty| ty.len() == 0) => return types.iter().map(|ty| self.zeros(ty)).collect(),
            // The CPU copies bf16 and 8-bit floats via wider floats, which changes the bits of a NaN. Copy them as
            // integers.
            Primitive::Slice { .. } | Primitive::Concatenate(_) | Primitive::Materialize
                if (dtype == DType::BF16 || dtype.is_float8())
                    && self.backend == Backend::Cpu
                    && let Ok(ty) = types[0].with_dtype(if dtype.is_float8() { DType::U8 } else { DType::U16 }) =>
            {
                let bits: Vec<Value> = args.iter().map(|arg| self.bitcast(arg, ty.dtype())).collect();
                let moved = self.lower_equation(primitive, &bits.iter().collect::<Vec<_>>(), &[ty]);
                self.bitcast(&moved[0], dtype)
            }
            Primitive::Constant(_, bits) => self.constant(dtype, *bits),
            Primitive::Iota(..) => self.op("iota", &[], "{iota_dimension = 0 : i64}", axes, dtype),
            Primitive::Unary(Unary::Abs) if !dtype.is_float() && !dtype.is_signed_integer() => args[0].clone(),
            Primitive::Unary(Unary::Sign) if dtype.is_float() => self.sign_of_floats(args[0]),
            Primitive::Unary(Unary::Log) => self.logarithm(args[0]),
            Primitive::Unary(op) => self.like(unary_name(*op), args, ""),
            Primitive::Binary(op @ (Binary::Div | Binary::Rem)) if dtype.is_integer() => {
                self.divide_integers(*op, args[0], args[1], axes)
            }
            Primitive::Binary(op) => {
                let (a, b) = (self.align(args[0], axes), self.align(args[1], axes));
                match op {
                    Binary::Max | Binary::Min if dtype.is_float() => self.extreme_of_floats(binary_name(*op), &a, &b),
                    Binary::Pow if dtype.is_float() => self.power_of_floats(&a, &b),
                    Binary::Div if dtype == DType::F16 => self.divide_f16(&a, &b),
                    Binary::Mul if args.iter().all(|arg| arg.axes[..] == *axes) => {
                        let product = self.like("multiply", &[&a, &b], "");
                        self.factors.insert(product.id, [a, b]);
                        product
                    }
                    _ => self.like(binary_name(*op), &[&a, &b], ""),
                }
            }
            Primitive::Compare(op) => {
                let (a, b) = (self.align(args[0], axes), self.align(args[1], axes));
                self.compare(&format!("{op:?}").to_uppercase(), &a, &b)
            }
            Primitive::Select => self.select(args[0], args[1], args[2], axes),
            Primitive::Convert(DType::F32) => {
                let wide = self.convert(args[0], dtype);
                self.note_same_elements(&wide, args[0]);
                wide
            }
            Primitive::Convert(_) => self.convert(args[0], dtype),
            Primitive::Bitcast(_) => self.bitcast(args[0], dtype),
            // The `align` at the end of this function does the broadcast.
            Primitive::Broadcast(_) | Primitive::StopGradient => args[0].clone(),
            Primitive::Materialize => self.materialize(args[0]),
            Primitive::Shard(constraint) => self.constrain(args[0], constraint),
            Primitive::Rename(_) => args[0].relabeled(axes, dtype),
            Primitive::Reshape { from, to } => {
                let old: AxisList = from.iter().map(|&name| args[0].axes[args[0].position(name)]).collect();
                let new_names: Vec<Name> = to.iter().map(|axis| axis.name).collect();
                let order = if to.is_empty() { args[0].axes.clone() } else { replaced(&types[0], &new_names, &old) };
                let ordered = self.align(args[0], &order);
                let reshaped = self.reshape(&ordered, axes);
                self.note_same_elements(&reshaped, &ordered);
                reshaped
            }
            Primitive::Reduce(op, names) => self.reduce(*op, args[0], names, axes),
            Primitive::ArgExtreme { axis, greatest } => self.arg_extreme(args[0], *axis, *greatest, axes),
            Primitive::Dot(product) => self.dot(args[0], args[1], product, axes),
            Primitive::Linalg(op, matrix) => return self.linalg(*op, *matrix, args, types),
            Primitive::Slice { axis, start, step } => self.strided_slice(args[0], *axis, *start, *step),
            Primitive::Pad(margins, bits) => self.pad(args[0], margins, *bits),
            Primitive::Convolution(conv) => self.convolution(conv, args[0], args[1], axes),
            Primitive::Pool(op, windows) => self.pool(*op, windows, args, axes),
            Primitive::Concatenate(name) => {
                let align = |part: &&Value| {
                    let order: AxisList = axes.iter().map(|axis| part.axes[part.position(axis.name)]).collect();
                    self.align(part, &order)
                };
                let parts: Vec<Value> = args.iter().map(align).collect();
                let detail = format!("{{dimension = {} : i64}}", args[0].position(*name));
                self.op("concatenate", &parts.iter().collect::<Vec<_>>(), &detail, axes, dtype)
            }
            Primitive::Reverse(name) => self.reverse(args[0], [*name]),
            Primitive::CumulativeSum { axis, reverse } => self.cumulative(Reduction::Sum, args[0], *axis, *reverse),
            Primitive::CumulativeMax(name) => self.cumulative(Reduction::Max, args[0], *name, false),
            Primitive::TopK(top) => self.top_k(args[0], *top),
            Primitive::Argsort(name) => self.argsort(args[0], *name),
            Primitive::Gather(name) => self.gather(args[0], *name, args[1]),
            Primitive::Scatter(name, mode) => self.scatter(args[0], *name, *mode, args[1], args[2]),
            Primitive::DynamicSlice(parts) => self.dynamic_slice(args[0], parts, &args[1..]),
            Primitive::DynamicUpdate(names) => self.dynamic_update(args[0], names, args[1], &args[2..]),
        };
        vec![self.align(&result, axes)]
    }

    fn bitcast(&mut self, x: &Value, dtype: DType) -> Value {
        self.op("bitcast_convert", &[x], "", &x.axes, dtype)
    }

    /// Flattens the operand to a matrix, and widens narrow dtypes to f32. XLA's fast top-k kernels take only the rows
    /// of an f32 matrix, and it falls back to a full sort otherwise.
    fn top_k(&mut self, x: &Value, top: Axis) -> Value {
        let along = x.axes[x.position(top.name)];
        let rows: AxisList = x.axes.iter().copied().filter(|&axis| axis != along).collect();
        let keys = self.convert(x, if x.dtype.size() < 4 { DType::F32 } else { x.dtype });
        let keys = self.align(&keys, &[&rows[..], &[along]].concat());
        let row = top.name.sized(rows.iter().map(Axis::size).product());
        let matrix = self.reshape(&keys, &[row, along]);
        let results = [self.fresh(&[row, top], keys.dtype), self.fresh(&[row, top], DType::I32)];
        self.define(&results, "chlo.top_k", &[&matrix], &format!("{{k = {} : i64}}", top.size));
        self.reshape(&results[1], &[&rows[..], &[top]].concat())
    }

    fn argsort(&mut self, x: &Value, name: Name) -> Value {
        let dim = x.position(name);
        let order = self.op("iota", &[], &format!("{{iota_dimension = {dim} : i64}}"), &x.axes, DType::I32);
        let key = x.relabeled(&[], x.dtype);
        let index = order.relabeled(&[], DType::I32);
        let less = self.region(&[&key, &key, &index, &index], |writer, args| match x.dtype.is_float() {
            true => vec![writer.compare_by("TOTALORDER", "LT", &args[0], &args[1])],
            false => vec![writer.compare("LT", &args[0], &args[1])],
        });
        let results = [self.fresh(&x.axes, x.dtype), self.fresh(&x.axes, DType::I32)];
        self.define(&results, "sort", &[x, &order], &format!("({less}) {{dimension = {dim} : i64, is_stable = true}}"));
        results[1].clone()
    }
}

fn unary_name(op: Unary) -> &'static str {
    match op {
        Unary::Neg => "negate",
        Unary::Abs => "abs",
        Unary::Sign => "sign",
        Unary::Exp => "exponential",
        Unary::Expm1 => "exponential_minus_one",
        Unary::Log => "log",
        Unary::Log1p => "log_plus_one",
        Unary::Sqrt => "sqrt",
        Unary::Rsqrt => "rsqrt",
        Unary::Tanh => "tanh",
        Unary::Sin => "sine",
        Unary::Cos => "cosine",
        Unary::Tan => "tan",
        Unary::Sigmoid => "logistic",
        Unary::Erf => "chlo.erf",
        Unary::ErfInv => "chlo.erf_inv",
        Unary::Floor => "floor",
        Unary::Ceil => "ceil",
        Unary::Round => "round_nearest_even",
        Unary::Not => "not",
    }
}

fn binary_name(op: Binary) -> &'static str {
    match op {
        Binary::Add => "add",
        Binary::Sub => "subtract",
        Binary::Mul => "multiply",
        Binary::Div => "divide",
        Binary::Rem => "remainder",
        Binary::Pow => "power",
        Binary::Atan2 => "atan2",
        Binary::Max => "maximum",
        Binary::Min => "minimum",
        Binary::And => "and",
        Binary::Or => "or",
        Binary::Xor => "xor",
        Binary::ShiftLeft => "shift_left",
        Binary::ShiftRight => "shift_right_logical",
    }
}
