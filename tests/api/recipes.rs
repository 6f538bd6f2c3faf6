//! Optimizers of several parts. tests/golden/recipes.rs holds their arithmetic to Optax's.

use axtree::nn::Linear;
use axtree::optim::{Adafactor, Adam, Group, Lion, Muon, Optimizer, Recipe, Rule, Schedule, Settings, Sgd, Step};
use axtree::prelude::*;
use axtree::{ErrorKind, Tolerance, assert_close};

use crate::common::*;

fn stack(layers: usize) -> Stacked<NamedArray> {
    Stacked::new(("layer", layers), array(&vec![0.0f32; layers], [("layer", layers)])).unwrap()
}

fn ones_like<T: Tree>(tree: &T) -> T {
    tree_map(tree, |leaf| NamedArray::ones(leaf.axes(), leaf.dtype())).unwrap()
}

#[test]
fn groups_with_equal_rules_share_their_moments_and_have_their_own_rates() -> Result<()> {
    let group = |layer: usize| Group::new(&format!("l{layer}"), Lion::new(layer as f64)).layers("layer", layer..=layer);
    let mut blocks = stack(4);
    let mut optimizer = (1..4).map(group).fold(Recipe::new(Lion::new(0.5)), Recipe::group).init(&blocks)?;
    assert_eq!(paths(&optimizer).iter().filter(|path| path.starts_with("moments")).count(), 1);

    let step = jit(Optimizer::update::<Stacked<NamedArray>>);
    step.call(&mut optimizer, &mut blocks, &ones_like(&stack(4)))?;
    optimizer.set_group_rate("l2", optimizer.group_rate("l2")?.item::<f32>()? * 10.0)?;
    optimizer.set_learning_rate(0.0)?;
    step.call(&mut optimizer, &mut blocks, &ones_like(&stack(4)))?;
    assert_eq!((floats(blocks.stacked()), step.traces()), (vec![-0.5, -2.0, -22.0, -6.0], 1));
    assert_fails(optimizer.set_group_rate("l0", 1.0), ErrorKind::InvalidArgument, &["`l0`", "`l1`, `l2`, `l3`"]);
    Ok(())
}

#[test]
fn a_new_layer_goes_to_the_group_whose_range_has_its_number() -> Result<()> {
    let recipe = Recipe::new(Sgd::new(1.0))
        .group(Group::new("closed", Sgd::new(2.0)).layers("layer", ..2))
        .group(Group::new("open", Lion::new(3.0)).layers("layer", 3..));
    let (mut blocks, mut optimizer) = resize_axis(&(stack(2), recipe.init(&stack(2))?), "layer", 5, Fill::zeros())?;
    optimizer.update(&mut blocks, &ones_like(&stack(5)))?;
    assert_eq!(floats(blocks.stacked()), [-2.0, -2.0, -1.0, -3.0, -3.0]);
    Ok(())
}

#[test]
fn groups_can_cut_nested_stacks_along_either_axis() -> Result<()> {
    let mut experts = Stacked::stack("expert", &[stack(2), stack(2)])?;
    let recipe = Recipe::new(Sgd::new(1.0))
        .group(Group::new("expert", Sgd::new(2.0)).layers("expert", 1..))
        .group(Group::new("layer", Sgd::new(3.0).momentum(0.5)).layers("layer", 1..));
    let grads = ones_like(&experts);
    recipe.init(&experts)?.update(&mut experts, &grads)?;
    assert_eq!(floats(experts.stacked().stacked()), [-1.0, -3.0, -2.0, -2.0]);
    Ok(())
}

#[test]
fn muon_takes_a_linear_as_a_matrix_from_its_inputs_to_its_outputs() -> Result<()> {
    let mut linear = Linear::init([("embed", 3)], [("head", 2), ("dim", 4)], &Key::new(0))?.without_bias();
    let as_matrix = |linear: &Linear| linear.weight.flatten_axes(["head", "dim"], "out")?.rearrange(["embed", "out"]);
    let (mut matrix, grads) = (as_matrix(&linear)?, tree_map(&linear, NamedArray::cos)?);
    Muon::new(0.1).init(&linear)?.update(&mut linear, &grads)?;
    Muon::new(0.1).init(&matrix)?.update(&mut matrix, &as_matrix(&grads)?)?;
    assert_close(&as_matrix(&linear)?, &matrix, Tolerance::default());
    assert_fails(Muon::new(0.1).init(&[linear.weight]), ErrorKind::Axis, &["at `0`", "head=2", "`Muon::inputs`"]);
    Ok(())
}

#[test]
fn adafactor_keeps_two_vectors_for_each_layer_of_a_large_matrix() -> Result<()> {
    let blocks =
        Stacked::new(("layer", 500), NamedArray::placeholder([("layer", 500), ("a", 128), ("b", 300)], DType::BF16)?)?;
    let optimizer = Adafactor::new(0.01).init(&blocks)?;
    let moments: Vec<_> = tree_leaves(&optimizer)?[2..].iter().map(|leaf| format!("{leaf:?}")).collect();
    assert_eq!(moments, ["f32[layer=500, a=128] (shape only)", "f32[layer=500, b=300] (shape only)"]);
    Ok(())
}

