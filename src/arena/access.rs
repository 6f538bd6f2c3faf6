//! Reading and writing an arena's entries: by path, as a tree, or as one flat array.

use std::ops::Range;

use super::buffers::{flat, merge_adjacent};
use super::layout::{ArenaSlot, join_path};
use super::{Arena, with_error_label};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::trace::{NamedArray, concatenate, fused};
use crate::transform::fused_tree;
use crate::tree::{Tree, leaves, tree_map_with_path};

impl Arena {
    /// Reads the entry at `path`, without its context rows. The axes `time` and `batch` come first, if the entry has
    /// them.
    ///
    /// ```
    /// # use axtree::{arena::*, prelude::*};
    /// let pair = vec![NamedArray::scalar(1), NamedArray::scalar(2)];
    /// let layout = Layout::new().add("grads", Kind::fixed().backward(), &pair)?;
    /// let mut arena = Arena::new(&layout, 1, 1)?;
    ///
    /// arena.write("grads", &pair)?;
    /// assert_eq!(arena.read("grads.1")?.item::<i32>()?, 2);
    /// assert_eq!(arena.read_flat("grads")?.to_vec::<i32>()?, [1, 2]);
    ///
    /// arena.write_flat("grads", &NamedArray::from_slice(&[3, 4], [("flat", 2)])?)?;
    /// assert_eq!(arena.read_tree("grads", &pair)?[0].item::<i32>()?, 3);
    ///
    /// arena.clear_backward()?;
    /// assert_eq!(arena.read_flat("grads")?.to_vec::<i32>()?, [0, 0]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Structure`](crate::ErrorKind::Structure) if `path` does not exist, or names a subtree instead of an entry.
    #[track_caller]
    pub fn read(&self, path: &str) -> Result<NamedArray> {
        with_error_label("read", || fused(|| self.load(&self.slot(path)?)))
    }

    /// Reads a subtree into a copy of `like`. Each leaf is replaced by the entry whose path is `path` followed by the
    /// path of that leaf. Only the structure of `like` is used. See [`read`](Self::read) for an example and the errors.
    #[track_caller]
    pub fn read_tree<T: Tree>(&self, path: &str, like: &T) -> Result<T> {
        with_error_label("read_tree", || {
            fused_tree(|| tree_map_with_path(like, |inner, _| self.load(&self.slot(&join_path(path, inner))?)))
        })
    }

    /// Writes an array to the entry at `path`. For a tree, each leaf is written to the entry whose path is `path`
    /// followed by the path of that leaf. See the example of [`read`](Self::read).
    ///
    /// # Errors
    /// - [`Structure`](crate::ErrorKind::Structure) if there is no entry for a leaf.
    /// - [`Axis`](crate::ErrorKind::Axis) if a leaf does not have exactly the axes of its entry. Their order may
    ///   differ.
    /// - [`DType`](crate::ErrorKind::DType) if a leaf does not have the dtype of its entry.
    #[track_caller]
    pub fn write(&mut self, path: &str, values: &dyn Tree) -> Result<()> {
        with_error_label("write", || {
            let mut patches = Vec::new();
            leaves(values, |inner, value| {
                let path = join_path(path, inner);
                let ArenaSlot { dtype, start, axes } = self.slot(&path)?;
                let patch = self.buffers.patch_for(dtype, start, &axes, value);
                patches.push(patch.map_err(|error| error.context(format_args!("entry `{path}`")))?);
                Ok(())
            })?;
            self.buffers.patch(patches)
        })
    }

    /// Reads all entries at or under `path` as one array along the axis `flat`. Each entry is flattened in row-major
    /// order, without its context rows. If the entries are all of one kind, they are one contiguous range of memory.
    /// See the example of [`read`](Self::read).
    ///
    /// # Errors
    /// - [`Structure`](crate::ErrorKind::Structure) if `path` does not exist.
    /// - [`DType`](crate::ErrorKind::DType) if the entries differ in dtype.
    #[track_caller]
    pub fn read_flat(&self, path: &str) -> Result<NamedArray> {
        with_error_label("read_flat", || {
            let (dtype, mut runs) = self.runs(path)?;
            runs.extend(runs.is_empty().then_some(0..0));
            fused(|| {
                let parts = runs.iter().map(|run| self.buffers.copy_out(dtype, run.start, &[flat(run.len())]));
                concatenate(flat(0).name, &parts.collect::<Result<Vec<_>>>()?.iter().collect::<Vec<_>>())
            })
        })
    }

    /// Writes all entries at or under `path` from one array that is laid out like the result of
    /// [`read_flat`](Self::read_flat). See the example of [`read`](Self::read).
    ///
    /// # Errors
    /// The same as for [`read_flat`](Self::read_flat). It is also an error if `values` differs from that result in its
    /// axis or dtype.
    #[track_caller]
    pub fn write_flat(&mut self, path: &str, values: &NamedArray) -> Result<()> {
        with_error_label("write_flat", || {
            let (dtype, runs) = self.runs(path)?;
            let flat_axis = flat(runs.iter().map(Range::len).sum());
            // This patch is discarded: building it checks the axis and dtype of `values`.
            self.buffers
                .patch_for(dtype, 0, &[flat_axis], values)
                .map_err(|error| error.context(format_args!("`{path}`")))?;
            let (mut patches, mut offset) = (Vec::new(), 0);
            for run in runs {
                let part = flat(run.len());
                patches.push(self.buffers.patch_for(dtype, run.start, &[part], &values.sliced(part, offset)?)?);
                offset += part.size;
            }
            self.buffers.patch(patches)
        })
    }

    /// Where the entry at `path` is stored.
    pub(super) fn slot(&self, path: &str) -> Result<ArenaSlot> {
        let entry = self.plan.entry(path)?;
        Ok(self.plan.slot(entry, entry.scaling(), self.checked_sizes()?))
    }

    pub(super) fn load(&self, slot: &ArenaSlot) -> Result<NamedArray> {
        self.buffers.copy_out(slot.dtype, slot.start, &slot.axes)
    }

    /// The dtype of the entries at or under `path`, and the ranges of its buffer that they occupy.
    fn runs(&self, path: &str) -> Result<(DType, Vec<Range<usize>>)> {
        let (entries, sizes) = (self.plan.subtree(path)?, self.checked_sizes()?);
        let (first_path, dtype) = (&entries[0].path, entries[0].dtype());
        for entry in entries {
            let (entry_path, entry_dtype) = (&entry.path, entry.dtype());
            ensure!(
                entry_dtype == dtype,
                DType,
                "`{first_path}` is {dtype} and `{entry_path}` is {entry_dtype}, so they cannot form one \
                 flat array; use a path whose entries have one dtype"
            );
        }
        Ok((dtype, merge_adjacent(entries.iter().map(|entry| self.plan.slot(entry, entry.scaling(), sizes).range()))))
    }
}
