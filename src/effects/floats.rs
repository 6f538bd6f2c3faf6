//! Tracking NaN and infinity from the equation that produces them to a program's results.
//!
//! Each array is paired with an i64 scalar, its status. The status is the code of the earliest equation that is to
//! blame for the array's non-finite elements. A finite array is clean whatever its operands were, so a NaN that
//! `where_` discards is never reported. An integer array inherits the blame of the floats that it was computed from, as
//! in `argmax`.
//!
//! Full tracking takes many times longer to compile than the program itself. So the program only screens its results
//! for non-finite values. If it finds any, a second program searches for their source.

use super::builder::Builder;
use super::sites::{CLEAN, IS_NAN};
use crate::dtype::{DType, Number};
use crate::error::Result;
use crate::ir::{Binary, Compare, Primitive, Unary};

/// The statuses of non-finite arrays for which no equation is to blame, such as a mask of infinities. Every error code
/// is smaller than these.
pub(super) const HOLDS_INFINITY: i64 = CLEAN - 1;
pub(super) const HOLDS_NAN: i64 = CLEAN - 2;

/// How thoroughly a program checks for non-finite floats.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum FloatCheck {
    None,
    /// Checks only the results, and floats from which integers are computed. Only integers have a status, and no
    /// equation is blamed.
    Screen,
    /// Tracks the status of every numeric array, to find the equation that is to blame.
    Search,
}

/// A variable of the rewritten graph, and the variable that holds its status.
#[derive(Clone, Copy)]
pub(super) struct CheckedValue {
    pub var: usize,
    /// `None` if the value is known to be clean, or if floats are not checked.
    pub status: Option<usize>,
}

/// Classifies the elements of `var` as [`CLEAN`], [`HOLDS_INFINITY`] or [`HOLDS_NAN`].
///
/// This inspects the bits, because XLA may otherwise skip a rounding to a narrow float, and hide its overflow.
pub(super) fn unblamed_status(builder: &mut Builder, var: usize) -> Result<usize> {
    let dtype = builder.ty(var).dtype();
    let unsigned = [DType::U8, DType::U16, DType::U32, DType::U64][dtype.size().ilog2() as usize];
    let all_but_sign = u64::MAX >> (65 - 8 * dtype.size());
    let bits = builder.apply_one(Primitive::Bitcast(unsigned), &[var])?;
    let mask = builder.constant(unsigned, all_but_sign);
    let magnitudes = builder.binary(Binary::And, bits, mask)?;
    let greatest = builder.max_element(magnitudes)?;
    let greatest = builder.apply_one(Primitive::Convert(DType::I64), &[greatest])?;
    // As an integer, every NaN is greater than the largest value, which is infinity if the dtype has one.
    let extreme = dtype.extremes().1;
    let limit = extreme.bits(dtype)? as i64;
    let [clean, infinity, nan] = [CLEAN, HOLDS_INFINITY, HOLDS_NAN].map(|status| builder.integer(status));
    let is_nan = builder.compare_with(greatest, Compare::Gt, limit)?;
    let is_extreme = builder.compare_with(greatest, Compare::Eq, limit)?;
    let otherwise = builder.select(is_extreme, if extreme.to_f64().is_finite() { clean } else { infinity }, clean)?;
    builder.select(is_nan, nan, otherwise)
}

/// The status of the float array `var`, where `inherited` is the smallest status among its operands.
///
/// A non-finite array keeps any blame that it inherits. Otherwise, it gets `code` if it is worse than its operands: a
/// NaN is worse than an infinity, which is worse than a finite value.
pub(super) fn status(
    builder: &mut Builder,
    var: usize,
    inherited: Option<usize>,
    code: Option<usize>,
) -> Result<usize> {
    let observed = unblamed_status(builder, var)?;
    let inherited = inherited.unwrap_or_else(|| builder.integer(CLEAN));
    let mut status_if_new = observed;
    if let Some(code) = code {
        let is_nan = builder.compare_with(observed, Compare::Eq, HOLDS_NAN)?;
        let nan_code = builder.binary_with(Binary::Add, code, IS_NAN)?;
        let code = builder.select(is_nan, nan_code, code)?;
        let is_worse = builder.apply_one(Primitive::Compare(Compare::Lt), &[observed, inherited])?;
        status_if_new = builder.select(is_worse, code, observed)?;
    }
    let is_blamed = builder.compare_with(inherited, Compare::Lt, HOLDS_NAN)?;
    let is_non_finite = builder.compare_with(observed, Compare::Ne, CLEAN)?;
    let inherits = builder.binary(Binary::And, is_blamed, is_non_finite)?;
    builder.select(inherits, inherited, status_if_new)
}

