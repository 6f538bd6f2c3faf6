//! A caller's state survives: traces, donation, odd static values and deep nesting.

use std::sync::{Arc, OnceLock};

use axtree::arena::{Arena, Kind, Layout, pack};
use axtree::optim::Adam;
use axtree::prelude::*;
use axtree::{ErrorKind, Visitor, VisitorMut, remat, tree_map_in_place};

use crate::common::{array, assert_fails, floats};

fn weights() -> NamedArray {
    array(&[1.0f32, 2.0], [("i", 2)])
}

fn doubling() -> Jit<'static, fn(&mut NamedArray) -> NamedArray> {
    jit(|w: &mut NamedArray| {
        *w = (&*w * 2.0)?;
        w.sum(..)
    })
}

#[test]
fn every_way_to_update_outside_state_leaves_it_whole() -> Result<()> {
    let (mut w, step) = (weights(), doubling());
    let (mut optimizer, mut packed) = (Adam::new(0.5).init(&w)?, pack(&w)?);
    let mut arena = Arena::new(&Layout::new().add("w", Kind::fixed(), &w)?.add("h", Kind::time(0), &w)?, 1, 1)?;
    arena.write("w", &w)?;
    let x = NamedArray::scalar(3.0f32);
    for way in 0..6 {
        let mut change = |x: &NamedArray| match way {
            0 => step.call(&mut w).map(drop),
            1 => tree_map_in_place(&mut w, |w| w * x),
            2 => optimizer.update(&mut w, &weights()),
            3 => optimizer.set_learning_rate(x * 2.0),
            4 => arena.write("w", &(weights() * x)?),
            _ => packed.set_flat(DType::F32, &(packed.flat(DType::F32)? * x)?),
        };
        eval_shape(|| change(&x))?;
        let words = ["outside a traced function", "unchanged"];
        assert_fails(grad(&x, |x| change(x).map(|()| x.clone())), ErrorKind::NoValues, &words);
        assert_fails(vmap("i", &weights(), &mut change), ErrorKind::NoValues, &words);
        assert_fails(remat(|| change(&x)), ErrorKind::NoValues, &words);
    }
    assert_fails(eval_shape(|| arena.resize(9, 9)), ErrorKind::NoValues, &["Arena::resize", "unchanged"]);
    assert_eq!([floats(&w), floats(&arena.read("w")?), floats(packed.flat(DType::F32)?)], [[1.0, 2.0]; 3]);
    assert_eq!((optimizer.steps().item::<i32>()?, optimizer.learning_rate().item::<f32>()?, arena.time()), (0, 0.5, 1));
    Ok(())
}

#[test]
fn values_that_are_not_traced_replace_no_outside_state_under_eval_shape() -> Result<()> {
    let restore = jit(|w: &mut NamedArray, saved: &NamedArray| {
        *w = saved.clone();
        Ok(())
    });
    let (mut w, shape) = (weights(), NamedArray::placeholder([("i", 2)], DType::F32)?);
    for saved in [&shape, &weights().zeros_like()?] {
        eval_shape(|| restore.call(&mut w, saved))?;
    }
    assert_fails(remat(|| restore.call(&mut w, &shape)), ErrorKind::NoValues, &["unchanged"]);
    assert_eq!(floats(&w), [1.0, 2.0]);
    Ok(())
}

#[test]
fn a_traced_function_updates_its_own_clone_of_outside_state() -> Result<()> {
    let (w, step) = (weights(), doubling());
    let twice = jit(|| {
        let mut own = w.clone();
        step.call(&mut own)?;
        step.call(&mut own)
    });
    assert_eq!((twice.call()?.item::<f32>()?, floats(&w)), (12.0, vec![1.0, 2.0]));
    Ok(())
}

#[test]
fn the_state_of_an_outer_trace_is_outside_an_inner_one() {
    let step = doubling();
    let outer = jit(|w: &mut NamedArray| remat(|| step.call(w)));
    assert_fails(outer.call(&mut weights()), ErrorKind::NoValues, &["outside a traced function"]);
}

#[derive(Clone)]
struct Shared(Arc<NamedArray>);

impl Tree for Shared {
    fn visit<'t>(&'t self, visitor: &mut Visitor<'t, '_>) -> Result<()> {
        visitor.inner(&*self.0)
    }

    fn visit_mut<'t>(&'t mut self, visitor: &mut VisitorMut<'t, '_>) -> Result<()> {
        visitor.inner(Arc::<NamedArray>::make_mut(&mut self.0))
    }
}

