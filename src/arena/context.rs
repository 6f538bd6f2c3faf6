//! Context rows: the rows before the first time step, through which a chunk of a sequence sees the end of the previous
//! chunk.

use std::collections::BTreeMap;

use super::layout::{ArenaEntry, ArenaSlot, Scaling, TIME};
use super::{Arena, with_error_label};
use crate::axis::Name;
use crate::error::{Result, bail, ensure, err};
use crate::origin::Origin;
use crate::trace::{NamedArray, concatenate, fused};
use crate::transform::fused_tree;
use crate::tree::{Tree, Visitor, VisitorMut};

/// The last time steps of each entry that has context rows, as returned by [`Arena::take_context`].
///
/// It is a tree with one leaf for each such entry, and the leaves have the axes `time` and `batch`. So a
/// [`tree_map`](crate::tree_map) can zero the rows of the sequences that have ended.
#[derive(Clone, Debug)]
pub struct Context(BTreeMap<String, NamedArray>);

#[diagnostic::do_not_recommend]
impl Tree for Context {
    fn visit<'t>(&'t self, visitor: &mut Visitor<'t, '_>) -> Result<()> {
        self.0.visit(visitor)
    }

    fn visit_mut<'t>(&'t mut self, visitor: &mut VisitorMut<'t, '_>) -> Result<()> {
        self.0.visit_mut(visitor)
    }
}

impl Arena {
    /// Reads the time entry at `path`, with its context rows in front of its first step. See the example of
    /// [`take_context`](Self::take_context).
    ///
    /// # Errors
    /// - [`Structure`](crate::ErrorKind::Structure) if there is no entry at `path`.
    /// - [`Axis`](crate::ErrorKind::Axis) if the entry is not of [`Kind::time`](super::Kind::time).
    #[track_caller]
    pub fn read_with_context(&self, path: &str) -> Result<NamedArray> {
        with_error_label("read_with_context", || fused(|| self.context_and_steps(self.plan.entry(path)?)))
    }

    /// Reads the last time steps of each entry that has context rows, as many steps as it has context rows. If the
    /// current chunk is shorter than that, the earliest rows come from the current context.
    ///
    /// ```
    /// # use axtree::{arena::*, prelude::*};
    /// let mut arena = Arena::new(&Layout::new().add("x", Kind::time(2), &NamedArray::scalar(0))?, 3, 1)?;
    /// arena.write("x", &NamedArray::from_slice(&[1, 2, 3], [("time", 3), ("batch", 1)])?)?;
    /// let context = arena.take_context()?;
    /// arena.resize(1, 1)?;
    /// arena.apply_context(&context)?;
    /// assert_eq!(arena.read_with_context("x")?.to_vec::<i32>()?, [2, 3, 0]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    #[track_caller]
    pub fn take_context(&self) -> Result<Context> {
        let _origin = Origin::enter_caller();
        let last_steps = |entry: &ArenaEntry| {
            let rows = self.context_and_steps(entry)?.sliced(Name::new(TIME).sized(entry.context()), self.time())?;
            Ok((entry.path.clone(), rows))
        };
        with_error_label("take_context", || {
            fused_tree(|| self.entries_with_context().map(last_steps).collect::<Result<_>>().map(Context))
        })
    }

    /// Writes `context` into the context rows, so that it precedes the first time step. See the example of
    /// [`take_context`](Self::take_context).
    ///
    /// # Errors
    /// - [`Structure`](crate::ErrorKind::Structure) if `context` comes from an arena in which other entries have
    ///   context rows.
    /// - [`Axis`](crate::ErrorKind::Axis) if it has another batch size, number of rows or shape.
    /// - [`DType`](crate::ErrorKind::DType) if it has another dtype.
    #[track_caller]
    pub fn apply_context(&mut self, context: &Context) -> Result<()> {
        with_error_label("apply_context", || {
            let sizes = self.checked_sizes()?;
            for path in context.0.keys() {
                ensure!(
                    self.plan.entry(path)?.context() > 0,
                    Structure,
                    "the entry `{path}` has no context rows in this arena; take the context from an arena with the \
                     same layout"
                );
            }
            let patch = |entry: &ArenaEntry| {
                let path = &entry.path;
                let rows = context.0.get(path).ok_or_else(|| {
                    err!(Structure, "the context has no rows for `{path}`; take it from an arena with the same layout")
                })?;
                let ArenaSlot { dtype, start, axes } = self.plan.slot(entry, Scaling::Context, sizes);
                self.buffers.patch_for(dtype, start, &axes, rows).map_err(|error| error.at(path))
            };
            let patches = self.entries_with_context().map(patch).collect::<Result<_>>()?;
            self.buffers.patch(patches)
        })
    }

    /// Sets all context rows to zero, and leaves everything else unchanged.
    #[track_caller]
    pub fn clear_context(&mut self) -> Result<()> {
        with_error_label("clear_context", || self.clear(|region| region.scaling == Scaling::Context))
    }

    fn entries_with_context(&self) -> impl Iterator<Item = &ArenaEntry> {
        self.plan.entries.iter().filter(|entry| entry.context() > 0)
    }

    /// The context rows of a time entry, followed by its time steps.
    fn context_and_steps(&self, entry: &ArenaEntry) -> Result<NamedArray> {
        if entry.scaling() != Scaling::Time {
            bail!(Axis, "the entry `{}` has no time axis, so it has no context rows; use `read`", entry.path);
        }
        let sizes = self.checked_sizes()?;
        let [context, steps] =
            [Scaling::Context, Scaling::Time].map(|scaling| self.load(&self.plan.slot(entry, scaling, sizes)));
        concatenate(Name::new(TIME), &[&context?, &steps?])
    }
}
