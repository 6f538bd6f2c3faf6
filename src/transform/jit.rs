//! `jit`: tracing and compiling a function of trees once for each signature of its arguments.

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use smallvec::SmallVec;

use super::leaves::owned_leaves;
use super::lowered::Lowered;
use super::trace_locks::TraceLocks;
use crate::effects::{Watch, current_checks, instrument, is_watched};
use crate::error::{Result, err};
use crate::exec::Program;
use crate::ir::Precision;
use crate::origin::Checks;
use crate::trace::{Closure, NamedArray, Nesting, Trace, current_precision, is_tracing, run_program, run_watched};
use crate::tree::{
    LeafMatch, Signature, Tree, check_depth, each_leaf_mut, fill, leaves_mut, may_replace, shapes, tree_leaves,
};

/// How many signatures one function caches. Beyond that, the oldest is evicted.
const MAX_CACHED_SIGNATURES: usize = 256;

/// The user's function, with the types of its arguments and result erased.
pub(super) type ErasedBody<'f> = Box<dyn Fn(&mut [Box<dyn Tree>]) -> Result<Box<dyn Tree>> + Send + Sync + 'f>;

/// A function that [`jit`] accepts. It takes up to six arguments, each a `&T` or `&mut T` where `T` is a tree, and
/// returns a `Result` of a tree.
#[diagnostic::on_unimplemented(
    message = "`jit` does not accept this function",
    note = "write the type of each argument, as `&T` or `&mut T` where `T: Tree`, and return `Result<impl Tree>`",
    note = "a number or a `bool` is not a tree: pass a `NamedArray::scalar`, or put it in a `#[tree(static)]` field",
    note = "the function can have up to six arguments, and everything that it captures must be `Send + Sync`"
)]
pub trait JitFn<'f, S>: sealed::IntoBody<'f, S> {}
impl<'f, S, F: sealed::IntoBody<'f, S>> JitFn<'f, S> for F {}

pub(super) mod sealed {
    pub trait IntoBody<'f, S> {
        fn into_body(self) -> super::ErasedBody<'f>;
    }
}

/// Wraps `f` so that it runs as one XLA program, like `jax.jit`. The function is traced and compiled on the first call
/// with each *signature*: the structure, static fields, axes and dtypes of the arguments.
///
/// A `&mut` argument is updated in place, and the buffer of each of its leaves is donated unless another array shares
/// it. A `&` argument is never donated. If a call returns an error, no argument has changed.
///
/// ```
/// # use axtree::prelude::*;
/// let step = jit(|w: &mut NamedArray, rate: &NamedArray| {
///     *w = (&*w - &*w * rate)?;
///     w.sum(..)
/// });
/// let mut w = NamedArray::ones([("embed", 4)], DType::F32)?;
/// step.call(&mut w, &NamedArray::scalar(0.5f32))?;
/// assert_eq!(step.call(&mut w, &NamedArray::scalar(0.25f32))?.item::<f32>()?, 1.5);
/// assert_eq!((step.traces(), step.retrace_reason()), (1, None));
///
/// // A new shape is a new signature.
/// step.call(&mut NamedArray::ones([("embed", 2)], DType::F32)?, &NamedArray::scalar(0.5f32))?;
/// assert_eq!(step.traces(), 2);
/// assert_eq!(step.retrace_reason().unwrap(), "at `0`: f32[embed=4] became f32[embed=2]");
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// `f` itself runs only during tracing. Its side effects therefore happen once for each trace, and the values that it
/// captures are fixed at that point. Inside another transform, the call is inlined into the outer trace.
pub fn jit<'f, S>(f: impl JitFn<'f, S>) -> Jit<'f, S> {
    let function = ErasedJit {
        body: f.into_body(),
        cache: RwLock::default(),
        history: Mutex::default(),
        trace_locks: TraceLocks::default(),
    };
    Jit { function, signature: PhantomData }
}

