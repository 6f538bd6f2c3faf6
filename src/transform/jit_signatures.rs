//! The typed faces of `jit`: one for each way to take up to six arguments by `&` or `&mut`.

use std::any::Any;

use super::jit::sealed::IntoBody;
use super::jit::{Body, Jit, JitArgument};
use super::lowered::Lowered;
use crate::error::{Result, err};
use crate::origin::Origin;
use crate::tree::Tree;

fn next<'a, T: Tree>(args: &mut std::slice::IterMut<'a, Box<dyn Tree>>) -> Result<&'a mut T> {
    let arg = args.next().and_then(|arg| (&mut **arg as &mut dyn Any).downcast_mut());
    arg.ok_or_else(|| err!(Structure, "jit: an argument has another type"))
}

macro_rules! signature {
    ($(#[$attribute:meta])? $(($ty:ident $arg:ident $role:ident $($mutable:tt)?))*) => {
        #[diagnostic::do_not_recommend]
        impl<'f, Func, $($ty: Tree,)* R: Tree> IntoBody<'f, fn($(&$($mutable)? $ty),*) -> R> for Func
        where
            Func: Fn($(&$($mutable)? $ty),*) -> Result<R> + Send + Sync + 'f,
        {
            fn into_body(self) -> Body<'f> {
                Box::new(move |args| {
                    let _args = &mut args.iter_mut();
                    Ok(Box::new(self($(next::<$ty>(_args)?),*)?))
                })
            }
        }

        $(#[$attribute])?
        impl<$($ty: Tree,)* R: Tree> Jit<'_, fn($(&$($mutable)? $ty),*) -> R> {
            /// Runs the function, and compiles it first if these arguments have a new signature.
            #[track_caller]
            pub fn call(&self, $($arg: &$($mutable)? $ty),*) -> Result<R> {
                let _origin = Origin::enter_caller();
                self.function.call(&mut [$(JitArgument::$role($arg)),*])
            }

            /// Traces the function for these arguments, which may be shapes alone.
            #[track_caller]
            pub fn lower(&self, $($arg: &$ty),*) -> Result<Lowered> {
                let _origin = Origin::enter_caller();
                self.function.lower(&[$($arg),*], &[$(stringify!($role) == "Updated"),*])
            }
        }
    };
}

/// Writes the signature of the arguments so far, and all that go on from it.
macro_rules! signatures {
    ([$($attribute:tt)*] [$($done:tt)*] $(($ty:ident $arg:ident $($next:tt)*) $($rest:tt)*)?) => {
        signature!($($attribute)* $($done)*);
        signatures!(@longer [$($done)*] $(($ty $arg $($next)*) $($rest)*)?);
    };
    (@longer [$($done:tt)*] ($ty:ident $arg:ident $($attribute:tt)*) $($rest:tt)*) => {
        signatures!([$($attribute)*] [$($done)* ($ty $arg Kept)] $($rest)*);
        signatures!([$($attribute)*] [$($done)* ($ty $arg Updated mut)] $($rest)*);
    };
    (@longer [$($done:tt)*]) => {};
}

signatures!([] [] (A a) (B b) (C c #[doc(hidden)]) (D d #[doc(hidden)]) (E e #[doc(hidden)]) (F f #[doc(hidden)]));