/// The status of a float input, which is `code` if the input contains a NaN. Infinities are assumed to be intentional.
pub(super) fn input_status(builder: &mut Builder, var: usize, code: Option<usize>) -> Result<usize> {
    let infinity = builder.integer(HOLDS_INFINITY);
    status(builder, var, Some(infinity), code)
}

/// The status of `var`, a float result of an equation. `blame` returns the equation's code, or `None` if the equation
/// is not checked.
pub(super) fn float_result_status(
    builder: &mut Builder,
    primitive: &Primitive,
    args: &[CheckedValue],
    var: usize,
    blame: impl FnOnce(&mut Builder) -> Result<Option<usize>>,
) -> Result<Option<usize>> {
    let dtype = builder.ty(var).dtype();
    let floats = args.iter().filter(|arg| builder.ty(arg.var).dtype().is_float());
    let statuses: Vec<usize> = floats.filter_map(|arg| arg.status).collect();
    Ok(match primitive {
        Primitive::Constant(_, bits)
            if Number::read(&bits.to_le_bytes()[..dtype.size()], dtype).to_f64().is_finite() =>
        {
            None
        }
        // An infinite constant or padding value is assumed to be intentional.
        Primitive::Constant(..) | Primitive::Pad(..) => {
            let (code, mut statuses) = (blame(builder)?, statuses);
            statuses.push(builder.integer(HOLDS_INFINITY));
            let inherited = builder.fold(Binary::Min, statuses)?;
            Some(status(builder, var, inherited, code)?)
        }
        Primitive::Broadcast(_)
        | Primitive::Rename(_)
        | Primitive::Reshape { .. }
        | Primitive::Reverse(_)
        | Primitive::Concatenate(_)
        | Primitive::StopGradient
        | Primitive::Shard(_)
        | Primitive::Materialize
        | Primitive::Unary(Unary::Neg | Unary::Abs) => builder.fold(Binary::Min, statuses)?,
        Primitive::Select => select_status(builder, args[0].var, [args[1], args[2]])?,
        _ => {
            let code = blame(builder)?;
            let inherited = builder.fold(Binary::Min, statuses)?;
            Some(status(builder, var, inherited, code)?)
        }
    })
}

/// The status of a `Select`. Each branch contributes only the elements that are selected from it.
fn select_status(builder: &mut Builder, condition: usize, branches: [CheckedValue; 2]) -> Result<Option<usize>> {
    let zero = builder.constant(builder.ty(branches[0].var).dtype(), 0);
    let mut statuses = Vec::new();
    for (index, branch) in branches.into_iter().enumerate() {
        let Some(mut inherited) = branch.status else { continue };
        // A scalar NaN often replaces a NaN of the other branch, as in the keys of a sort. Blame the earlier of the
        // two.
        if let Some(other) = branches[1 - index].status.filter(|_| builder.ty(branch.var).axes().is_empty()) {
            let is_blamed = builder.compare_with(inherited, Compare::Lt, HOLDS_NAN)?;
            let earlier = builder.binary(Binary::Min, inherited, other)?;
            inherited = builder.select(is_blamed, earlier, inherited)?;
        }
        let [if_true, if_false] = if index == 0 { [branch.var, zero] } else { [zero, branch.var] };
        let taken = builder.select(condition, if_true, if_false)?;
        statuses.push(status(builder, taken, Some(inherited), None)?);
    }
    builder.fold(Binary::Min, statuses)
}

/// The status of the integer results of an equation. A NaN corrupts an ordering, and a cast is corrupted by infinity as
/// well.
pub(super) fn integer_result_status(
    builder: &mut Builder,
    primitive: &Primitive,
    args: &[CheckedValue],
) -> Result<Option<usize>> {
    let mut statuses = Vec::new();
    for &CheckedValue { var, status } in args {
        let threshold = match primitive {
            _ if !builder.ty(var).dtype().is_float() => {
                statuses.extend(status);
                continue;
            }
            Primitive::ArgExtreme { .. } | Primitive::Argsort(_) | Primitive::TopK(_) => HOLDS_NAN,
            Primitive::Convert(_) => HOLDS_INFINITY,
            _ => continue,
        };
        let observed = unblamed_status(builder, var)?;
        let clean = builder.integer(CLEAN);
        let is_corrupted = builder.compare_with(observed, Compare::Le, threshold)?;
        statuses.push(builder.select(is_corrupted, status.unwrap_or(observed), clean)?);
    }
    builder.fold(Binary::Min, statuses)
}
