//! Axes, their interned names, and the type of an array: its axes and its dtype.

use std::collections::HashSet;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::RangeFull;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::{Arc, LazyLock, PoisonError, RwLock};

use smallvec::SmallVec;

use crate::dtype::DType;
use crate::error::{Result, ensure, err, list};

/// An interned axis name, which is copied and compared as a pointer.
#[derive(Clone, Copy, Eq)]
pub struct Name(&'static str);

impl Name {
    pub(crate) fn new(name: &str) -> Self {
        static NAMES: LazyLock<RwLock<HashSet<&'static str>>> = LazyLock::new(RwLock::default);
        if let Some(known) = NAMES.read().unwrap_or_else(PoisonError::into_inner).get(name) {
            return Self(known);
        }
        let mut names = NAMES.write().unwrap_or_else(PoisonError::into_inner);
        let interned = names.get(name).copied().unwrap_or_else(|| String::from(name).leak());
        names.insert(interned);
        Self(interned)
    }

    /// The first of the private names `#0`, `#1`, … that is not `taken`. The choice is deterministic, so the same
    /// computation always traces to the same graph.
    pub(crate) fn fresh(taken: impl Fn(Self) -> bool) -> Self {
        let mut index = 0;
        loop {
            let name = Self::new(&format!("#{index}"));
            if !taken(name) {
                return name;
            }
            index += 1;
        }
    }

    /// Whether this name comes from [`Name::fresh`], and so may refer to different axes at different times.
    pub(crate) fn is_private(self) -> bool {
        self.0.starts_with('#')
    }

    /// The axis with this name and `size`.
    pub(crate) fn sized(self, size: usize) -> Axis {
        Axis { name: self, size }
    }

    pub(crate) fn as_str(self) -> &'static str {
        self.0
    }
}

impl PartialEq for Name {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Hash for Name {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.as_ptr().hash(state);
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

/// A named dimension of an array: a name and a size.
///
/// Use an `Axis`, or a `(name, size)` pair, to declare a new axis. Use a plain `&str` to refer to an axis that an array
/// already has. As a field of a tree, an `Axis` has no leaves, and [`resize_axis`](crate::resize_axis) updates its
/// size.
///
/// ```
/// let vocab = axtree::Axis::new("vocab", 50_257);
/// assert_eq!(vocab.to_string(), "vocab=50257");
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Axis {
    pub(crate) name: Name,
    pub(crate) size: usize,
}

impl Axis {
    /// An axis called `name` with `size` entries.
    pub fn new(name: &str, size: usize) -> Self {
        Name::new(name).sized(size)
    }

    /// The name.
    pub fn name(&self) -> &'static str {
        self.name.0
    }

    /// The number of entries.
    pub fn size(&self) -> usize {
        self.size
    }
}

impl From<(&str, usize)> for Axis {
    fn from((name, size): (&str, usize)) -> Self {
        Self::new(name, size)
    }
}

impl fmt::Display for Axis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.name, self.size)
    }
}

impl fmt::Debug for Axis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

pub(crate) type AxisList = SmallVec<[Axis; 4]>;
pub(crate) type NameList = SmallVec<[Name; 2]>;

pub(crate) mod sealed {
    pub trait Axes {
        fn into_list(self) -> crate::axis::AxisList;
    }

    pub trait Names {
        /// The names, or `None` to select all axes.
        fn listed(&self) -> Option<&[&str]>;
    }
}

/// The axes of a new array in row-major order: an array, slice or `Vec` of [`Axis`] values or of `(name, size)` pairs,
/// or `()` for a scalar.
pub trait Axes: sealed::Axes {}
impl<T: sealed::Axes> Axes for T {}

impl sealed::Axes for () {
    fn into_list(self) -> AxisList {
        AxisList::new()
    }
}

macro_rules! axis_lists {
    ($([$($generics:tt)*] $list:ty),*) => {$(
        impl<A: Into<Axis> + Copy, $($generics)*> sealed::Axes for $list {
            fn into_list(self) -> AxisList {
                self.iter().map(|&axis| axis.into()).collect()
            }
        }
    )*};
}

axis_lists!([const N: usize] [A; N], [] &[A], [] Vec<A>, [] &Vec<A>);

/// A selection of an array's existing axes: one name, an array or slice of names, or `..` for all axes.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not select axes",
    label = "axes have names, not positions: pass `\"embed\"`, `[\"batch\", \"embed\"]`, or `..` for all axes"
)]
pub trait Names: sealed::Names {}
impl<T: sealed::Names> Names for T {}

impl sealed::Names for &str {
    fn listed(&self) -> Option<&[&str]> {
        Some(std::slice::from_ref(self))
    }
}

impl<const N: usize> sealed::Names for [&str; N] {
    fn listed(&self) -> Option<&[&str]> {
        Some(self)
    }
}

impl sealed::Names for &[&str] {
    fn listed(&self) -> Option<&[&str]> {
        Some(self)
    }
}

impl sealed::Names for RangeFull {
    fn listed(&self) -> Option<&[&str]> {
        None
    }
}

