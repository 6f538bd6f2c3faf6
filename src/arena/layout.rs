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
    region: ArenaRegion,
    context: usize,
}

impl Kind {
    /// An entry whose size never changes, such as a parameter.
    pub fn fixed() -> Self {
        Self { region: ArenaRegion::PARAMETERS, context: 0 }
    }

    /// An entry with a `batch` axis.
    pub fn batch() -> Self {
        Self { region: ArenaRegion::forward(Scaling::Batch), context: 0 }
    }

    /// An entry with `time` and `batch` axes, and with `context` extra rows before the first time step. See the example
    /// of [`Layout`].
    pub fn time(context: usize) -> Self {
        Self { region: ArenaRegion::forward(Scaling::Time), context }
    }

    /// The same kind for a value of the backward pass, such as a gradient or a delta.
    /// [`clear_backward`](super::Arena::clear_backward) zeroes these entries. See the example of [`Layout`].
    pub fn backward(self) -> Self {
        Self { region: ArenaRegion { backward: true, ..self.region }, ..self }
    }
}

/// How the size of an entry scales with the time and batch sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Scaling {
    Fixed,
    Batch,
    /// The context rows of the time entries. They are stored separately, so that the time steps of all entries form one
    /// contiguous range.
    Context,
    Time,
}

/// A contiguous region of a buffer, which holds all entries of one kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct ArenaRegion {
    pub backward: bool,
    pub scaling: Scaling,
}

impl ArenaRegion {
    pub const PARAMETERS: Self = Self::forward(Scaling::Fixed);

    /// All regions, in memory order. The parameters come first, so a resize never moves them. The backward regions are
    /// adjacent, so they can be cleared as one range.
    pub const ALL: [Self; 8] = [
        Self::forward(Scaling::Fixed),
        Self::forward(Scaling::Batch),
        Self::forward(Scaling::Context),
        Self::forward(Scaling::Time),
        Self { backward: true, scaling: Scaling::Fixed },
        Self { backward: true, scaling: Scaling::Batch },
        Self { backward: true, scaling: Scaling::Context },
        Self { backward: true, scaling: Scaling::Time },
    ];

