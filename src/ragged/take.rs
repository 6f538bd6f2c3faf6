//! Gathering lists and elements with an index, in which a negative entry means "missing".

use super::build::size_scalar;
use super::capacity::{capacity_for, padded_to};
use super::checks::{first_violation, integer_vector, positions};
use super::{Masked, Ragged, element_axis, in_range, prefix_mask, with_error_label, zero};
use crate::axis::Axis;
use crate::dtype::DType;
use crate::error::{Result, bail, ensure};
use crate::ir::Reduction;
use crate::trace::{NamedArray, iota, is_tracing};
use crate::transform::fused_tree;
use crate::tree::{Tree, tree_map};

/// Gathers the `rows` of `content` along `axis`, with zeros wherever `present` is false.
pub(super) fn masked_rows<T: Tree>(
    content: &T,
    axis: Axis,
    rows: &NamedArray,
    present: &NamedArray,
) -> Result<Masked<T>> {
    let values = tree_map(content, |leaf| {
        let picked = leaf.gather(axis.name, rows)?;
        present.expanded(picked.axes())?.select(&picked, &zero(leaf)?)
    })?;
    Ok(Masked { values, present: present.clone() })
}

impl<T: Tree + Clone> Ragged<T> {
    /// Gathers whole lists: list `i` of the result is list `index[i]`, or is missing if `index[i]` is negative. Lists
    /// may be repeated or left out. The content is shared, not copied.
    ///
    /// ```
    /// # use axtree::{Ragged, prelude::*};
    /// let lists = Ragged::from_vecs(&[vec![1, 2], vec![3]])?;
    /// let taken = lists.take_lists(&NamedArray::from_slice(&[1, -1, 1], [("list", 3)])?)?;
    /// assert_eq!(taken.to_vecs::<i32>()?, [vec![3], vec![], vec![3]]);
    /// assert_eq!(taken.read::<bool>(&taken.present()?)?, [true, false, true]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if an entry of `index` is not less than the number of
    ///   lists. Inside [`jit`](crate::jit) it gives a missing list instead.
    /// - [`DType`](crate::ErrorKind::DType) if `index` does not hold integers.
    /// - [`Axis`](crate::ErrorKind::Axis) unless `index` has exactly one axis.
    #[track_caller]
    pub fn take_lists(&self, index: &NamedArray) -> Result<Self> {
        with_error_label("take_lists", || {
            let index_axis = integer_vector("index", index)?;
            self.capacity()?;
            let (lists, len) = (capacity_for(self.list, index_axis.size)?, size_scalar(index_axis.size));
            let index = padded_to(&index.renamed(&[(index_axis.name, lists.name)])?, lists, 0)?;
            let out_of_range = first_violation(|| {
                let index = positions(&index)?;
                Ok(((index.ge(&self.len)? & prefix_mask(lists, &len))?, [iota(lists, DType::I32)?, self.len.clone()]))
            })?;
            if let Some([entry, len]) = out_of_range {
                let value = index.take(lists.name(), entry)?.cast(DType::U64)?.item::<u64>()?;
                bail!(InvalidArgument, "entry {entry} of the index is {value}, but there are {len} lists");
            }
            fused_tree(|| {
                let index = positions(&index)?;
                let present = (in_range(&index, &self.len)? & prefix_mask(lists, &len))?;
                let (starts, stops) = (self.starts.gather(self.list, &index)?, self.stops.gather(self.list, &index)?);
                Self { len, ..self.clone() }.with_bounds(&present, &starts, &stops)
            })
        })
    }

