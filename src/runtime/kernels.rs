//! Our CPU kernels as XLA custom calls: the name of each, and the order of its operands and results.

use axtree_kernels::attention::{self, Attention, Gradients, Saved};
use axtree_kernels::column_sums::column_sums;
use axtree_kernels::lists;
use axtree_kernels::matmul::{self, Elements, Factor, Patches, Slide};
use axtree_kernels::matvec::Product;
use axtree_kernels::winograd::Winograd;

use crate::error::{Result, ensure};
use crate::pjrt::{Client, Kernel, KernelOperand, KernelResult};

/// Attention. The operands are `[scale, query, key, value, first, end, masks, mask_of_row]`, as in the fields of
/// [`Attention`], and the results are `[out, log_sums]`. The heads may span several dimensions.
pub(crate) struct AttentionForward;

/// The gradient of attention. The operands are those of [`AttentionForward`], followed by `[out, log_sums, cotangent]`.
/// The results are the cotangents of the query, the key and the value.
pub(crate) struct AttentionBackward;

/// Multiplies vectors by one matrix of a stack, which is stored as `[outputs, inner]`. The operands are `[matrices,
/// index, vectors]`. The shape of `matrices` is ignored, and the other shapes are as for [`Product::along_rows`].
pub(crate) struct MatvecAlongRows;

/// Like [`MatvecAlongRows`], for a matrix that is stored as `[inner, outputs]`. See [`Product::along_columns`].
pub(crate) struct MatvecAlongColumns;

/// A matrix product, whose result has the shape `[rows, columns]`. The operands are `[matrices, index]` for the left
/// factor, the same for the right factor, and a vector of three settings: the inner size, and for each factor whether
/// the inner dimension is its last.
pub(crate) struct Matmul;

/// A convolution, as the product of the images' [`Patches`] and the weights. The operands are `[images, weights,
/// settings]`. The settings are, in order:
///
/// - the number of channels;
/// - whether the taps are flipped;
/// - whether the patches are transposed;
/// - whether the weights are exchanged, that is, stored as `[tap, column, channel]` and not as `[inner, column]`;
/// - the seven fields of each of three [`Slide`]s.
///
/// A second result, if there is one, is scratch memory for [`Winograd`].
pub(crate) struct Convolve;

/// Has the operands and results of `ListOperation::Select`, with the flags as bytes.
pub(crate) struct SelectLists;

/// Has the operands and results of `ListOperation::Sum`.
pub(crate) struct SumLists;

/// Sums one operand, or the elementwise product of two, over the leading dimensions that the result lacks.
pub(crate) struct ColumnSums;

/// Allocates an uninitialized f32 array. Its operand is not read.
pub(crate) struct BlankStack;

/// Writes one entry of a stack in place. The operands are `[stack, index, entry]`.
pub(crate) struct WriteEntry;

/// Registers all kernels with a CPU client.
pub(super) fn register(client: &Client) -> Result<()> {
    ensure!(axtree_kernels::IS_OPTIMIZED, Plugin, "the crate axtree-kernels was compiled without optimization");
    client.register::<BlankStack>()?;
    client.register::<WriteEntry>()?;
    client.register::<Matmul>()?;
    client.register::<Convolve>()?;
    client.register::<ColumnSums>()?;
    client.register::<SelectLists>()?;
    client.register::<SumLists>()?;
    client.register::<MatvecAlongRows>()?;
    client.register::<MatvecAlongColumns>()?;
    client.register::<AttentionForward>()?;
    client.register::<AttentionBackward>()
}

fn attention_from_operands<'a>(operands: &'a [KernelOperand]) -> Attention<'a> {
    let from_end = |operand: &KernelOperand, position: usize| operand.dims()[operand.dims().len() - position];
    Attention {
        rows: from_end(&operands[1], 2),
        keys: from_end(&operands[2], 2),
        features: from_end(&operands[1], 1),
        scale: operands[0].elements()[0],
        query: operands[1].elements(),
        key: operands[2].elements(),
        value: operands[3].elements(),
        first: operands[4].elements(),
        end: operands[5].elements(),
        masks: operands[6].elements(),
        mask_of_row: operands[7].elements(),
    }
}

impl Kernel for AttentionForward {
    const NAME: &str = "axtree_attention";

    fn run(operands: &[KernelOperand], results: &mut [KernelResult]) {
        let (out, log_sums) = results.split_at_mut(1);
        attention::forward(&attention_from_operands(operands), out[0].elements(), log_sums[0].elements());
    }
}

impl Kernel for AttentionBackward {
    const NAME: &str = "axtree_attention_backward";

    fn run(operands: &[KernelOperand], results: &mut [KernelResult]) {
        let [out, log_sums, cotangent] = [8, 9, 10].map(|index| operands[index].elements());
        let [query, key, value] =
            <&mut [KernelResult; 3]>::try_from(results).expect("three results").each_mut().map(KernelResult::elements);
        attention::backward(
            &attention_from_operands(operands),
            &Saved { out, log_sums, cotangent },
            Gradients { query, key, value },
        );
    }
}

fn product_from_operands<'a>(operands: &'a [KernelOperand], out: &[f32]) -> Product<'a> {
    let (index, count, inner) = (operands[1].elements::<i32>()[0], operands[2].dims()[0], operands[2].dims()[1]);
    let len = out.len() / count * inner;
    Product { matrix: &operands[0].elements()[index as usize * len..][..len], vectors: operands[2].elements(), inner }
}

impl Kernel for MatvecAlongRows {
    const NAME: &str = "axtree_matvec_rows";

