//! The typed `call` and `lower` methods of `Jit`: one pair for each way to take up to six arguments by `&` or `&mut`.

use std::any::Any;

use super::jit::sealed::IntoBody;
use super::jit::{ErasedBody, Jit, JitArgument};
use super::lowered::Lowered;
use crate::error::{Result, err};
use crate::origin::Origin;
use crate::tree::Tree;

/// Takes the next argument, and downcasts it to its concrete type.
fn next_argument<'a, T: Tree>(args: &mut std::slice::IterMut<'a, Box<dyn Tree>>) -> Result<&'a mut T> {
    let arg = args.next().and_then(|arg| (&mut **arg as &mut dyn Any).downcast_mut());
    arg.ok_or_else(|| err!(Structure, "jit: an argument does not have the type that the function takes"))
}

/// Implements `IntoBody`, `call` and `lower` for one list of argument types.
macro_rules! signature {
    ($(#[$attribute:meta])? $(($ty:ident $arg:ident $role:ident $($mutable:tt)?))*) => {
        #[diagnostic::do_not_recommend]
        impl<'f, Func, $($ty: Tree,)* R: Tree> IntoBody<'f, fn($(&$($mutable)? $ty),*) -> R> for Func
        where
            Func: Fn($(&$($mutable)? $ty),*) -> Result<R> + Send + Sync + 'f,
        {
            fn into_body(self) -> ErasedBody<'f> {
                Box::new(move |args| {
                    let _args = &mut args.iter_mut();
                    Ok(Box::new(self($(next_argument::<$ty>(_args)?),*)?))
                })
            }
        }

        $(#[$attribute])?
        impl<$($ty: Tree,)* R: Tree> Jit<'_, fn($(&$($mutable)? $ty),*) -> R> {
            /// Runs the function. If the arguments have a new signature, it is traced and compiled first.
            ///
            /// See [`jit`](crate::jit) for an example, and [`Jit`] for the errors.
            #[track_caller]
            pub fn call(&self, $($arg: &$($mutable)? $ty),*) -> Result<R> {
                let _origin = Origin::enter_caller();
                self.function.call(&mut [$(JitArgument::$role($arg)),*])
            }

            /// Traces the function for these arguments, which may be placeholders, without compiling or running it.
            ///
            /// See the example of [`Lowered`].
            #[track_caller]
            pub fn lower(&self, $($arg: &$ty),*) -> Result<Lowered> {
                let _origin = Origin::enter_caller();
                self.function.lower(&[$($arg),*], &[$(stringify!($role) == "Updated"),*])
            }
        }
    };
}

/// Expands `signature!` for the arguments so far, and then recurses with the next argument as `&` and as `&mut`.
macro_rules! signatures {
    ([$($attribute:tt)*] [$($done:tt)*] $(($ty:ident $arg:ident $($next:tt)*) $($rest:tt)*)?) => {
        signature!($($attribute)* $($done)*);
        signatures!(@longer [$($done)*] $(($ty $arg $($next)*) $($rest)*)?);
    };
    (@longer [$($done:tt)*] ($ty:ident $arg:ident $($attribute:tt)*) $($rest:tt)*) => {
        signatures!([$($attribute)*] [$($done)* ($ty $arg Borrowed)] $($rest)*);
        signatures!([$($attribute)*] [$($done)* ($ty $arg Updated mut)] $($rest)*);
    };
    (@longer [$($done:tt)*]) => {};
}

// Signatures with three or more arguments are hidden, or they would flood the page of `Jit`.
signatures!([] [] (A a) (B b) (C c #[doc(hidden)]) (D d #[doc(hidden)]) (E e #[doc(hidden)]) (F f #[doc(hidden)]));
