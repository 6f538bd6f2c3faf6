//! Weights that are not stored in their own shape: quantized, with their scales, or emptied.

use crate::error::{Result, bail};
use crate::store::header::TensorHeader;
use crate::store::text::{quoted, shown, some};
use crate::store::weights::Weights;

/// What quantizers store in a module, beside its `weight` or in place of it.
const PARTS: [&str; 17] = [
    // bitsandbytes, 8-bit
    "SCB",
    "weight_format",
    // GPTQ, AWQ and MLX
    "qweight",
    "qzeros",
    "g_idx",
    "scales",
    "biases",
    // FP8 and compressed-tensors
    "weight_packed",
    "weight_shape",
    "weight_scale",
    "weight_scale_2",
    "weight_scale_inv",
    "weight_global_scale",
    "weight_zero_point",
    "weight_g_idx",
    "input_scale",
    "input_global_scale",
];

/// The name of the weight that a tensor holds the codes, the scales or the settings of, if it does.
pub(crate) fn quantized_weight(name: &str) -> Option<String> {
    // 4-bit bitsandbytes keeps them below the weight, as in `up.weight.absmax`.
    let below_weight = [".absmax", ".nested_absmax", ".quant_map", ".nested_quant_map", ".quant_state."];
    if let Some(end) = below_weight.iter().find_map(|part| name.rfind(part)) {
        return Some(name[..end].into());
    }
    let (module, part) = name.rsplit_once('.')?;
    PARTS.contains(&part).then(|| format!("{module}.weight"))
}

/// Whether a weight is one column of 4-bit codes, as bitsandbytes packs them. Its dtype may be a float's.
pub(crate) fn is_packed(weights: &Weights, entry: &TensorHeader) -> bool {
    matches!(entry.shape[..], [_, 1]) && weights.get(&format!("{}.absmax", entry.name)).is_some()
}

/// Whether a tensor is what DeepSpeed's ZeRO-3 leaves of a parameter that was not gathered.
pub(crate) fn is_emptied(entry: &TensorHeader) -> bool {
    entry.shape == [0]
}

/// Refuses a model whose weights were [emptied](is_emptied) before it was saved.
pub(crate) fn check_not_emptied(weights: &Weights) -> Result<()> {
    // Some libraries store an empty tensor for a bias or a state that a module does not have.
    let emptied = weights.tensors().map(|tensor| &tensor.entry).filter(|entry| is_emptied(entry));
    let names = some(emptied.filter(|entry| entry.name.ends_with("weight")).map(|entry| quoted(&entry.name)));
    if names.is_empty() {
        return Ok(());
    }
    bail!(
        Checkpoint,
        "{} has empty tensors in place of its weights: {names}. DeepSpeed ZeRO-3 saves them so unless they are \
         gathered: save with `stage3_gather_16bit_weights_on_model_save`, or run the checkpoint's `zero_to_fp32.py`",
        shown(&weights.path)
    )
}
