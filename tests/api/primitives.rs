//! Small functions that together use every primitive, and the laws that each must obey: eager
//! equals `jit`, `vmap` equals a loop, and gradients equal finite differences.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use axtree::arena::{Arena, Kind, Layout};
use axtree::linalg::{self, Triangle};
use axtree::prelude::*;
use axtree::{
    HostArray, LoopOptions, Precision, RematPolicy, Tolerance, WindowOptions, assert_close, cond, custom_vjp, jvp,
    remat, remat_with, scan_with, switch, vjp, while_loop, with_precision,
};
use rand::distr::Uniform;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

type Shape = &'static [(&'static str, usize)];

const A: Shape = &[("a", 3)];
const B: Shape = &[("b", 4)];
const AB: Shape = &[("a", 3), ("b", 4)];
const BA: Shape = &[("b", 4), ("a", 3)];
const ABC: Shape = &[("a", 3), ("b", 4), ("c", 2)];
const CB: Shape = &[("c", 2), ("b", 4)];
const MATRICES: Shape = &[("i", 4), ("c", 2), ("b", 4)];
const SCALAR: Shape = &[];

#[derive(Clone)]
enum Input {
    /// Floats between 0.1 and 0.9, where every function here is smooth.
    Float(Shape),
    Int(Shape, Range<i32>),
    Seed,
}
use Input::{Float, Int, Seed};

pub struct Case {
    pub name: &'static str,
    inputs: Vec<Input>,
    pub f: fn(&Vec<NamedArray>) -> Result<NamedArray>,
}

impl Case {
    /// Random arguments whose floats are of `dtype`.
    pub fn inputs(&self, dtype: DType, rng: &mut StdRng) -> Result<Vec<NamedArray>> {
        let draw = |input: &Input| match input {
            Float(axes) => {
                NamedArray::from_host(&HostArray::sample(Uniform::new(0.1f64, 0.9).unwrap(), rng, *axes)?)?.cast(dtype)
            }
            Int(axes, range) => {
                NamedArray::from_host(&HostArray::sample(Uniform::try_from(range.clone()).unwrap(), rng, *axes)?)
            }
            Seed => Ok(tree_leaves(&Key::new(rng.random()))?[0].clone()),
        };
        self.inputs.iter().map(draw).collect()
    }
}

fn key(leaf: &NamedArray) -> Result<Key> {
    tree_map(&Key::new(0), |_| Ok(leaf.clone()))
}

/// A carry that a step's input and a captured array both change, and an output for each step.
fn recurrence(x: &[NamedArray]) -> Result<NamedArray> {
    let (last, steps) = scan("a", &x[0], &x[1], |h, step| {
        let next = ((h * step)? + &x[2])?.tanh()?;
        Ok((next.clone(), (next * h)?.sum("b")?))
    })?;
    steps.dot(&last, [])
}

/// Matrices along `i` and `b` whose eigenvalues are positive and far apart.
fn well_conditioned(x: &NamedArray) -> Result<NamedArray> {
    let rows = NamedArray::arange(("i", 4), DType::I32)?;
    x + rows.one_hot(("b", 4), x.dtype())? * ((rows + 1)? * 3)?.cast(x.dtype())
}