    fn run(operands: &[KernelOperand], results: &mut [KernelResult]) {
        let out = results[0].elements();
        product_from_operands(operands, out).along_rows(out);
    }
}

impl Kernel for MatvecAlongColumns {
    const NAME: &str = "axtree_matvec_columns";

    fn run(operands: &[KernelOperand], results: &mut [KernelResult]) {
        let out = results[0].elements();
        product_from_operands(operands, out).along_columns(out);
    }
}

/// The entry of a stack that the first two operands, `[stack, index]`, select. Each entry has `len` elements.
fn entry<'a>(operands: &'a [KernelOperand], len: usize) -> Elements<'a> {
    let first = operands[1].elements::<i32>()[0] as usize * len;
    match operands[0].holds::<f32>() {
        true => Elements::F32(&operands[0].elements()[first..][..len]),
        false => Elements::Bf16(&operands[0].elements()[first..][..len]),
    }
}

impl Kernel for Matmul {
    const NAME: &str = "axtree_matmul";

    fn run(operands: &[KernelOperand], results: &mut [KernelResult]) {
        let settings = operands[4].elements::<i64>();
        let inner = settings[0] as usize;
        let [left, right] = [0, 1].map(|side| {
            let elements = entry(&operands[2 * side..], results[0].dims()[side] * inner);
            Factor::new(elements, inner, settings[1 + side] != 0)
        });
        matmul::multiply(&left, &right, results[0].elements());
    }
}

impl Kernel for Convolve {
    const NAME: &str = "axtree_convolve";

    fn run(operands: &[KernelOperand], results: &mut [KernelResult]) {
        let (settings, slide_fields) = operands[2].elements::<i64>().split_at(4);
        let [is_flipped, is_transposed, is_exchanged] = [1, 2, 3].map(|index| settings[index] != 0);
        let (channels, mut slides) = (settings[0] as usize, [Slide::NONE; 3]);
        for (slide, fields) in slides.iter_mut().rev().zip(slide_fields.rchunks(7)) {
            let [size, windows, taps, stride, dilation, spacing] = std::array::from_fn(|index| fields[index] as usize);
            *slide = Slide { size, windows, taps, stride, dilation, spacing, before: fields[6] as isize };
        }
        let patches = Patches { images: operands[0].elements(), slides, channels, is_flipped };
        if let [out, scratch] = results
            && let Some(winograd) = Winograd::new(slides, patches.batch(), channels, out.dims()[1])
        {
            let (out, scratch) = (out.elements(), scratch.elements());
            let is_finite = match is_transposed {
                true => winograd.weight_gradient(patches.images, operands[1].elements(), out, scratch),
                false => winograd.convolve(&patches, operands[1].elements(), is_exchanged, out, scratch),
            };
            if is_finite {
                return;
            }
        }
        let inner = if is_transposed { patches.rows() } else { patches.columns() };
        // Exchanged weights are read as the patches of an image, with one window for each column that covers all taps.
        let (weights, taps, columns) = (operands[1].elements(), inner / channels, results[0].dims()[1]);
        let slides = [
            Slide::NONE,
            Slide { size: taps, taps, ..Slide::NONE },
            Slide { size: columns, windows: columns, ..Slide::NONE },
        ];
        let exchanged = Patches { images: weights, slides, channels, is_flipped: false };
        let weights = if is_exchanged { Elements::Patches(&exchanged) } else { Elements::F32(weights) };
        matmul::multiply(
            &Factor::new(Elements::Patches(&patches), inner, !is_transposed),
            &Factor::new(weights, inner, is_exchanged),
            results[0].elements(),
        );
    }
}

impl Kernel for ColumnSums {
    const NAME: &str = "axtree_column_sums";

    fn run(operands: &[KernelOperand], results: &mut [KernelResult]) {
        column_sums(operands[0].elements(), operands.get(1).map(KernelOperand::elements), results[0].elements());
    }
}

impl Kernel for SelectLists {
    const NAME: &str = "axtree_select_lists";

    fn run(operands: &[KernelOperand], results: &mut [KernelResult]) {
        let [starts, stops, count] =
            <&mut [KernelResult; 3]>::try_from(results).expect("three results").each_mut().map(KernelResult::elements);
        let bounds = [operands[1].elements(), operands[2].elements()];
        count[0] = lists::select(operands[0].elements(), bounds, [starts, stops], -1) as i32;
    }
}

impl Kernel for SumLists {
    const NAME: &str = "axtree_sum_lists";

    fn run(operands: &[KernelOperand], results: &mut [KernelResult]) {
        let (content, starts, stops, sums) =
            (&operands[0], operands[1].elements(), operands[2].elements(), &mut results[0]);
        match content {
            _ if content.holds::<f32>() => lists::sum::<f32>(content.elements(), starts, stops, sums.elements()),
            _ if content.holds::<f64>() => lists::sum::<f64>(content.elements(), starts, stops, sums.elements()),
            _ if content.holds::<i32>() => lists::sum::<i32>(content.elements(), starts, stops, sums.elements()),
            _ => lists::sum::<i64>(content.elements(), starts, stops, sums.elements()),
        }
    }
}

impl Kernel for BlankStack {
    const NAME: &str = "axtree_blank_stack";

    fn run(_: &[KernelOperand], _: &mut [KernelResult]) {}
}

impl Kernel for WriteEntry {
    const NAME: &str = "axtree_write_entry";

    fn run(operands: &[KernelOperand], results: &mut [KernelResult]) {
        let (index, entry) = (operands[1].elements::<i64>()[0] as usize, operands[2].elements());
        axtree_kernels::copy::copy(entry, &mut results[0].elements()[index * entry.len()..][..entry.len()]);
    }
}
