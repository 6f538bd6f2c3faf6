//! Lowering of convolutions on the CPU, which rewrites those that XLA runs slowly.
//!
//! XLA turns a grouped kernel into a dense one that is mostly zeros. That takes 10 to 50 times as long
//! as it should, and 2,000 times for the kernel's gradient.

use super::dot::count;
use super::writer::{Value, Writer, positions};
use crate::axis::{Axis, AxisList, Name, NameList};
use crate::ir::{Convolution, Product, Reduction, Slide};

/// A convolution is written out term by term only if it has at most this many.
const MOST_TERMS: usize = 64;

impl Writer {
    pub(super) fn convolution_on_cpu(&mut self, conv: &Convolution, x: &Value, kernel: &Value, axes: &[Axis]) -> Value {
        let (taps, outputs) = (conv.spatial(&kernel.axes), conv.spatial(axes));
        let channels: AxisList = x.axes.iter().copied().filter(|axis| conv.summed.contains(&axis.name)).collect();
        let batch = Convolution::only_in(&x.axes, &kernel.axes);
        match conv.groups(&x.axes, &kernel.axes).into_iter().find(|group| group.size > 1) {
            // A depthwise convolution or the gradient of its input; then the gradient of its kernel.
            Some(_) if count(&channels) == 1 && count(&taps) <= MOST_TERMS => self.sum_of_taps(conv, x, kernel, axes),
            Some(_) if count(&batch) == 1 && count(&outputs) <= MOST_TERMS => self.each_output(conv, x, kernel, axes),
            Some(group) => self.each_group(group, conv, x, kernel, axes),
            // The gradient of a pointwise kernel is a product of matrices.
            None if count(&outputs) == 1 => self.each_output(conv, x, kernel, axes),
            None if self.is_one_cpu() && count(&taps) == 1 && conv.slides.iter().all(|slide| slide.stride == 1) => {
                self.pointwise(conv, x, kernel, axes)
            }
            None => match self.convolution_kernel(conv, x, kernel, axes) {
                Some(result) => result,
                None => self.plain_convolution(conv, x, kernel, axes),
            },
        }
    }

    /// A 1×1 convolution as a matrix product. The result is dilated and padded afterwards, so no zeros are multiplied.
    fn pointwise(&mut self, conv: &Convolution, x: &Value, kernel: &Value, axes: &[Axis]) -> Value {
        let channels: AxisList = kernel.axes.iter().copied().filter(|axis| !conv.is_spatial(axis.name)).collect();
        let unpadded = |axis: &Axis| if conv.is_spatial(axis.name) { x.axes[x.position(axis.name)] } else { *axis };
        let (matrix, dense) = (self.reshape(kernel, &channels), axes.iter().map(unpadded).collect::<AxisList>());
        let product = Product { summed: conv.summed.clone(), dtype: x.dtype, precision: conv.precision };
        let sums = self.dot(x, &matrix, &product, &dense);
        self.materialize_padding(conv, &sums, kernel).0
    }

    /// Returns `x` with its dilation and padding materialized, and the kernel reversed if the convolution flips it.
    fn materialize_padding(&mut self, conv: &Convolution, x: &Value, kernel: &Value) -> (Value, Value) {
        let mut kernel = kernel.clone();
        if conv.flipped {
            kernel = self.reverse(&kernel, conv.slides.iter().map(|slide| slide.output.name));
        }
        let margins = |axis: Axis| {
            let slide = conv.slides.iter().find(|slide| slide.output.name == axis.name)?;
            Some((slide.before, slide.after(axis.size, kernel.axes[kernel.position(axis.name)].size), slide.spacing))
        };
        let x = self.replicate_along(x, |name| conv.is_spatial(name));
        let padded = self.pad_by(&x, 0, margins);
        (self.replicate_along(&padded, |name| conv.is_spatial(name)), kernel)
    }