#[test]
fn a_leaf_that_is_shared_through_an_arc_is_not_donated() -> Result<()> {
    let step = jit(|tree: &mut Shared| tree_map(&*tree, |x| x * 2.0).map(|new| *tree = new));
    let mut tree = Shared(Arc::new(weights()));
    for expected in [[1.0, 2.0], [2.0, 4.0]] {
        let kept = tree.clone();
        step.call(&mut tree)?;
        assert_eq!(floats(&kept.0), expected);
    }
    assert_eq!(floats(&tree.0), [4.0, 8.0]);
    Ok(())
}

#[derive(Clone, Tree)]
struct Setting<T: axtree::Static>(#[tree(static)] T);

#[test]
fn the_sign_of_a_zero_inside_a_static_makes_another_program() -> Result<()> {
    fn check<T: axtree::Static>(wrap: fn(f64) -> T, unwrap: fn(&T) -> f64) -> Result<()> {
        let zero = jit(|setting: &Setting<T>| Ok(NamedArray::scalar(unwrap(&setting.0))));
        for value in [0.0f64, -0.0, 0.0, -0.0] {
            assert_eq!(zero.call(&Setting(wrap(value)))?.item::<f64>()?.to_bits(), value.to_bits());
        }
        assert_eq!(zero.traces(), 2);
        Ok(())
    }
    check(Some, |value| value.unwrap())?;
    check(|zero| vec![10.0, zero], |values| values[1])?;
    check(|zero| ("0.0", [0.0, zero as f32]), |value| value.1[1].into())?;
    check(|zero| -1.0..zero, |range| range.end)
}

#[test]
fn a_function_can_ask_about_itself_and_wait_for_another_caller_while_it_is_traced() -> Result<()> {
    type Function = Jit<'static, fn(&NamedArray) -> NamedArray>;
    static COUNT: OnceLock<Function> = OnceLock::new();
    let count = COUNT.get_or_init(|| {
        jit(|x: &NamedArray| {
            let this = COUNT.get().unwrap();
            if x.size() > 1 {
                std::thread::spawn(|| this.call(&NamedArray::scalar(0))).join().unwrap()?;
            }
            assert_eq!(this.retrace_reason(), None);
            Ok(NamedArray::scalar(this.traces() as i32))
        })
    });
    assert_eq!((count.call(&weights())?.item::<i32>()?, count.traces()), (1, 2));
    Ok(())
}

#[derive(Clone, Debug, Tree)]
struct Link {
    value: NamedArray,
    next: Option<Box<Link>>,
}

fn chain(links: usize) -> Link {
    let link = |next: Option<Link>| Link { value: NamedArray::scalar(1.0f32), next: next.map(Box::new) };
    (1..links).fold(link(None), |next, _| link(Some(next)))
}

#[test]
fn a_tree_is_refused_past_the_limit_on_depth() -> Result<()> {
    // Each link is three levels.
    let deepest = chain(342);
    let (leaves, structure) = tree_flatten(&jit(|link: &Link| Ok(link.clone())).call(&deepest)?)?;
    assert_eq!(tree_leaves(&tree_unflatten::<Link>(&structure, leaves)?)?.len(), 342);
    for links in [343, 200_000] {
        let mut deep = chain(links);
        let results = [
            tree_leaves(&deep).map(drop),
            tree_flatten(&deep).map(drop),
            tree_map(&deep, |x| Ok(x.clone())).map(drop),
            tree_map_in_place(&mut deep, |x| Ok(x.clone())),
            tree_zip_map([&deep, &deep], |[x, _]| Ok(x.clone())).map(drop),
            partition(&deep, |_, _| true).map(drop),
            resize_axis(&deep, "i", 2, Fill::zeros()).map(drop),
            Adam::new(0.1).init(&deep).map(drop),
            grad(&deep, |link| Ok(link.value.clone())).map(drop),
            jit(|_: &Link| Ok(())).call(&deep),
            jit(|_: &Link| Ok(())).lower(&deep).map(drop),
        ];
        // Its own `Drop` would overflow the stack too.
        std::mem::forget(deep);
        results.into_iter().for_each(|result| assert_fails(result, ErrorKind::Structure, &["1024 levels"]));
    }
    Ok(())
}

#[test]
fn transforms_are_refused_past_the_limit_on_depth() -> Result<()> {
    fn nested(x: &NamedArray, depth: usize) -> Result<NamedArray> {
        match depth % 3 {
            _ if depth == 0 => x * 2.0,
            0 => jit(|x: &NamedArray| nested(x, depth - 1)).call(x),
            1 => remat(|| nested(x, depth - 1)),
            _ => fold("once", x, &NamedArray::zeros([("once", 1)], DType::F32)?, |x, _| nested(x, depth - 1)),
        }
    }
    let x = NamedArray::scalar(3.0f32);
    assert_fails(nested(&x, 1_000_000), ErrorKind::InvalidArgument, &["nested more than 100"]);
    assert_eq!(nested(&x, 100)?.item::<f32>()?, 6.0);
    Ok(())
}
