//! `jit`, `vmap`, `scan`, `grad` and `eval_shape` on trees. `primitives` checks their values.

use std::sync::Mutex;

use axtree::prelude::*;
use axtree::{ErrorKind, Tolerance, assert_close, remat, value_and_grad_with_aux};

use crate::common::*;

fn ids() -> NamedArray {
    array(&[0, 3, 4], [("position", 3)])
}

fn train(model: &mut Lm, ids: &NamedArray) -> Result<NamedArray> {
    let (loss, grads) = value_and_grad(&*model, |m| m.loss(ids))?;
    *model = tree_zip_map([&*model, &grads], |[p, g]| p - g * 0.1)?;
    Ok(loss)
}

#[test]
fn a_jitted_step_updates_in_place_and_equals_the_eager_one() -> Result<()> {
    let step: Jit<'static, fn(&mut Lm, &NamedArray) -> NamedArray> = jit(train);
    let (mut jitted, mut eager, mut losses) = (Lm::new(), Lm::new(), Vec::new());
    for _ in 0..5 {
        losses.push(step.call(&mut jitted, &ids())?.item::<f32>()?);
        train(&mut eager, &ids())?;
    }
    assert_close(&jitted, &eager, Tolerance::default());
    assert!(losses.is_sorted_by(|a, b| a > b), "{losses:?}");
    assert_eq!(step.traces(), 1);
    assert_eq!(step.lower(&jitted, &ids())?.stablehlo()?.matches("tf.aliasing_output").count(), 3);
    Ok(())
}

#[test]
fn arrays_that_others_hold_survive_an_update() -> Result<()> {
    let add = jit(|sums: &mut [NamedArray; 2], x: &NamedArray| axtree::tree_map_in_place(sums, |sum| sum + x));
    let x = counting(&[("i", 3)]);
    let mut sums = [x.clone(), x.clone()];
    add.call(&mut sums, &x)?;
    let renamed = sums[0].rename("i", "j")?;
    add.call(&mut sums, &x)?;
    add.call(&mut sums, &x)?;
    assert_eq!((floats(&x), floats(&renamed)), (vec![0.0, 1.0, 2.0], vec![0.0, 2.0, 4.0]));
    assert_eq!(sums.each_ref().map(floats), [[0.0, 4.0, 8.0]; 2]);
    assert_eq!(add.traces(), 1);
    Ok(())
}

#[test]
fn old_values_that_a_function_returns_or_moves_are_not_donated() -> Result<()> {
    let shift = jit(|pair: &mut (NamedArray, NamedArray)| {
        let oldest = pair.1.clone();
        *pair = ((&pair.0 + 1.0)?, pair.0.clone());
        Ok(oldest)
    });
    let mut pair = (counting(&[("i", 1)]), array(&[-1.0f32], [("i", 1)]));
    let returned = [shift.call(&mut pair)?, shift.call(&mut pair)?, shift.call(&mut pair)?];
    assert_eq!(
        (returned.each_ref().map(|x| floats(x)[0]), floats(&pair.0)[0], floats(&pair.1)[0]),
        ([-1.0, 0.0, 1.0], 3.0, 2.0)
    );
    Ok(())
}

#[test]
fn untouched_leaves_pass_through_uncopied() -> Result<()> {
    let mut model = Lm::new();
    let weight = model.blocks.stacked().weight.clone();
    jit(|model: &mut Lm| (&model.embed * 2.0).map(|embed| model.embed = embed)).call(&mut model)?;
    assert!(model.blocks.stacked().weight.shares_memory(&weight));
    Ok(())
}

#[test]
fn a_function_may_change_the_structure_of_its_argument() -> Result<()> {
    let untie = jit(|model: &mut Lm| {
        *model =
            resize_axis(&Lm { head: Some(model.embed.clone()), eps: 0.25, ..model.clone() }, "vocab", 4, Fill::mean())?;
        Ok(())
    });
    for _ in 0..2 {
        let mut model = Lm::new();
        untie.call(&mut model)?;
        assert_eq!((model.vocab.size(), model.eps), (4, 0.25));
        assert_eq!(floats(&model.head.unwrap()), floats(&Lm::new().embed)[..8]);
    }
    Ok(())
}

#[test]
fn a_failed_call_changes_nothing() {
    let broken = jit(|model: &mut Lm| {
        model.embed = (&model.embed * 2.0)?;
        model.embed.sum("vocb")
    });
    let mut model = Lm::new();
    assert_fails(broken.call(&mut model), ErrorKind::Axis, &["`vocb`"]);
    assert_fails(jit(train).call(&mut model, &eval_shape(|| Ok(ids())).unwrap()), ErrorKind::NoValues, &["shape"]);
    assert_close(&model, &Lm::new(), Tolerance::EXACT);
}

