//! Lowering of convolutions.

use super::backend::Backend;
use super::writer::{Value, Writer, integers};
use crate::axis::{Axis, AxisList, Name};
use crate::error::list;
use crate::ir::{Convolution, Slide};

/// One dimension of XLA's convolution: its label, such as `b` for the batch, and the axes that are merged into it.
type ConvDimension = (String, AxisList);

/// The dimensions of an operand or a result, in order.
struct ConvLayout {
    dimensions: Vec<ConvDimension>,
}

impl ConvLayout {
    fn axes(&self) -> AxisList {
        self.dimensions.iter().flat_map(|(_, axes)| axes).copied().collect()
    }

    /// One axis for each dimension, named by its label.
    fn merged(&self) -> AxisList {
        self.dimensions.iter().map(|(label, axes)| Axis::new(label, axes.iter().map(Axis::size).product())).collect()
    }

    fn labels(&self) -> String {
        list(self.dimensions.iter().map(|(label, _)| label))
    }

    /// Sorts the dimensions into the order of `axes`, so that no transpose is needed.
    fn reorder_like(&mut self, axes: &[Axis]) {
        self.dimensions.sort_by_key(|(_, merged)| axes.iter().position(|axis| merged.last() == Some(axis)));
    }
}

/// The layouts of the input, the kernel and the result, each with its channels last.
fn layouts(conv: &Convolution, x: &Value, kernel: &Value, result: &[Axis]) -> [ConvLayout; 3] {
    let batch = Convolution::only_in(&x.axes, &kernel.axes);
    let outputs = Convolution::only_in(&kernel.axes, &x.axes);
    let inputs: AxisList = x.axes.iter().copied().filter(|axis| conv.summed.contains(&axis.name)).collect();
    let groups = conv.groups(&x.axes, &kernel.axes);
    let ungrouped = |label: &str, axes: &[Axis]| vec![(label.to_string(), AxisList::from(axes))];
    let grouped = |label: &str, axes: &[Axis]| ungrouped(label, &[&groups, axes].concat());
    let numbered = |axes: &[Axis]| -> Vec<ConvDimension> {
        conv.spatial(axes).iter().enumerate().map(|(index, axis)| (index.to_string(), [*axis][..].into())).collect()
    };
    let input = match conv.groups_in_batch {
        true => [grouped("b", &batch), numbered(&x.axes), ungrouped("f", &inputs)],
        false => [ungrouped("b", &batch), numbered(&x.axes), grouped("f", &inputs)],
    };
    let kernel = [numbered(&kernel.axes), ungrouped("i", &inputs), grouped("o", &outputs)];
    let result = [ungrouped("b", &batch), numbered(result), grouped("f", &outputs)];
    [input, kernel, result].map(|dimensions| ConvLayout { dimensions: dimensions.concat() })
}

impl Writer {
    pub(super) fn convolution(&mut self, conv: &Convolution, x: &Value, kernel: &Value, axes: &[Axis]) -> Value {
        if x.axes.iter().chain(&kernel.axes).any(|axis| axis.size == 0) {
            return self.constant(x.dtype, 0);
        }
        // cuDNN and the TPU already accumulate 16-bit products in f32. The CPU needs its operands widened.
        let dtype = if self.backend == Backend::Cpu { x.dtype.accumulator() } else { x.dtype };
        let [wide, kernel] = [x, kernel].map(|operand| self.convert(operand, dtype));
        let result = match self.backend {
            Backend::Cpu => self.convolution_on_cpu(conv, &wide, &kernel, axes),
            Backend::Cuda | Backend::Tpu | Backend::Portable => self.plain_convolution(conv, &wide, &kernel, axes),
        };
        self.convert(&result, x.dtype)
    }

    /// Emits a single `stablehlo.convolution`.
    pub(super) fn plain_convolution(&mut self, conv: &Convolution, x: &Value, kernel: &Value, axes: &[Axis]) -> Value {
        let mut layouts = layouts(conv, x, kernel, axes);
        // The CPU's fast kernel needs the channels last, and XLA does not arrange that itself inside a loop.
        if self.backend != Backend::Cpu {
            layouts
                .iter_mut()
                .zip([&x.axes[..], &kernel.axes, axes])
                .for_each(|(layout, axes)| layout.reorder_like(axes));
        }
        let groups: usize = conv.groups(&x.axes, &kernel.axes).iter().map(Axis::size).product();
        // The partitioner computes wrong sums if it shards a spatial dimension, or the channels of a grouped
        // convolution.
        let shardable: [&[&str]; 3] = match (groups > 1, conv.groups_in_batch) {
            (false, _) => [&["b", "f"], &["i", "o"], &["b", "f"]],
            (true, false) => [&["b"], &[], &["b"]],
            (true, true) => [&["f"], &["i"], &[]],
        };
        let must_replicate =
            |layout_index: usize| move |label: Name| !shardable[layout_index].contains(&label.as_str());
        let [input, mut filter] = [(x, 0), (kernel, 1)].map(|(operand, layout_index)| {
            let ordered = self.align(operand, &layouts[layout_index].axes());
            let merged = self.reshape(&ordered, &layouts[layout_index].merged());
            self.replicate_along(&merged, must_replicate(layout_index))
        });
        if conv.flipped {
            // XLA recognizes the gradient of an input by a single `reverse` directly before the convolution.
            filter = self.reverse(&filter, (0..conv.slides.len()).map(|index| Name::new(&index.to_string())));
        }

        let (batch_groups, feature_groups) = if conv.groups_in_batch { (groups, 1) } else { (1, groups) };
        let sizes = conv.spatial(&x.axes).into_iter().zip(conv.spatial(&kernel.axes));
        let pads = conv
            .slides
            .iter()
            .zip(sizes)
            .map(|(slide, (axis, taps))| (slide.before, slide.after(axis.size, taps.size)));
        let per_slide = |field: fn(&Slide) -> usize| integers(conv.slides.iter().map(field));
        let precision = self.precision_config(conv.precision, x.dtype);
        let detail = format!(
            "{{dimension_numbers = #stablehlo.conv<[{}]x[{}]->[{}]>, window_strides = {}, lhs_dilation = {}, \
             rhs_dilation = {}, padding = dense<[{}]> : tensor<{}x2xi64>, batch_group_count = {batch_groups} : i64, \
             feature_group_count = {feature_groups} : i64, {precision}}}",
            layouts[0].labels(),
            layouts[1].labels(),
            layouts[2].labels(),
            per_slide(|slide| slide.stride),
            per_slide(|slide| slide.spacing),
            per_slide(|slide| slide.dilation),
            list(pads.map(|(before, after)| format!("[{before}, {after}]"))),
            conv.slides.len(),
        );
        let result = self.op("convolution", &[&input, &filter], &detail, &layouts[2].merged(), x.dtype);
        let result = self.replicate_along(&result, must_replicate(2));
        self.reshape(&result, &layouts[2].axes())
    }
}
