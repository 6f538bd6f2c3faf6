//! Errors and programs point at the user's line, and operations chain through a `Result`.

use axtree::arena::{Arena, Layout};
use axtree::nn::{self, Linear};
use axtree::optim::Sgd;
use axtree::prelude::*;
use axtree::{Chain, Error, ErrorKind, Ragged, named_scope, while_loop};

use crate::common::{Lm, counting, floats};

/// Asserts that `result` is an error that names, once, the line of this call.
#[track_caller]
fn fails_here<T>(result: Result<T>) {
    let (error, here) = (result.err().unwrap(), std::panic::Location::caller());
    assert_eq!(error.location().map(|place| (place.file(), place.line())), Some((here.file(), here.line())), "{error}");
    assert_eq!(error.to_string().matches(&format!("(at {}:{}:", here.file(), here.line())).count(), 1, "{error}");
}

#[test]
fn an_error_names_the_line_of_the_call() -> Result<()> {
    let (x, whole) = (counting(&[("i", 2)]), NamedArray::scalar(1));
    let linear = Linear::init([("embed", 2)], [("out", 2)], &Key::new(0))?;
    fails_here(&x * &whole);
    fails_here(0.5 * &whole);
    fails_here(!&x);
    fails_here(whole.exp());
    fails_here(x.lt(&whole));
    fails_here(x.mean("j"));
    fails_here(x.item::<f32>());
    fails_here(x.top_k("i", 3));
    fails_here(x.sin().add(&whole));
    fails_here(x.sin().take("i", 7));
    fails_here(nn::gelu(&whole));
    fails_here(linear.forward(&x));
    fails_here(random::normal(&Key::new(0), (), DType::I32));
    fails_here(tree_map(&whole, NamedArray::sin));
    fails_here(grad(&x, |x| Ok(x.clone())));
    fails_here(vmap("j", &x, |x| x.sin()));
    fails_here(jit(NamedArray::sin).call(&whole));
    fails_here(resize_axis(&x, "j", 3, Fill::zeros()));
    fails_here(Sgd::new(0.1).init(&whole));
    fails_here(Ragged::from_offsets(&x, &x, "i"));
    fails_here(Arena::new(&Layout::new(), 1, 1)?.read("none"));
    Ok(())
}

#[test]
fn the_innermost_of_the_users_lines_wins() {
    let (model, ids) = (Lm::new(), NamedArray::scalar(0.5f32));
    let error = jit(|model: &Lm| grad(model, |model| model.loss(&ids))).call(&model).unwrap_err();
    assert!(error.location().unwrap().file().ends_with("common.rs"), "{error}");

    let line = line!() + 1;
    let double = |x: &NamedArray| while_loop(x, |x| x.lt(9.0), |x| x * 2.0);
    assert_eq!(grad(&ids, double).unwrap_err().location().unwrap().line(), line);
    assert_eq!(grad(&ids, |_| Err(Error::other("mine"))).unwrap_err().to_string(), "mine");
}

#[test]
fn an_escaped_value_says_where_it_was_made() -> Result<()> {
    let (mut escaped, line) = (Vec::new(), line!() + 1);
    grad(&counting(&[("i", 2)]), |x| escaped.push_mut(x.softmax("i")?).sum(..))?;
    let error = escaped[0].exp().unwrap_err();
    assert!(error.to_string().contains(&format!("made at {}:{line}:", file!())), "{error}");
    assert_eq!((error.kind(), error.location().unwrap().line()), (ErrorKind::NoValues, line + 1));
    Ok(())
}

#[test]
fn a_program_carries_lines_and_scopes_through_vmap_and_grad() -> Result<()> {
    let line = line!() + 1;
    let layer = |x: &NamedArray| named_scope("block", || named_scope("\"é loc(\n", || x.sin()));
    let step = jit(|x: &NamedArray| grad(x, |x| vmap("i", x, layer)?.sum(..)));
    let x = counting(&[("i", 1)]);
    let text = step.lower(&x)?.stablehlo()?;
    let expected = format!(r#" loc("block/\22\C3\A9 loc(\0A/cosine"("{}":{line}:"#, file!());
    assert!(text.contains(&expected), "{text}");
    assert_eq!(floats(&step.call(&x)?), [1.0]);
    Ok(())
}

#[test]
fn a_chain_gives_what_the_operators_give() -> Result<()> {
    let n = NamedArray::from_slice(&[7, -9], [("i", 2)])?;
    assert_eq!(n.add(3).sub(&n).mul(n.neg()).div(2).rem(7).to_vec::<i32>()?, [-3, 6]);
    assert_eq!(n.bitand(6).bitor(1).bitxor(&n).not().to_vec::<i32>()?, [!0, !(7 ^ -9)]);
    let error = n.sum("j").exp().add(n.sum("k")).unwrap_err();
    assert!(error.to_string().starts_with("sum: no axis `j`"), "{error}");
    Ok(())
}

/// What a program could write before there was a `Chain`.
mod without_the_trait {
    use std::ops::{Add, Neg};

    use axtree::prelude::*;

    trait Mine {
        fn exp(self) -> usize;
    }

    impl Mine for Result<NamedArray> {
        fn exp(self) -> usize {
            self.map_or(0, |array| array.size())
        }
    }

    #[test]
    fn a_programs_own_methods_and_the_standard_traits_are_not_ambiguous() {
        let x = NamedArray::scalar(1.0f32);
        assert_eq!((&x).add((&x).neg()).exp(), 1);
    }
}