pub fn cases() -> Vec<Case> {
    macro_rules! cases {
        ($($name:ident [$($input:expr),*] $f:expr;)*) => {
            vec![$(Case { name: stringify!($name), inputs: vec![$($input),*], f: $f }),*]
        };
    }
    cases! {
        neg [Float(A)] |x| -&x[0];
        abs [Float(A)] |x| (&x[0] - 0.5)?.abs();
        steps [Float(A)] |x| {
            let y = ((&x[0] - 0.5)? * 7.0)?;
            (((y.sign()? + y.floor())? + y.ceil())? + y.round()) * &x[0]
        };
        exp [Float(A)] |x| x[0].exp();
        expm1 [Float(A)] |x| x[0].expm1();
        log [Float(A)] |x| x[0].log();
        log1p [Float(A)] |x| x[0].log1p();
        sqrt [Float(A)] |x| x[0].sqrt();
        rsqrt [Float(A)] |x| x[0].rsqrt();
        tanh [Float(A)] |x| x[0].tanh();
        sin [Float(A)] |x| x[0].sin();
        cos [Float(A)] |x| x[0].cos();
        sigmoid [Float(A)] |x| x[0].sigmoid();
        erf [Float(A)] |x| x[0].erf();
        erf_inv [Float(A)] |x| x[0].erf_inv();
        add [Float(B), Float(AB)] |x| &x[0] + &x[1];
        sub [Float(AB), Float(BA)] |x| &x[0] - &x[1];
        mul [Float(AB), Float(A)] |x| &x[0] * &x[1];
        div [Float(AB), Float(B)] |x| &x[0] / &x[1];
        rem [Float(AB), Float(B)] |x| (&x[0] * 3.0) % &x[1];
        pow [Float(AB), Float(A)] |x| x[0].pow(&x[1]);
        maximum [Float(AB), Float(B)] |x| x[0].maximum(&x[1]);
        minimum [Float(AB), Float(B)] |x| x[0].minimum(&x[1]);
        logic [Int(AB, 0..16), Int(B, 0..16)] |x| ((&x[0] & &x[1])? | !&x[0]) ^ &x[1];
        compare_and_select [Float(AB), Float(B), Float(A)] |x| x[0].lt(&x[1])?.where_(&x[2], &x[0]);
        iota_and_convert [Float(AB), Int(A, -3..3)] |x| {
            (&x[0] * x[1].cast(x[0].dtype()))? + NamedArray::arange(("b", 4), x[0].dtype())
        };
        broadcast [Float(BA)] |x| x[0].broadcast(ABC)?.rearrange(["a", "c", "b"]);
        rename [Float(AB)] |x| x[0].rename_all(&[("a", "b"), ("b", "a")]);
        flatten [Float(ABC)] |x| x[0].flatten_axes(["c", "a"], "ca");
        unflatten [Float(AB)] |x| x[0].unflatten_axis("b", [("hi", 2), ("lo", 2)]);
        sum [Float(ABC)] |x| x[0].sum(["c", "a"]);
        max [Float(AB)] |x| x[0].max("a");
        min [Float(AB)] |x| x[0].min(..);
        any_and_all [Int(ABC, 0..2)] |x| x[0].any("c")?.all("a");
        dot [Float(AB), Float(CB)] |x| x[0].dot(&x[1], "b");
        batched_dot [Float(ABC), Float(BA)] |x| x[0].dot(&x[1], "a");
        fast_dot [Float(AB), Float(CB)] |x| with_precision(Precision::Fast, || x[0].dot(&x[1], "b"));
        wider_dot [Float(AB), Float(CB)] |x| {
            x[0].dot_as(&x[1], "b", if x[0].dtype() == DType::F64 { DType::F64 } else { DType::F32 })
        };
        dot_of_bytes [Int(AB, -128..128), Int(CB, -128..128)] |x| {
            x[0].cast(DType::I8)?.dot_as(&x[1].cast(DType::I8)?, "b", DType::I32)
        };
        dot_of_float8 [Int(AB, -20..20), Int(CB, -20..20), Float(A)] |x| {
            let (left, right) = (x[0].cast(DType::F8E4M3FN)?.abs()?, x[1].cast(DType::F8E5M2)?);
            left.dot_as(&right, "b", DType::F32)?.cast(x[2].dtype()) * &x[2]
        };
        solve_triangular [Float(MATRICES), Float(AB)] |x| {
            linalg::solve_triangular(&well_conditioned(&x[0])?, "b", "i", Triangle::Upper, &x[1])
        };
        cholesky [Float(MATRICES)] |x| linalg::cholesky(&well_conditioned(&x[0])?, "i", "b");
        qr [Float(MATRICES)] |x| {
            let (q, r) = linalg::qr(&well_conditioned(&x[0])?.slice("i", ..3)?, "b", "i", "k")?;
            q.sin()?.dot(&r, "k")
        };
        eigh [Float(MATRICES)] |x| {
            let (values, vectors) = linalg::eigh(&well_conditioned(&x[0])?, "i", "b")?;
            vectors.square() * values
        };
        slice [Float(AB)] |x| x[0].slice("b", 1..3);
        concatenate [Float(AB), Float(BA)] |x| NamedArray::concatenate("b", x);
        stack [Float(AB), Float(BA)] |x| NamedArray::stack("c", x);
        pad [Float(AB), Float(SCALAR)] |x| x[0].pad("a", 1, 2, &x[1]);
        flip [Float(AB)] |x| x[0].flip("b");
        cumsum [Float(ABC)] |x| x[0].cumsum("b");
        sort [Float(AB)] |x| x[0].sort("a");
        top_k [Float(BA)] |x| Ok(x[0].top_k("b", 2)?.0);
        argmax [Float(AB)] |x| x[0].argmax("b");
        take [Float(AB), Int(&[("i", 5)], 0..3)] |x| x[0].take("a", &x[1]);
        batched_take [Float(ABC), Int(&[("i", 5), ("c", 2)], 0..4)] |x| x[0].take("b", &x[1]);
        take_out_of_range [Int(AB, 1..9), Int(B, -2..5)] |x| x[0].take("a", &x[1]);
        scatter_add [Float(AB), Int(&[("i", 5)], -1..4), Float(&[("b", 4), ("i", 5)])] |x| x[0].scatter_add("a", &x[1], &x[2]);
        batched_scatter_add [Float(AB), Int(A, 0..4), Float(SCALAR)] |x| x[0].scatter_add("b", &x[1], &x[2]);
        dynamic_slice [Float(ABC), Int(SCALAR, -1..4), Int(SCALAR, -1..3)] |x| {
            x[0].dynamic_slice([(("b", 2), &x[1]), (("a", 2), &x[2])])
        };
        update_slice [Float(ABC), Float(&[("b", 2), ("a", 2)]), Int(SCALAR, -1..4), Int(SCALAR, -1..3)] |x| {
            x[0].update_slice([("b", &x[2]), ("a", &x[3])], &x[1])
        };
        tan_and_atan2 [Float(AB), Float(B)] |x| x[0].tan()?.atan2(&x[1] - 0.5);
        prod [Float(ABC)] |x| x[0].prod(["b", "a"]);
        cummax [Float(AB)] |x| x[0].cummax("b");
        top_k_positions [Int(AB, 0..3)] |x| Ok(x[0].top_k("b", 3)?.1);
        strided_slice_and_margins [Float(AB)] |x| x[0].pad_reflect("b", 2, 5)?.pad_edge("b", 1, 2)?.strided_slice("b", 1.., 3);
        scatter_set [Float(AB), Int(&[("i", 5)], -1..5), Float(&[("a", 3), ("i", 5)])] |x| x[0].scatter_set("b", &x[1], &x[2]);
        scatter_min_and_max [Float(AB), Int(&[("i", 5), ("a", 3)], -1..5), Float(&[("a", 3), ("i", 5)])] |x| {
            x[0].scatter_min("b", &x[1], &x[2])? * x[0].scatter_max("b", &x[1], &x[2])
        };
        windows_by_row [Float(ABC), Int(&[("c", 2)], -1..4), Int(SCALAR, -1..3), Float(&[("b", 2), ("a", 2)])] |x| {
            x[0].update_slice([("b", &x[1]), ("a", &x[2])], &x[3])?.dynamic_slice([(("a", 2), &x[2]), (("b", 3), &x[1])])
        };
        conv [Float(ABC), Float(&[("b", 2), ("c", 2), ("out", 3)])] |x| {
            x[0].conv(&x[1], "b", "c", &WindowOptions::new().stride(2).dilation(2).padding(2, 1))
        };
        grouped_conv [Float(ABC), Float(&[("out", 4), ("c", 2), ("b", 2), ("a", 2)])] |x| {
            x[0].conv(&x[1], ["a", "c"], "b", &WindowOptions::new().groups(2).same_padding())
        };
        conv_transpose [Float(ABC), Float(&[("a", 3), ("b", 4), ("c", 2)])] |x| {
            x[0].conv_transpose(&x[1], "b", "a", &WindowOptions::new().stride(2).padding(1, 1))
        };
        max_pool [Float(ABC)] |x| x[0].max_pool([("b", 3), ("a", 2)], &WindowOptions::new().stride([2, 1]).padding(1, 0));
        mean_pool [Float(ABC)] |x| x[0].mean_pool([("b", 3)], &WindowOptions::new().stride(2).padding(1, 1));
        second_gradient_of_max_pool [Float(AB)] |x| {
            let first = |x: &NamedArray| grad(x, |x| x.max_pool([("b", 2)], &WindowOptions::new())?.sin()?.sum(..));
            grad(&x[0], |x| first(x)?.square()?.sum(..))
        };
        permutation [Seed] |x| random::permutation(&key(&x[0])?, ("b", 4));
        arena_entries [Float(AB), Float(B)] |x| {
            // Only a large arena takes care to read before it writes.
            let idle = NamedArray::placeholder([("idle", 1 << 15)], x[0].dtype())?;
            let mut arena = Arena::new(&Layout::new().add("all", Kind::fixed(), x)?.add("idle", Kind::fixed(), &idle)?, 0, 0)?;
            arena.write("all", x)?;
            arena.write("all.1", &arena.read("all.0")?.sum("a")?.sin()?)?;
            arena.read_flat("all")? * x[1].sum(..)
        };
        ragged_lists [Float(B), Int(A, 0..5)] |x| {
            let lists = axtree::Ragged::from_offsets(&x[1].sort("a")?, &x[0], "b")?.filter(|x| x.gt(0.3))?;
            lists.select(&lists.sizes()?.gt(0)?)?.packed()?.map(NamedArray::sin)?.sum()
        };
        softmax [Float(AB)] |x| x[0].softmax("a");
        normal [Seed, Float(B)] |x| random::normal(&key(&x[0])?, AB, x[1].dtype()) * &x[1];
        randint [Seed, Int(SCALAR, 0..9)] |x| random::randint(&key(&x[0])?.fold_in(&x[1])?, AB, -5..100);
        categorical [Seed, Float(AB)] |x| random::categorical(&key(&x[0])?, &x[1], "b");
        scan [Float(B), Float(BA), Float(B)] |x| recurrence(x);
        nested_scans [Float(SCALAR), Float(AB)] |x| {
            fold("a", &x[0], &x[1], |outer, row| fold("b", outer, row, |h, x| (h * x)?.sin()? + outer))
        };
        remat [Float(AB), Float(B)] |x| remat(|| x[0].sin()?.dot(&x[1], "b")?.exp());
        remat_in_scan [Float(B), Float(AB)] |x| fold("a", &x[0], &x[1], |h, x| remat(|| (h * x)?.exp()?.sin()));
        remat_keeping_products [Float(AB), Float(B)] |x| remat_with(RematPolicy::KeepProducts, || x[0].sin()?.dot(&x[1], "b")?.exp());
        unrolled_scans [Float(A), Float(AB)] |x| {
            let run = |options: LoopOptions| {
                let (last, steps) = scan_with(("b", 4), &options, &x[0], &x[1], |h, x| Ok((((h * x)? + h)?.sin()?, h.dot(x, "a")?)))?;
                steps.dot(&last, [])
            };
            run(LoopOptions::new().unroll(3).reverse())? * run(LoopOptions::new().unroll(4).remat(RematPolicy::KeepProducts))
        };
        cond [Float(SCALAR), Float(AB), Float(B)] |x| {
            let shifted = (&x[0] - 0.5)?;
            cond(&shifted.gt(0.0)?, || &x[1] * (&x[2] * &shifted)?.sqrt(), || x[1].rearrange(["b", "a"])? * (-&shifted)?.log())
        };
        switch [Int(SCALAR, -1..4), Float(A), Float(SCALAR)] |x| {
            switch(&x[0], 3, |branch| if branch == 1 { Ok(x[1].clone()) } else { (&x[1] * &x[2])?.pow(branch) })
        };
        while_loop [Int(SCALAR, 1..30), Float(A)] |x| {
            let halve = |(n, steps): &(NamedArray, NamedArray)| Ok(((n / 2)?, (steps + 1)?));
            &x[1] * while_loop(&(x[0].clone(), NamedArray::scalar(0)), |(n, _)| n.gt(0), halve)?.1.cast(x[1].dtype())
        };
        custom_vjp [Float(A), Float(SCALAR)] |x| {
            // Newton's root of a product, for a fixed number of steps, with the gradient of the true root.
            let root = |x: &Vec<NamedArray>| {
                let square = (&x[0] * &x[1])?;
                let step = |(root, count): &(NamedArray, NamedArray)| Ok((((root + &square / root)? * 0.5)?, (count + 1)?));
                let root = while_loop(&((&square + 1.0)?, NamedArray::scalar(0)), |(_, count)| count.lt(12), step)?.0;
                Ok((root.clone(), (x.clone(), root)))
            };
            custom_vjp(x, root, |(x, root), slope| {
                let half = ((slope / root)? * 0.5)?;
                Ok(vec![(&half * &x[1])?, half.dot(&x[0], "a")?])
            })
        };
        tangent_of_scan [Float(B), Float(BA), Float(B)] |x| Ok(jvp(x, x, |x| recurrence(x))?.1);
        gradient_of_scan [Float(B), Float(BA), Float(B)] |x| {
            let gradient = grad(x, |x| recurrence(x)?.sum(..))?;
            &gradient[0] + &gradient[1] + &gradient[2]
        };
        gradient_of_vmap [Float(ABC), Int(A, 0..3), Float(&[("b", 2)])] |x| {
            let window = |x: &Vec<NamedArray>| x[0].update_slice([("b", &x[1])], &x[2])?.dynamic_slice([(("b", 3), &x[1])]);
            let gradient = grad(x, |x| vmap("a", x, window)?.sin()?.sum(..))?;
            &gradient[0] * gradient[2].sum(..)
        };
    }
}

