//! Reading and writing an arena's entries: by path, as a tree, or as one flat array.

use std::ops::Range;

use super::buffers::{flat, joined};
use super::layout::{ArenaSlot, nested};
use super::{Arena, named};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::trace::{NamedArray, concatenate, fused};
use crate::transform::fused_tree;
use crate::tree::{Tree, leaves, tree_map_with_path};

impl Arena {
    /// The entry at `path`, without its context. The axes `time` and `batch` come first.
    #[track_caller]
    pub fn read(&self, path: &str) -> Result<NamedArray> {
        named("read", || fused(|| self.load(&self.place(path)?)))
    }

    /// A copy of `like` in which each leaf is the entry at the leaf's own path under `path`. The
    /// leaves of `like` may be anything.
    #[track_caller]
    pub fn read_tree<T: Tree>(&self, path: &str, like: &T) -> Result<T> {
        named("read_tree", || {
            fused_tree(|| tree_map_with_path(like, |inner, _| self.load(&self.place(&nested(path, inner))?)))
        })
    }

    /// Writes an array to the entry at `path`, or each leaf of a tree to the entry at its own path
    /// under `path`. Each must have its entry's dtype and axes, in any order.
    #[track_caller]
    pub fn write(&mut self, path: &str, values: &dyn Tree) -> Result<()> {
        named("write", || {
            let mut patches = Vec::new();
            leaves(values, |inner, value| {
                let path = nested(path, inner);
                let ArenaSlot { dtype, start, axes } = self.place(&path)?;
                let patch = self.buffers.storing(dtype, start, &axes, value);
                patch.map(|patch| patches.push(patch)).map_err(|error| error.context(format_args!("entry `{path}`")))
            })?;
            self.buffers.patch(patches)
        })
    }

    /// All entries at or under `path`, end to end along the axis `flat`: each is row-major and
    /// without its context. They must have one dtype. Those of one kind are one range of memory.
    #[track_caller]
    pub fn read_flat(&self, path: &str) -> Result<NamedArray> {
        named("read_flat", || {
            let (dtype, mut runs) = self.runs(path)?;
            runs.extend(runs.is_empty().then_some(0..0));
            fused(|| {
                let parts = runs.iter().map(|run| self.buffers.copy_out(dtype, run.start, &[flat(run.len())]));
                concatenate(flat(0).name, &parts.collect::<Result<Vec<_>>>()?.iter().collect::<Vec<_>>())
            })
        })
    }

    /// The opposite of [`read_flat`](Self::read_flat).
    #[track_caller]
    pub fn write_flat(&mut self, path: &str, values: &NamedArray) -> Result<()> {
        named("write_flat", || {
            let (dtype, runs) = self.runs(path)?;
            let whole = flat(runs.iter().map(Range::len).sum());
            self.buffers
                .storing(dtype, 0, &[whole], values)
                .map_err(|error| error.context(format_args!("`{path}`")))?;
            let (mut patches, mut done) = (Vec::new(), 0);
            for run in runs {
                let part = flat(run.len());
                patches.push(self.buffers.storing(dtype, run.start, &[part], &values.sliced(part, done)?)?);
                done += part.size;
            }
            self.buffers.patch(patches)
        })
    }

    pub(super) fn place(&self, path: &str) -> Result<ArenaSlot> {
        let entry = self.plan.entry(path)?;
        Ok(self.plan.place(entry, entry.scale(), self.checked_sizes()?))
    }

    pub(super) fn load(&self, place: &ArenaSlot) -> Result<NamedArray> {
        self.buffers.copy_out(place.dtype, place.start, &place.axes)
    }

    /// The dtype of a subtree, and the ranges that it covers.
    fn runs(&self, path: &str) -> Result<(DType, Vec<Range<usize>>)> {
        let (entries, sizes) = (self.plan.subtree(path)?, self.checked_sizes()?);
        let (first, dtype) = (&entries[0].path, entries[0].dtype());
        for entry in entries {
            let (other, own) = (&entry.path, entry.dtype());
            ensure!(
                own == dtype,
                DType,
                "`{first}` is {dtype} and `{other}` is {own}, so they cannot form one flat array; use a path whose \
                 entries have one dtype"
            );
        }
        Ok((dtype, joined(entries.iter().map(|entry| self.plan.place(entry, entry.scale(), sizes).range()))))
    }
}
