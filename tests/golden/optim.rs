use std::collections::BTreeMap;

use axtree::Tolerance;
use axtree::optim::{Adam, Optimizer, Sgd, global_norm};
use axtree::prelude::*;
use serde_json::Value;

use crate::cases::*;

type Params = BTreeMap<String, NamedArray>;

fn optimizer(case: &Value, params: &Params) -> Result<Optimizer> {
    let setting = |name: &str| float(&case["settings"][name]);
    let rate = setting("learning_rate");
    let adam = || Adam::new(rate).betas(setting("b1"), setting("b2")).eps(setting("eps"));
    let sgd = || Sgd::new(rate).momentum(setting("momentum"));
    let adamw = || adam().weight_decay(setting("weight_decay"));
    match (text(&case["optimizer"]), case["clip_global_norm"].as_f64()) {
        ("sgd", None) => sgd().init(params),
        ("sgd", Some(norm)) => sgd().clip_norm(norm).init(params),
        ("adam", None) => adam().init(params),
        ("adam", Some(norm)) => adam().clip_norm(norm).init(params),
        ("adamw", None) => adamw().init(params),
        ("adamw", Some(norm)) => adamw().clip_norm(norm).init(params),
        (other, _) => panic!("unknown optimizer {other}"),
    }
}

#[test]
fn optimizers_take_the_steps_of_optax() {
    each("grad", "optimizers", |case| {
        let (curvature, target, mut params) =
            (arrays(&case["curvature"]), arrays(&case["target"]), arrays(&case["init"]));
        let loss = |params: &Params| {
            let terms = tree_zip_map([params, &target, &curvature], |[p, t, c]| ((p - t)?.square() * c)?.sum(..))?;
            terms.values().try_fold(NamedArray::scalar(0.0f32), |sum, term| sum + term)? * 0.5
        };
        let step = jit(|params: &mut Params, optimizer: &mut Optimizer| {
            let (loss, grads) = value_and_grad(&*params, loss)?;
            optimizer.update(params, &grads)?;
            Ok([loss, global_norm(&grads)?])
        });
        let mut optimizer = optimizer(case, &params)?;
        for expected in items(&case["steps"]) {
            let figures = ["loss", "grad_norm"].map(|name| NamedArray::scalar(float(&expected[name]) as f32));
            assert_matches(&step.call(&mut params, &mut optimizer)?, &figures, Tolerance::default());
            assert_matches(&params, &arrays(&expected["params"]), Tolerance::default());
        }
        Ok(())
    });
}