/// Runs a law on every case, with a seed of its own, and fails with the names of those that break it.
fn for_every_case(law: impl Fn(&Case, &mut StdRng) -> Result<()>) {
    let fails = |(seed, case): &(u64, Case)| {
        catch_unwind(AssertUnwindSafe(|| law(case, &mut StdRng::seed_from_u64(*seed)).unwrap())).is_err()
    };
    let failed: Vec<&str> = (0..).zip(cases()).filter(fails).map(|(_, case)| case.name).collect();
    assert!(failed.is_empty(), "{failed:?}");
}

const TIGHT: Tolerance = Tolerance::new(1e-11, 1e-11);

fn stack(samples: &[Vec<NamedArray>]) -> Result<Vec<NamedArray>> {
    Ok(Stacked::stack("mapped", samples)?.stacked().clone())
}

#[test]
#[ignore = "slow"]
fn eager_equals_jit() {
    for_every_case(|case, rng| {
        let compiled = jit(case.f);
        for _ in 0..4 {
            let inputs = case.inputs(DType::F64, rng)?;
            let (eager, jitted) = ((case.f)(&inputs)?, compiled.call(&inputs)?);
            assert_eq!(eager.axes(), jitted.axes());
            assert_close(&eager, &jitted, TIGHT);
        }
        Ok(())
    });
}