    const fn forward(scaling: Scaling) -> Self {
        Self { backward: false, scaling }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct TimeAndBatch {
    pub time: usize,
    pub batch: usize,
}

impl TimeAndBatch {
    /// The factor by which the width of a region with this scaling is multiplied to get its size.
    fn repeats(self, scaling: Scaling) -> usize {
        match scaling {
            Scaling::Fixed => 1,
            Scaling::Batch | Scaling::Context => self.batch,
            Scaling::Time => self.time.saturating_mul(self.batch),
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
    nodes: HashMap<String, LayoutNode>,
}

/// An entry or a subtree of a [`Layout`].
#[derive(Clone, Debug)]
struct LayoutNode {
    /// The number of nodes that were added before this one.
    order: usize,
    is_entry: bool,
}

/// One array of an arena.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct ArenaEntry {
    pub path: String,
    kind: Kind,
    /// The type of the entry for one time step of one sequence.
    ty: Type,
    /// The total width of the earlier entries in this entry's region.
    offset: usize,
    /// The same for the region that holds this entry's context rows.
    context_offset: usize,
}

/// The full path of the node at `inner` within a tree that is mounted at `outer`.
pub(super) fn join_path(outer: &str, inner: &Path) -> String {
    match inner.to_string() {
        inner if inner.is_empty() || outer.is_empty() => format!("{outer}{inner}"),
        inner => format!("{outer}.{inner}"),
    }
}

/// The paths of the subtrees that contain `path`, outermost first, followed by `path` itself.
fn path_prefixes(path: &str) -> impl Iterator<Item = &str> {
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
    #[allow(clippy::should_implement_trait, reason = "it adds entries to a layout, and is not arithmetic")]
    #[track_caller]
    pub fn add(mut self, path: &str, kind: Kind, shapes: &dyn Tree) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let added = leaves(shapes, |inner, leaf| self.add_entry(join_path(path, inner), kind, leaf.ty()));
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
        let entry = ArenaEntry { path, kind, ty: ty.clone(), offset: 0, context_offset: 0 };
        let path = &entry.path;
        for axis in entry.leading(kind.region.scaling, TimeAndBatch { time: 1, batch: 1 }) {
            ensure!(!ty.has(axis.name), Axis, "`{path}` is {ty}, but its kind adds `{}`; leave it out", axis.name);
        }
        for name in path_prefixes(path) {
            let is_full_path = name == path;
            match self.nodes.get(name).map(|node| node.is_entry) {
                Some(true) if is_full_path => {
                    bail!(Structure, "there is an entry `{path}` already; choose another path")
                }
                Some(true) => bail!(Structure, "`{name}` is an entry, so it cannot hold `{path}`"),
                Some(false) if is_full_path => {
                    bail!(Structure, "`{path}` holds other entries, so it cannot be an entry itself")
                }
                Some(false) => {}
                None => {
                    self.nodes.insert(name.into(), LayoutNode { order: self.nodes.len(), is_entry: is_full_path });
                }
            }
        }
        self.entries.push(entry);
        Ok(())
    }

    /// Sorts the entries subtree by subtree, and assigns each its offset within its region.
    pub(super) fn plan(&self) -> OrderedLayout {
        let mut entries = self.entries.clone();
        entries.sort_by_cached_key(|entry| {
            path_prefixes(&entry.path).map(|name| self.nodes[name].order).collect::<Vec<_>>()
        });
        let (mut widths, mut subtrees, mut dtypes) = (HashMap::new(), HashMap::new(), Vec::new());
        for (index, entry) in entries.iter_mut().enumerate() {
            let (dtype, region, width) = (entry.dtype(), entry.kind.region, entry.ty.len());
            let mut reserve = |region: ArenaRegion, width: usize| {
                let total: &mut usize = widths.entry((dtype, region)).or_default();
                std::mem::replace(total, total.saturating_add(width))
            };
            entry.offset = reserve(region, width);
            let context_region = ArenaRegion { scaling: Scaling::Context, ..region };
            entry.context_offset = reserve(context_region, width.saturating_mul(entry.kind.context));
            for name in path_prefixes(&entry.path).chain([""]) {
                subtrees.entry(name.to_owned()).or_insert(index..index).end = index + 1;
            }
            if !dtypes.contains(&dtype) {
                dtypes.push(dtype);
            }
        }
        OrderedLayout { entries, subtrees, widths, dtypes }
    }
}

impl ArenaEntry {
    pub fn dtype(&self) -> DType {
        self.ty.dtype()
    }

    pub fn scaling(&self) -> Scaling {
        self.kind.region.scaling
    }

    /// The number of its context rows.
    pub fn context(&self) -> usize {
        self.kind.context
    }

    /// The axes that the arena adds in front of the entry's declared axes.
    fn leading(&self, scaling: Scaling, sizes: TimeAndBatch) -> AxisList {
        let batch = Axis::new(BATCH, sizes.batch);
        match scaling {
            Scaling::Fixed => AxisList::new(),
            Scaling::Batch => AxisList::from_slice(&[batch]),
            Scaling::Context => AxisList::from_slice(&[Axis::new(TIME, self.kind.context), batch]),
            Scaling::Time => AxisList::from_slice(&[Axis::new(TIME, sizes.time), batch]),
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
    widths: HashMap<(DType, ArenaRegion), usize>,
    dtypes: Vec<DType>,
}

impl OrderedLayout {
    pub fn dtypes(&self) -> impl Iterator<Item = DType> + '_ {
        self.dtypes.iter().copied()
    }

    /// The number of elements in the buffer for `dtype`. If this succeeds, no offset or size within that buffer
    /// overflows.
    pub fn total(&self, dtype: DType, sizes: TimeAndBatch) -> Result<usize> {
        let total = self.region(dtype, ArenaRegion::ALL[ArenaRegion::ALL.len() - 1], sizes).end;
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
    pub fn region(&self, dtype: DType, wanted: ArenaRegion, sizes: TimeAndBatch) -> Range<usize> {
        let size = |region: ArenaRegion| {
            self.widths.get(&(dtype, region)).map_or(0, |width| width.saturating_mul(sizes.repeats(region.scaling)))
        };
        let start = ArenaRegion::ALL
            .into_iter()
            .take_while(|&region| region != wanted)
            .map(size)
            .fold(0, usize::saturating_add);
        start..start.saturating_add(size(wanted))
    }

    /// Where an entry is stored or, with [`Scaling::Context`], where its context rows are stored.
    pub fn slot(&self, entry: &ArenaEntry, scaling: Scaling, sizes: TimeAndBatch) -> ArenaSlot {
        let dtype = entry.dtype();
        let offset = if scaling == Scaling::Context { entry.context_offset } else { entry.offset };
        let region = self.region(dtype, ArenaRegion { scaling, ..entry.kind.region }, sizes);
        let start = region.start + offset * sizes.repeats(scaling);
        let mut axes = entry.leading(scaling, sizes);
        axes.extend_from_slice(entry.ty.axes());
        ArenaSlot { dtype, start, axes }
    }

    /// The entries at or under `path`.
    pub fn subtree(&self, path: &str) -> Result<&[ArenaEntry]> {
        let entries = self.subtrees.get(path).map(|range| &self.entries[range.clone()]);
        entries.ok_or_else(|| {
            let nearest = path_prefixes(path).take_while(|name| self.subtrees.contains_key(*name)).last().unwrap_or("");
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
        let entries = self.subtrees.get(path).map_or(&[][..], |range| &self.entries[range.clone()]);
        let mut names: Vec<&str> = entries.iter().filter_map(|entry| entry.path.split('.').nth(depth)).collect();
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
