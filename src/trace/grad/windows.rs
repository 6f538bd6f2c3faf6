//! The VJP rules of convolution, pooling and padding.

use crate::axis::{Name, Type};
use crate::error::Result;
use crate::ir::{Convolution, Margin, PoolWindow, Pooling, Slide, extent};
use crate::trace::value::NamedArray;

/// The cotangent of the input if `index` is 0, and otherwise of the kernel. Both are convolutions.
pub(super) fn convolution(
    conv: &Convolution,
    args: &[NamedArray],
    index: usize,
    ct: &NamedArray,
) -> Result<NamedArray> {
    let (x, kernel) = (&args[0], &args[1]);
    let slide = |slide: &Slide| {
        let input = x.ty.axis(slide.output.name())?;
        let taps = kernel.ty.axis(slide.output.name())?;
        Ok(match index {
            0 => slide.transposed(input, taps.size),
            _ => Slide { output: taps, stride: slide.dilation, dilation: slide.stride, ..*slide },
        })
    };
    let slides = conv.slides.iter().map(slide).collect::<Result<_>>()?;
    let summed = args[1 - index].ty.names().filter(|&name| !args[index].ty.has(name)).collect();
    if index == 0 {
        return ct.convolved(
            kernel,
            Convolution { slides, summed, flipped: !conv.flipped, groups_in_batch: false, ..*conv },
        );
    }
    let kernel_ct = x.convolved(
        ct,
        Convolution { slides, summed, flipped: false, groups_in_batch: !conv.groups_in_batch, ..*conv },
    )?;
    conv.slides
        .iter()
        .filter(|_| conv.flipped)
        .try_fold(kernel_ct, |kernel_ct, slide| kernel_ct.reversed(slide.output.name))
}

pub(super) fn pool(
    op: Pooling,
    windows: &[PoolWindow],
    args: &[NamedArray],
    index: usize,
    ct: &NamedArray,
) -> Result<Option<NamedArray>> {
    let x = &args[0];
    Ok(Some(match (op, index) {
        (Pooling::Sum, _) => {
            // Each entry gets the sum of the cotangents of the windows that contain it.
            let margin = |&PoolWindow { window, stride }: &PoolWindow| {
                let margin = margin_within(&x.ty, &ct.ty, window.name, 0, stride)?;
                Ok(Margin { before: window.size - 1, ..margin })
            };
            let padded = ct.padded(&windows.iter().map(margin).collect::<Result<Vec<_>>>()?, 0)?;
            padded.pooled(
                Pooling::Sum,
                &windows.iter().map(|&pool_window| PoolWindow { stride: 1, ..pool_window }).collect::<Vec<_>>(),
                None,
            )?
        }
        (Pooling::Max, _) | (Pooling::AtMax, 1) => x.pooled(Pooling::ToMax, windows, Some(ct))?,
        (Pooling::ToMax, 1) => x.pooled(Pooling::AtMax, windows, Some(ct))?,
        (Pooling::ToMax | Pooling::AtMax, _) => return Ok(None),
    }))
}

/// The padding that puts the slice `part` back at its original positions in `whole`.
pub(super) fn margin_within(whole: &Type, part: &Type, axis: Name, start: usize, step: usize) -> Result<Margin> {
    let after = whole.axis(axis.as_str())?.size - start - extent(part.axis(axis.as_str())?.size, step);
    Ok(Margin { axis, before: start, after, spacing: step })
}

pub(super) fn pad(margins: &[Margin], x: &NamedArray, ct: &NamedArray) -> Result<NamedArray> {
    margins
        .iter()
        .try_fold(ct.clone(), |ct, margin| ct.strided(x.ty.axis(margin.axis.as_str())?, margin.before, margin.spacing))
}
