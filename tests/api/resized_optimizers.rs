//! Entries that a resize adds train as they would with a new optimizer, and the old ones as if nothing had happened.

use axtree::checkpoint::{Change, FillRule, Resize};
use axtree::nn::Linear;
use axtree::optim::{Adafactor, Adam, Lion, Muon, Optimizer, Recipe, Settings, Sgd};
use axtree::prelude::*;
use axtree::{Tolerance, assert_close};

use crate::common::*;

type Run<T> = (T, Optimizer);

/// Each entry's gradient depends on that entry alone.
fn train<T: Tree + Clone>(mut run: Run<T>, steps: usize) -> Result<Run<T>> {
    let step = jit(|(params, optimizer): &mut Run<T>| {
        let grads = tree_map(&*params, |leaf| (leaf * 3.0)?.cos())?;
        optimizer.update(params, &grads)
    });
    (0..steps).try_for_each(|_| step.call(&mut run)).map(|()| run)
}

fn trained<T: Tree + Clone>(recipe: &Recipe, params: T, steps: usize) -> Result<Run<T>> {
    let optimizer = recipe.init(&params)?;
    train((params, optimizer), steps)
}

/// Saves `tree`, resizes the file, and loads that into `template`.
fn streamed<T: Tree>(tree: &T, template: &T, request: Resize) -> Result<T> {
    let folder = tempfile::tempdir().unwrap();
    let (old, new) = (folder.path().join("old.safetensors"), folder.path().join("new.safetensors"));
    checkpoint::save(tree, &old)?;
    checkpoint::resize(&old, &new, &request.fill(FillRule::Mean))?;
    checkpoint::load(template, &new)
}

#[test]
#[ignore = "slow"]
fn a_new_layer_starts_anew_under_every_rule_in_memory_and_in_a_file() -> Result<()> {
    let blocks =
        Stacked::init(("layer", 2), &Key::new(0), |key| random::normal(key, [("in", 2), ("out", 3)], DType::F32))?;
    let rules: [Settings; 5] = [
        Sgd::new(0.1).momentum(0.5).into(),
        Adam::new(0.1).into(),
        Lion::new(0.1).into(),
        Muon::new(0.1).into(),
        Adafactor::new(0.1).min_size_to_factor(2).into(),
    ];
    for recipe in rules.map(|rule| Recipe::new(rule).average(0.9)) {
        let run = trained(&recipe, blocks.clone(), 3)?;
        let grown = resize_axis(&run, "layer", 3, Fill::mean())?;
        assert_close(&streamed(&run, &run, Resize::new().axis("layer", Change::To(3)))?, &grown, Tolerance::default());

        let (old, new) = (train(run, 2)?, trained(&recipe, grown.0.layer(2)?, 2)?);
        let (params, optimizer) = train(grown, 2)?;
        let expected = [[old.0.layer(1)?, new.0.clone()], [old.1.averaged(&old.0)?.layer(1)?, new.1.averaged(&new.0)?]];
        for (found, expected) in [params.clone(), optimizer.averaged(&params)?].iter().zip(expected) {
            assert_close(&[found.layer(1)?, found.layer(2)?], &expected, Tolerance::default());
        }
    }
    Ok(())
}

#[test]
fn entries_count_from_the_latest_growth_of_any_of_their_axes() -> Result<()> {
    let table = NamedArray::zeros([("vocab", 1), ("embed", 1)], DType::F32)?;
    let (mut run, template) =
        ((table.clone(), Adam::new(1.0).init(&table)?), (table.clone(), Adam::new(1.0).init(&table)?));
    let step = |(table, optimizer): &mut Run<NamedArray>| {
        optimizer.update(table, &NamedArray::ones(table.axes(), DType::F32)?)
    };
    (0..3).try_for_each(|_| step(&mut run))?;
    run = resize_axis(&run, "vocab", 2, Fill::zeros())?;
    (0..2).try_for_each(|_| step(&mut run))?;
    run = streamed(&run, &template, Resize::new().axis("embed", Change::To(2)))?;
    step(&mut run)?;
    // With a constant gradient, each step that is corrected for its bias is the learning rate.
    assert_close(&run.0, &array(&[-6.0f32, -6.0, -3.0, -3.0], [("vocab", 2), ("embed", 2)]), Tolerance::default());
    Ok(())
}

