//! Ungrouped convolutions on one CPU device, lowered to calls of our own kernel.
//!
//! The kernel multiplies the matrix of image patches by the weights, without materializing that matrix.

use axtree_kernels::matmul::Slide as KernelSlide;
use axtree_kernels::winograd::Winograd;

use super::attention::merged;
use super::dot::{MIN_TERMS, count, is_ordered_as};
use super::writer::{Value, Writer};
use crate::axis::{Axis, AxisList};
use crate::dtype::DType;
use crate::ir::{Convolution, Slide};
use crate::pjrt::Kernel;
use crate::runtime::kernels::Convolve;

/// Each phase is a separate call, so a convolution with a larger input dilation is not split.
const MOST_PHASES: usize = 4;

impl Writer {
    /// Returns `None` if the convolution does not suit our kernel, and must be left to XLA.
    pub(super) fn convolution_kernel(
        &mut self,
        conv: &Convolution,
        x: &Value,
        kernel: &Value,
        axes: &[Axis],
    ) -> Option<Value> {
        let taps = conv.spatial(&kernel.axes);
        let is_supported = self.is_one_cpu()
            && self.has_matmul_kernel()
            && x.dtype == DType::F32
            && conv.slides.len() <= 3
            && conv.groups(&x.axes, &kernel.axes).is_empty()
            && count(axes).saturating_mul(count(&taps) * count(&summed_axes(conv, x))) >= MIN_TERMS;
        if !is_supported {
            return None;
        }
        let has_phases = |(slide, taps): (&Slide, &Axis)| {
            (slide.stride, slide.dilation) == (1, 1) && (2..=taps.size.min(MOST_PHASES)).contains(&slide.spacing)
        };
        Some(match conv.slides.iter().zip(&taps).position(has_phases) {
            Some(index) if !is_weight_gradient(conv) => self.by_phase(conv, index, x, kernel, axes),
            _ => self.call_convolve(conv, x, kernel, axes),
        })
    }

    /// Lowers a convolution whose input is dilated along `conv.slides[index]`, as in a transposed convolution or the
    /// input gradient of a strided one, without multiplying the zeros.
    ///
    /// With a spacing of `n`, every `n`th output (a phase) uses the same taps. So each phase is an undilated
    /// convolution with every `n`th tap, and the results are interleaved.
    fn by_phase(&mut self, conv: &Convolution, index: usize, x: &Value, kernel: &Value, axes: &[Axis]) -> Value {
        let Slide { output, spacing, before, .. } = conv.slides[index];
        let (taps, windows) = (kernel.axes[kernel.position(output.name)].size, output.size.div_ceil(spacing));
        let with_output_as = |replacement: &[Axis]| -> AxisList {
            axes.iter().flat_map(|&axis| if axis == output { replacement.to_vec() } else { vec![axis] }).collect()
        };
        let (phase_output, phase_axis) = (output.name.sized(windows), Axis::new("#phase", spacing));
        let mut phases = Vec::new();
        for phase in 0..spacing as i64 {
            let first_tap = (before - phase).rem_euclid(spacing as i64) as usize;
            let first_stored = if conv.flipped { (taps - 1 - first_tap) % spacing } else { first_tap };
            let phase_taps = output.name.sized((taps - first_tap).div_ceil(spacing));
            let weights = self.strided_slice(kernel, phase_taps, first_stored, spacing);

            let mut phase_conv = conv.clone();
            let before = (before - phase - first_tap as i64) / spacing as i64;
            phase_conv.slides[index] = Slide { output: phase_output, stride: 1, dilation: 1, spacing: 1, before };
            let result = self.convolution_on_cpu(&phase_conv, x, &weights, &with_output_as(&[phase_output]));
            phases.push(self.align(&result, &with_output_as(&[phase_output, phase_axis.name.sized(1)])));
        }
        let detail = format!("{{dimension = {} : i64}}", phases[0].position(phase_axis.name));
        let joined_axes = with_output_as(&[phase_output, phase_axis]);
        let joined = self.op("concatenate", &phases.iter().collect::<Vec<_>>(), &detail, &joined_axes, x.dtype);
        let interleaved = self.reshape(&joined, &with_output_as(&[output.name.sized(windows * spacing)]));
        self.slice(&interleaved, output, 0)
    }

    fn call_convolve(&mut self, conv: &Convolution, x: &Value, kernel: &Value, axes: &[Axis]) -> Value {
        let (sizes, taps, windows) = (conv.spatial(&x.axes), conv.spatial(&kernel.axes), conv.spatial(axes));
        let (batch, outputs) =
            (Convolution::only_in(&x.axes, &kernel.axes), Convolution::only_in(&kernel.axes, &x.axes));
        let summed = summed_axes(conv, x);
        // A weight gradient sums over the images' batch, and keeps their channels. The windows and the taps have
        // swapped roles too, so it is a product with the transpose of the forward pass's matrix of patches.
        let is_transposed = is_weight_gradient(conv);
        let (image_batch, channels) = if is_transposed { (&summed, &batch) } else { (&batch, &summed) };
        let images = self.align(x, &[&image_batch[..], &sizes, channels].concat());
        // An input gradient reads the weights with their input and output channels exchanged.
        let is_exchanged = !is_transposed && is_ordered_as(&kernel.axes, &taps, &[&outputs[..], &summed].concat());
        let (weight_axes, rows) = match is_transposed {
            true => ([&summed[..], &taps, &outputs], [&windows[..], &batch]),
            false if is_exchanged => ([&taps[..], &outputs, &summed], [&batch[..], &windows]),
            false => ([&taps[..], &summed, &outputs], [&batch[..], &windows]),
        };
        let (weights, rows) = (self.align(kernel, &weight_axes.concat()), rows.concat());

        let mut slides = [KernelSlide::NONE; 3];
        for (index, slide) in conv.slides.iter().enumerate() {
            let [windows, taps, stride, dilation] = match is_transposed {
                true => [taps[index].size, slide.output.size, slide.dilation, slide.stride],
                false => [slide.output.size, taps[index].size, slide.stride, slide.dilation],
            };
            let (size, spacing, before) = (sizes[index].size, slide.spacing, slide.before as isize);
            slides[3 - conv.slides.len() + index] =
                KernelSlide { size, windows, taps, stride, dilation, spacing, before };
        }
        let mut settings: Vec<i64> =
            vec![count(channels) as i64, conv.flipped.into(), is_transposed.into(), is_exchanged.into()];
        for KernelSlide { size, windows, taps, stride, dilation, spacing, before } in slides {
            settings.extend([size, windows, taps, stride, dilation, spacing].map(|size| size as i64));
            settings.push(before as i64);
        }
        let settings = self.settings(&settings);

        let mut results = vec![self.fresh(&[merged("rows", &rows), merged("columns", &outputs)], DType::F32)];
        if let Some(winograd) = Winograd::new(slides, count(image_batch), count(channels), count(&outputs)) {
            results.push(self.fresh(&[Axis::new("#scratch", winograd.scratch_len())], DType::F32));
        }
        self.call_kernel(Convolve::NAME, &[images, weights, settings], &results);
        self.reshape(&results[0], &[&rows[..], &outputs].concat())
    }
}

fn summed_axes(conv: &Convolution, x: &Value) -> AxisList {
    x.axes.iter().copied().filter(|axis| conv.summed.contains(&axis.name)).collect()
}

fn is_weight_gradient(conv: &Convolution) -> bool {
    conv.groups_in_batch && !conv.flipped
}