#[test]
fn a_function_says_why_it_was_traced_again() -> Result<()> {
    let (loss, model) = (jit(Lm::loss), Lm::new());
    loss.call(&model, &ids())?;
    loss.call(&tree_map(&model, |x| x * 2.0)?, &ids())?;
    assert_eq!((loss.traces(), loss.retrace_reason()), (1, None));
    loss.call(&model, &ids().slice("position", ..2)?)?;
    assert_eq!(loss.retrace_reason().unwrap(), "at `1`: i32[position=3] became i32[position=2]");
    loss.call(&Lm { eps: 0.5, ..model.clone() }, &ids())?;
    assert_eq!(loss.retrace_reason().unwrap(), "at `0.eps`: 1e-5 became 0.5");
    loss.call(&model, &ids())?;
    assert_eq!(loss.traces(), 3);
    Ok(())
}

#[test]
fn static_floats_compare_by_bits_and_other_statics_must_equal_themselves() -> Result<()> {
    #[derive(Clone, Tree)]
    struct Setting<T>(#[tree(static)] T);

    let inverse = jit(|setting: &Setting<f32>| NamedArray::scalar(1.0f32) / setting.0);
    let results = [0.0, -0.0, f32::NAN, f32::NAN].map(|x| inverse.call(&Setting(x)).unwrap().item::<f32>().unwrap());
    assert_eq!((results[0], results[1], inverse.traces()), (f32::INFINITY, f32::NEG_INFINITY, 3));
    let unequal = jit(|_: &Setting<Vec<f32>>| Ok(())).call(&Setting(vec![f32::NAN]));
    assert_fails(unequal, ErrorKind::Structure, &["not equal to itself"]);
    Ok(())
}

#[test]
fn boxed_objects_of_different_types_do_not_share_a_program() -> Result<()> {
    trait Activation: Tree {
        fn apply(&self, x: &NamedArray) -> Result<NamedArray>;
    }
    axtree::tree_object!(Activation);
    #[derive(Clone, Tree)]
    struct Times<const N: i32>;
    impl<const N: i32> Activation for Times<N> {
        fn apply(&self, x: &NamedArray) -> Result<NamedArray> {
            x * N
        }
    }

    #[allow(clippy::borrowed_box, reason = "an argument of `jit` is a sized tree")]
    let apply = jit(|f: &Box<dyn Activation>, x: &NamedArray| f.apply(x));
    for (f, expected) in [(Box::new(Times::<2>) as Box<dyn Activation>, 10), (Box::new(Times::<3>), 15)] {
        assert_eq!(apply.call(&f, &NamedArray::scalar(5))?.item::<i32>()?, expected);
    }
    Ok(())
}

#[test]
fn jit_takes_no_argument_or_six_and_nests() -> Result<()> {
    type A = NamedArray;
    let inner = jit(|a: &mut A, b: &A, c: &A, d: &mut A, e: &A, f: &A| {
        std::mem::swap(a, d);
        b + c + e + f
    });
    let outer = jit(|| {
        let [mut a, b, c, mut d, e, f] = [1, 2, 3, 4, 5, 6].map(NamedArray::scalar);
        Ok([inner.call(&mut a, &b, &c, &mut d, &e, &f)?, a, d])
    });
    assert_eq!(outer.call()?.map(|x| x.item::<i32>().unwrap()), [16, 4, 1]);
    Ok(())
}

#[test]
fn captured_arrays_are_arguments_and_not_constants() -> Result<()> {
    let table = counting(&[("i", 1000)]);
    let scaled = jit(|by: &NamedArray| (&table * by)?.sum(..));
    assert_eq!(scaled.call(&NamedArray::scalar(2.0f32))?.item::<f32>()?, 999_000.0);
    let text = scaled.lower(&NamedArray::scalar(2.0f32))?.stablehlo()?;
    assert!(text.lines().any(|line| line.contains("@main") && line.contains("tensor<1000xf32>")) && text.len() < 2000);
    Ok(())
}

#[test]
fn a_traced_value_cannot_be_read_or_escape() -> Result<()> {
    let x = NamedArray::scalar(1.0f32);
    let read = jit(|x: &NamedArray| x.item::<f32>().map(drop)).call(&x);
    assert_fails(read, ErrorKind::NoValues, &["traced", "inside `jit`"]);
    let stash = Mutex::new(Vec::new());
    jit(|x: &NamedArray| (x + 1.0).map(|y| stash.lock().unwrap().push(y))).call(&x)?;
    let escaped = stash.into_inner().unwrap().remove(0);
    assert_fails(&escaped + 1.0, ErrorKind::NoValues, &["escaped"]);
    assert_fails(jit(|x: &NamedArray| x + &escaped).call(&x), ErrorKind::NoValues, &["escaped"]);
    assert_fails(jit(|x: &NamedArray| Ok(x.clone())).call(&escaped), ErrorKind::NoValues, &["escaped"]);
    Ok(())
}

#[test]
fn a_panic_inside_a_trace_leaves_the_thread_usable() -> Result<()> {
    let x = counting(&[("i", 2)]);
    let panics = || vmap("i", &x, |_| -> Result<()> { panic!("on purpose") });
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(panics)).is_err());
    assert_eq!(floats(&(&x + 1.0)?), [1.0, 2.0]);
    Ok(())
}