#[test]
fn counts_follow_the_entries_that_a_file_keeps() -> Result<()> {
    let run = trained(&Recipe::new(Adam::new(0.1)), counting(&[("vocab", 2)]), 3)?;
    let grown = train(resize_axis(&run, "vocab", 4, Fill::mean())?, 1)?;
    let cut = streamed(&grown, &run, Resize::new().axis("vocab", Change::Keep(vec![3..4, 0..1])))?;
    let expected = train(grown, 2)?.0.take("vocab", array(&[3, 0], [("vocab", 2)]))?;
    assert_close(&train(cut, 2)?.0, &expected, Tolerance::default());
    Ok(())
}

#[test]
fn the_average_of_an_entry_that_has_had_no_step_is_its_value() -> Result<()> {
    let run = trained(&Recipe::new(Sgd::new(0.5)).average(0.9), counting(&[("vocab", 1)]), 1)?;
    let (table, optimizer) = resize_axis(&run, "vocab", 2, Fill::constant(7.0))?;
    assert_close(&optimizer.averaged(&table)?, &array(&[-0.5f32, 7.0], [("vocab", 2)]), Tolerance::default());
    Ok(())
}

#[test]
fn stacked_optimizers_save_resize_and_load() -> Result<()> {
    let run = trained(&Recipe::new(Adam::new(0.1)), counting(&[("vocab", 2)]), 1)?;
    let runs = Stacked::stack("member", &[run.clone(), train(run, 1)?])?;
    let grown = streamed(&runs, &runs, Resize::new().axis("vocab", Change::To(3)))?;
    assert_close(&grown, &resize_axis(&runs, "vocab", 3, Fill::mean())?, Tolerance::default());
    Ok(())
}

#[test]
fn a_name_with_several_sizes_saves_and_loads_into_any_template() -> Result<()> {
    let run = |second| trained(&Recipe::new(Adam::new(0.1)), [counting(&[("i", 2)]), counting(&[("i", second)])], 1);
    let folder = tempfile::tempdir().unwrap();
    for (saved, template) in [(run(3)?, run(2)?), (run(2)?, run(3)?)] {
        checkpoint::save(&saved, folder.path().join("run"))?;
        let loaded = checkpoint::load(&template, folder.path().join("run"))?;
        assert_close(&train(loaded, 1)?.0, &train(saved, 1)?.0, Tolerance::default());
    }
    Ok(())
}

#[test]
fn an_optimizer_of_format_1_trains_on_and_grows() -> Result<()> {
    let linear = Linear::init([("embed", 2)], [("vocab", 3)], &Key::new(0))?;
    let template = (linear.clone(), (), (), Adam::new(0.0).init(&linear)?);
    let options = checkpoint::LoadOptions::new().ignore_unused();
    let loaded = checkpoint::load_with(&template, "tests/data/format1/library.safetensors", &options)?;
    let (mut linear, (), (), mut optimizer) = resize_axis(&loaded, "vocab", 4, Fill::zeros())?;
    let grads = tree_map(&linear, |leaf| NamedArray::ones(leaf.axes(), DType::F32))?;
    optimizer.update(&mut linear, &grads)?;
    assert_close(&linear.weight.take("vocab", 3)?, &array(&[-0.5f32; 2], [("embed", 2)]), Tolerance::default());
    assert_eq!(optimizer.steps().item::<i32>()?, 2);
    Ok(())
}

#[test]
fn a_part_that_leaves_out_the_optimizer_saves_nothing_of_it_and_loads() -> Result<()> {
    let run = trained(&Recipe::new(Adam::new(0.1)), counting(&[("vocab", 2)]), 1)?;
    let (model, _) = partition(&run, |path, _| path.starts_with("0"))?;
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    checkpoint::save(&model, &path)?;
    assert_eq!(checkpoint::load_all(&path)?.into_keys().collect::<Vec<_>>(), ["0"]);
    assert_close(&checkpoint::load(&model, &path)?, &model, Tolerance::EXACT);
    Ok(())
}

#[test]
fn the_parts_of_a_run_grow_and_combine_as_the_whole_grows() -> Result<()> {
    let run = trained(&Recipe::new(Adam::new(0.1)), counting(&[("vocab", 2)]), 1)?;
    let parts = partition(&run, |path, _| path.starts_with("0"))?;
    let (model, rest) = resize_axis(&parts, "vocab", 3, Fill::mean())?;
    assert_close(&combine(&model, &rest)?, &resize_axis(&run, "vocab", 3, Fill::mean())?, Tolerance::EXACT);
    Ok(())
}