#[test]
#[ignore = "slow"]
fn vmap_equals_a_loop_whichever_arguments_are_mapped() {
    for_every_case(|case, rng| {
        let (compiled, count) = (jit(case.f), case.inputs.len());
        let alone = (0..count).filter(|_| count > 1).map(Some);
        for only in alone.chain([None]) {
            let is_mapped = |index| only.is_none_or(|only| only == index);
            let mut samples = (0..5).map(|_| case.inputs(DType::F64, rng)).collect::<Result<Vec<_>>>()?;
            let (mut inputs, shared) = (stack(&samples)?, samples[0].clone());
            for index in (0..count).filter(|&index| !is_mapped(index)) {
                samples.iter_mut().chain([&mut inputs]).for_each(|sample| sample[index] = shared[index].clone());
            }
            let looped = samples.iter().map(|sample| compiled.call(sample)).collect::<Result<Vec<_>>>()?;
            let (mapped, looped) = (vmap("mapped", &inputs, case.f)?, NamedArray::stack("mapped", &looped)?);
            assert_eq!(mapped.axes(), looped.axes());
            assert_close(&mapped, &looped, TIGHT);
        }
        Ok(())
    });
}

#[test]
fn gradients_equal_finite_differences_for_every_element() {
    const STEP: f64 = 1e-6;
    for_every_case(|case, rng| {
        let (compiled, inputs) = (jit(case.f), case.inputs(DType::F64, rng)?);
        let output = compiled.call(&inputs)?;
        if !output.dtype().is_float() {
            return Ok(());
        }
        let weights: Vec<f64> = (0..output.size()).map(|_| rng.random_range(-1.0..1.0)).collect();
        let on_device = NamedArray::from_slice(&weights, output.axes())?;
        let gradient = grad(&inputs, |inputs| (case.f)(inputs)?.dot(&on_device, ..))?;
        for (index, input) in inputs.iter().enumerate().filter(|(_, input)| input.dtype().is_float()) {
            let nudged = |element: usize, by: f64| -> Result<f64> {
                let (mut values, mut inputs) = (input.to_vec::<f64>()?, inputs.clone());
                values[element] += by;
                inputs[index] = NamedArray::from_slice(&values, input.axes())?;
                Ok(compiled.call(&inputs)?.to_vec::<f64>()?.iter().zip(&weights).map(|(y, weight)| y * weight).sum())
            };
            let slopes =
                (0..input.size()).map(|element| Ok((nudged(element, STEP)? - nudged(element, -STEP)?) / (2.0 * STEP)));
            let expected = NamedArray::from_slice(&slopes.collect::<Result<Vec<_>>>()?, input.axes())?;
            assert_eq!(gradient[index].axes(), input.axes());
            assert_close(&gradient[index], &expected, Tolerance::new(1e-6, 1e-6));
        }
        Ok(())
    });
}

