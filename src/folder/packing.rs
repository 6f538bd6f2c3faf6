//! Recognizing weights that are not stored in their logical shape: quantized weights, and those that ZeRO-3 left empty.

use crate::error::{Result, bail};
use crate::store::header::TensorHeader;
use crate::store::text::{quoted, shown, some};
use crate::store::weights::Weights;

/// The tensors that quantizers store in a module, beside its `weight` or instead of it.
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

/// If the tensor `name` holds the codes, scales or settings of a quantized weight, returns the name of that weight.
pub(crate) fn quantized_weight(name: &str) -> Option<String> {
    // 4-bit bitsandbytes nests them under the weight's name, as in `up.weight.absmax`.
    let below_weight = [".absmax", ".nested_absmax", ".quant_map", ".nested_quant_map", ".quant_state."];
    if let Some(end) = below_weight.iter().find_map(|part| name.rfind(part)) {
        return Some(name[..end].into());
    }
    let (module, part) = name.rsplit_once('.')?;
    PARTS.contains(&part).then(|| format!("{module}.weight"))
}

/// Whether a weight is a single column of 4-bit codes, as bitsandbytes packs them. Its stored dtype may be a float.
pub(crate) fn is_packed(weights: &Weights, entry: &TensorHeader) -> bool {
    matches!(entry.shape[..], [_, 1]) && weights.get(&format!("{}.absmax", entry.name)).is_some()
}

/// Whether a tensor is the empty placeholder that DeepSpeed ZeRO-3 saves for a parameter that was not gathered.
pub(crate) fn is_emptied(entry: &TensorHeader) -> bool {
    entry.shape == [0]
}

/// Fails if the model was saved with [empty placeholders](is_emptied) instead of its weights.
pub(crate) fn check_not_emptied(weights: &Weights) -> Result<()> {
    // Some libraries store an empty tensor for a bias or a state that a module does not have.
    let emptied = weights.tensors().map(|tensor| &tensor.entry).filter(|entry| is_emptied(entry));
    let names = some(emptied.filter(|entry| entry.name.ends_with("weight")).map(|entry| quoted(&entry.name)));
    if names.is_empty() {
        return Ok(());
    }
    bail!(
        Checkpoint,
        "{} has empty tensors in place of its weights: {names}. DeepSpeed ZeRO-3 saves empty tensors when the weights \
         are not gathered first; save with `stage3_gather_16bit_weights_on_model_save`, or run the checkpoint's \
         `zero_to_fp32.py`",
        shown(&weights.path)
    )
}