/// A function wrapped by [`jit`], with its cache of compiled programs. Threads can share it.
///
/// `S` is the type of the function, written as a function pointer without the `Result`, as in
/// `Jit<'static, fn(&mut Lm, &Batch) -> NamedArray>`. For every such type there is a `call` method, which takes the
/// function's arguments, and a `lower` method, which takes them all by `&`.
///
/// # Errors
/// `call` fails in these cases, and leaves its arguments unchanged:
///
/// - The function returns an error while it is traced.
/// - An argument has no values (a placeholder, or a tracer that escaped its trace), or the arguments are on
///   incompatible devices.
/// - A static field is not equal to itself.
/// - XLA cannot compile or launch the program, for example for lack of memory.
/// - A check from [`debug`](crate::debug) fails.
/// - Inside another transform, a `&mut` argument comes from outside that transform.
pub struct Jit<'f, S> {
    pub(super) function: ErasedJit<'f>,
    signature: PhantomData<S>,
}

impl<S> Jit<'_, S> {
    /// How many times `call` has traced the function. See the example of [`jit`].
    pub fn traces(&self) -> usize {
        self.function.history.lock().unwrap_or_else(PoisonError::into_inner).traces
    }

    /// Explains the most recent retrace, or returns `None` if there has been none. See the example of [`jit`].
    ///
    /// The text gives the path that changed, and its old and new axes, dtype or static value. If the function has
    /// several arguments, the path starts with the argument's index. A change of precision or of debug checks is
    /// reported too.
    pub fn retrace_reason(&self) -> Option<String> {
        self.function.history.lock().unwrap_or_else(PoisonError::into_inner).retrace_reason.clone()
    }
}

impl<S> fmt::Debug for Jit<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Jit<{}>", std::any::type_name::<S>())
    }
}

/// An argument of a call: `Borrowed` for a `&T`, and `Updated` for a `&mut T`.
pub(super) enum JitArgument<'a> {
    Borrowed(&'a dyn Tree),
    Updated(&'a mut dyn Tree),
}

impl JitArgument<'_> {
    fn tree(&self) -> &dyn Tree {
        match self {
            Self::Borrowed(tree) => *tree,
            Self::Updated(tree) => *tree,
        }
    }
}

/// The part of a [`Jit`] that does not depend on the function's types, so that Rust compiles it only once.
pub(super) struct ErasedJit<'f> {
    body: ErasedBody<'f>,
    /// One program for each signature, oldest first.
    cache: RwLock<Vec<Arc<TracedProgram>>>,
    history: Mutex<TraceHistory>,
    trace_locks: TraceLocks,
}

/// The data behind [`Jit::traces`] and [`Jit::retrace_reason`].
#[derive(Default)]
struct TraceHistory {
    traces: usize,
    retrace_reason: Option<String>,
}

/// A cached program. Its first three fields are the cache key.
struct TracedProgram {
    signature: Arc<Signature>,
    precision: Precision,
    checks: Checks,
    program: Program,
    interface: TreeInterface,
}

impl TracedProgram {
    /// Describes the first difference between the cache keys of `self` and `newer`.
    fn describe_change(&self, newer: &Self) -> Option<String> {
        if let Some((path, old, new)) = self.signature.difference(&newer.signature, LeafMatch::Exact) {
            let reason = match path.to_string() {
                root if root.is_empty() => format!("{old} became {new}"),
                path => format!("at `{path}`: {old} became {new}"),
            };
            tracing::debug!(%reason, "traced a function again");
            Some(reason)
        } else if self.precision != newer.precision {
            Some(format!("the precision changed from {:?} to {:?}", self.precision, newer.precision))
        } else if self.checks != newer.checks {
            Some(format!("the debug checks changed from {:?} to {:?}", self.checks, newer.checks))
        } else {
            None
        }
    }
}

/// How the flat inputs and outputs of a program correspond to trees. The outputs are the leaves of the result, followed
/// by the leaves of each `&mut` argument.
struct TreeInterface {
    /// The arrays that the function captured. They are passed after the leaves of the arguments.
    captured: Vec<NamedArray>,
    /// The result, with placeholders for leaves.
    result: Box<dyn Tree>,
    /// For each argument, a template of its new structure, if the function changes more than the values of its leaves.
    new_structures: Vec<Option<Box<dyn Tree>>>,
    /// If the program prints or checks values, this decodes the extra outputs that follow the others.
    watch: Option<Watch>,
}

