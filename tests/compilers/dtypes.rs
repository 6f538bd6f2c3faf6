//! Every dtype, through each kind of operation that takes it. A TPU has no 64-bit arithmetic, and only newer
//! devices have 8-bit floats, so their compilers rewrite these, and do not know how for every operation.

use axtree::devices::Target;
use axtree::linalg::{self, Triangle};
use axtree::prelude::*;
use axtree::{WindowOptions, nn};

use crate::Targets;

/// With the number of operations that take each, so that one that starts to refuse a dtype is noticed.
const DTYPES: [(DType, usize); 16] = [
    (DType::Bool, 16),
    (DType::I8, 22),
    (DType::I16, 22),
    (DType::I32, 22),
    (DType::I64, 22),
    (DType::U8, 22),
    (DType::U16, 22),
    (DType::U32, 22),
    (DType::U64, 22),
    (DType::F8E4M3FN, 25),
    (DType::F8E5M2, 25),
    (DType::F16, 26),
    (DType::BF16, 26),
    (DType::F32, 26),
    (DType::F64, 26),
    (DType::Key, 5),
];

#[derive(Clone, Tree)]
struct Inputs {
    /// Both are `[a=8, b=8]`, of the dtype under test.
    x: NamedArray,
    y: NamedArray,
    /// i32 along `i`.
    index: NamedArray,
    key: Key,
}

type Operation = (&'static str, fn(&Inputs) -> Result<NamedArray>);

const OPERATIONS: &[Operation] = &[
    ("moving", |v| NamedArray::concatenate("a", [&v.x.flip("a")?.slice("a", 1..)?, &v.y.rearrange(["b", "a"])?])),
    ("select", |v| v.index.take("i", 0)?.gt(0)?.where_(&v.x, &v.y)),
    ("take", |v| v.x.take("a", &v.index)),
    ("update", |v| v.x.update_slice([("a", v.index.take("i", 0)?)], &v.y.slice("a", ..2)?)),
    ("loop", |v| Ok(scan("a", &v.y.take("a", 0)?, &v.x, |last, row| Ok((row.clone(), last.clone())))?.1)),
    ("casts", |v| {
        DTYPES[..15].iter().try_fold(v.x.clone(), |x, &(to, _)| x.cast(to)?.cast(v.x.dtype())?.maximum(&v.y))
    }),
    ("compare", |v| v.x.lt(&v.y)? ^ v.x.eq(&v.y)),
    ("logic", |v| ((&v.x & &v.y)? | !&v.x) ^ &v.y),
    ("arithmetic", |v| ((((&v.x + &v.y)? * &v.x)? - &v.y)? / &v.x)?.abs()?.maximum(&v.y)?.minimum(&v.x)),
    ("sign", |v| v.x.sign()),
    ("powers", |v| (&v.x % &v.y)?.pow(&v.y)),
    ("functions", |v| {
        let x = v.x.exp()?.log()?.expm1()?.log1p()?.sqrt()?.rsqrt()?.tanh()?.sin()?.cos()?.tan()?.sigmoid()?;
        ((x.erf()?.erf_inv()?.atan2(&v.y)?.floor()? * &v.y)?.ceil()? * &v.y)?.round()
    }),
    ("sum", |v| v.x.sum("a")? + v.x.prod("a")),
    ("max", |v| v.x.max("a")?.minimum(v.x.min("a"))),
    ("argmax", |v| v.x.argmax("a")),
    ("cumulative", |v| v.x.cumsum("a")?.cummax("b")),
    ("sort", |v| v.x.sort("a")),
    ("top_k", |v| Ok(v.x.top_k("b", 2)?.0)),
    ("scatter", |v| {
        let updates = v.y.take("a", &v.index)?;
        v.x.scatter_add("a", &v.index, &updates)?
            .scatter_max("a", &v.index, &updates)?
            .scatter_set("a", &v.index, updates)
    }),
    ("dot", |v| v.x.dot(&v.y.rename("a", "c")?, "b")),
    ("conv", |v| v.x.conv(&v.y.slice("a", ..3)?, "a", "b", &WindowOptions::new())),
    ("pool", |v| v.x.max_pool([("a", 2)], &WindowOptions::new())),
    ("window gradients", |v| {
        let options = WindowOptions::new();
        grad(&v.x, |x| x.max_pool([("a", 2)], &options)?.mean_pool([("b", 2)], &options)?.square()?.sum(..))
    }),
    ("attention", |v| {
        let keys = v.y.rename("a", "key")?;
        nn::Attention::new("key", "b").causal("a").apply(&v.x, &keys, &keys)
    }),
    ("normal", |v| random::normal(&v.key, v.x.axes(), v.x.dtype())),
    ("bits", |v| random::bits(&v.key, v.x.axes(), v.x.dtype())),
    ("arange", |v| NamedArray::arange(("a", 2), v.x.dtype())),
    ("decompositions", |v| {
        let solved = linalg::solve_triangular(
            &linalg::cholesky(&v.x, "a", "b")?,
            "a",
            "b",
            Triangle::Lower,
            &v.y.rename("b", "c")?,
        )?;
        let (values, vectors) = linalg::eigh(&linalg::qr(&v.y, "a", "b", "k")?.0, "a", "k")?;
        (solved.sum(..)? + values.sum(..))? + vectors
    }),
];

fn compiles(target: &Target, inputs: &Inputs, operations: &[&Operation]) -> Result<()> {
    let all = jit(|inputs: &Inputs| operations.iter().map(|(_, apply)| apply(inputs)).collect::<Result<Vec<_>>>());
    all.lower(inputs)?.compile_for(target).map(drop)
}

pub fn every_dtype_compiles(targets: &Targets) -> Result<()> {
    let name = targets.unsharded;
    let (target, mut failures) = (Target::new(name)?, Vec::new());
    for (dtype, taken_by) in DTYPES {
        let x = NamedArray::placeholder([("a", 8), ("b", 8)], dtype)?;
        let inputs =
            Inputs { y: x.clone(), x, index: NamedArray::placeholder([("i", 3)], DType::I32)?, key: Key::new(0) };
        let takes_it = |(_, apply): &&Operation| eval_shape(|| apply(&inputs)).is_ok();
        let mut operations: Vec<&Operation> = OPERATIONS.iter().filter(takes_it).collect();
        assert!(operations.len() >= taken_by, "only {} operations take {dtype}", operations.len());
        if dtype == DType::F64 && name.starts_with("tpu") && std::env::var_os("AXTREE_SLOW_TESTS").is_none() {
            // As pairs of f32, these take longer to compile than all the other dtypes together.
            operations.retain(|(name, _)| !["functions", "decompositions", "normal"].contains(name));
        }
        if let Err(error) = compiles(&target, &inputs, &operations) {
            failures.push(format!("{dtype}: {error}"));
            // One program compiles sooner than many, but does not tell which operations are at fault.
            let alone = |&operation: &&Operation| {
                Some(format!("{dtype}, {}: {}", operation.0, compiles(&target, &inputs, &[operation]).err()?))
            };
            failures.extend(operations.iter().filter_map(alone));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}