    /// Gathers elements within each list. `index` has one list of positions for each list of `self`, and a negative
    /// position gives a missing element.
    ///
    /// ```
    /// # use axtree::{Ragged, prelude::*};
    /// let lists = Ragged::from_vecs(&[vec![10, 20], vec![30]])?;
    /// let taken = lists.take_elements(&Ragged::from_vecs(&[vec![1, 0], vec![-1, 0]])?)?;
    /// assert_eq!(taken.to_options::<i32>()?, [[Some(20), Some(10)], [None, Some(30)]]);
    /// assert_eq!(taken.drop_missing()?.to_vecs::<i32>()?, [vec![20, 10], vec![30]]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if a position is past the end of its list. Inside
    ///   [`jit`](crate::jit) it gives a missing element instead.
    /// - [`DType`](crate::ErrorKind::DType) if `index` does not hold integers.
    /// - [`Axis`](crate::ErrorKind::Axis) if `index` has another number of lists, or its elements are not scalars.
    #[track_caller]
    pub fn take_elements(&self, index: &Ragged<NamedArray>) -> Result<Ragged<Masked<T>>> {
        with_error_label("take_elements", || {
            let (capacity, index_capacity) = (self.capacity()?, index.capacity()?);
            integer_vector("index", &index.content)?;
            if !is_tracing() && !self.len.is_placeholder() && !index.len.is_placeholder() {
                let (len, index_len) = (self.len()?, index.len()?);
                ensure!(
                    len == index_len,
                    Axis,
                    "the index has {index_len} lists, but there are {len}; it needs one list of positions for each list"
                );
            }
            let index = index.renamed_like(self)?.with_capacity(capacity.lists.size, 0)?;
            let source = self.with_capacity(index_capacity.lists.size, 0)?;
            let (lists, elements) = (index.capacity()?.lists, index.packed_capacity()?);
            let out_of_range = first_violation(|| {
                let (max_position, sizes) = (index.map(positions)?.max()?, source.sizes()?);
                Ok((max_position.ge(&sizes)?, [iota(lists, DType::I32)?, max_position, sizes]))
            })?;
            if let Some([list, position, size]) = out_of_range {
                bail!(
                    InvalidArgument,
                    "the index asks for position {position} of list {list}, which has {size} elements"
                );
            }
            fused_tree(|| {
                let (index, runs) = index.packed_into(elements)?;
                let positions_in_list = positions(&index.content)?;
                let present = in_range(&positions_in_list, &runs.repeat_per_row(&source.sizes()?)?)?;
                let rows = (positions_in_list + runs.repeat_per_row(&source.starts))?;
                Ok(index.with_content(masked_rows(&self.content, capacity.elements, &rows, &present)?))
            })
        })
    }
}

impl Ragged<NamedArray> {
    /// Uses these integers as indices into `table` along `axis`, as in an embedding lookup. Each element is replaced by
    /// that row of the table, or is missing if it is negative.
    ///
    /// ```
    /// # use axtree::{Ragged, prelude::*};
    /// let table = NamedArray::from_slice(&[10, 20, 30], [("row", 3)])?;
    /// let found = Ragged::from_vecs(&[vec![2, 2], vec![-1, 0]])?.look_up(&table, "row")?;
    /// assert_eq!(found.to_options::<i32>()?, [[Some(30), Some(30)], [None, Some(10)]]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if an index is past the end of the table. Inside
    ///   [`jit`](crate::jit) it gives a missing element instead.
    /// - [`DType`](crate::ErrorKind::DType) if the elements are not integers.
    /// - [`Axis`](crate::ErrorKind::Axis) if the elements are not scalars, or a leaf of `table` lacks `axis` or has the
    ///   list axis.
    #[track_caller]
    pub fn look_up<T: Tree + Clone>(&self, table: &T, axis: &str) -> Result<Ragged<Masked<T>>> {
        with_error_label("look_up", || {
            let (lists, rows) = (self.capacity()?.lists, element_axis(table, axis, self.list)?);
            integer_vector("index", &self.content)?;
            // A table may be large, and usually keeps its size from call to call, so it is not padded to a capacity.
            // This only checks that its size is within the limit.
            capacity_for(rows.name, rows.size)?;
            let table_axis = self.element.sized(rows.size.max(1));
            let table =
                tree_map(table, |leaf| padded_to(&leaf.renamed(&[(rows.name, table_axis.name)])?, table_axis, 0))?;
            let out_of_range = first_violation(|| {
                let max_index = self.map(positions)?.max()?;
                let is_largest = max_index.eq(max_index.reduce(Reduction::Max, &[lists.name]))?;
                Ok(((max_index.ge(size_scalar(rows.size))? & is_largest)?, [iota(lists, DType::I32)?, max_index]))
            })?;
            if let Some([list, row]) = out_of_range {
                bail!(InvalidArgument, "list {list} asks for row {row}, which is out of range for {rows}");
            }
            fused_tree(|| {
                let index = positions(&self.content)?;
                let present = in_range(&index, &size_scalar(rows.size))?;
                Ok(self.with_content(masked_rows(&table, table_axis, &index, &present)?))
            })
        })
    }

    /// These lists, with their list axis and element axis renamed to those of `other`.
    fn renamed_like<T>(&self, other: &Ragged<T>) -> Result<Self> {
        let (list, element) = (other.list, other.element);
        let (starts, stops) = (self.starts.renamed(&[(self.list, list)])?, self.stops.renamed(&[(self.list, list)])?);
        let content = self.content.renamed(&[(self.element, element)])?;
        Ok(Self { list, element, len: self.len.clone(), starts, stops, content })
    }
}

impl<T: Tree + Clone> Ragged<Masked<T>> {
    /// Removes the missing elements from every list. See the example of [`take_elements`](Ragged::take_elements).
    #[track_caller]
    pub fn drop_missing(&self) -> Result<Ragged<T>> {
        self.compute("drop_missing", |_| {
            let kept = self.filter(|element| Ok(element.present.clone()))?;
            Ok(kept.with_content(kept.content.values.clone()))
        })
    }
}
