//! The entries of an arena, and the offset of each entry in its buffer.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;

use super::buffers::flat;
use crate::axis::{Axis, AxisList, Type};
use crate::dtype::DType;
use crate::error::{Result, bail, ensure, err, list};
use crate::origin::Origin;
use crate::tree::{Path, Tree, leaves};

pub(super) const TIME: &str = "time";
const BATCH: &str = "batch";

/// The kind of an arena entry: which axes the arena adds to it, and whether only the backward pass uses it. See the
/// example of [`Layout`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kind {
    hub: Hub,
    context: usize,
}

impl Kind {
    /// An entry whose size never changes, such as a parameter.
    pub fn fixed() -> Self {
        Self { hub: Hub::PARAMETERS, context: 0 }
    }

    /// An entry with a `batch` axis.
    pub fn batch() -> Self {
        Self { hub: Hub::forward(Scale::Batch), context: 0 }
    }

    /// An entry with `time` and `batch` axes, and with `context` extra rows before the first time step.
    pub fn time(context: usize) -> Self {
        Self { hub: Hub::forward(Scale::Time), context }
    }

    /// The same kind for a value of the backward pass, such as a gradient or a delta.
    /// [`clear_backward`](super::Arena::clear_backward) zeroes these entries.
    pub fn backward(self) -> Self {
        Self { hub: Hub { backward: true, ..self.hub }, ..self }
    }
}

/// How the size of an entry scales with the time and batch sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Scale {
    Fixed,
    Batch,
    /// The context rows of the time entries. They are stored separately, so that the time steps of all entries form one
    /// contiguous range.
    Context,
    Time,
}

/// A contiguous region of a buffer, which holds all entries of one kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Hub {
    pub backward: bool,
    pub scale: Scale,
}

impl Hub {
    pub const PARAMETERS: Self = Self::forward(Scale::Fixed);

    /// All regions, in memory order. The parameters come first, so a resize never moves them. The backward regions are
    /// adjacent, so they can be cleared as one range.
    pub const ALL: [Self; 8] = {
        let (scales, mut all, mut index) =
            ([Scale::Fixed, Scale::Batch, Scale::Context, Scale::Time], [Self::PARAMETERS; 8], 0);
        while index < all.len() {
            all[index] = Self { backward: index >= scales.len(), scale: scales[index % scales.len()] };
            index += 1;
        }
        all
    };

    const fn forward(scale: Scale) -> Self {
        Self { backward: false, scale }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct TimeAndBatch {
    pub time: usize,
    pub batch: usize,
}

impl TimeAndBatch {
    /// The factor by which the width of a region with this scaling is multiplied to get its size.
    fn repeats(self, scale: Scale) -> usize {
        match scale {
            Scale::Fixed => 1,
            Scale::Batch | Scale::Context => self.batch,
            Scale::Time => self.time.saturating_mul(self.batch),
        }
    }
}

/// The entries of an [`Arena`](super::Arena): a tree of names, each with a [`Kind`] and a shape.
///
/// ```
/// use axtree::arena::{Arena, Kind, Layout};
/// use axtree::prelude::*;
///
/// #[derive(Clone, Tree)]
/// struct Cell {
///     weight: NamedArray,
///     bias: NamedArray,
/// }
///
/// let hidden = NamedArray::placeholder([("hidden", 8)], DType::F32)?;
/// let cell = Cell { weight: NamedArray::placeholder([("out", 8), ("hidden", 8)], DType::F32)?, bias: hidden.clone() };
/// let layout = Layout::new()
///     .add("parameters", Kind::fixed(), &cell)?
///     .add("gradients", Kind::fixed().backward(), &cell)?
///     .add("state", Kind::time(1), &hidden)?;
/// assert_eq!(Arena::new(&layout, 10, 4)?.read_flat("parameters")?.size(), 72);
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Layout {
    entries: Vec<ArenaEntry>,
    /// The path of each entry and each subtree.
    nodes: HashMap<String, (usize, bool)>,
}

/// One array of an arena.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct ArenaEntry {
    pub path: String,
    kind: Kind,
    /// The type of the entry for one time step of one sequence.
    ty: Type,
    /// The total width of the earlier entries in this entry's region.
    before: [usize; 2],
}

/// The full path of the node at `inner` within a tree that is mounted at `outer`.
pub(super) fn nested(outer: &str, inner: &Path) -> String {
    match inner.to_string() {
        inner if inner.is_empty() || outer.is_empty() => format!("{outer}{inner}"),
        inner => format!("{outer}.{inner}"),
    }
}

/// The paths of the subtrees that contain `path`, outermost first, followed by `path` itself.
fn ancestry(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('.').map(|(end, _)| &path[..end]).chain([path])
}

impl Layout {
    /// A layout with no entries.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an entry of `kind` for each leaf of `shapes`. The path of the entry is the dotted `path`, followed by the
    /// path of the leaf. Only the axes and dtypes of the leaves are used. See the example of [`Layout`].
    ///
    /// # Errors
    /// - [`Structure`](crate::ErrorKind::Structure) if a path is already in use, or would be nested under an existing
    ///   entry.
    /// - [`Axis`](crate::ErrorKind::Axis) if a leaf has an axis, `time` or `batch`, that `kind` adds.
    /// - [`DType`](crate::ErrorKind::DType) if a leaf is a random key.
    /// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if a segment of a path is empty.
    #[allow(clippy::should_implement_trait, reason = "it adds entries, and is no sum")]
    #[track_caller]
    pub fn add(mut self, path: &str, kind: Kind, shapes: &dyn Tree) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let added = leaves(shapes, |inner, leaf| self.add_entry(nested(path, inner), kind, leaf.ty()));
        added.map(|()| self).map_err(|error| error.context("Layout::add"))
    }