#[test]
fn an_optimizer_made_for_an_ensemble_steps_inside_vmap_and_outside_it() -> Result<()> {
    let step = |run: &Run<NamedArray>| -> Result<Run<NamedArray>> {
        let (mut table, mut optimizer) = run.clone();
        let grads = NamedArray::ones(table.axes(), DType::F32)?;
        optimizer.update(&mut table, &grads)?;
        Ok((table, optimizer))
    };
    let table = NamedArray::zeros([("member", 2), ("vocab", 1)], DType::F32)?;
    let run = vmap("member", &(table.clone(), Adam::new(1.0).init(&table)?), step)?;
    let grown = step(&streamed(&run, &run, Resize::new().axis("vocab", Change::To(2)))?)?;
    // With a constant gradient, each step is the learning rate. The new entries start as the mean of the old.
    assert_close(&grown.0, &array(&[-2.0f32; 4], [("member", 2), ("vocab", 2)]), Tolerance::default());
    Ok(())
}

#[test]
fn a_run_that_was_cut_by_a_tree_map_still_grows_and_saves() -> Result<()> {
    let table = random::normal(&Key::new(0), [("vocab", 5), ("embed", 2)], DType::F32)?;
    let run = trained(&Recipe::new(Adam::new(0.1)), table, 2)?;
    let cut = tree_map(&run, |leaf| if leaf.has_axis("vocab") { leaf.slice("vocab", ..3) } else { Ok(leaf.clone()) })?;
    let expected = resize_axis(&resize_axis(&run, "vocab", 3, Fill::mean())?, "vocab", 4, Fill::mean())?;
    assert_close(&resize_axis(&cut, "vocab", 4, Fill::mean())?, &expected, Tolerance::EXACT);
    assert_close(&streamed(&cut, &cut, Resize::new().axis("vocab", Change::To(4)))?, &expected, Tolerance::default());
    Ok(())
}

#[test]
fn the_parts_of_a_run_load_one_by_one_and_combine_whichever_of_run_and_template_has_grown() -> Result<()> {
    let small = trained(&Recipe::new(Adam::new(0.1)), counting(&[("vocab", 2)]), 3)?;
    let grown = train(resize_axis(&small, "vocab", 3, Fill::mean())?, 1)?;
    let parts = |run: &Run<NamedArray>| partition(run, |path, _| path.starts_with("0"));
    let folder = tempfile::tempdir().unwrap();
    let (model_file, optimizer_file) = (folder.path().join("model"), folder.path().join("optimizer"));
    for (run, template) in [(&grown, &small), (&small, &grown), (&grown, &grown), (&small, &small)] {
        let ((model, optimizer), (model_template, optimizer_template)) = (parts(run)?, parts(template)?);
        checkpoint::save(&model, &model_file)?;
        checkpoint::save(&optimizer, &optimizer_file)?;
        let model = checkpoint::load(&model_template, &model_file)?;
        let optimizer = checkpoint::load(&optimizer_template, &optimizer_file)?;
        assert_close(&combine(&model, &optimizer)?, run, Tolerance::EXACT);
        assert_close(&combine(&optimizer, &model)?, run, Tolerance::EXACT);
    }
    Ok(())
}

#[test]
fn the_parts_of_a_run_combine_after_their_files_were_resized_one_by_one() -> Result<()> {
    let run = trained(&Recipe::new(Adam::new(0.1)), counting(&[("vocab", 2)]), 3)?;
    let (model, optimizer) = partition(&run, |path, _| path.starts_with("0"))?;
    let grow = |part| streamed(part, part, Resize::new().axis("vocab", Change::To(3)));
    let expected = resize_axis(&run, "vocab", 3, Fill::mean())?;
    assert_close(&combine(&grow(&model)?, &grow(&optimizer)?)?, &expected, Tolerance::default());
    // A part that has not grown still does not fit.
    assert!(combine(&model, &grow(&optimizer)?).is_err());
    Ok(())
}

#[test]
fn the_parts_of_a_run_combine_when_a_parameter_lacks_a_moment() -> Result<()> {
    // Muon keeps a second moment for the vector, but not for the matrix.
    let params = [counting(&[("in", 2), ("out", 2)]), counting(&[("out", 2)])];
    let run = trained(&Recipe::new(Muon::new(0.1)), params, 1)?;
    let (model, optimizer) = partition(&run, |path, _| path.starts_with("0"))?;
    assert_close(&combine(&model, &optimizer)?, &run, Tolerance::EXACT);
    assert_close(&combine(&optimizer, &model)?, &run, Tolerance::EXACT);
    Ok(())
}
