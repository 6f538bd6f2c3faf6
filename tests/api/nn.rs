use axtree::nn::{self, Attention, Embedding, LayerNorm, Linear, RmsNorm, Rotary};
use axtree::prelude::*;
use axtree::{Axes, Tolerance, assert_close};

fn array(values: &[f32], axes: impl Axes) -> NamedArray {
    NamedArray::from_slice(values, axes).unwrap()
}

/// Values with no pattern, made on the host so that nothing compiles.
fn scattered<const N: usize>(seed: usize, axes: [(&str, usize); N]) -> NamedArray {
    let count = axes.iter().map(|axis| axis.1).product();
    array(&(0..count).map(|index| (((index + 31 * seed) * (index + 7)) as f32).sin()).collect::<Vec<_>>(), axes)
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, parts: &[&str]) {
    let error = result.err().expect("it was accepted").to_string();
    assert!(parts.iter().all(|part| error.contains(part)), "{error}");
}

#[test]
fn a_linear_layer_sums_over_all_its_inputs_and_adds_its_bias() -> Result<()> {
    let weight = array(&[1.0, 2.0, 3.0, 4.0, 0.0, 0.0, 0.0, 1.0], [("out", 2), ("a", 2), ("b", 2)]);
    let layer = Linear::new(weight, Some(array(&[10.0, 20.0], [("out", 2)])), ["a", "b"])?;
    let y = layer.forward(&array(&[1.0, 0.0, 1.0, 2.0], [("b", 2), ("a", 2)]))?;
    assert_eq!(y.to_vec::<f32>()?, [1.0 + 2.0 + 8.0 + 10.0, 2.0 + 20.0]);
    Ok(())
}

#[test]
fn a_square_layer_gives_its_axis_back_and_is_resized_by_both_names() -> Result<()> {
    let swap = Linear::new(array(&[0.0, 1.0, 1.0, 0.0], [("embed_out", 2), ("embed", 2)]), None, "embed")?;
    let y = swap.forward(&array(&[3.0, 4.0], [("embed", 2)]))?;
    assert_close(&y, &array(&[4.0, 3.0], [("embed", 2)]), Tolerance::default());
    let wider = resize_axis(&swap, ["embed", "embed_out"], 3, Fill::zeros())?;
    assert_eq!([wider.inputs(), wider.outputs()], [[Axis::new("embed", 3)]; 2]);
    Ok(())
}

#[test]
fn initial_weights_shrink_with_the_number_of_inputs() -> Result<()> {
    let layer = Linear::init([("a", 20), ("b", 20)], [("out", 50)], &Key::new(0))?;
    // A standard normal that is cut off at two has a deviation of 0.8796.
    assert!((layer.weight.std(.., 0)?.item::<f32>()? * 20.0 - 0.8796).abs() < 0.02);
    Ok(())
}

#[test]
fn layers_refuse_wrong_axes_and_name_both_sides() -> Result<()> {
    let key = Key::new(0);
    let (layer, table) = eval_shape(|| {
        Ok((Linear::init([("embed", 2)], [("mlp", 3)], &key)?, Embedding::init(("vocab", 5), ("embed", 2), &key)?))
    })?;
    assert_refused(layer.forward(&scattered(0, [("embd", 2)])), &["Linear", "embd=2", "embed=2"]);
    assert_refused(layer.forward(&scattered(0, [("embed", 4)])), &["embed=4", "embed=2"]);
    assert_refused(layer.forward(&scattered(0, [("mlp", 3), ("embed", 2)])), &["already has `mlp`"]);
    assert_refused(Linear::init([("a", 2)], [("a_out", 2)], &key), &["`a_out`", "choose another"]);
    assert_refused(Linear::new(layer.weight, Some(scattered(0, [("embed", 2)])), "embed"), &["bias", "embed=2"]);
    assert_refused(table.forward(&NamedArray::from_slice(&[0, 1], [("embed", 2)])?), &["ids", "`embed`"]);
    assert_refused(table.unembed(&scattered(0, [("mlp", 2)])), &["mlp=2", "embed=2"]);
    assert_refused(RmsNorm::init(("embed", 2), 1e-5)?.forward(&scattered(0, [("embed", 3)])), &["embed=3", "embed=2"]);
    assert_refused(LayerNorm::init(("embed", 2), f64::NAN), &["LayerNorm", "eps"]);
    Ok(())
}

