//! The description of a launch, which hosts compare before they run a program together.
//!
//! XLA does not check this itself: devices that run different programs deadlock, or mix up their data.

use super::array::{Array, ArrayData};
use crate::dtype::Number;
use crate::error::list;
use crate::runtime::ProgramId;

/// How many argument types are shown at each end of the list, to help identify the call. The digest covers all of them.
const SHOWN: usize = 2;

/// Describes a launch. Two hosts get the same text only if they launch the same program with the same scalar arguments.
///
/// The scalars matter because each host copies them to its local devices, and XLA assumes that they are replicated.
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
    let types = list(arguments.clone().enumerate().filter_map(shown));
    let scalars = list(arguments.filter_map(scalar));
    let with = if scalars.is_empty() { "" } else { " with the scalars " };
    format!("the program {program} of ({types}){with}{scalars}")
}