    fn add_entry(&mut self, path: String, kind: Kind, ty: &Type) -> Result<()> {
        ensure!(
            path.split('.').all(|name| !name.is_empty()),
            InvalidArgument,
            "the path `{path}` has an empty name; separate its names with single dots"
        );
        ensure!(
            ty.dtype() != DType::Key,
            DType,
            "`{path}` is a key, but entries start as zeros and a key has no zero; keep keys outside the arena"
        );
        let entry = ArenaEntry { path, kind, ty: ty.clone(), before: [0; 2] };
        let path = &entry.path;
        for axis in entry.leading(kind.hub.scale, TimeAndBatch { time: 1, batch: 1 }) {
            ensure!(!ty.has(axis.name), Axis, "`{path}` is {ty}, but its kind adds `{}`; leave it out", axis.name);
        }
        for name in ancestry(path) {
            match self.nodes.get(name) {
                Some((_, true)) if name == path => {
                    bail!(Structure, "there is an entry `{path}` already; choose another path")
                }
                Some((_, true)) => bail!(Structure, "`{name}` is an entry, so it cannot hold `{path}`"),
                Some(_) if name == path => {
                    bail!(Structure, "`{path}` holds other entries, so it cannot be an entry itself")
                }
                Some(_) => {}
                None => drop(self.nodes.insert(name.into(), (self.nodes.len(), name == path))),
            }
        }
        self.entries.push(entry);
        Ok(())
    }

    /// Sorts the entries subtree by subtree, and assigns each its offset within its region.
    pub(super) fn plan(&self) -> OrderedLayout {
        let mut entries = self.entries.clone();
        entries.sort_by_cached_key(|entry| ancestry(&entry.path).map(|name| self.nodes[name].0).collect::<Vec<_>>());
        let (mut widths, mut subtrees, mut dtypes) = (HashMap::new(), HashMap::new(), Vec::new());
        for (index, entry) in entries.iter_mut().enumerate() {
            let (dtype, hub, width) = (entry.dtype(), entry.kind.hub, entry.ty.len());
            let parts =
                [(hub, width), (Hub { scale: Scale::Context, ..hub }, width.saturating_mul(entry.kind.context))];
            entry.before = parts.map(|(hub, width)| {
                let total: &mut usize = widths.entry((dtype, hub)).or_default();
                std::mem::replace(total, total.saturating_add(width))
            });
            for name in ancestry(&entry.path).chain([""]) {
                subtrees.entry(name.to_owned()).or_insert(index..index).end = index + 1;
            }
            dtypes.extend((!dtypes.contains(&dtype)).then_some(dtype));
        }
        OrderedLayout { entries, subtrees, widths, dtypes }
    }
}

impl ArenaEntry {
    pub fn dtype(&self) -> DType {
        self.ty.dtype()
    }

    pub fn scale(&self) -> Scale {
        self.kind.hub.scale
    }

    /// The number of its context rows.
    pub fn context(&self) -> usize {
        self.kind.context
    }

    /// The axes that the arena adds in front of the entry's declared axes.
    fn leading(&self, scale: Scale, sizes: TimeAndBatch) -> AxisList {
        let batch = Axis::new(BATCH, sizes.batch);
        match scale {
            Scale::Fixed => AxisList::new(),
            Scale::Batch => AxisList::from_slice(&[batch]),
            Scale::Context => AxisList::from_slice(&[Axis::new(TIME, self.kind.context), batch]),
            Scale::Time => AxisList::from_slice(&[Axis::new(TIME, sizes.time), batch]),
        }
    }
}

