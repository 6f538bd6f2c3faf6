//! Compiling a function of trees once for each signature of its arguments.

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use smallvec::SmallVec;

use super::claims::Claims;
use super::leaves::owned_leaves;
use super::lowered::Lowered;
use crate::effects::{Watch, current_checks, instrument, is_watched};
use crate::error::{Result, err};
use crate::exec::Program;
use crate::ir::Precision;
use crate::origin::Checks;
use crate::trace::{Closure, NamedArray, Nesting, Trace, current_precision, is_tracing, run_program, run_watched};
use crate::tree::{
    Likeness, Signature, Tree, check_depth, each_leaf_mut, fill, leaves_mut, may_replace, shapes, tree_leaves,
};

/// How many signatures one function remembers.
const MOST_ENTRIES: usize = 256;

pub(super) type Body<'f> = Box<dyn Fn(&mut [Box<dyn Tree>]) -> Result<Box<dyn Tree>> + Send + Sync + 'f>;

/// A function that [`jit`] takes: up to six arguments, each `&T` or `&mut T` of a tree, and a
/// `Result` of a tree.
#[diagnostic::on_unimplemented(
    message = "`jit` cannot take this function",
    note = "write the type of each argument, as `&T` or `&mut T` where `T: Tree`, and return `Result<impl Tree>`",
    note = "it can have up to six arguments, and what it captures must be `Send + Sync`"
)]
pub trait JitFn<'f, S>: sealed::IntoBody<'f, S> {}
impl<'f, S, F: sealed::IntoBody<'f, S>> JitFn<'f, S> for F {}

pub(super) mod sealed {
    pub trait IntoBody<'f, S> {
        fn into_body(self) -> super::Body<'f>;
    }
}

/// Compiles `f` into one XLA program, on its first call with each signature of arguments.
///
/// A `&mut` argument is updated in place: XLA reuses the memory of each of its leaves that nothing
/// else holds. A `&` argument is kept. If the call returns an error, no argument has changed.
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
/// assert_eq!(step.traces(), 1);
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// `f` runs only while it is traced, so its other effects happen once, and what it captures is
/// fixed then. Inside another transform, it is traced in line.
pub fn jit<'f, S>(f: impl JitFn<'f, S>) -> Jit<'f, S> {
    let function = Function {
        body: f.into_body(),
        entries: RwLock::default(),
        history: Mutex::default(),
        claims: Claims::default(),
    };
    Jit { function, signature: PhantomData }
}

/// A compiled function. `S` spells its signature, as in `Jit<'static, fn(&mut Lm, &Batch) -> NamedArray>`.
///
/// For each signature it has `call`, which takes the function's arguments, and `lower`, which takes
/// them all by `&`. Threads can share it.
pub struct Jit<'f, S> {
    pub(super) function: Function<'f>,
    signature: PhantomData<S>,
}

impl<S> Jit<'_, S> {
    /// How many times the function has been traced for a call.
    pub fn traces(&self) -> usize {
        self.function.history.lock().unwrap_or_else(PoisonError::into_inner).traces
    }

    /// What changed in the arguments when the function was last traced again: the path (led by the
    /// argument's position, if there are several), and the old and new axes, dtype or static value.
    pub fn retrace_reason(&self) -> Option<String> {
        self.function.history.lock().unwrap_or_else(PoisonError::into_inner).reason.clone()
    }
}

impl<S> fmt::Debug for Jit<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Jit<{}>", std::any::type_name::<S>())
    }
}

pub(super) enum JitArgument<'a> {
    Kept(&'a dyn Tree),
    Updated(&'a mut dyn Tree),
}

impl JitArgument<'_> {
    fn tree(&self) -> &dyn Tree {
        match self {
            Self::Kept(tree) => *tree,
            Self::Updated(tree) => *tree,
        }
    }
}

/// All of a [`Jit`] that does not depend on its types.
pub(super) struct Function<'f> {
    body: Body<'f>,
    /// Oldest first.
    entries: RwLock<Vec<Arc<TracedProgram>>>,
    history: Mutex<History>,
    claims: Claims,
}