#[test]
fn sixteen_threads_share_one_model_and_one_jit() -> Result<()> {
    let (step, model) = (jit(train), Lm::new());
    let run = |thread: i32, step: &dyn Fn(&mut Lm, &NamedArray) -> Result<NamedArray>| -> Result<Lm> {
        let (mut own, ids) = (model.clone(), array(&[thread % 5, thread / 5, 1], [("position", 3)]));
        (0..20).try_for_each(|_| step(&mut own, &ids).map(drop))?;
        Ok(own)
    };
    let results: Vec<Lm> = std::thread::scope(|scope| {
        let (run, step) = (&run, &step);
        let threads: Vec<_> =
            (0..16).map(|thread| scope.spawn(move || run(thread, &|model, ids| step.call(model, ids)))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Result<_>>()
    })?;
    for (thread, result) in (0..).zip(&results) {
        assert_close(result, &run(thread, &train)?, Tolerance::new(1e-4, 1e-4));
    }
    assert_eq!(step.traces(), 1);
    assert_close(&model, &Lm::new(), Tolerance::EXACT);
    Ok(())
}

#[test]
fn eval_shape_gives_shapes_that_cannot_be_read() -> Result<()> {
    let shapes = eval_shape(|| Lm::init(&Key::new(0)))?;
    assert_eq!(axtree::tree_structure(&shapes)?, axtree::tree_structure(&Lm::new())?);
    assert!(shapes.loss(&ids())?.is_placeholder());
    assert_fails(shapes.embed.to_vec::<f32>(), ErrorKind::NoValues, &["no values"]);
    Ok(())
}

#[test]
fn the_mapped_axis_cannot_collide_with_the_bodys() -> Result<()> {
    let x = counting(&[("i", 2), ("#0", 2)]);
    // Inside, `i` is first the captured array's own axis, and then the name of the other one.
    let result = vmap("i", &x, |row| (&x * row)?.sum(..)? + vmap("i", &row.rename("#0", "i")?, |x| x * x)?.sum("i"))?;
    assert_eq!(floats(&result), [4.0 + 1.0, 16.0 + 13.0]);
    assert_fails(vmap("i", &x, |_| Ok(x.clone())), ErrorKind::Axis, &["already has the mapped axis"]);
    assert_fails(vmap("j", &x, |x| Ok(x.clone())), ErrorKind::Axis, &["no axis `j`; the tree has i, #0"]);
    assert_fails(
        vmap("i", &(x, counting(&[("i", 3)])), |_| Ok(())),
        ErrorKind::Axis,
        &["`1` has i=3, but `0` has i=2"],
    );
    Ok(())
}

#[test]
fn vmap_does_not_copy_shared_weights() -> Result<()> {
    let layer = jit(|x: &NamedArray, w: &NamedArray| vmap("batch", x, |x| x.dot(w, "in")));
    let text = layer.lower(&counting(&[("batch", 7), ("in", 2)]), &counting(&[("in", 2), ("out", 3)]))?.stablehlo()?;
    assert!(!text.contains("broadcast"), "{text}");
    Ok(())
}

#[test]
fn the_program_of_a_loop_and_its_gradient_does_not_grow_with_depth() -> Result<()> {
    let lines = |layers| -> Result<usize> {
        let model = resize_axis(&eval_shape(|| Lm::init(&Key::new(0)))?, "layer", layers, Fill::zeros())?;
        Ok(jit(train).lower(&model, &ids())?.stablehlo()?.lines().count())
    };
    assert_eq!(lines(40)?, lines(400)?);
    Ok(())
}

#[test]
fn scan_realigns_the_carry_and_refuses_one_that_changes() -> Result<()> {
    let (init, steps) = (counting(&[("a", 2), ("b", 2)]), counting(&[("time", 3)]));
    let last = fold("time", &init, &steps, |carry, x| carry.rearrange(["b", "a"]) + x)?;
    assert_eq!((last.axes(), floats(&last)), (init.axes(), vec![3.0, 4.0, 5.0, 6.0]));
    assert_fails(
        fold("time", &vec![init.clone()], &steps, |c, _| Ok(vec![c[0].sum("a")?])),
        ErrorKind::Structure,
        &["carry", "`0`", "f32[b=2]"],
    );
    assert_fails(fold("time", &init, &steps, |carry, _| carry.cast(DType::F16)), ErrorKind::DType, &["carry", "f16"]);
    Ok(())
}

#[test]
fn a_loop_body_may_use_the_name_of_the_loops_axis() -> Result<()> {
    // Each step multiplies by the sum of the squares, so the result is h (Σ x²)².
    let x = array(&[1.0f32, 2.0], [("i", 2)]);
    let f = |x: &NamedArray| fold("i", &NamedArray::scalar(1.0f32), x, |h, _| (x * h)?.exp()?.log()?.dot(x, "i"));
    assert_close(&grad(&x, f)?, &array(&[20.0f32, 40.0], [("i", 2)]), Tolerance::default());
    Ok(())
}

#[test]
fn gradients_of_other_leaves_are_zero_and_parts_get_only_their_own() -> Result<()> {
    let tree = (NamedArray::scalar(3.0f32), NamedArray::scalar(2), Key::new(9), NamedArray::scalar(1.0f32));
    let ((value, aux), grads) = value_and_grad_with_aux(&tree, |t| Ok(((&t.0 * t.1.cast(DType::F32))?, (&t.1 + 1)?)))?;
    assert_eq!((value.item::<f32>()?, aux.item::<i32>()?), (6.0, 3));
    assert_eq!(
        (grads.0.item::<f32>()?, grads.1.item::<i32>()?, grads.2.seed()?.item::<u64>()?, grads.3.item::<f32>()?),
        (2.0, 0, 0, 0.0)
    );

    let model = Lm::new();
    let (blocks, rest) = partition(&model, |path, _| path.starts_with("blocks"))?;
    let partial = grad(&blocks, |blocks| combine(blocks, &rest)?.loss(&ids()))?;
    let whole = grad(&model, |model| model.loss(&ids()))?;
    assert_close(&partial, &partition(&whole, |path, _| path.starts_with("blocks"))?.0, Tolerance::default());
    Ok(())
}

#[test]
fn gradients_stop_nest_and_keep_the_dtype() -> Result<()> {
    let x = NamedArray::scalar(3.0f32);
    assert_eq!(grad(&x, |x| x * x.stop_gradient())?.item::<f32>()?, 3.0);
    assert_eq!(grad(&x, |x| grad(x, |x| grad(x, |x| x.pow(4))))?.item::<f32>()?, 72.0);
    // The inner gradient is by y alone, though y and x have one value.
    assert_eq!(grad(&x, |x| x * grad(x, |y| x + y))?.item::<f32>()?, 1.0);
    let cube = jit(|x: &NamedArray| x.pow(3));
    assert_eq!(grad(&x, |x| cube.call(x))?.item::<f32>()?, 27.0);
    assert_eq!(grad(&x.cast(DType::BF16)?, |x| x.cast(DType::F32)?.square())?.item::<axtree::bf16>()?.to_f32(), 6.0);
    assert_fails(grad(&counting(&[("i", 2)]), |x| Ok(x.clone())), ErrorKind::Axis, &["scalar", "f32[i=2]"]);
    assert_fails(grad(&x, |x| x.cast(DType::I32)), ErrorKind::DType, &["float"]);
    Ok(())
}

#[test]
fn remat_computes_again_what_a_loop_would_save() -> Result<()> {
    // The value inside a step has 11 elements, and there are 50 steps.
    let saves = |recompute: bool| -> Result<bool> {
        let inner = |h: &NamedArray, x: &NamedArray| (x * h)?.pad("i", 0, 9, 0.0)?.tanh()?.sum(..);
        let step = |h: &NamedArray, x: &NamedArray| if recompute { remat(|| inner(h, x)) } else { inner(h, x) };
        let gradient = jit(|x: &NamedArray| grad(x, |x| fold("time", &NamedArray::scalar(1.0f32), x, step)));
        Ok(gradient.lower(&counting(&[("time", 50), ("i", 2)]))?.stablehlo()?.contains("tensor<50x11xf32>"))
    };
    assert_eq!((saves(false)?, saves(true)?), (true, false));
    Ok(())
}
