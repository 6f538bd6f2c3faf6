//! The shape rule of each primitive: it validates the operands, and infers the result types.
//!
//! XLA aborts on some invalid programs, so everything that these rules accept must be valid for XLA.

use smallvec::{SmallVec, smallvec};

use super::primitive::{Binary, Control, Primitive, Reduction, ScatterMode, Unary, While};
use super::product::Product;
use super::window::extent;
use crate::axis::{Axis, AxisList, Name, Type};
use crate::dtype::DType;
use crate::error::{Result, ensure, list};

impl Primitive {
    /// Validates the operand types, and returns the result types.
    pub fn result_types(&self, args: &[&Type]) -> Result<SmallVec<[Type; 1]>> {
        let result_type = match self {
            Self::Constant(dtype, _) => Type::scalar(*dtype),
            Self::Iota(axis, dtype) => {
                let ty = Type::new([*axis], *dtype)?;
                expect(&ty, NUMBERS)?;
                let fits = dtype.is_float() || axis.size as i128 - 1 <= dtype.integer_range().1;
                ensure!(fits, DType, "{dtype} cannot represent every index of {axis}; use a wider integer dtype");
                ty
            }
            Self::Unary(op) => {
                let class = match op {
                    Unary::Neg | Unary::Abs => NUMBERS,
                    Unary::Sign => SIGNED,
                    Unary::Not => BITS,
                    _ => FLOATS,
                };
                expect(args[0], class)?.clone()
            }
            Self::Binary(op) => {
                let class = match op {
                    Binary::Max | Binary::Min => ORDERED,
                    Binary::Atan2 => FLOATS,
                    Binary::And | Binary::Or | Binary::Xor => BITS,
                    Binary::ShiftLeft | Binary::ShiftRight => INTEGERS,
                    _ => NUMBERS,
                };
                broadcast_type(args, common_dtype(args, class)?)?
            }
            Self::Compare(_) => common_dtype(args, ORDERED).and_then(|_| broadcast_type(args, DType::Bool))?,
            Self::Select => {
                expect(args[0], BOOLEANS).and_then(|_| broadcast_type(args, common_dtype(&args[1..], ANY)?))?
            }
            Self::Convert(dtype) => {
                let ty = expect(args[0], ORDERED)?.with_dtype(*dtype)?;
                ensure!(*dtype != DType::Key, DType, "cannot cast {} to a key; use `Key::new`", args[0]);
                ty
            }
            Self::Bitcast(dtype) => {
                let fits = dtype.size() == args[0].dtype().size() && ![*dtype, args[0].dtype()].contains(&DType::Bool);
                ensure!(
                    fits,
                    DType,
                    "cannot bitcast {} to {dtype}: both dtypes must have the same size, and neither may be bool",
                    args[0]
                );
                args[0].with_dtype(*dtype)?
            }
            Self::Broadcast(axes) => {
                let ty = Type::new(axes.iter().copied(), args[0].dtype())?;
                ensure!(
                    ty.includes(args[0]),
                    Axis,
                    "cannot broadcast {} to [{}]: the target must include every axis of the array, with the same size",
                    args[0],
                    list(axes)
                );
                ty
            }
            Self::Rename(pairs) => {
                for (index, (old, _)) in pairs.iter().enumerate() {
                    axis(args[0], *old)?;
                    let is_repeated = pairs[..index].iter().any(|(earlier, _)| earlier == old);
                    ensure!(!is_repeated, Axis, "axis `{old}` is named twice");
                }
                let renamed = |name: Name| pairs.iter().find(|&&(old, _)| old == name).map_or(name, |&(_, new)| new);
                Type::new(args[0].axes().iter().map(|axis| renamed(axis.name).sized(axis.size)), args[0].dtype())?
            }
            Self::Reshape { from, to } => {
                let old = from.iter().map(|&name| axis(args[0], name)).collect::<Result<AxisList>>()?;
                let ty = Type::new(replaced(args[0], from, to), args[0].dtype())?;
                let size = |axes: &[Axis]| axes.iter().map(Axis::size).product::<usize>();
                ensure!(
                    size(&old) == size(to),
                    Axis,
                    "cannot reshape [{}] to [{}]: they differ in size, with {} and {} elements",
                    list(&old),
                    list(to),
                    size(&old),
                    size(to)
                );
                ty
            }
            Self::Reduce(op, names) => {
                expect(args[0], if matches!(op, Reduction::Sum | Reduction::Product) { NUMBERS } else { ORDERED })?;
                names.iter().try_for_each(|&name| axis(args[0], name).map(drop))?;
                Type::new(args[0].without(names), args[0].dtype())?
            }
            Self::ArgExtreme { axis: name, .. } => {
                let along = axis(expect(args[0], ORDERED)?, *name)?;
                ensure!(along.size > 0, Axis, "axis `{name}` of {} is empty, so it has no maximum or minimum", args[0]);
                Self::Iota(along, DType::I32).result_types(&[])?;
                Type::new(args[0].without(&[*name]), DType::I32)?
            }
            Self::Dot(Product { summed: names, dtype, .. }) => {
                check_factors(args, *dtype)?;
                check_shared_sizes(args[0], args[1], None)?;
                names.iter().try_for_each(|&name| axis(args[0], name).and(axis(args[1], name)).map(drop))?;
                let new = args[1].without(names).filter(|axis| !args[0].has(axis.name));
                Type::new(args[0].without(names).chain(new), *dtype)?
            }
            Self::Linalg(op, matrix) => return op.result_types(*matrix, args),
            Self::Slice { axis: part, start, step } => {
                let whole = axis(args[0], part.name)?;
                let end = start.saturating_add(extent(part.size, *step));
                ensure!(end <= whole.size, InvalidArgument, "{start}..{end} is out of range for {whole}");
                args[0].resized(*part)?
            }
            Self::Pad(margins, _) => margins.iter().try_fold(args[0].clone(), |ty, margin| margin.padded(&ty))?,
            Self::Convolution(conv) => common_dtype(args, FLOATS).and_then(|_| conv.result_type(args[0], args[1]))?,
            Self::Pool(op, windows) => common_dtype(args, ORDERED).and_then(|_| op.result_type(windows, args))?,
            Self::Concatenate(name) => {
                common_dtype(args, ANY)?;
                let mut size = 0;
                for part in args {
                    let along = axis(part, *name)?;
                    let fits = args[0].resized(along).is_ok_and(|like| like.same_axes(part));
                    ensure!(fits, Axis, "{} and {part} must have the same axes besides `{name}`", args[0]);
                    size = along.size.saturating_add(size);
                }
                args[0].resized(name.sized(size))?
            }
            Self::Reverse(name) => axis(args[0], *name).map(|_| args[0].clone())?,
            Self::CumulativeSum { axis: name, .. } => axis(args[0], *name).and(expect(args[0], NUMBERS))?.clone(),
            Self::CumulativeMax(name) => axis(args[0], *name).and(expect(args[0], ORDERED))?.clone(),
            Self::TopK(top) => slice_type(&Self::Argsort(top.name).result_types(args)?[0], *top)?,
            Self::Argsort(name) => {
                Self::Iota(axis(args[0], *name)?, DType::I32).result_types(&[])?;
                expect(args[0], ORDERED)?.with_dtype(DType::I32)?
            }
            Self::Gather(name) => {
                ensure!(
                    axis(args[0], *name)?.size > 0,
                    Axis,
                    "axis `{name}` of {} is empty, so it cannot be indexed",
                    args[0]
                );
                gather_type(args[0], *name, args[1])?
            }
            Self::Scatter(name, mode) => {
                let class = match mode {
                    ScatterMode::Add => NUMBERS,
                    ScatterMode::Set => ANY,
                    ScatterMode::Min | ScatterMode::Max => ORDERED,
                };
                common_dtype(&[args[0], args[2]], class)?;
                let expected = gather_type(args[0], *name, args[1])?;
                ensure!(
                    expected.includes(args[2]),
                    Axis,
                    "the updates {} cannot be broadcast to {expected}, the shape of the indexed entries",
                    args[2]
                );
                args[0].clone()
            }
            Self::DynamicSlice(axes) => {
                check_scalar_starts(&args[1..])?;
                axes.iter().try_fold(args[0].clone(), |ty, part| slice_type(&ty, *part))?
            }
            Self::DynamicUpdate(names) => {
                check_row_starts(args[0], names, &args[2..])?;
                common_dtype(&args[..2], ANY)?;
                let expected =
                    names.iter().try_fold(args[0].clone(), |ty, &name| slice_type(&ty, axis(args[1], name)?))?;
                ensure!(
                    expected.includes(args[1]),
                    Axis,
                    "the update {} cannot be broadcast to {expected}, the shape of the slice that it replaces",
                    args[1]
                );
                args[0].clone()
            }
            Self::Shard(constraint) => constraint.check(args[0]).map(|()| args[0].clone())?,
            Self::StopGradient | Self::Barrier | Self::Materialize => {
                return Ok(args.iter().map(|&ty| ty.clone()).collect());
            }
            Self::Effect(_) => return Ok(SmallVec::new()),
            Self::Control(control) => return control_results(control),
        };
        Ok(smallvec![result_type])
    }
}