impl ErasedJit<'_> {
    pub fn call<R: Tree>(&self, args: &mut [JitArgument<'_>]) -> Result<R> {
        let result: Box<dyn Any> = if is_tracing() { self.inline(args)? } else { self.run(args)? };
        result
            .downcast()
            .map(|result| *result)
            .map_err(|_| err!(Structure, "jit: the result does not have the function's return type"))
    }

    pub fn lower(&self, trees: &[&dyn Tree], updated: &[bool]) -> Result<Lowered> {
        Ok(self.trace(trees, updated)?.0)
    }

    /// Calls the function directly, inside the trace that is already open.
    fn inline(&self, args: &mut [JitArgument<'_>]) -> Result<Box<dyn Tree>> {
        let _nesting = Nesting::enter()?;
        let mut copies = copies_of(args.iter().map(JitArgument::tree))?;
        let result = (self.body)(&mut copies)?;
        // Check every argument before replacing any, so that an error changes nothing.
        let mut replaced = Vec::new();
        for (arg, copy) in args.iter_mut().zip(copies) {
            if let JitArgument::Updated(tree) = arg
                && may_replace(*tree, &*copy).map_err(|error| error.context("jit"))?
            {
                replaced.push((tree, copy));
            }
        }
        replaced.into_iter().for_each(|(tree, mut copy)| tree.swap_node(&mut *copy));
        Ok(result)
    }

    /// Looks up or traces the program for `args`, runs it, and writes the updated arguments back.
    fn run(&self, args: &mut [JitArgument<'_>]) -> Result<Box<dyn Tree>> {
        for arg in args.iter_mut() {
            if let JitArgument::Updated(tree) = arg {
                // A tree may share its leaves with another tree through an `Arc`. Visiting it mutably makes it clone
                // those leaves. Their buffers then visibly have two owners, and are not donated.
                each_leaf_mut(*tree, |_| Ok(()))?;
            }
        }
        let (traced, outputs) = {
            let trees: SmallVec<[&dyn Tree; 6]> = args.iter().map(JitArgument::tree).collect();
            let (mut inputs, checks) = (Vec::new(), current_checks()?);
            let traced = match self.find_cached(&trees, checks, &mut inputs) {
                Some(traced) => traced,
                None => {
                    let updated: Vec<bool> = args.iter().map(|arg| matches!(arg, JitArgument::Updated(_))).collect();
                    self.trace_and_cache(&trees, &updated, checks, &mut inputs)?
                }
            };
            let mut inputs: Vec<&NamedArray> = inputs;
            inputs.extend(&traced.interface.captured);
            let outputs: Vec<NamedArray> = match &traced.interface.watch {
                Some(watch) => run_watched(&traced.program, watch, &inputs)?,
                None => run_program(&traced.program, &inputs)?,
            };
            (traced.clone(), outputs)
        };
        let mut outputs = outputs.into_iter();
        let mut result = traced.interface.result.clone();
        fill(&mut *result, &mut outputs)?;
        for (arg, new_structure) in args.iter_mut().zip(&traced.interface.new_structures) {
            if let JitArgument::Updated(tree) = arg {
                if let Some(template) = new_structure {
                    tree.swap_node(&mut *template.clone());
                }
                fill(*tree, &mut outputs)?;
            }
        }
        Ok(result)
    }

    /// Returns the cached program for these arguments, if there is one, and collects their leaves in `inputs`.
    fn find_cached<'t>(
        &self,
        trees: &[&'t dyn Tree],
        checks: Checks,
        inputs: &mut Vec<&'t NamedArray>,
    ) -> Option<Arc<TracedProgram>> {
        let cache = self.cache.read().unwrap_or_else(PoisonError::into_inner);
        let matches = |traced: &&Arc<TracedProgram>| {
            inputs.clear();
            (traced.precision, traced.checks) == (current_precision(), checks)
                && traced.signature.matches(trees, LeafMatch::Exact, inputs)
        };
        cache.iter().rev().find(matches).cloned()
    }

    /// Traces the function for a new signature, caches the program, and collects the leaves of `trees` in `inputs`.
    fn trace_and_cache<'t>(
        &self,
        trees: &[&'t dyn Tree],
        updated: &[bool],
        checks: Checks,
        inputs: &mut Vec<&'t NamedArray>,
    ) -> Result<Arc<TracedProgram>> {
        let signature = Arc::new(Signature::of(trees)?);
        let _lock = self.trace_locks.lock(&signature);
        // Another thread may have traced this signature while this one waited for the lock.
        if let Some(traced) = self.find_cached(trees, checks, inputs) {
            return Ok(traced);
        }
        let (Lowered { program, .. }, interface) = self.trace(trees, updated)?;
        let traced = Arc::new(TracedProgram { signature, precision: current_precision(), checks, program, interface });
        inputs.clear();
        trees.iter().try_for_each(|&tree| tree_leaves(tree).map(|leaves| inputs.extend(leaves)))?;

        let mut cache = self.cache.write().unwrap_or_else(PoisonError::into_inner);
        let mut history = self.history.lock().unwrap_or_else(PoisonError::into_inner);
        history.traces += 1;
        if let Some(reason) = cache.last().and_then(|previous| previous.describe_change(&traced)) {
            history.retrace_reason = Some(reason);
        }
        if cache.len() == MAX_CACHED_SIGNATURES {
            cache.remove(0);
        }
        cache.push(traced.clone());
        Ok(traced)
    }

    /// Traces the function on tracers shaped like `trees`. `updated` says which of the arguments are `&mut`.
    fn trace(&self, trees: &[&dyn Tree], updated: &[bool]) -> Result<(Lowered, TreeInterface)> {
        let trace = Trace::begin_inlining_scalars()?;
        let mut copies = copies_of(trees.iter().copied())?;
        let (mut input_paths, mut placements) = (Vec::new(), Vec::new());
        for (arg, copy) in copies.iter_mut().enumerate() {
            leaves_mut(&mut **copy, |path, leaf| {
                placements.push(leaf.placement());
                *leaf = trace.input(leaf.ty().clone());
                input_paths.push((arg, path.clone()));
                Ok(())
            })?;
        }
        let input_by_path: rustc_hash::FxHashMap<_, usize> = input_paths.iter().cloned().zip(0..).collect();
        let mut result = (self.body)(&mut copies)?;

        let mut outputs = owned_leaves(&*result)?;
        let (mut donations, mut new_structures) = (Vec::new(), vec![None; trees.len()]);
        for (arg, mut copy) in copies.into_iter().enumerate().filter(|(arg, _)| updated[*arg]) {
            leaves_mut(&mut *copy, |path, leaf| {
                // An updated leaf may reuse the buffer of the input at the same path.
                if let Some(&input) = input_by_path.get(&(arg, path.clone())) {
                    donations.push((input, outputs.len()));
                }
                outputs.push(leaf.clone());
                leaf.forget_values();
                Ok(())
            })?;
            if Signature::of(&[&*copy])? != Signature::of(&trees[arg..=arg])? {
                new_structures[arg] = Some(copy);
            }
        }
        shapes(&mut *result)?;
        let Closure { mut graph, captured } = trace.finish(&outputs)?;
        let describe_input = |input: usize| match input_paths.get(input).map(|(arg, path)| (arg, path.to_string())) {
            Some((arg, root)) if root.is_empty() => format!("argument {arg}"),
            Some((arg, path)) => format!("`{path}` of argument {arg}"),
            None => "a captured array".into(),
        };
        let mut watch = None;
        if is_watched(&graph)? {
            (graph, watch) = instrument(graph, &describe_input).map(|(graph, watch)| (graph, Some(watch)))?;
        }
        // A failed check is detected only after the program has run, and must leave the arguments intact.
        if watch.as_ref().is_some_and(Watch::may_fail) {
            donations.clear();
        }
        placements.extend(captured.iter().map(NamedArray::placement));
        Ok((
            Lowered { program: Program::new(graph, &donations), placements },
            TreeInterface { captured, result, new_structures, watch },
        ))
    }
}

/// Clones each tree, after checking its depth.
fn copies_of<'t>(trees: impl Iterator<Item = &'t dyn Tree>) -> Result<Vec<Box<dyn Tree>>> {
    trees.map(|tree| check_depth(tree).map(|()| dyn_clone::clone_box(tree))).collect()
}
