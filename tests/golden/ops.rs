use axtree::prelude::*;
use axtree::{ErrorKind, Tolerance, nn};
use serde_json::Value;

use crate::cases::*;

/// One name, a list of them, or all of `x`'s.
fn names<'a>(value: &'a Value, inputs: &[NamedArray]) -> Vec<&'a str> {
    match value {
        Value::String(name) => vec![name],
        Value::Array(names) => names.iter().map(text).collect(),
        _ => {
            let all = inputs.iter().flat_map(|x| x.axes()).map(|axis| axis.name());
            all.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
        }
    }
}

fn entries(value: &Value) -> impl Iterator<Item = (&str, &Value)> {
    value.as_object().unwrap().iter().map(|(name, value)| (name.as_str(), value))
}

fn run(case: &Value) -> Result<Vec<NamedArray>> {
    let (op, args, raw) = (text(&case["op"]), &case["args"], items(&case["inputs"]));
    let inputs: Vec<NamedArray> =
        raw.iter().map(|x| if x.is_number() { NamedArray::scalar(float(x) as f32) } else { array(x) }).collect();
    let (x, y) = (&inputs[0], &inputs[inputs.len().min(2) - 1]);
    let over = if op == "one_hot" { Vec::new() } else { names(&args["axis"], &inputs) };
    let (over, name) = (&over[..], || text(&args["axis"]));
    let ddof = args.get("ddof").map_or(0, size);
    let result = match op {
        "sub" if raw[0].is_number() => float(&raw[0]) - y,
        "add" => x + y,
        "sub" => x - y,
        "mul" => x * y,
        "div" => x / y,
        "pow" => x.pow(y),
        "maximum" => x.maximum(y),
        "minimum" => x.minimum(y),
        "lt" => x.lt(y),
        "le" => x.le(y),
        "gt" => x.gt(y),
        "ge" => x.ge(y),
        "eq" => x.eq(y),
        "ne" => x.ne(y),
        "where" if raw[2].is_number() => x.where_(y, float(&raw[2])),
        "where" => x.where_(y, &inputs[2]),
        "negative" => -x,
        "abs" => x.abs(),
        "exp" => x.exp(),
        "log" => x.log(),
        "sqrt" => x.sqrt(),
        "rsqrt" => x.rsqrt(),
        "tanh" => x.tanh(),
        "sin" => x.sin(),
        "cos" => x.cos(),
        "sigmoid" => x.sigmoid(),
        "relu" => nn::relu(x),
        "silu" => nn::silu(x),
        "gelu" if args["approximate"] == true => nn::gelu_tanh(x),
        "gelu" => nn::gelu(x),
        "sum" => x.sum(over),
        "mean" => x.mean(over),
        "var" => x.var(over, ddof),
        "std" => x.std(over, ddof),
        "max" => x.max(over),
        "min" => x.min(over),
        "logsumexp" => x.logsumexp(over),
        "softmax" => x.softmax(over),
        "log_softmax" => x.log_softmax(over),
        "argmax" => x.argmax(name()),
        "cumsum" => x.cumsum(name()),
        "sort" => x.sort(name()),
        "argsort" => x.argsort(name()),
        "top_k" => return x.top_k(name(), size(&args["k"])).map(|(values, indices)| vec![values, indices]),
        "dot" if args["axis"].is_null() => x.dot(y, ..),
        "dot" => x.dot(y, over),
        "take" if raw[1].is_number() => x.take(name(), raw[1].as_i64().unwrap()),
        "take" => x.take(name(), y),
        "slice" => x.slice(name(), size(&args["start"])..size(&args["start"]) + size(&args["length"])),
        "dynamic_slice" => x.dynamic_slice(
            entries(&args["length"])
                .map(|(name, len)| ((name, size(len)), NamedArray::scalar(size(&args["start"][name]) as i32))),
        ),
        "updated_slice" => x.update_slice(entries(&args["start"]).map(|(name, start)| (name, size(start))), y),
        "concatenate" => NamedArray::concatenate(name(), &inputs),
        "stack" => NamedArray::stack(name(), &inputs),
        "rearrange" => x.rearrange(&names(&args["order"], &[])[..]),
        "rename" => x.rename_all(&entries(&args["names"]).map(|(old, new)| (old, text(new))).collect::<Vec<_>>()),
        "flatten_axes" => x.flatten_axes(&names(&args["axes"], &[])[..], text(&args["into"])),
        "unflatten_axis" => x.unflatten_axis(name(), items(&args["into"]).iter().map(axis).collect::<Vec<_>>()),
        "pad" => entries(&args["widths"]).try_fold(x.clone(), |x, (name, width)| {
            x.pad(name, size(&width[0]), size(&width[1]), float(&args["value"]))
        }),
        "roll" => x.roll(name(), args["shift"].as_i64().unwrap() as isize),
        "one_hot" => x.one_hot(axis(&args["axis"]), DType::F32),
        "layer_norm" | "rms_norm" => {
            let normalize = if op == "layer_norm" { nn::standardize } else { nn::rms_normalize };
            let scaled =
                inputs.get(1).into_iter().try_fold(normalize(x, name(), float(&args["eps"]))?, |x, weight| x * weight);
            inputs.get(2).into_iter().try_fold(scaled?, |x, bias| x + bias)
        }
        other => panic!("unknown op {other}"),
    };
    Ok(vec![result?])
}

#[test]
fn operations_give_haliax_arrays() {
    each("ops", "cases", |case| {
        let (op, inputs, actual) = (text(&case["op"]), items(&case["inputs"]), run(case));
        if case.get("error").is_some() {
            assert!(matches!(actual.unwrap_err().kind(), ErrorKind::Axis | ErrorKind::InvalidArgument));
            return Ok(());
        }
        let mut expected: Vec<NamedArray> = match &case["result"] {
            Value::Array(results) => results.iter().map(array).collect(),
            result => vec![array(result)],
        };
        if op == "add" && inputs[0]["dtype"] != inputs[1]["dtype"] {
            // Haliax promotes; here two arrays need one dtype.
            assert_eq!(actual.unwrap_err().kind(), ErrorKind::DType);
            return Ok(());
        }
        if op == "take" {
            let length = array(&inputs[0]).axis(text(&case["args"]["axis"]))?.size() as i64;
            let inside = |index: &Value| (0..length).contains(&index.as_i64().unwrap());
            if inputs[1].is_number() && !inside(&inputs[1]) {
                // Haliax wraps or gives NaN; here a host index must be in range.
                assert_eq!(actual.unwrap_err().kind(), ErrorKind::InvalidArgument);
                return Ok(());
            }
            if !inputs[1].is_number() {
                // Haliax sometimes clamps; here it is always NaN.
                let mask: Vec<bool> = items(&inputs[1]["data"]).iter().map(inside).collect();
                let mask = NamedArray::from_slice(&mask, array(&inputs[1]).axes())?;
                expected[0] = mask
                    .where_(&expected[0], f64::NAN)?
                    .rearrange(&expected[0].axes().iter().map(Axis::name).collect::<Vec<_>>()[..])?;
            }
        }
        let moves =
            ["take", "slice", "stack", "concatenate", "rearrange", "rename", "flatten", "pad", "roll", "sort", "top_k"];
        let tolerance = if moves.iter().any(|name| op.contains(name)) { Tolerance::EXACT } else { tolerance(case) };
        assert_matches(&actual?, &expected, tolerance);
        Ok(())
    });
}