#[test]
fn norm_layers_scale_and_shift() -> Result<()> {
    let (x, weight) = (array(&[1.0, 7.0], [("embed", 2)]), array(&[2.0, 3.0], [("embed", 2)]));
    let (mut layer, mut rms) = (LayerNorm::init(("embed", 2), 0.0)?, RmsNorm::init(("embed", 2), 0.0)?);
    (layer.weight, layer.bias, rms.weight) = (weight.clone(), Some(x.clone()), weight);
    assert_close(&layer.forward(&x)?, &array(&[-1.0, 10.0], [("embed", 2)]), Tolerance::default());
    assert_close(&rms.forward(&x)?, &array(&[0.4, 4.2], [("embed", 2)]), Tolerance::default());
    Ok(())
}

#[test]
fn grouped_causal_attention_is_that_of_a_plain_loop() -> Result<()> {
    let (n, heads, kv_heads, d) = (3, 4, 2, 2);
    let q = scattered(1, [("position", n), ("head", heads), ("d", d)]);
    let [k, v] = [2, 3].map(|seed| scattered(seed, [("key", n), ("kv_head", kv_heads), ("d", d)]));
    let bias = scattered(4, [("head", heads), ("key", n)]);
    let mask = nn::causal_mask(&NamedArray::from_slice(&[0, 1, 2], [("position", n)])?, ("key", n))?;
    let got = Attention::new("key", "d").grouped("head", "kv_head").mask(&mask).bias(&bias).apply(&q, &k, &v)?;

    let [qs, ks, vs, biases] = [&q, &k, &v, &bias].map(|x| x.to_vec::<f32>().unwrap());
    let mut expected = Vec::new();
    for (position, head) in (0..n).flat_map(|position| (0..heads).map(move |head| (position, head))) {
        let row = |key: usize| (key * kv_heads + head / 2) * d;
        let product = |key| (0..d).map(|i| qs[(position * heads + head) * d + i] * ks[row(key) + i]).sum::<f32>();
        let weight = |key| (product(key) / (d as f32).sqrt() + biases[head * n + key]).exp();
        let total: f32 = (0..=position).map(weight).sum();
        expected.extend((0..d).map(|i| (0..=position).map(|key| weight(key) * vs[row(key) + i]).sum::<f32>() / total));
    }
    assert_eq!(got.axes(), q.axes());
    assert_close(&got, &array(&expected, q.axes()), Tolerance::default());
    Ok(())
}

#[test]
fn a_query_that_sees_no_key_gives_zeros_and_a_finite_gradient() -> Result<()> {
    let (q, k) = (scattered(1, [("position", 2), ("d", 2)]), array(&[1.0, 2.0, 3.0, 4.0], [("key", 2), ("d", 2)]));
    let causal = NamedArray::from_slice(&[true, false, true, true], [("position", 2), ("key", 2)])?;
    let padding = NamedArray::from_slice(&[false, true], [("key", 2)])?;
    let attend = |q: &NamedArray| Attention::new("key", "d").mask(&causal).mask(&padding).apply(q, &k, &k);
    assert_eq!(attend(&q)?.to_vec::<f32>()?, [0.0, 0.0, 3.0, 4.0]);
    assert!(grad(&q, |q| attend(q)?.sum(..))?.to_vec::<f32>()?.iter().all(|slope| slope.is_finite()));
    Ok(())
}

#[test]
fn attention_refuses_what_would_silently_be_an_outer_product() {
    let q = scattered(1, [("position", 2), ("head", 3), ("d", 2)]);
    let k = scattered(2, [("key", 2), ("kv_head", 2), ("d", 2)]);
    assert_refused(Attention::new("position", "d").apply(&q, &q, &q), &["attention", "`rename`"]);
    assert_refused(Attention::new("key", "d").apply(&q, &k, &k), &["kv_head=2", "head=3", "`grouped`"]);
    assert_refused(
        Attention::new("key", "d").grouped("head", "kv_head").apply(&q, &k, &k),
        &["cannot be shared evenly"],
    );
    let (k, mask) = (q.rename("position", "key").unwrap(), NamedArray::from_slice(&[true; 2], [("keys", 2)]).unwrap());
    assert_refused(Attention::new("key", "d").mask(&mask).apply(&q, &k, &k), &["mask", "keys=2", "key=2"]);
}

