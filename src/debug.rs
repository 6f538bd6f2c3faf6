//! Printing and checking values inside `jit` and the other transforms, on every platform.
//!
//! The values that a program prints or checks become extra outputs. A call of such a program waits for it to finish,
//! and then reads those outputs. A program that uses nothing from this module is unaffected.

use crate::dtype::DType;
use crate::effects::{capturing, show};
use crate::error::{Result, ensure};
use crate::host::HostArray;
use crate::ir::Action;
pub use crate::origin::Checks;
use crate::origin::Origin;
use crate::trace::{NamedArray, effect, is_tracing};
use crate::transform::custom_vjp;
use crate::tree::{Tree, copy_of, tree_leaves_with_paths};

/// Prints each leaf of `tree` to standard error every time the code runs, like `jax.debug.print`. Each line starts with
/// `label` and the leaf's path.
///
/// In a traced function, the lines appear in order when the call ends. If one print runs many times in a call, the
/// first 500 and the last 500 values are kept, or fewer if they would exceed 64 MiB.
///
/// ```
/// # use axtree::{debug, prelude::*};
/// let double = jit(|x: &NamedArray| {
///     debug::print("x", x)?;
///     x * 2.0
/// });
/// let x = NamedArray::scalar(1.5f32);
/// double.call(&x)?; // Prints `x: f32[] 1.5`.
///
/// // `capture` returns the values instead.
/// let (result, printed) = debug::capture(|| double.call(&x));
/// assert_eq!(result?.item::<f32>()?, 3.0);
/// let (label, value) = &printed[0];
/// assert_eq!((label.as_str(), value.to_vec::<f32>()?), ("x", vec![1.5]));
/// # Ok::<(), axtree::Error>(())
/// ```
#[track_caller]
pub fn print(label: &str, tree: &dyn Tree) -> Result<()> {
    let _origin = Origin::enter_caller();
    let labeled = |(path, leaf)| match format!("{path}") {
        root if root.is_empty() => (label.to_owned(), leaf),
        path => (format!("{label}.{path}"), leaf),
    };
    let (labels, leaves): (Vec<String>, Vec<&NamedArray>) =
        tree_leaves_with_paths(tree)?.into_iter().map(labeled).unzip();
    if is_tracing() {
        return effect(Action::Print { title: label.into(), labels }, &leaves)
            .map_err(|error| error.during("debug::print"));
    }
    if leaves.is_empty() {
        show(label.into(), None);
    }
    for (label, leaf) in labels.into_iter().zip(leaves) {
        match leaf.is_placeholder() {
            true => show(format!("{label}: {leaf:?}"), None),
            false => show(label, Some(leaf.to_host().map_err(|error| error.during("debug::print"))?)),
        }
    }
    Ok(())
}

/// Returns `tree` unchanged, and [prints](print()) its cotangent during the backward pass of a gradient. Use the
/// returned tree in the rest of the computation, or no cotangent reaches it.
///
/// ```
/// # use axtree::{debug, prelude::*};
/// let square = |x: &NamedArray| debug::print_gradient("dx", x)?.square();
/// let (gradient, printed) = debug::capture(|| grad(&NamedArray::scalar(3.0f32), square));
/// assert_eq!(gradient?.item::<f32>()?, 6.0);
/// assert_eq!(printed[0].1.to_vec::<f32>()?, [6.0]);
/// # Ok::<(), axtree::Error>(())
/// ```
#[track_caller]
pub fn print_gradient<T: Tree>(label: &str, tree: &T) -> Result<T> {
    let _origin = Origin::enter_caller();
    if !is_tracing() {
        return copy_of(tree);
    }
    custom_vjp(
        tree,
        |tree| Ok((copy_of(tree)?, ())),
        |(), gradient| print(label, gradient).and_then(|()| copy_of(gradient)),
    )
}

/// Asserts that every element of `condition` is true, like JAX's `checkify.check`.
///
/// In a traced function, the error is returned by the call that runs the program, and that call leaves its `&mut`
/// arguments unchanged. To make this possible, their buffers are not donated.
///
/// ```
/// # use axtree::{ErrorKind, debug, prelude::*};
/// let root = jit(|x: &NamedArray| {
///     debug::check(&x.ge(0.0)?, "x is negative")?;
///     x.sqrt()
/// });
/// let error = root.call(&NamedArray::from_slice(&[4.0f32, -1.0], [("i", 2)])?).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::CheckFailed);
/// assert!(error.to_string().contains("x is negative") && error.to_string().contains("[i=1]"));
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
/// - [`CheckFailed`](crate::ErrorKind::CheckFailed) if an element is false. The error contains `message`, the position
///   of the first false element, and the source line of the check.
/// - [`DType`](crate::ErrorKind::DType) if `condition` is not boolean.
#[track_caller]
pub fn check(condition: &NamedArray, message: &str) -> Result<()> {
    let _origin = Origin::enter_caller();
    ensure!(
        condition.dtype() == DType::Bool,
        DType,
        "debug::check: the condition must be a boolean array, but it is {condition:?}"
    );
    effect(Action::Check(message.into()), &[condition])
}

/// Runs `f` with `checks` enabled on this thread, overriding the environment variable `AXTREE_CHECK`.
///
/// It can wrap any code: part of a traced function, or a call of a [`jit`](crate::jit), which is traced once for each
/// setting. If calls are nested, the innermost setting applies.
///
/// ```
/// # use axtree::{ErrorKind, debug::{self, Checks}, prelude::*};
/// // The derivative of the square root is infinite at zero.
/// let derivative = jit(|x: &NamedArray| grad(x, |x| x.sqrt()));
/// let error = debug::with_checks(Checks::All, || derivative.call(&NamedArray::scalar(0.0f32))).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::NotFinite);
/// assert!(error.to_string().starts_with("sqrt: "));
/// ```
pub fn with_checks<R>(checks: Checks, f: impl FnOnce() -> R) -> R {
    let _origin = Origin { checks: Some(checks), ..Origin::current() }.enter();
    f()
}

/// Runs `f`, and collects the arrays that it prints on this thread instead of writing them to standard error.
///
/// Returns the result of `f`, and each printed array in full with its label. See the example of [`print()`].
pub fn capture<R>(f: impl FnOnce() -> R) -> (R, Vec<(String, HostArray)>) {
    capturing(f)
}
