//! The im2col matrix, which turns a convolution into a matrix product. Each row holds the contents of one window.
//!
//! The matrix is never materialized: rows are gathered from the images while they are packed.

use std::ops::Range;

/// How a window moves along one axis. Tap `k` of window `i` reads the entry
/// `(i * stride + k * dilation - before) / spacing`, or zero if there is none.
#[derive(Clone, Copy, PartialEq)]
pub struct Slide {
    pub size: usize,
    pub windows: usize,
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    pub spacing: usize,
    pub before: isize,
}

impl Slide {
    /// An axis that an image does not have.
    pub const NONE: Self = Self { size: 1, windows: 1, taps: 1, stride: 1, dilation: 1, spacing: 1, before: 0 };

    #[inline(always)]
    pub(crate) fn entry(&self, window: usize, tap: usize) -> Option<usize> {
        let place = (window * self.stride + tap * self.dilation).checked_add_signed(-self.before)?;
        let entry = match self.spacing {
            1 => place,
            spacing => place.is_multiple_of(spacing).then_some(place / spacing)?,
        };
        (entry < self.size).then_some(entry)
    }
}

/// The windows of images with the layout `[batch, three spatial axes, channel]`. The rows are `[batch, window]`, and
/// the columns `[tap, channel]`.
#[derive(Clone, Copy)]
pub struct Patches<'a> {
    pub images: &'a [f32],
    pub slides: [Slide; 3],
    pub channels: usize,
    /// Whether the taps are listed backwards.
    pub is_flipped: bool,
}

impl Patches<'_> {
    fn product(&self, field: fn(&Slide) -> usize) -> usize {
        self.slides.iter().map(field).product()
    }

    pub fn batch(&self) -> usize {
        self.images.len() / self.channels / self.product(|slide| slide.size)
    }

    pub fn rows(&self) -> usize {
        self.batch() * self.product(|slide| slide.windows)
    }

    pub fn columns(&self) -> usize {
        self.product(|slide| slide.taps) * self.channels
    }

    pub(super) fn copy_row(&self, row: usize, columns: &Range<usize>, mut out: &mut [f32]) {
        let [z, y, x] = &self.slides;
        let (line, window_x) = (row / x.windows, row % x.windows);
        let (plane, window_y) = (line / y.windows, line % y.windows);
        let (image, window_z) = (plane / z.windows, plane % z.windows);
        let (tap, mut channel) = (columns.start / self.channels, columns.start % self.channels);
        let (mut tap_line, mut tap_x) = (tap / x.taps, tap % x.taps);
        let read =
            |slide: &Slide, window, tap| slide.entry(window, if self.is_flipped { slide.taps - 1 - tap } else { tap });
        let are_taps_adjacent = (x.dilation, x.spacing, self.is_flipped) == (1, 1, false);
        while !out.is_empty() {
            let entries = read(z, window_z, tap_line / y.taps).zip(read(y, window_y, tap_line % y.taps));
            let line = entries.map(|(entry_z, entry_y)| ((image * z.size + entry_z) * y.size + entry_y) * x.size);
            while tap_x < x.taps && !out.is_empty() {
                let entry = line.zip(read(x, window_x, tap_x));
                let taps = match entry {
                    Some((_, entry_x)) if are_taps_adjacent => (x.taps - tap_x).min(x.size - entry_x),
                    _ => 1,
                };
                let (part, rest) = out.split_at_mut(out.len().min(taps * self.channels - channel));
                match entry {
                    Some((line, entry_x)) => {
                        part.copy_from_slice(&self.images[(line + entry_x) * self.channels + channel..][..part.len()]);
                    }
                    None => part.fill(0.0),
                }
                (out, tap_x, channel) = (rest, tap_x + taps, 0);
            }
            (tap_line, tap_x) = (tap_line + 1, 0);
        }
    }
}