#[test]
#[ignore = "slow"]
fn vmap_of_grad_equals_grad_of_vmap() {
    for_every_case(|case, rng| {
        let inputs = stack(&[case.inputs(DType::F64, rng)?, case.inputs(DType::F64, rng)?])?;
        let loss = |inputs: &Vec<NamedArray>| (case.f)(inputs)?.cast(DType::F64)?.sin()?.sum(..);
        let inside = vmap("mapped", &inputs, |inputs| grad(inputs, loss))?;
        assert_close(&inside, &grad(&inputs, |inputs| vmap("mapped", inputs, loss)?.sum(..))?, TIGHT);
        Ok(())
    });
}

/// A cotangent times the derivative along a tangent is one number, whichever mode computes it.
#[test]
#[ignore = "slow"]
fn forward_mode_agrees_with_reverse_mode() {
    for_every_case(|case, rng| {
        let (inputs, tangents) = (case.inputs(DType::F64, rng)?, case.inputs(DType::F64, rng)?);
        let both = jit(|inputs: &Vec<NamedArray>, tangents: &Vec<NamedArray>| {
            let f = |inputs: &Vec<NamedArray>| (case.f)(inputs)?.cast(DType::F64);
            let ((value, slope), (same_value, pullback)) = (jvp(inputs, tangents, f)?, vjp(inputs, f)?);
            let cotangent = random::normal(&Key::new(0), value.axes(), DType::F64)?;
            let mut reverse = NamedArray::scalar(0.0f64);
            for (gradient, tangent) in
                pullback.call(&cotangent)?.iter().zip(tangents).filter(|(_, x)| x.dtype().is_float())
            {
                reverse = (reverse + gradient.dot(tangent, ..))?;
            }
            Ok([(value, slope.dot(&cotangent, ..)?), (same_value, reverse)])
        });
        let [forward, reverse] = both.call(&inputs, &tangents)?;
        assert_close(&forward, &reverse, Tolerance::new(1e-9, 1e-9));
        Ok(())
    });
}