/// A set of dtypes: its description for error messages, and its membership test.
type DTypeClass = (&'static str, fn(DType) -> bool);

const ANY: DTypeClass = ("any array", |_| true);
const ORDERED: DTypeClass = ("numbers or booleans", |dtype| dtype != DType::Key);
const NUMBERS: DTypeClass = ("numbers", DType::is_number);
const SIGNED: DTypeClass = ("signed numbers", |dtype| dtype.is_float() || dtype.is_signed_integer());
const FLOATS: DTypeClass = ("floats", DType::is_float);
const INTEGERS: DTypeClass = ("integers", DType::is_integer);
const BITS: DTypeClass = ("booleans or integers", |dtype| dtype == DType::Bool || dtype.is_integer());
const BOOLEANS: DTypeClass = ("booleans", |dtype| dtype == DType::Bool);

/// Returns `ty` if its dtype is in the class.
fn expect(ty: &Type, (description, accepts): DTypeClass) -> Result<&Type> {
    let remedy =
        if ty.dtype() == DType::Key { "keys can only be passed to the `random` functions" } else { "cast it first" };
    ensure!(accepts(ty.dtype()), DType, "expected {description}, found {ty}; {remedy}");
    Ok(ty)
}

/// The dtype of `args`, which must be the same for all of them and must be in `class`.
fn common_dtype(args: &[&Type], class: DTypeClass) -> Result<DType> {
    for ty in args {
        expect(ty, class)?;
        ensure!(
            ty.dtype() == args[0].dtype(),
            DType,
            "{} and {ty} differ in dtype; cast one of them to match the other",
            args[0]
        );
    }
    Ok(args[0].dtype())
}

/// Checks the operands of a dot product. They must have the same dtype, except that the two 8-bit floats may be mixed,
/// and the result's `dtype` must be able to represent their values.
pub(crate) fn check_factors(args: &[&Type], dtype: DType) -> Result<()> {
    if dtype.is_float8() || !args.iter().all(|ty| ty.dtype().is_float8()) {
        common_dtype(args, NUMBERS)?;
    }
    let wider = if args[0].dtype().is_float() { "float" } else { "integer" };
    ensure!(
        dtype.includes(args[0].dtype()),
        DType,
        "the result's dtype must be that of {} or a wider {wider} type, not {dtype}; `cast` the result instead",
        args[0]
    );
    Ok(())
}

fn axis(ty: &Type, name: Name) -> Result<Axis> {
    ty.axis(name.as_str())
}

/// Checks that every axis that `a` and `b` share has the same size in both, ignoring the axis `except`.
fn check_shared_sizes(a: &Type, b: &Type, except: Option<Name>) -> Result<()> {
    for axis in a.axes().iter().filter(|axis| Some(axis.name) != except) {
        let agrees = !b.has(axis.name) || b.axes().contains(axis);
        ensure!(agrees, Axis, "{a} and {b} disagree about the size of `{}`", axis.name);
    }
    Ok(())
}

/// The type that `args` broadcast to: the axes of the highest-rank operand, followed by any others.
fn broadcast_type(args: &[&Type], dtype: DType) -> Result<Type> {
    let mut result =
        args.iter().fold(args[0], |widest, ty| if ty.axes().len() > widest.axes().len() { ty } else { widest }).clone();
    for (index, ty) in args.iter().enumerate() {
        if !result.includes(ty) {
            args[..index].iter().try_for_each(|earlier| check_shared_sizes(earlier, ty, None))?;
            check_shared_sizes(&result, ty, None)?;
            let new = ty.axes().iter().filter(|axis| !result.has(axis.name));
            result = Type::new(result.axes().iter().chain(new).copied(), dtype)?;
        }
    }
    result.with_dtype(dtype)
}

/// The axes of `ty` without `from`, and with `to` inserted where the first removed axis was.
pub(crate) fn replaced(ty: &Type, from: &[Name], to: &[Axis]) -> AxisList {
    let mut axes: AxisList = ty.without(from).collect();
    axes.insert_from_slice(ty.names().position(|name| from.contains(&name)).unwrap_or(0), to);
    axes
}

/// The result type of a gather along `name`. The axes of `index` replace the indexed axis in place. If `index` shares
/// batch axes with `x`, its new axes go first instead.
fn gather_type(x: &Type, name: Name, index: &Type) -> Result<Type> {
    axis(x, name)?;
    expect(index, INTEGERS)?;
    check_shared_sizes(x, index, Some(name))?;
    let new: AxisList = index.axes().iter().copied().filter(|axis| axis.name == name || !x.has(axis.name)).collect();
    match new.len() == index.axes().len() {
        true => Type::new(replaced(x, &[name], &new), x.dtype()),
        false => Type::new(new.into_iter().chain(x.without(&[name])), x.dtype()),
    }
}

/// The type of a slice of `ty` that has the size of `part` along that axis.
fn slice_type(ty: &Type, part: Axis) -> Result<Type> {
    let whole = axis(ty, part.name)?;
    ensure!(
        part.size <= whole.size,
        Axis,
        "a window of {part} does not fit into {whole}; use a window no larger than the axis"
    );
    ty.resized(part)
}

fn check_scalar_starts(args: &[&Type]) -> Result<()> {
    for start in args {
        ensure!(expect(start, INTEGERS)?.axes().is_empty(), Axis, "a start index must be a scalar, but found {start}");
    }
    Ok(())
}

/// Checks that each start index varies only along axes of `x` other than the updated axes `names`.
fn check_row_starts(x: &Type, names: &[Name], starts: &[&Type]) -> Result<()> {
    let rows: AxisList = x.without(names).collect();
    for start in starts {
        let fits = expect(start, INTEGERS)?.axes().iter().all(|axis| rows.contains(axis));
        ensure!(
            fits,
            Axis,
            "a start index into {x} may vary only along [{}], the axes that are not sliced, but found {start}",
            list(&rows)
        );
    }
    Ok(())
}

/// The result types of a control-flow primitive. Its subgraphs were traced for these operands, so those need no check.
fn control_results(control: &Control) -> Result<SmallVec<[Type; 1]>> {
    let graph = match control {
        Control::Scan(scan) => {
            let result_type = |(index, ty): (usize, &Type)| {
                if index < scan.carries { Ok(ty.clone()) } else { ty.stacked(scan.over.axis) }
            };
            return scan.body.output_types().enumerate().map(result_type).collect();
        }
        Control::While(While { graphs: [_, body], .. }) => body,
        Control::Switch(branches) => &branches[0],
        Control::Remat(body, _) | Control::Attention(_, body) | Control::Lists(_, body) => body,
        Control::CustomVjp(custom) => custom.forward(),
    };
    Ok(graph.output_types().cloned().collect())
}