/// The axes and dtype of an array. The constructor guarantees that the names are distinct, and that the rank and the
/// byte size are within the limits.
#[derive(Clone, Debug, Eq)]
pub(crate) struct Type(Arc<TypeData>);

#[derive(Debug, PartialEq, Eq, Hash)]
struct TypeData {
    axes: AxisList,
    dtype: DType,
}

impl Type {
    /// XLA aborts when a byte size overflows. This limit is low enough for XLA to add up the sizes of many arrays.
    const MAX_BYTES: u64 = 1 << 48;
    /// The time and stack space of XLA's passes grow at least linearly with the rank.
    const MAX_RANK: usize = 32;

    pub fn new(axes: impl IntoIterator<Item = Axis>, dtype: DType) -> Result<Self> {
        let ty = Self(Arc::new(TypeData { axes: axes.into_iter().collect(), dtype }));
        let axes = ty.axes();
        ensure!(
            axes.len() <= Self::MAX_RANK,
            Axis,
            "{} axes are too many for one array; the limit is {}",
            axes.len(),
            Self::MAX_RANK
        );
        for (index, axis) in axes.iter().enumerate() {
            ensure!(!axis.name().is_empty(), Axis, "an axis of {ty} has an empty name");
            ensure!(
                ty.position(axis.name) == Some(index),
                Axis,
                "axis `{}` would appear twice, in {ty}; the axes of an array need distinct names",
                axis.name
            );
        }
        let bytes = axes.iter().try_fold(dtype.size() as u64, |bytes, axis| bytes.checked_mul(axis.size.max(1) as u64));
        ensure!(bytes.is_some_and(|bytes| bytes <= Self::MAX_BYTES), OutOfMemory, "{ty} is too large for any device");
        Ok(ty)
    }

    pub fn scalar(dtype: DType) -> Self {
        Self(Arc::new(TypeData { axes: AxisList::new(), dtype }))
    }

    pub fn axes(&self) -> &[Axis] {
        &self.0.axes
    }

    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    pub fn names(&self) -> impl Iterator<Item = Name> + '_ {
        self.axes().iter().map(|axis| axis.name)
    }

    /// The sizes of the axes, as XLA's shape.
    pub fn dims(&self) -> SmallVec<[i64; 4]> {
        self.axes().iter().map(|axis| axis.size as i64).collect()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.axes().iter().map(|axis| axis.size).product()
    }

    pub fn bytes(&self) -> usize {
        self.len() * self.dtype().size()
    }

    pub fn position(&self, name: Name) -> Option<usize> {
        self.names().position(|axis_name| axis_name == name)
    }

    pub fn has(&self, name: Name) -> bool {
        self.position(name).is_some()
    }

    pub fn find(&self, name: &str) -> Option<Axis> {
        self.axes().iter().copied().find(|axis| axis.name() == name)
    }

    pub fn axis(&self, name: &str) -> Result<Axis> {
        self.find(name).ok_or_else(|| err!(Axis, "no axis `{name}` in {self}"))
    }

    /// Resolves a selection of axes. Each name must be an axis of this type, and may be listed only once.
    pub fn select(&self, names: &impl Names) -> Result<NameList> {
        let Some(names) = names.listed() else { return Ok(self.names().collect()) };
        let mut chosen = NameList::new();
        for name in names {
            let name = self.axis(name)?.name;
            ensure!(!chosen.contains(&name), Axis, "axis `{name}` is named twice; list each axis once");
            chosen.push(name);
        }
        Ok(chosen)
    }

    /// The axes that are not among `names`.
    pub fn without<'a>(&'a self, names: &'a [Name]) -> impl Iterator<Item = Axis> + 'a {
        self.axes().iter().copied().filter(|axis| !names.contains(&axis.name))
    }

    pub fn with_dtype(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype() { Ok(self.clone()) } else { Self::new(self.axes().iter().copied(), dtype) }
    }

    /// This type with `axis` replacing the axis of the same name.
    pub fn resized(&self, axis: Axis) -> Result<Self> {
        Self::new(self.axes().iter().map(|&old| if old.name == axis.name { axis } else { old }), self.dtype())
    }

    /// This type with `axis` added as its first axis.
    pub fn stacked(&self, axis: Axis) -> Result<Self> {
        Self::new([axis].into_iter().chain(self.axes().iter().copied()), self.dtype())
    }

    /// This type without the axis `name`.
    pub fn unstacked(&self, name: Name) -> Result<Self> {
        Self::new(self.without(&[name]), self.dtype())
    }

    /// Whether this type has every axis of `other`, with the same size.
    pub fn includes(&self, other: &Self) -> bool {
        other.axes().iter().all(|axis| self.axes().contains(axis))
    }

    /// Whether the axes are the same, in any order.
    pub fn same_axes(&self, other: &Self) -> bool {
        self.axes().len() == other.axes().len() && self.includes(other)
    }
}

impl PartialEq for Type {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0 == other.0
    }
}

impl Hash for Type {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}]", self.dtype(), list(self.axes()))
    }
}

/// Converts any kind of range to `start..end`. A range with no upper bound ends at `open_end`.
pub(crate) fn half_open(range: impl RangeBounds<usize>, open_end: usize) -> Range<usize> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => open_end,
    };
    start..end
}