/// Where an entry is stored: its buffer, its offset in elements, and its full axes.
pub(super) struct ArenaSlot {
    pub dtype: DType,
    pub start: usize,
    pub axes: AxisList,
}

impl ArenaSlot {
    pub fn range(&self) -> Range<usize> {
        self.start..self.start + self.axes.iter().map(Axis::size).product::<usize>()
    }
}

/// A layout whose entries are sorted subtree by subtree, and have their offsets.
#[derive(PartialEq, Eq)]
pub(super) struct OrderedLayout {
    pub entries: Vec<ArenaEntry>,
    /// For each path, the range of `entries` that are at or under it.
    subtrees: HashMap<String, Range<usize>>,
    /// The width of each region: its number of elements for one time step of one sequence.
    widths: HashMap<(DType, Hub), usize>,
    dtypes: Vec<DType>,
}

impl OrderedLayout {
    pub fn dtypes(&self) -> impl Iterator<Item = DType> + '_ {
        self.dtypes.iter().copied()
    }

    /// The number of elements in the buffer for `dtype`. If this succeeds, no offset or size within that buffer
    /// overflows.
    pub fn total(&self, dtype: DType, sizes: TimeAndBatch) -> Result<usize> {
        let total = self.hub(dtype, Hub::ALL[Hub::ALL.len() - 1], sizes).end;
        let TimeAndBatch { time, batch } = sizes;
        let fits = Type::new([flat(total)], dtype).is_ok();
        ensure!(
            fits,
            OutOfMemory,
            "the {dtype} entries for time={time} and batch={batch} are too large for any device"
        );
        Ok(total)
    }

    /// The range that the region `wanted` occupies in the buffer for `dtype`.
    pub fn hub(&self, dtype: DType, wanted: Hub, sizes: TimeAndBatch) -> Range<usize> {
        let size =
            |hub: Hub| self.widths.get(&(dtype, hub)).map_or(0, |width| width.saturating_mul(sizes.repeats(hub.scale)));
        let start = Hub::ALL.into_iter().take_while(|&hub| hub != wanted).map(size).fold(0, usize::saturating_add);
        start..start.saturating_add(size(wanted))
    }

    /// Where an entry is stored or, with [`Scaling::Context`], where its context rows are stored.
    pub fn place(&self, entry: &ArenaEntry, scale: Scale, sizes: TimeAndBatch) -> ArenaSlot {
        let (dtype, before) = (entry.dtype(), entry.before[usize::from(scale == Scale::Context)]);
        let start = self.hub(dtype, Hub { scale, ..entry.kind.hub }, sizes).start + before * sizes.repeats(scale);
        let mut axes = entry.leading(scale, sizes);
        axes.extend_from_slice(entry.ty.axes());
        ArenaSlot { dtype, start, axes }
    }

    /// The entries at or under `path`.
    pub fn subtree(&self, path: &str) -> Result<&[ArenaEntry]> {
        let found = self.subtrees.get(path).map(|range| &self.entries[range.clone()]);
        found.ok_or_else(|| {
            let nearest = ancestry(path).take_while(|name| self.subtrees.contains_key(*name)).last().unwrap_or("");
            err!(Structure, "no entry `{path}`; {}", self.describe(nearest))
        })
    }

    pub fn entry(&self, path: &str) -> Result<&ArenaEntry> {
        match self.subtree(path)? {
            [entry] if entry.path == path => Ok(entry),
            _ => bail!(Structure, "`{path}` is a subtree, not an entry; {}", self.describe(path)),
        }
    }

    /// Lists the direct children of `path`, for error messages.
    fn describe(&self, path: &str) -> String {
        let depth = if path.is_empty() { 0 } else { path.split('.').count() };
        let under = self.subtrees.get(path).map_or(&[][..], |range| &self.entries[range.clone()]);
        let mut names: Vec<&str> = under.iter().filter_map(|entry| entry.path.split('.').nth(depth)).collect();
        names.dedup();
        let node = if path.is_empty() { "the layout".into() } else { format!("`{path}`") };
        format!("{node} holds {}", if names.is_empty() { "no entries".into() } else { list(names) })
    }
}

impl fmt::Debug for OrderedLayout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a layout of {}", list(self.entries.iter().map(|entry| format!("{}: {}", entry.path, entry.ty))))
    }
}
