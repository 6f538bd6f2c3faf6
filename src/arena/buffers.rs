//! The buffers of an arena or a packed tree: one flat array for each dtype, read by range and updated in place.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::LazyLock;

use crate::axis::{Axis, AxisList, NameList, Type};
use crate::dtype::DType;
use crate::error::{Result, ensure, err};
use crate::trace::{NamedArray, constant};
use crate::transform::{Jit, jit};
use crate::tree::{Tree, Visitor, VisitorMut};

/// The only axis of a buffer.
pub(super) fn flat(size: usize) -> Axis {
    Axis::new("flat", size)
}

/// `array` reshaped to the single axis [`flat`], in row-major order.
pub(super) fn flattened(array: &NamedArray) -> Result<NamedArray> {
    array.reshaped(&array.ty().names().collect::<NameList>(), &[flat(array.size())])
}

/// Drops the empty ranges, and merges each range with the next one if they are adjacent.
pub(super) fn merge_adjacent(ranges: impl IntoIterator<Item = Range<usize>>) -> Vec<Range<usize>> {
    let mut runs: Vec<Range<usize>> = Vec::new();
    for range in ranges.into_iter().filter(|range| !range.is_empty()) {
        match runs.last_mut() {
            Some(last) if last.end == range.start => last.end = range.end,
            _ => runs.push(range),
        }
    }
    runs
}

/// The buffers, keyed by the name of the dtype that their entries were declared with. A buffer may have been cast since
/// then, in which case its entries have the new dtype.
#[derive(Clone, Debug, Default)]
pub(super) struct ArenaBuffers(BTreeMap<String, NamedArray>);

#[diagnostic::do_not_recommend]
impl Tree for ArenaBuffers {
    fn visit<'t>(&'t self, visitor: &mut Visitor<'t, '_>) -> Result<()> {
        visitor.inner(&self.0)
    }

    fn visit_mut<'t>(&'t mut self, visitor: &mut VisitorMut<'t, '_>) -> Result<()> {
        visitor.inner(&mut self.0)
    }
}

/// A pending write: a range of a buffer, and the value to store there.
#[derive(Clone, crate::Tree)]
pub(super) struct Patch {
    #[tree(static)]
    dtype: DType,
    #[tree(static)]
    range: Range<usize>,
    /// The order in which the value's axes are stored.
    #[tree(static)]
    axes: AxisList,
    /// The value to store, or `None` to store zeros.
    value: Option<NamedArray>,
}

impl Patch {
    pub fn zeros(dtype: DType, range: Range<usize>) -> Self {
        Self { dtype, range, axes: AxisList::new(), value: None }
    }
}

impl ArenaBuffers {
    pub fn insert(&mut self, dtype: DType, buffer: NamedArray) {
        self.0.insert(dtype.to_string(), buffer);
    }

    pub fn get(&self, dtype: DType) -> Result<&NamedArray> {
        let buffer = self
            .0
            .get(&dtype.to_string())
            .ok_or_else(|| err!(DType, "there is no buffer of {dtype}, because no leaf or entry had that dtype"))?;
        let intact = buffer.axes() == [flat(buffer.size())];
        ensure!(intact, Structure, "the {dtype} buffer became {}, but must have the one axis `flat`", buffer.ty());
        Ok(buffer)
    }

    /// The array with `axes` that is stored at offset `start`.
    pub fn read(&self, dtype: DType, start: usize, axes: &[Axis]) -> Result<NamedArray> {
        let flat_axis = flat(axes.iter().map(Axis::size).product());
        self.get(dtype)?.sliced(flat_axis, start)?.reshaped(&[flat_axis.name], axes)
    }

    /// Like [`read`](Self::read), for a buffer that the same program may also write to. If XLA fused the read into its
    /// consumers, the read could be scheduled after a write, and XLA would then copy the whole buffer to preserve the
    /// old values.
    pub fn copy_out(&self, dtype: DType, start: usize, axes: &[Axis]) -> Result<NamedArray> {
        /// Copying a buffer of this many bytes takes about as long as launching a program.
        const CHEAP_COPY_BYTES: usize = 32 << 10;
        if self.get(dtype)?.ty().bytes() <= CHEAP_COPY_BYTES {
            return self.read(dtype, start, axes);
        }
        let flat_axis = flat(axes.iter().map(Axis::size).product());
        self.read(dtype, start, &[flat_axis])?.materialized()?.reshaped(&[flat_axis.name], axes)
    }

    /// A patch that stores `value` at offset `start`. The value must have the buffer's dtype, and exactly `axes` in any
    /// order.
    pub fn patch_for(&self, dtype: DType, start: usize, axes: &[Axis], value: &NamedArray) -> Result<Patch> {
        let expected = Type::new(axes.iter().copied(), self.get(dtype)?.dtype())?;
        ensure!(value.dtype() == expected.dtype(), DType, "expected {expected}, found {}; cast it first", value.ty());
        ensure!(value.ty().same_axes(&expected), Axis, "expected {expected}, found {}", value.ty());
        Ok(Patch { dtype, range: start..start + value.size(), axes: axes.into(), value: Some(value.clone()) })
    }

    /// Applies either all of `patches` or, on an error, none. It goes through `jit`, so that the buffers are donated
    /// and updated in place in eager calls too.
    pub fn patch(&mut self, mut patches: Vec<Patch>) -> Result<()> {
        type Write = Jit<'static, fn(&mut ArenaBuffers, &Vec<Patch>) -> ()>;
        static WRITE: LazyLock<Write> = LazyLock::new(|| {
            jit(|buffers: &mut ArenaBuffers, patches: &Vec<Patch>| {
                patches.iter().try_for_each(|patch| buffers.apply(patch))
            })
        });
        patches.retain(|patch| !patch.range.is_empty());
        WRITE.call(self, &patches)
    }

    fn apply(&mut self, Patch { dtype, range, axes, value }: &Patch) -> Result<()> {
        let (buffer, flat_axis) = (self.get(*dtype)?, flat(range.len()));
        let update = match value {
            Some(value) => flattened(&value.expanded(axes)?)?,
            None => NamedArray::cleared(&Type::new([flat_axis], buffer.dtype())?)?,
        };
        let index_dtype = if i32::try_from(buffer.size()).is_ok() { DType::I32 } else { DType::I64 };
        let written = buffer.with_window(&[flat_axis.name], &update, &[&constant(index_dtype, range.start)?])?;
        self.insert(*dtype, written);
        Ok(())
    }
}