#[test]
fn a_loss_scale_halves_on_overflow_grows_again_and_saves_small_gradients_in_f16() -> Result<()> {
    let mut weight = NamedArray::scalar(0.0f32);
    let mut optimizer = Recipe::new(Sgd::new(2f64.powi(30))).loss_scaling(2f64.powi(47), 2).init(&weight)?;
    // The gradient is 2^-30, which is zero in f16. Scaled by 2^46 or more, it is infinite.
    let step = jit(|weight: &mut NamedArray, optimizer: &mut Optimizer| {
        let loss = |weight: &NamedArray| weight.cast(DType::F16)?.cast(DType::F32)? * 2f64.powi(-30);
        let grads = grad(&*weight, |weight| loss(weight)? * optimizer.loss_scale())?;
        optimizer.update(weight, &grads)?;
        Ok(optimizer.loss_scale())
    });
    let scales = (0..6).map(|_| Ok(step.call(&mut weight, &mut optimizer)?.item::<f32>()?.log2()));
    assert_eq!(scales.collect::<Result<Vec<_>>>()?, [46.0, 45.0, 45.0, 46.0, 45.0, 45.0]);
    assert_eq!(
        (weight.item::<f32>()?, optimizer.steps().item::<i32>()?, optimizer.skipped().item::<i32>()?),
        (-3.0, 3, 3)
    );
    Ok(())
}

#[test]
fn a_run_that_is_saved_between_two_accumulations_resumes_exactly() -> Result<()> {
    let start = || {
        let model = Lm::new();
        let recipe = Recipe::new(Adam::new(0.1).schedule(&Schedule::cosine(1.0, 0.0, 9)))
            .group(
                Group::new("table", Adafactor::new(0.1).min_size_to_factor(2))
                    .only(|path, _| path.starts_with("embed")),
            )
            .group(Group::new("first", Lion::new(0.1)).layers("layer", ..1));
        Ok((recipe.accumulate(2).average(0.5).loss_scaling(4.0, 2).init(&model)?, model))
    };
    let step = jit(|(optimizer, model): &mut (Optimizer, Lm)| {
        let grads = tree_map(&*model, |leaf| leaf.sin()? * optimizer.loss_scale())?;
        optimizer.update(model, &grads)
    });
    let (mut run, folder) = (start()?, tempfile::tempdir().unwrap());
    (0..3).try_for_each(|_| step.call(&mut run))?;
    checkpoint::save(&run, folder.path().join("run"))?;
    let mut resumed = checkpoint::load(&eval_shape(start)?, folder.path().join("run"))?;
    (0..3).try_for_each(|_| step.call(&mut run).and_then(|()| step.call(&mut resumed)))?;
    assert_close(&resumed, &run, Tolerance::new(0.0, 0.0));
    assert_eq!((resumed.0.steps().item::<i32>()?, step.traces()), (3, 1));
    Ok(())
}

#[test]
fn a_piece_of_no_steps_is_passed_over() -> Result<()> {
    assert_eq!(Schedule::warmup(0).at(0)?.item::<f32>()?, 1.0);
    assert_eq!(Schedule::warmup(0).then(Schedule::linear(4.0, 0.0, 4)).at(1)?.item::<f32>()?, 3.0);
    Ok(())
}

#[test]
fn a_rule_that_gives_the_wrong_shape_is_refused_and_nothing_changes() -> Result<()> {
    #[derive(Debug, PartialEq)]
    struct Summing;
    impl Rule for Summing {
        fn moments(&self, _: &[Axis]) -> Vec<Vec<Axis>> {
            Vec::new()
        }

        fn direction(&self, step: &Step, _: &mut [NamedArray]) -> Result<NamedArray> {
            step.grad.sum(..)
        }
    }
    let (mut params, grads) = ([counting(&[("i", 2)])], [counting(&[("i", 2)])]);
    let mut optimizer = Settings::new(Summing, 1.0).init(&params)?;
    assert_fails(
        optimizer.update(&mut params, &grads),
        ErrorKind::Axis,
        &["at `0`", "f32[] as the direction", "f32[i=2]"],
    );
    assert_eq!((floats(&params[0]), optimizer.steps().item::<i32>()?), (vec![0.0, 1.0], 0));
    Ok(())
}

#[test]
fn recipes_that_cannot_work_are_refused() {
    let (plain, group) = (|| Recipe::new(Sgd::new(0.1)), |name| Group::new(name, Sgd::new(0.1)));
    let invalid = [
        (plain().accumulate(0), "accumulate"),
        (plain().average(1.0), "average"),
        (plain().clip_norm(-1.0), "norm"),
        (plain().loss_scaling(0.0, 10), "loss scale"),
        (plain().loss_scaling(2.0, 0), "grows"),
        (plain().group(group("")), "name"),
        (plain().group(group("a").layers("layer", ..1)).group(group("a")), "two groups are called `a`"),
        (plain().group(Group::new("a", Lion::new(0.1).betas(0.9, 1.0))), "the group `a`: beta2"),
        (Recipe::new(Muon::new(0.1).consistent_rms(0.0)), "consistent_rms"),
        (Recipe::new(Adafactor::new(0.1).decay_exponent(0.0)), "decay_exponent"),
        (Recipe::new(Adafactor::new(0.1).clip_rms(f64::NAN)), "clip_rms"),
        (Recipe::new(Sgd::new(0.1).schedule(&Schedule::linear(1.0, f64::NAN, 3))), "schedule"),
    ];
    for (recipe, words) in invalid {
        assert_fails(recipe.init(&stack(2)), ErrorKind::InvalidArgument, &[words]);
    }
    let idle = [
        plain().group(group("idle").only(|path, _| path.contains("typo"))),
        plain().group(group("idle").layers("block", ..1)),
        plain().group(group("idle").layers("layer", 1..1)),
        plain().group(group("all").layers("layer", ..2)).group(group("idle").layers("layer", 1..2)),
    ];
    for recipe in idle {
        assert_fails(
            recipe.init(&stack(2)),
            ErrorKind::Structure,
            &["the group `idle`", "selects no parameters", "The paths are `"],
        );
    }
    let averaged = plain().init(&stack(2)).unwrap().averaged(&stack(2));
    assert_fails(averaged, ErrorKind::InvalidArgument, &["`Recipe::average`"]);
}
