//! Aligning a vector's memory so that the CPU plugin can use it in place.

use super::buffer::Buffer;
use crate::dtype::Element;

/// The memory of a vector, with the elements starting at an aligned address where that was possible.
pub(crate) struct Aligned<T> {
    /// Its length is 0, so that XLA may write any bit pattern to it, even one that is not a valid `T`.
    memory: Vec<T>,
    /// The index of the first element in `memory`, and the number of elements.
    start: usize,
    len: usize,
}

impl<T: Element> Aligned<T> {
    /// If the vector is misaligned and its allocation can grow, shifts the elements up to the next aligned address.
    /// Unlike a copy, this needs no fresh pages, whose page faults are most of a copy's cost.
    pub fn new(mut items: Vec<T>) -> Self {
        let offset = |items: &[T]| items.as_ptr().addr().wrapping_neg() % Buffer::ALIGNMENT / size_of::<T>();
        let (len, mut start) = (items.len(), 0);
        if len > 0 && offset(&items) > 0 && items.try_reserve_exact(Buffer::ALIGNMENT / size_of::<T>()).is_ok() {
            start = offset(&items);
            items.resize(len + start, items[0]);
            items.copy_within(..len, start);
        }
        items.clear();
        Self { memory: items, start, len }
    }
}

impl<T: Element> AsMut<[u8]> for Aligned<T> {
    fn as_mut(&mut self) -> &mut [u8] {
        let elements = &mut self.memory.spare_capacity_mut()[self.start..][..self.len];
        // SAFETY: clearing the vector left these bytes as they were, and an element has no padding.
        unsafe { std::slice::from_raw_parts_mut(elements.as_mut_ptr().cast(), size_of_val(elements)) }
    }
}
