//! What a host tells the others before it launches a program with them.
//!
//! XLA checks nothing: devices that run different programs wait for each other for ever, or mix up their data.

use super::array::{Array, ArrayData};
use crate::dtype::Number;
use crate::error::list;
use crate::runtime::ProgramId;

/// How many arguments are shown at each end, to tell which call it was. The digest covers the rest.
const SHOWN: usize = 2;

/// It is the same on two hosts only if they launch one program, with the same values for the arguments that are
/// scalars. A scalar is copied from each host to its own devices, and XLA takes the copies to be equal.
pub(super) fn announcement<'a, A: Array + 'a>(
    program: ProgramId,
    arguments: impl ExactSizeIterator<Item = &'a A> + Clone,
) -> String {
    let count = arguments.len();
    let shown = |(index, argument): (usize, &A)| match index < SHOWN || index + SHOWN >= count {
        true => Some(argument.ty().to_string()),
        false => (index == SHOWN).then(|| "…".into()),
    };
    let scalar = |argument: &A| match (argument.contents(), argument.ty()) {
        (Ok(ArrayData::Scalar(bits)), ty) => Some(Number::read(&bits.to_le_bytes()[..ty.bytes()], ty.dtype())),
        _ => None,
    };
    let (types, scalars) = (list(arguments.clone().enumerate().filter_map(shown)), list(arguments.filter_map(scalar)));
    let with = if scalars.is_empty() { "" } else { " with the scalars " };
    format!("the program {program} of ({types}){with}{scalars}")
}
