//! The departures that `docs/haliax.md` lists, each with the form that it gives for a port.

use axtree::nn::{self, Attention, Embedding, LayerNorm, Linear, RmsNorm};
use axtree::prelude::*;
use axtree::{Tolerance, cast_floats};

use crate::cases::*;

/// An index or a start along an axis of five entries, counted from the end if it is negative.
fn wrapped(index: &NamedArray) -> Result<NamedArray> {
    index.lt(0)?.where_(index + 5, index)
}

/// Haliax's result for the case called `name`: as one would first write it here, and as a port should.
fn forms(name: &str, inputs: &[NamedArray]) -> Result<[Result<NamedArray>; 2]> {
    let [x, y, z, mask] = [0, 1, 2, 3].map(|index| move || &inputs[index]);
    let (key, v, e) = (Key::new(0), Axis::new("v", 5), Axis::new("e", 3));
    let attention = || Attention::new("key", "d");
    let noise = |axes: [Axis; 2]| random::truncated_normal(&key, axes, DType::F32, -3.0..3.0);
    let norm = || LayerNorm::init(v, 1e-5);
    Ok(match name {
        "function_of_integers" => [x().sqrt(), x().cast(DType::F32)?.sqrt()],
        "quotient" => [(x() / 2)?.cast(DType::F32), x().cast(DType::F32)? / 2],
        "remainder" => [x() % 3, ((x() % 3)? + 3)? % 3],
        "sum_of_booleans" => [x().gt(2)? + x().lt(2), x().gt(2)? | x().lt(2)],
        "cumsum_of_bytes" => {
            let sums = x().cast(DType::I8)?.cumsum("v")?;
            [Ok(sums.clone()), sums.cast(DType::I8)?.cast(DType::I32)]
        }
        "rename_missing" => [x().rename("absent", "new"), Ok(x().clone())],
        "negative_host_index" => [x().take("v", -1), x().take("v", 5 - 1)],
        "host_range" => [x().slice("v", 3..9), x().slice("v", 5 - 2..)],
        "take" => [x().take("v", y()), x().take("v", wrapped(y())?.clip(0, 5 - 1))],
        "scatter_add" => [x().scatter_add("v", y(), 10), x().scatter_add("v", &wrapped(y())?, 10)],
        "negative_start" => [y().clone(), wrapped(y())?].map(|start| x().dynamic_slice([(("v", 2), start)])),
        "negative_update" => [y().clone(), wrapped(y())?].map(|start| x().update_slice([("v", start)], z())),
        "read_past_end" => [x().clone(), x().pad("v", 0, 2, 0)?].map(|x| x.dynamic_slice([(("v", 2), y())])),
        "write_past_end" => {
            [x().clone(), x().pad("v", 0, 2, 0)?].map(|x| x.update_slice([("v", y())], z())?.slice("v", ..5))
        }
        "index_order" => [x().take("v", y()), x().take("v", y())?.rearrange(["a", "i", "b"])],
        "broadcast_order" => [x().broadcast([e, v]), x().broadcast([e, v])?.rearrange(["e", "v", "a"])],
        "categorical" => {
            let logits = x().cast(DType::BF16)?;
            let unit = random::uniform(&key, logits.axes(), DType::BF16, f32::MIN_POSITIVE.into()..1.0)?;
            [random::categorical(&key, &logits, "v"), (&logits - (-unit.log()?)?.log())?.argmax("v")]
        }
        "large_seed" => {
            let seed: u64 = (1 << 33) + 1;
            [seed, seed % (1 << 32)].map(|seed| random::uniform(&Key::new(seed), [v], DType::F32, 0.0..1.0))
        }
        "gelu" => [nn::gelu(x()), nn::gelu_tanh(x())],
        "linear_init" => [Ok(Linear::init([v], [e], &key)?.weight), noise([e, v])? / 5f64.sqrt()],
        "embedding_init" => [Ok(Embedding::init(v, e, &key)?.weight), noise([v, e])? / 3],
        "embedding_lookup" => {
            [y().clone(), y().clip(0, 5 - 1)?].map(|ids| Embedding::new(x().clone(), "v")?.forward(&ids))
        }
        "rms_norm" => {
            let mut layer = RmsNorm::init(v, 1e-5)?;
            layer.weight = y().clone();
            [layer.forward(x()), layer.forward(x())? + z()]
        }
        "norm_of_bf16" => [norm()?, cast_floats(&norm()?, DType::BF16)?]
            .map(|layer| layer.forward(&x().cast(DType::BF16)?)?.cast(DType::F32)),
        "norm_of_integers" => [norm()?.forward(x()), norm()?.forward(x())?.cast(DType::I32)],
        "cross_entropy" => [nn::cross_entropy(x(), "v", y()), nn::cross_entropy(x(), "v", y())?.mean(..)],
        "masked_row" => [attention().mask(mask()), attention().bias(&mask().where_(0.0, -1e9)?)]
            .map(|attention| attention.apply(x(), y(), z())),
        "batched_mask" => {
            [x().clone(), x().broadcast([("n", 2)])?].map(|query| attention().mask(mask()).apply(&query, y(), z()))
        }
        "attention_order" => {
            [x().clone(), x().rearrange(["position", "d"])?].map(|query| attention().apply(&query, y(), z()))
        }
        "heads_under_two_names" => [x().clone(), x().broadcast([("kv_head", 2)])?]
            .map(|query| attention().apply(&query, y(), z())?.rearrange(["position", "head", "kv_head", "d"])),
        "linear_matches_output" => [Linear::new(y().clone(), None, "v")?.forward(x()), x().dot(y(), "v")],
        "state_dict" => {
            let (folder, outputs) = (tempfile::tempdir().unwrap(), [("head", 2), ("d", 2)]);
            let path = folder.path().join("model.safetensors");
            let tensors = [("weight", y()), ("bias", z())].map(|(name, array)| (name, array.to_host().unwrap()));
            let views = tensors.iter().map(|(name, array)| {
                let shape = array.axes().iter().map(Axis::size).collect();
                (name, safetensors::tensor::TensorView::new(safetensors::Dtype::F32, shape, array.as_bytes()).unwrap())
            });
            safetensors::serialize_to_file(views, None, &path).unwrap();

            let flat = checkpoint::load(&Linear::init([v], [("out", 4)], &key)?, &path)?;
            [
                checkpoint::load(&Linear::init([v], outputs, &key)?, &path).and_then(|layer| layer.forward(x())),
                tree_map(&flat, |leaf| leaf.unflatten_axis("out", outputs))?.forward(x()),
            ]
        }
        other => panic!("unknown case {other}"),
    })
}