    /// A depthwise convolution, as a sum of shifted slices of `x`, each times one tap.
    fn sum_of_taps(&mut self, conv: &Convolution, x: &Value, kernel: &Value, axes: &[Axis]) -> Value {
        let (x, kernel) = self.materialize_padding(conv, x, kernel);
        let taps = conv.spatial(&kernel.axes);
        let mut sum = self.constant(x.dtype, 0);
        sum = self.align(&sum, axes);
        for tap in positions(&taps) {
            let (mut entries, mut weights) = (x.clone(), kernel.clone());
            for (slide, index) in conv.slides.iter().zip(tap) {
                entries = self.strided_slice(&entries, slide.output, index * slide.dilation, slide.stride);
                weights = self.slice(&weights, slide.output.name.sized(1), index);
            }
            let [entries, weights] = [entries, weights].map(|factor| {
                let kept: AxisList = factor.axes.iter().copied().filter(|axis| axis.size > 1).collect();
                let squeezed = self.reshape(&factor, &kept);
                self.align(&squeezed, axes)
            });
            let term = self.like("multiply", &[&entries, &weights], "");
            sum = self.like("add", &[&sum, &term], "");
        }
        sum
    }

    /// One sum of products for each position of the result.
    fn each_output(&mut self, conv: &Convolution, x: &Value, kernel: &Value, axes: &[Axis]) -> Value {
        let (x, kernel) = self.materialize_padding(conv, x, kernel);
        let (taps, outputs) = (conv.spatial(&kernel.axes), conv.spatial(axes));
        let rest: AxisList = axes.iter().copied().filter(|axis| !conv.is_spatial(axis.name)).collect();
        let summed: NameList = taps.iter().map(|axis| axis.name).chain(conv.summed.iter().copied()).collect();
        let product = Product { summed, dtype: x.dtype, precision: conv.precision };
        let stacked = |size| [&[outputs[0].name.sized(size)], &rest[..]].concat();
        let is_grouped = count(&conv.groups(&x.axes, &kernel.axes)) > 1;
        let mut sums = Vec::new();
        for output in positions(&outputs) {
            let mut window = x.clone();
            for ((&Slide { stride, dilation, .. }, &part), index) in conv.slides.iter().zip(&taps).zip(output) {
                window = self.strided_slice(&window, part, index * stride, dilation);
            }
            let sum = match is_grouped {
                true => self.sum_of_columns(&window, &kernel, &product.summed, &rest),
                false => self.dot(&window, &kernel, &product, &rest),
            };
            sums.push(self.align(&sum, &stacked(1)));
        }
        let joined = self.op(
            "concatenate",
            &sums.iter().collect::<Vec<_>>(),
            "{dimension = 0 : i64}",
            &stacked(sums.len()),
            x.dtype,
        );
        self.reshape(&joined, &[outputs, rest].concat())
    }

    /// A batch of products of vectors. As a `dot_general`, it would first have its batch axes moved in front.
    fn sum_of_columns(&mut self, a: &Value, b: &Value, summed: &[Name], axes: &[Axis]) -> Value {
        let rows: AxisList = a.axes.iter().copied().filter(|axis| summed.contains(&axis.name)).collect();
        let [a, b] = [a, b].map(|factor| self.align(factor, &[&rows, axes].concat()));
        let terms = self.like("multiply", &[&a, &b], "");
        self.reduce(Reduction::Sum, &terms, summed, axes)
    }

    /// A loop along `group`, with one ungrouped convolution in each iteration.
    fn each_group(&mut self, group: Axis, conv: &Convolution, x: &Value, kernel: &Value, axes: &[Axis]) -> Value {
        let one = group.name.sized(1);
        let part: AxisList = axes.iter().map(|&axis| if axis == group { one } else { axis }).collect();
        let zero = self.constant(x.dtype, 0);
        let empty = self.align(&zero, axes);
        let mut results = self.repeat(group.size, &[empty], |writer, index, results| {
            let [x, kernel] = [x, kernel].map(|operand| writer.dynamic_slice(operand, &[one], &[index]));
            let result = writer.convolution_on_cpu(conv, &x, &kernel, &part);
            vec![writer.dynamic_update(&results[0], &[group.name], &result, &[index])]
        });
        results.remove(0)
    }
}