#[derive(Default)]
struct History {
    traces: usize,
    reason: Option<String>,
}

struct TracedProgram {
    signature: Arc<Signature>,
    precision: Precision,
    checks: Checks,
    program: Program,
    outline: TreeInterface,
}

/// How a program's inputs and outputs make trees. The result's leaves come first among the
/// outputs, then those of each updated argument.
struct TreeInterface {
    captured: Vec<NamedArray>,
    result: Box<dyn Tree>,
    /// For each argument, its new shapes if the function changes more than its values.
    reshaped: Vec<Option<Box<dyn Tree>>>,
    /// If it prints or checks: the meaning of the outputs after those.
    watch: Option<Watch>,
}

impl Function<'_> {
    pub fn call<R: Tree>(&self, args: &mut [JitArgument<'_>]) -> Result<R> {
        let result: Box<dyn Any> = if is_tracing() { self.inline(args)? } else { self.run(args)? };
        result.downcast().map(|result| *result).map_err(|_| err!(Structure, "jit: the result has another type"))
    }

    pub fn lower(&self, trees: &[&dyn Tree], updated: &[bool]) -> Result<Lowered> {
        Ok(self.trace(trees, updated)?.0)
    }

    fn inline(&self, args: &mut [JitArgument<'_>]) -> Result<Box<dyn Tree>> {
        let _nesting = Nesting::enter()?;
        let mut copies = copies_of(args.iter().map(JitArgument::tree))?;
        let result = (self.body)(&mut copies)?;
        // All are checked before any is replaced, so that an error changes nothing.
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

    fn run(&self, args: &mut [JitArgument<'_>]) -> Result<Box<dyn Tree>> {
        for arg in args.iter_mut() {
            if let JitArgument::Updated(tree) = arg {
                // A tree may share its leaves with another, as through an `Arc`. Mutable access makes it take
                // handles of its own, and then the memory is seen to have two holders, and is not donated.
                each_leaf_mut(*tree, |_| Ok(()))?;
            }
        }
        let (entry, outputs) = {
            let trees: SmallVec<[&dyn Tree; 6]> = args.iter().map(JitArgument::tree).collect();
            let (mut inputs, checks) = (Vec::new(), current_checks()?);
            let entry = match self.find(&trees, checks, &mut inputs) {
                Some(entry) => entry,
                None => {
                    let updated: Vec<bool> = args.iter().map(|arg| matches!(arg, JitArgument::Updated(_))).collect();
                    self.add(&trees, &updated, checks, &mut inputs)?
                }
            };
            let mut inputs: Vec<&NamedArray> = inputs;
            inputs.extend(&entry.outline.captured);
            let outputs: Vec<NamedArray> = match &entry.outline.watch {
                Some(watch) => run_watched(&entry.program, watch, &inputs)?,
                None => run_program(&entry.program, &inputs)?,
            };
            (entry.clone(), outputs)
        };
        let mut outputs = outputs.into_iter();
        let mut result = entry.outline.result.clone();
        fill(&mut *result, &mut outputs)?;
        for (arg, reshaped) in args.iter_mut().zip(&entry.outline.reshaped) {
            if let JitArgument::Updated(tree) = arg {
                if let Some(shapes) = reshaped {
                    tree.swap_node(&mut *shapes.clone());
                }
                fill(*tree, &mut outputs)?;
            }
        }
        Ok(result)
    }

    /// The entry for these arguments, whose leaves are put in `inputs`.
    fn find<'t>(
        &self,
        trees: &[&'t dyn Tree],
        checks: Checks,
        inputs: &mut Vec<&'t NamedArray>,
    ) -> Option<Arc<TracedProgram>> {
        let entries = self.entries.read().unwrap_or_else(PoisonError::into_inner);
        let matches = |entry: &&Arc<TracedProgram>| {
            inputs.clear();
            (entry.precision, entry.checks) == (current_precision(), checks)
                && entry.signature.matches(trees, Likeness::Exact, inputs)
        };
        entries.iter().rev().find(matches).cloned()
    }

    fn add<'t>(
        &self,
        trees: &[&'t dyn Tree],
        updated: &[bool],
        checks: Checks,
        inputs: &mut Vec<&'t NamedArray>,
    ) -> Result<Arc<TracedProgram>> {
        let signature = Arc::new(Signature::of(trees)?);
        let _claim = self.claims.claim(&signature);
        if let Some(entry) = self.find(trees, checks, inputs) {
            return Ok(entry);
        }
        let (Lowered { program, .. }, outline) = self.trace(trees, updated)?;
        let entry = Arc::new(TracedProgram { signature, precision: current_precision(), checks, program, outline });
        inputs.clear();
        trees.iter().try_for_each(|&tree| tree_leaves(tree).map(|leaves| inputs.extend(leaves)))?;

        let mut entries = self.entries.write().unwrap_or_else(PoisonError::into_inner);
        let mut history = self.history.lock().unwrap_or_else(PoisonError::into_inner);
        history.traces += 1;
        if let Some((path, old, new)) =
            entries.last().and_then(|last| last.signature.difference(&entry.signature, Likeness::Exact))
        {
            let reason = match path.to_string() {
                root if root.is_empty() => format!("{old} became {new}"),
                path => format!("at `{path}`: {old} became {new}"),
            };
            tracing::debug!(%reason, "traced a function again");
            history.reason = Some(reason);
        } else if let Some(last) = entries.last().filter(|last| last.precision != entry.precision) {
            history.reason = Some(format!("the precision {:?} became {:?}", last.precision, entry.precision));
        } else if let Some(last) = entries.last().filter(|last| last.checks != checks) {
            history.reason = Some(format!("the checks {:?} became {checks:?}", last.checks));
        }
        if entries.len() == MOST_ENTRIES {
            entries.remove(0);
        }
        entries.push(entry.clone());
        Ok(entry)
    }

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
        let inputs: rustc_hash::FxHashMap<_, usize> = input_paths.iter().cloned().zip(0..).collect();
        let mut result = (self.body)(&mut copies)?;

        let mut outputs = owned_leaves(&*result)?;
        let (mut donations, mut reshaped) = (Vec::new(), vec![None; trees.len()]);
        for (arg, mut copy) in copies.into_iter().enumerate().filter(|(arg, _)| updated[*arg]) {
            leaves_mut(&mut *copy, |path, leaf| {
                donations.extend(inputs.get(&(arg, path.clone())).map(|&input| (input, outputs.len())));
                outputs.push(leaf.clone());
                leaf.forget_values();
                Ok(())
            })?;
            if Signature::of(&[&*copy])? != Signature::of(&trees[arg..=arg])? {
                reshaped[arg] = Some(copy);
            }
        }
        shapes(&mut *result)?;
        let Closure { mut graph, captured } = trace.finish(&outputs)?;
        let describe = |input: usize| match input_paths.get(input).map(|(arg, path)| (arg, path.to_string())) {
            Some((arg, root)) if root.is_empty() => format!("argument {arg}"),
            Some((arg, path)) => format!("`{path}` of argument {arg}"),
            None => "a captured array".into(),
        };
        let mut watch = None;
        if is_watched(&graph)? {
            (graph, watch) = instrument(graph, &describe).map(|(graph, watch)| (graph, Some(watch)))?;
        }
        // A fault is known only after the program has run, and must leave the arguments as they were.
        if watch.as_ref().is_some_and(Watch::may_fail) {
            donations.clear();
        }
        placements.extend(captured.iter().map(NamedArray::placement));
        Ok((
            Lowered { program: Program::new(graph, &donations), placements },
            TreeInterface { captured, result, reshaped, watch },
        ))
    }
}

fn copies_of<'t>(trees: impl Iterator<Item = &'t dyn Tree>) -> Result<Vec<Box<dyn Tree>>> {
    trees.map(|tree| check_depth(tree).map(|()| dyn_clone::clone_box(tree))).collect()
}