#[test]
#[ignore = "slow"]
fn each_listed_departure_is_real_and_its_form_for_a_port_gives_haliax_result() {
    each("departures", "departures", |case| {
        let inputs: Vec<NamedArray> = items(&case["inputs"]).iter().map(array).collect();
        let ([plain, ported], expected) = (forms(text(&case["name"]), &inputs)?, array(&case["result"]));
        assert_matches(&ported?, &expected, Tolerance::default());
        if let Ok(plain) = plain.and_then(|plain| plain.to_host()) {
            let agrees = approx::abs_diff_eq!(plain, expected.to_host()?, epsilon = 1e-5);
            assert!(!agrees || plain.axes() != expected.axes(), "this is no departure");
        }
        Ok(())
    });
}

#[test]
fn integers_are_standardized_and_keys_may_have_a_batch_axis_of_their_own() {
    each("departures", "agreements", |case| {
        let inputs: Vec<NamedArray> = items(&case["inputs"]).iter().map(array).collect();
        let actual = match &inputs[..] {
            [query, key, value, masks @ ..] => {
                masks.iter().fold(Attention::new("key", "d"), Attention::mask).apply(query, key, value)?
            }
            _ => nn::standardize(&inputs[0], "v", 1e-5)?,
        };
        assert_matches(&actual, &array(&case["result"]), Tolerance::default());
        Ok(())
    });
}
