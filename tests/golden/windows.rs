//! Convolution, pooling, scatters, windows and running functions, with their first two gradients.

use axtree::prelude::*;
use axtree::{Tolerance, WindowOptions, assert_close, cast_floats, remat};
use serde_json::Value;

use crate::cases::*;

fn options(args: &Value) -> WindowOptions {
    let count = items(args.get("spatial").unwrap_or(&args["window"])).len();
    let each = |value: &Value, default: usize| match value {
        Value::Null => vec![default; count],
        Value::Array(values) => values.iter().map(size).collect(),
        value => vec![size(value); count],
    };
    let options = WindowOptions::new()
        .stride(&each(&args["stride"], 1)[..])
        .dilation(&each(&args["dilation"], 1)[..])
        .padding(&each(&args["padding"][0], 0)[..], &each(&args["padding"][1], 0)[..])
        .output_padding(&each(&args["output_padding"], 0)[..])
        .groups(args.get("groups").map_or(1, size));
    if args["same"] == true { options.same_padding() } else { options }
}

fn run(case: &Value, inputs: &[NamedArray]) -> Result<NamedArray> {
    let (args, x) = (&case["args"], &inputs[0]);
    let names = |key: &str| items(&args[key]).iter().map(text).collect::<Vec<_>>();
    let window = || items(&args["window"]).iter().map(axis).collect::<Vec<_>>();
    let (number, along) = (|key: &str| size(&args[key]), || text(&args["axis"]));
    match text(&case["op"]) {
        "conv" => x.conv(&inputs[1], &names("spatial")[..], "channel", &options(args)),
        "conv_transpose" => x.conv_transpose(&inputs[1], &names("spatial")[..], "channel", &options(args)),
        "max_pool" => x.max_pool(window(), &options(args)),
        "mean_pool" => x.mean_pool(window(), &options(args)),
        "scatter_set" => x.scatter_set(along(), &inputs[1], &inputs[2]),
        "scatter_min" => x.scatter_min(along(), &inputs[1], &inputs[2]),
        "scatter_max" => x.scatter_max(along(), &inputs[1], &inputs[2]),
        "update_slice" => x.update_slice([(along(), &inputs[1])], &inputs[2]),
        "dynamic_slice" => x.dynamic_slice([((along(), number("size")), &inputs[1])]),
        "strided_slice" => x.strided_slice("t", number("start")..number("end"), number("step")),
        "pad_edge" => x.pad_edge("t", number("before"), number("after")),
        "pad_reflect" => x.pad_reflect("t", number("before"), number("after")),
        "prod" => x.prod(&names("axis")[..]),
        "cummax" => x.cummax("t"),
        "top_k" => Ok(x.top_k("t", number("k"))?.0),
        "tan" => x.tan(),
        "atan2" => x.atan2(&inputs[1]),
        other => panic!("unknown op {other}"),
    }
}

fn list(value: &Value) -> Vec<NamedArray> {
    items(value).iter().map(array).collect()
}

fn only_floats(arrays: Vec<NamedArray>) -> Vec<NamedArray> {
    arrays.into_iter().filter(|array| array.dtype().is_float()).collect()
}

#[test]
#[ignore = "slow"]
fn values_and_two_gradients_are_those_of_haliax_and_jax() {
    each("windows", "cases", |case| {
        let owned = case.clone();
        let everything = jit(move |inputs: &Vec<NamedArray>| {
            let first = |x: &Vec<NamedArray>| grad(x, |x| remat(|| run(&owned, x))?.sin()?.sum(..)).map(only_floats);
            let squares = |x: &Vec<NamedArray>| {
                first(x)?.iter().try_fold(NamedArray::scalar(0.0f32), |sum, slope| sum + slope.square()?.sum(..))?
                    / 16.0
            };
            let narrow = run(&owned, &cast_floats(inputs, DType::BF16)?)?;
            Ok((run(&owned, inputs)?, narrow, first(inputs)?, only_floats(grad(inputs, squares)?)))
        });
        let (result, narrow, first, second) = everything.call(&list(&case["inputs"]))?;
        // Haliax moves the channels of a convolution in front of its spatial axes.
        let expected = array(&case["result"]);
        assert_close(&result, &expected, Tolerance::default());
        assert!(result.axes() == expected.axes() || text(&case["op"]) == "conv", "{result:?} and {expected:?}");
        assert_matches(&first, &list(&case["gradient"]), Tolerance::default());
        assert_matches(&second, &list(&case["second_gradient"]), Tolerance::new(1e-4, 1e-4));
        // The inputs are exact in bf16, so its result is rounded only once.
        assert_eq!(narrow.dtype(), DType::BF16);
        for (narrow, expected) in narrow.to_vec::<axtree::bf16>()?.iter().zip(result.to_vec::<f32>()?) {
            assert!((narrow.to_f32() - expected).abs() <= expected.abs() / 256.0, "{narrow} for {expected}");
        }
        Ok(())
    });
}

#[test]
fn permutations_are_those_of_jax() {
    each("windows", "permutations", |case| {
        let (key, count) = (Key::new(size(&case["seed"]) as u64), size(&case["size"]));
        let mut order = random::permutation(&key, ("i", count))?.to_vec::<i32>()?;
        let start: Vec<i32> = items(&case["start"]).iter().map(|position| size(position) as i32).collect();
        assert_eq!(order[..start.len()], start);
        order.sort_unstable();
        assert!(order.into_iter().eq(0..count as i32));
        Ok(())
    });
}
