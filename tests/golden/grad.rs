use std::collections::BTreeMap;

use axtree::prelude::*;
use axtree::{Tolerance, nn};

use crate::cases::*;
use crate::stacked::block;

/// The formula of the case called `name`.
fn formula(name: &str, inputs: &BTreeMap<String, NamedArray>) -> Result<NamedArray> {
    let get = |name: &str| &inputs[name];
    let (x, y, c) = (|| get("x"), || get("y"), || get("c"));
    let terms = match name {
        "broadcast" => (x() + get("b")) * get("s"),
        "shared_input" => ((x() * x()) / y())? + (x().exp()? * y().log())? - y().sqrt()?,
        "max_ties" => x().max("pos") * c(),
        "maximum_ties" => x().maximum(y()),
        "kinks_at_zero" => nn::relu(x())?.sum(..)? + y().abs()?.sum(..),
        "take_repeated" => get("table").take("pos", get("ids")) * c(),
        "where" => x().gt(0)?.where_(x() * y(), y().sin()),
        "cross_entropy" => -get("logits").log_softmax("pos")?.take("pos", get("labels"))?.mean(..)?,
        "attention" => get("q").dot(get("k"), "embed")?.softmax("pos")?.dot(get("v"), "pos")?.pow(2),
        "layer_norm" => (nn::standardize(x(), "pos", 1e-5) * get("weight") + get("bias")) * c(),
        "activations" => nn::gelu_tanh(x())? + nn::gelu(y())? * nn::silu(x()),
        "statistics" => x().std("pos", 0)? * x().cumsum("pos")?.logsumexp("pos"),
        "slice_concatenate" => NamedArray::concatenate("pos", [&x().slice("pos", 2..5)?, x()]) * c(),
        "fold" => fold("layer", get("h"), inputs, block)?.square(),
        "second_derivative" => grad(x(), |x| (x.tanh() * x)?.sum(..)?.square()) * get("v"),
        other => panic!("unknown case {other}"),
    };
    terms?.sum(..)
}

#[test]
fn gradients_are_jax_gradients() {
    each("grad", "gradients", |case| {
        let inputs = arrays(&case["inputs"]);
        let (value, mut grads) = value_and_grad(&inputs, |inputs| formula(text(&case["name"]), inputs))?;
        grads.retain(|_, grad| grad.dtype().is_float());
        assert_matches(&(value, grads), &(array(&case["value"]), arrays(&case["grads"])), Tolerance::default());
        Ok(())
    });
}
