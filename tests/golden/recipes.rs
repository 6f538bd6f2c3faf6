//! The optimizers of `tests/peers/golden_optimizers.py`, by name.

use axtree::optim::{Adafactor, Adam, Group, Lion, Muon, Optimizer, Recipe, Rule, Schedule, Settings, Sgd, Step};
use axtree::prelude::*;
use axtree::{Path, Tolerance, tree_map_with_path};

use crate::cases::*;

/// It has moments, a bias correction, and a norm that is each layer's own.
#[derive(Debug, PartialEq)]
struct Lamb;

impl Rule for Lamb {
    fn moments(&self, param: &[Axis]) -> Vec<Vec<Axis>> {
        vec![param.to_vec(); 2]
    }

    fn direction(&self, step: &Step, moments: &mut [NamedArray]) -> Result<NamedArray> {
        let average = |moment: &mut NamedArray, value: &NamedArray, beta: f64| {
            *moment = ((&*moment * beta)? + value * (1.0 - beta))?;
            &*moment / -(step.count(moment)? * beta.ln())?.expm1()?
        };
        let square = average(&mut moments[1], &step.grad.square()?, 0.999)?;
        let adam = (average(&mut moments[0], step.grad, 0.9)? / (square.sqrt()? + 1e-6))?;
        &adam * (step.param.norm()? / adam.norm())
    }
}

fn schedule(name: &str) -> Schedule {
    match name {
        "warmup" => Schedule::warmup(4),
        "linear" => Schedule::linear(2.0, 0.5, 7),
        "cosine" => Schedule::cosine(2.0, 0.5, 9),
        "warmup_cosine" => Schedule::warmup(2).then(Schedule::cosine(1.0, 0.1, 6)),
        "joined" => {
            Schedule::linear(1.0, 1.0, 3).then(Schedule::cosine(0.5, 0.0, 4).then(Schedule::linear(3.0, 1.0, 2)))
        }
        other => panic!("unknown schedule {other}"),
    }
}

fn is(name: &'static str) -> impl Fn(&Path, &NamedArray) -> bool {
    move |path, _| path.contains(name)
}

fn recipe(name: &str) -> Recipe {
    let (adamw, decaying) = (Adam::new(0.1).weight_decay(0.1), schedule("warmup_cosine"));
    let factored = Adafactor::new(0.1).min_size_to_factor(3);
    match name {
        "nesterov" => Recipe::new(Sgd::new(0.1).momentum(0.8).nesterov()),
        "lion" => Recipe::new(Lion::new(0.1)),
        "lion_tuned" => {
            Recipe::new(Lion::new(0.1).betas(0.7, 0.8).weight_decay(0.2).decay_only(|path, _| !path.contains("gain")))
        }
        "muon" => Recipe::new(Muon::new(0.1).inputs("feature")),
        "muon_tuned" => {
            Recipe::new(Muon::new(0.1).inputs("feature").momentum(0.8).consistent_rms(0.2).weight_decay(0.1))
        }
        "adafactor" => Recipe::new(Adafactor::new(0.1)),
        "adafactor_factored" => Recipe::new(factored.weight_decay(0.2)),
        "adafactor_tuned" => {
            Recipe::new(factored.min_size_to_factor(4).decay_exponent(0.6).clip_rms(0.5).without_parameter_scale())
        }
        "adafactor_unclipped" => Recipe::new(factored.clip_rms(f64::INFINITY)),
        "own_rule" => Recipe::new(Settings::new(Lamb, 0.1)),
        "schedule" => Recipe::new(adamw.schedule(&decaying)),
        "groups_by_path" => Recipe::new(adamw)
            .group(Group::new("table", Sgd::new(0.3).momentum(0.5).clip_norm(2.0)).only(is("table")))
            .group(Group::new("matrices", Muon::new(0.2).schedule(&decaying)).only(is("up")))
            .clip_norm(10.0),
        "groups_by_layer" => Recipe::new(adamw)
            .group(Group::new("first", Sgd::new(0.3).clip_norm(1.0)).layers("layer", ..1))
            .group(Group::new("slow", Adam::new(0.01)).only(is("up")).layers("layer", ..=1))
            .group(Group::new("last", factored).only(is("up")).layers("layer", 2..)),
        "accumulation" => Recipe::new(adamw.schedule(&decaying).clip_norm(5.0)).accumulate(2),
        "average" => Recipe::new(Adam::new(0.1)).average(0.7),
        "skipping" => Recipe::new(Adam::new(0.1).schedule(&decaying)).skip_non_finite(),
        // The scale is taken out again, however it changes meanwhile.
        "skipping_accumulation" => Recipe::new(Adam::new(0.1)).accumulate(3).loss_scaling(1024.0, 2),
        other => panic!("unknown optimizer {other}"),
    }
}

#[test]
#[ignore = "slow"]
fn recipes_take_the_steps_of_optax() {
    let inputs = file("optimizers");
    each("optimizers", "optimizers", |case| {
        let mut params = tree(&inputs["start"][0]);
        let mut optimizer = recipe(text(&case["name"])).init(&params)?;
        let step = jit(|optimizer: &mut Optimizer, params: &mut Node, grads: &Node, damage: &NamedArray| {
            let scaled = tree_map(grads, |grad| grad * optimizer.loss_scale())?;
            let spoil =
                |path: &Path, grad: &NamedArray| if path.contains("bias") { grad + damage } else { Ok(grad.clone()) };
            optimizer.update(params, &tree_map_with_path(&scaled, spoil)?)
        });
        let spoiled = items(&case["spoiled"]);
        for (index, grads) in items(&inputs["grads"]).iter().enumerate() {
            let damage = if spoiled.contains(&index.into()) { f32::INFINITY } else { 0.0 };
            step.call(&mut optimizer, &mut params, &tree(grads), &NamedArray::scalar(damage))?;
        }
        assert_matches(&params, &tree(&case["params"]), Tolerance::default());
        assert_eq!((step.traces(), optimizer.skipped().item::<i32>()?), (1, spoiled.len() as i32));
        if let Some(average) = case.get("average") {
            assert_matches(&optimizer.averaged(&params)?, &tree(average), Tolerance::default());
        }
        Ok(())
    });
}

#[test]
fn schedules_have_the_values_of_optax() {
    each("optimizers", "schedules", |case| {
        let expected = array(&case["values"]);
        let values = schedule(text(&case["name"])).at(NamedArray::arange(expected.axis("step")?, DType::I32))?;
        assert_matches(&values, &expected, Tolerance::default());
        Ok(())
    });
}
