//! The kernels of ours that CPU programs call: their names, and the order of their buffers.

use axtree_kernels::attention::{self, Attention, Gradients, Saved};
use axtree_kernels::matvec::Product;

use crate::error::{Result, ensure};
use crate::pjrt::{Client, Kernel, Operand, Output};

/// Takes `[scale, query, key, value, first, end, masks, mask_of_row]`, as the fields of [`Attention`] are, and
/// gives `[out, log_sums]`. The heads may be several dimensions.
pub(crate) struct AttentionForward;

/// Takes those, then `[out, log_sums, cotangent]`, and gives the cotangents of the query, the key and the value.
pub(crate) struct AttentionBackward;

/// Takes `[matrices, index, vectors]`, and multiplies by the matrix at that index, which lies as `[outputs, inner]`.
/// The dimensions of `matrices` do not matter. The other shapes are as for [`Product::along_rows`].
pub(crate) struct MatvecAlongRows;

/// The same for a matrix that lies as `[inner, outputs]`: [`Product::along_columns`].
pub(crate) struct MatvecAlongColumns;

/// Makes all kernels known to a CPU client.
pub(super) fn register(client: &Client) -> Result<()> {
    ensure!(axtree_kernels::IS_OPTIMIZED, Plugin, "the crate axtree-kernels was compiled without optimization");
    client.register::<MatvecAlongRows>()?;
    client.register::<MatvecAlongColumns>()?;
    client.register::<AttentionForward>()?;
    client.register::<AttentionBackward>()
}

fn attention_of<'a>(operands: &'a [Operand]) -> Attention<'a> {
    let from_end = |operand: &Operand, place: usize| operand.dims()[operand.dims().len() - place];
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

    fn run(operands: &[Operand], results: &mut [Output]) {
        let (out, log_sums) = results.split_at_mut(1);
        attention::forward(&attention_of(operands), out[0].elements(), log_sums[0].elements());
    }
}

impl Kernel for AttentionBackward {
    const NAME: &str = "axtree_attention_backward";

    fn run(operands: &[Operand], results: &mut [Output]) {
        let [out, log_sums, cotangent] = [8, 9, 10].map(|index| operands[index].elements());
        let [query, key, value] =
            <&mut [Output; 3]>::try_from(results).expect("three results").each_mut().map(Output::elements);
        attention::backward(
            &attention_of(operands),
            &Saved { out, log_sums, cotangent },
            Gradients { query, key, value },
        );
    }
}

fn product_of<'a>(operands: &'a [Operand], out: &[f32]) -> Product<'a> {
    let (index, count, inner) = (operands[1].elements::<i32>()[0], operands[2].dims()[0], operands[2].dims()[1]);
    let len = out.len() / count * inner;
    Product { matrix: &operands[0].elements()[index as usize * len..][..len], vectors: operands[2].elements(), inner }
}

impl Kernel for MatvecAlongRows {
    const NAME: &str = "axtree_matvec_rows";

    fn run(operands: &[Operand], results: &mut [Output]) {
        let out = results[0].elements();
        product_of(operands, out).along_rows(out);
    }
}

impl Kernel for MatvecAlongColumns {
    const NAME: &str = "axtree_matvec_columns";

    fn run(operands: &[Operand], results: &mut [Output]) {
        let out = results[0].elements();
        product_of(operands, out).along_columns(out);
    }
}