#[test]
fn rotary_turns_each_pair_by_its_own_angle() -> Result<()> {
    let rotary = Rotary::new(&NamedArray::scalar(3), ("d", 4), 100.0)?;
    let turn = |(x, y): (f32, f32), angle: f32| (x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos());
    let x = array(&[1.0, 2.0, 3.0, 4.0], [("d", 4)]);
    let (fast, slow) = (turn((1.0, 3.0), 3.0), turn((2.0, 4.0), 0.3));
    assert_close(&rotary.apply(&x)?, &array(&[fast.0, slow.0, fast.1, slow.1], x.axes()), Tolerance::default());
    let (fast, slow) = (turn((1.0, 2.0), 3.0), turn((3.0, 4.0), 0.3));
    let interleaved = rotary.clone().interleaved().apply(&x)?;
    assert_close(&interleaved, &array(&[fast.0, fast.1, slow.0, slow.1], x.axes()), Tolerance::default());
    assert_refused(rotary.apply(&scattered(0, [("d", 6)])), &["d=6", "d=4"]);
    assert_refused(Rotary::new(&NamedArray::scalar(3), ("d", 3), 100.0), &["d=3", "pairs"]);
    Ok(())
}

#[test]
fn dropout_keeps_the_mean() -> Result<()> {
    let x = array(&[3.0; 4000], [("i", 4000)]);
    let dropped = nn::dropout(&x, 0.25, Some(&Key::new(0)))?.to_vec::<f32>()?;
    assert!(dropped.iter().all(|&x| x == 0.0 || x == 4.0));
    // Four deviations of the count.
    assert!(dropped.iter().filter(|&&x| x == 0.0).count().abs_diff(1000) < 110);
    assert_eq!(nn::dropout(&x, 1.0, Some(&Key::new(0)))?.to_vec::<f32>()?, [0.0; 4000]);
    assert_refused(nn::dropout(&x, 1.5, None), &["1.5", "probability"]);
    Ok(())
}

#[test]
fn cross_entropy_takes_classes_or_probabilities() -> Result<()> {
    let logits = array(&[0.0, 3f32.ln(), f32::NEG_INFINITY], [("vocab", 3)]);
    let loss = |targets: &NamedArray| nn::cross_entropy(&logits, "vocab", targets);
    assert_close(&loss(&NamedArray::scalar(0))?, &NamedArray::scalar(4f32.ln()), Tolerance::default());
    let mixed = NamedArray::scalar(0.5 * 4f32.ln() - 0.5 * 0.75f32.ln());
    assert_close(&loss(&array(&[0.5, 0.5, 0.0], [("vocab", 3)]))?, &mixed, Tolerance::default());
    assert!(loss(&NamedArray::scalar(3))?.item::<f32>()?.is_nan());
    assert_refused(loss(&NamedArray::from_slice(&[0, 1], [("batch", 2)])?), &["batch=2", "vocab=3"]);
    Ok(())
}

#[test]
fn padding_that_is_masked_out_of_the_loss_gets_no_gradient() -> Result<()> {
    let targets = NamedArray::from_slice(&[1, -100], [("position", 2)])?;
    let logits = array(&[0.0; 4], [("position", 2), ("vocab", 2)]);
    let slopes = grad(&logits, |x| targets.ge(0)?.where_(nn::cross_entropy(x, "vocab", &targets), 0.0)?.sum(..))?;
    assert_eq!(slopes.to_vec::<f32>()?, [0.5, -0.5, 0.0, 0.0]);
    Ok(())
}

#[test]
fn attention_has_a_gradient_in_16_bit_floats() -> Result<()> {
    let inputs: Vec<_> = (0..3).map(|seed| scattered(seed, [("position", 8), ("head", 2), ("d", 8)])).collect();
    let gradient = |dtype| {
        grad(&inputs, |inputs| {
            let inputs = axtree::cast_floats(inputs, dtype)?;
            let (key, value) = (inputs[1].rename("position", "key")?, inputs[2].rename("position", "key")?);
            Attention::new("key", "d").apply(&inputs[0], &key, &value)?.cast(DType::F32)?.square()?.sum(..)
        })
    };
    let expected = gradient(DType::F32)?;
    assert_close(&gradient(DType::BF16)?, &expected, Tolerance::new(0.03, 0.03));
    assert_close(&gradient(DType::F16)?, &expected, Tolerance::new(0.004, 0.004));
    Ok(())
}
