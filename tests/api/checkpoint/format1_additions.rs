//! Files with what format 1 gained after the first release, which every later version must open. They are never
//! regenerated. Their README lists the steps that made them, and each expected value is worked out from those steps.
//!
//! `load` is strict, so each test also proves that no tensor of its file is unused or missing.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use axtree::checkpoint::{Change, Resize, load, resize, save};
use axtree::nn::{BatchNorm, Conv, ConvTranspose, GroupNorm, Linear, MixtureOfExperts, Pool, Routing};
use axtree::optim::{Adafactor, Adam, Group, Lion, Muon, Optimizer, Recipe, Schedule, Settings, Sgd};
use axtree::prelude::*;
use axtree::{Layers, Tolerance, WindowOptions, assert_close, tree_leaves_with_paths};
use safetensors::SafeTensors;

use crate::common::{array, counting, floats};

fn committed(name: &str) -> PathBuf {
    Path::new("tests/data/format1-additions").join(name)
}

#[derive(Clone, Tree)]
pub struct Run<T: Clone> {
    pub model: T,
    pub optimizer: Optimizer,
}

impl<T: Tree + Clone> Run<T> {
    fn new(model: T, settings: impl Into<Settings>) -> Result<Self> {
        Ok(Self { optimizer: settings.into().init(&model)?, model })
    }

    pub fn update(&mut self, grads: &T) -> Result<()> {
        self.optimizer.update(&mut self.model, grads)
    }
}

fn zeros(axes: &[(&str, usize)]) -> Result<NamedArray> {
    NamedArray::zeros(axes, DType::F32)
}

/// Asserts that `tree` has exactly these leaves, in this order, with these values in row-major order.
#[track_caller]
fn assert_leaves(tree: &dyn Tree, expected: &[(&str, &[f64])]) -> Result<()> {
    let leaves = tree_leaves_with_paths(tree)?;
    let paths: Vec<String> = leaves.iter().map(|(path, _)| path.to_string()).collect();
    assert_eq!(paths, expected.iter().map(|(path, _)| *path).collect::<Vec<_>>());
    for ((path, leaf), (_, expected)) in leaves.iter().zip(expected) {
        let values = leaf.cast(DType::F64)?.to_vec::<f64>()?;
        let is_close = |(value, expected): (&f64, &f64)| (value - expected).abs() <= 1e-5 * expected.abs().max(0.1);
        let all_close = values.len() == expected.len() && values.iter().zip(*expected).all(is_close);
        assert!(all_close, "`{path}` is {values:?}, not {expected:?}");
    }
    Ok(())
}

pub fn adam() -> Result<Run<NamedArray>> {
    Run::new(zeros(&[("vocab", 2), ("embed", 1)])?, Adam::new(0.5).betas(0.5, 0.75))
}

#[test]
fn an_optimizer_that_has_grown_keeps_the_bias_correction_of_each_entry() -> Result<()> {
    let mut run = load(&adam()?, committed("adam-grown.safetensors"))?;
    // After n steps with a gradient of 2, a moment is 2 (1 - 0.5ⁿ) or 4 (1 - 0.75ⁿ). The last row has had one step.
    assert_leaves(
        &run,
        &[
            ("model", &[-1.5, -1.5, -0.5]),
            ("optimizer.steps", &[3.0]),
            ("optimizer.learning_rate", &[0.5]),
            ("optimizer.moments.0", &[1.75, 1.75, 1.0]),
            ("optimizer.moments.1", &[2.3125, 2.3125, 1.0]),
            ("optimizer.ages.vocab", &[3.0, 3.0, 1.0]),
        ],
    )?;
    // With a constant gradient, a step is exactly the learning rate only if its bias correction is right.
    run.update(&NamedArray::full(run.model.axes(), DType::F32, 2.0)?)?;
    assert_leaves(&run.model, &[("", &[-2.0, -2.0, -1.0])])
}

#[test]
fn entries_that_a_resize_added_to_the_file_count_from_zero() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let resized_now = folder.path().join("resized.safetensors");
    resize(committed("adam-grown.safetensors"), &resized_now, &Resize::new().axis("embed", Change::To(2)))?;
    for file in [committed("adam-resized.safetensors"), resized_now] {
        let mut run = load(&adam()?, file)?;
        assert_leaves(
            &run,
            &[
                ("model", &[-1.5, -1.5, -1.5, -1.5, -0.5, -0.5]),
                ("optimizer.steps", &[3.0]),
                ("optimizer.learning_rate", &[0.5]),
                ("optimizer.moments.0", &[1.75, 0.0, 1.75, 0.0, 1.0, 0.0]),
                ("optimizer.moments.1", &[2.3125, 0.0, 2.3125, 0.0, 1.0, 0.0]),
                // The greatest i32 marks an entry that has been there from the start.
                ("optimizer.ages.embed", &[i32::MAX.into(), 0.0]),
                ("optimizer.ages.vocab", &[3.0, 3.0, 1.0]),
            ],
        )?;
        run.update(&NamedArray::full(run.model.axes(), DType::F32, 2.0)?)?;
        assert_leaves(&run.model, &[("", &[-2.0, -2.0, -2.0, -2.0, -1.0, -1.0])])?;
    }
    Ok(())
}

pub fn lion() -> Result<Run<NamedArray>> {
    Run::new(zeros(&[("embed", 2)])?, Lion::new(0.25).betas(0.5, 0.75))
}

#[test]
fn lion_resumes() -> Result<()> {
    let mut run = load(&lion()?, committed("lion.safetensors"))?;
    assert_leaves(
        &run,
        &[
            ("model", &[-0.25, 0.25]),
            ("optimizer.steps", &[1.0]),
            ("optimizer.learning_rate", &[0.25]),
            ("optimizer.moments.0", &[2.0, -4.0]),
        ],
    )?;
    // The moment outweighs the gradient in the first entry, and the gradient outweighs the moment in the second.
    run.update(&array(&[-1.0f32, 5.0], [("embed", 2)]))?;
    assert_leaves(&run.model, &[("", &[-0.5, 0.0])])
}

pub fn muon() -> Result<Run<[NamedArray; 2]>> {
    Run::new([zeros(&[("in", 2), ("out", 2)])?, zeros(&[("out", 2)])?], Muon::new(0.5).momentum(0.5))
}

/// Muon's Newton-Schulz iteration for a diagonal matrix, whose entries are its singular values.
fn orthogonalized([a, b]: [f64; 2]) -> [f64; 2] {
    let iterate = |x: f64| (0..5).fold(x, |x, _| 3.4445 * x - 4.775 * x.powi(3) + 2.0315 * x.powi(5));
    [iterate(a / a.hypot(b)), iterate(b / a.hypot(b))]
}

#[test]
fn muon_resumes_with_one_moment_for_a_matrix_and_two_for_a_vector() -> Result<()> {
    let mut run = load(&muon()?, committed("muon.safetensors"))?;
    let first = orthogonalized([3.0, 4.0]).map(|direction| -0.5 * direction);
    // Adam with Nesterov momentum, for a gradient of constant sign.
    let adam_direction =
        |n: i32| 0.9 * (1.0 - 0.9f64.powi(n)) / (1.0 - 0.9f64.powi(n + 1)) + 0.1 / (1.0 - 0.9f64.powi(n));
    let bias = -0.5 * adam_direction(1);
    assert_leaves(
        &run,
        &[
            ("model.0", &[first[0], 0.0, 0.0, first[1]]),
            ("model.1", &[bias, -bias]),
            ("optimizer.steps", &[1.0]),
            ("optimizer.learning_rate", &[0.5]),
            ("optimizer.moments.0.0", &[1.5, 0.0, 0.0, 2.0]),
            ("optimizer.moments.0.1", &[1.0, -1.0]),
            ("optimizer.moments.1.1", &[0.1, 0.1]),
        ],
    )?;

    run.update(&[array(&[4.0f32, 0.0, 0.0, 3.0], [("in", 2), ("out", 2)]), array(&[10.0f32, -10.0], [("out", 2)])])?;
    let nesterov = |moment: f64, grad: f64| 0.5 * (0.5 * moment + 0.5 * grad) / 0.875 + 0.5 * grad / 0.75;
    let second = orthogonalized([nesterov(1.5, 4.0), nesterov(2.0, 3.0)]).map(|direction| -0.5 * direction);
    let bias = bias - 0.5 * adam_direction(2);
    let matrix = [first[0] + second[0], 0.0, 0.0, first[1] + second[1]];
    assert_leaves(&run.model, &[("0", &matrix), ("1", &[bias, -bias])])
}

pub fn adafactor() -> Result<Run<[NamedArray; 2]>> {
    let model = [zeros(&[("row", 2), ("column", 3)])?, zeros(&[("row", 2)])?];
    Run::new(model, Adafactor::new(0.5).min_size_to_factor(2).without_parameter_scale())
}

#[test]
fn adafactor_resumes_with_a_factored_matrix_and_an_unfactored_vector() -> Result<()> {
    let mut run = load(&adafactor()?, committed("adafactor.safetensors"))?;
    // The first step stores the mean squared gradient of each row and of each column.
    assert_leaves(
        &run,
        &[
            ("model.0", &[-0.5; 6]),
            ("model.1", &[-0.5; 2]),
            ("optimizer.steps", &[1.0]),
            ("optimizer.learning_rate", &[0.5]),
            ("optimizer.moments.0.0", &[3.0, 12.0]),
            ("optimizer.moments.0.1", &[4.0, 16.0]),
            ("optimizer.moments.1.0", &[2.5, 10.0, 10.0]),
        ],
    )?;
    // Half the first gradient. It has rank one, so the factors are exact.
    let matrix_grad = array(&[0.5f32, 1.0, 1.0, 1.0, 2.0, 2.0], [("row", 2), ("column", 3)]);
    run.update(&[matrix_grad, array(&[1.0f32, 2.0], [("row", 2)])])?;
    let share = 2f64.powf(-0.8);
    let expected = -0.5 - 0.5 * 0.5 / (1.0 - share + share * 0.25).sqrt();
    assert_leaves(&run.model, &[("0", &[expected; 6]), ("1", &[expected; 2])])
}

pub fn recipe() -> Result<Run<(Stacked<NamedArray>, NamedArray)>> {
    let blocks = Stacked::new(("layer", 2), array(&[10.0f32, 20.0], [("layer", 2)]))?;
    let model = (blocks, array(&[30.0f32, 40.0], [("vocab", 2)]));
    let optimizer = Recipe::new(Sgd::new(0.5).momentum(0.5).schedule(&Schedule::linear(1.0, 0.0, 4)))
        .group(Group::new("frozen", Sgd::new(0.0)).layers("layer", ..1))
        .group(Group::new("table", Sgd::new(0.25)).only(|path, _| path.starts_with("1")))
        .clip_norm(100.0)
        .accumulate(2)
        .average(0.5)
        .loss_scaling(8.0, 4)
        .init(&model)?;
    Ok(Run { model, optimizer })
}

#[test]
fn a_recipe_resumes_between_two_accumulated_gradients() -> Result<()> {
    let mut run = load(&recipe()?, committed("recipe.safetensors"))?;
    assert_leaves(
        &run,
        &[
            ("model.0", &[10.0, 19.0]),
            ("model.1", &[29.5, 39.5]),
            ("optimizer.steps", &[1.0]),
            ("optimizer.learning_rate", &[0.5]),
            ("optimizer.moments.0.0", &[0.0, 2.0]),
            ("optimizer.group_rates.frozen", &[0.0]),
            ("optimizer.group_rates.table", &[0.25]),
            ("optimizer.accumulated.count", &[1.0]),
            ("optimizer.accumulated.sum.0", &[1.0, 1.0]),
            ("optimizer.accumulated.sum.1", &[1.0, 1.0]),
            ("optimizer.average.0", &[5.0, 9.5]),
            ("optimizer.average.1", &[14.75, 19.75]),
            ("optimizer.guard.skipped", &[1.0]),
            ("optimizer.guard.loss.scale", &[4.0]),
            ("optimizer.guard.loss.streak", &[3.0]),
        ],
    )?;
    // Unscaled, this gradient is 7, so the mean of the two is 4. The velocity becomes 5, and the schedule is at 0.75.
    run.update(&tree_map(&run.model, |leaf| NamedArray::full(leaf.axes(), DType::F32, 28.0))?)?;
    assert_leaves(&run.model, &[("0", &[10.0, 19.0 - 0.5 * 0.75 * 5.0]), ("1", &[28.5, 38.5])])?;
    // The average weights the second step twice as much as the first.
    assert_leaves(&run.optimizer.averaged(&run.model)?, &[("0", &[10.0, 17.75]), ("1", &[86.5 / 3.0, 116.5 / 3.0])])?;
    // That was the fourth finite gradient in a row.
    assert_eq!(floats(&run.optimizer.loss_scale()), [8.0]);
    Ok(())
}

/// The settings that `file` records for the optimizer of a [`Run`].
fn saved_settings(file: &Path) -> BTreeMap<String, String> {
    let (_, header) = SafeTensors::read_metadata(&std::fs::read(file).unwrap()).unwrap();
    let by_path: BTreeMap<String, BTreeMap<String, String>> =
        serde_json::from_str(&header.metadata().as_ref().unwrap()["axtree.settings"]).unwrap();
    by_path["optimizer"].clone()
}

/// `load` compares settings as text. If a release wrote one differently, every resumed run would get a false warning.
#[test]
fn settings_are_still_written_as_the_files_record_them() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str| folder.path().join(format!("{name}.safetensors"));
    save(&adam()?, file("adam-grown"))?;
    save(&lion()?, file("lion"))?;
    save(&muon()?, file("muon"))?;
    save(&adafactor()?, file("adafactor"))?;
    save(&recipe()?, file("recipe"))?;
    for (name, setting, value) in [
        ("adam-grown", "beta2", "0.75"),
        ("lion", "rule", "Lion"),
        ("muon", "momentum", "0.5"),
        ("adafactor", "without_parameter_scale", "true"),
        ("recipe", "frozen.layers", "layer 0..1"),
    ] {
        let (recorded, current) =
            (saved_settings(&committed(&format!("{name}.safetensors"))), saved_settings(&file(name)));
        assert_eq!(recorded[setting], value);
        for (setting, value) in &recorded {
            assert_eq!(current.get(setting), Some(value), "`{setting}` of {name}");
        }
    }
    Ok(())
}

#[derive(Clone, Tree)]
pub struct Model {
    pub vocab: Axis,
    pub table: NamedArray,
    pub blocks: Stacked<NamedArray>,
    pub key: Key,
}

pub fn counting_model(vocab: usize, layers: usize) -> Result<Model> {
    let table = counting(&[("vocab", vocab), ("embed", 2)]);
    let blocks = Stacked::new(("layer", layers), (counting(&[("layer", layers), ("embed", 2)]) + 100)?)?;
    Ok(Model { vocab: Axis::new("vocab", vocab), table, blocks, key: Key::new(layers as u64) })
}

#[test]
fn shards_with_an_index_load_and_resize() -> Result<()> {
    let template = counting_model(1, 1)?;
    let (loaded, expected) = (load(&template, committed("shards"))?, counting_model(3, 2)?);
    assert_close(&loaded.table, &expected.table, Tolerance::EXACT);
    assert_eq!((loaded.vocab.size(), floats(loaded.blocks.stacked())), (3, vec![100.0, 101.0, 102.0, 103.0]));
    assert_eq!(loaded.key.seed()?.item::<u64>()?, 2);

    let folder = tempfile::tempdir().unwrap();
    resize(committed("shards"), folder.path().join("grown"), &Resize::new().axis("vocab", Change::To(4)))?;
    let grown = load(&template, folder.path().join("grown"))?;
    assert_eq!((grown.vocab.size(), floats(&grown.table)), (4, vec![0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 2.0, 3.0]));
    Ok(())
}

#[test]
fn both_8_bit_floats_load() -> Result<()> {
    let placeholder = |dtype| NamedArray::placeholder([("embed", 1)], dtype);
    let template = [placeholder(DType::F8E4M3FN)?, placeholder(DType::F8E5M2)?];
    let [e4m3, e5m2] = load(&template, committed("float8.safetensors"))?;
    // The last two of each are the format's smallest and largest positive finite number.
    assert_eq!(floats(&e4m3.cast(DType::F32)?), [0.0, -1.125, 1.0 / 512.0, 448.0]);
    assert_eq!(floats(&e5m2.cast(DType::F32)?), [0.0, -1.25, 1.0 / 65536.0, 57344.0]);
    Ok(())
}

#[derive(Clone, Tree)]
pub struct NewLayers {
    conv: Conv,
    conv_transpose: ConvTranspose,
    pool: Pool,
    batch_norm: BatchNorm,
    group_norm: GroupNorm,
    mixture: MixtureOfExperts<Linear>,
    routing: Routing,
    stacked: Layers<NamedArray>,
    separate: Layers<NamedArray>,
}

pub fn new_layers() -> Result<NewLayers> {
    let (key, channel, expert, options) = (Key::new(0), ("channel", 2), ("expert", 2), WindowOptions::new());
    let experts = Stacked::init(expert, &key, |key| Linear::init([channel], [("out", 1)], key))?;
    let mixture = MixtureOfExperts::new(Linear::init([channel], [expert], &key)?, experts, 1)?;
    let stacked = Layers::from(Stacked::new(("layer", 2), zeros(&[("layer", 2), channel])?)?);
    Ok(NewLayers {
        conv: Conv::init([("time", 2)], channel, channel, &options, &key)?,
        conv_transpose: ConvTranspose::init([("time", 2)], channel, ("out", 3), &options, &key)?,
        pool: Pool::max([("time", 2)], &options),
        batch_norm: BatchNorm::init(channel, 1e-5, 0.1)?,
        group_norm: GroupNorm::init(channel, 2, "time", 1e-5)?,
        routing: mixture.forward(&zeros(&[("position", 1), channel])?, Linear::forward)?.1,
        mixture,
        separate: stacked.separate()?,
        stacked,
    })
}

#[test]
fn the_newer_layers_load_under_their_paths() -> Result<()> {
    let loaded = load(&eval_shape(new_layers)?, committed("layers.safetensors"))?;
    let expected = [
        "conv.weight: f32[time=2, channel=2, channel_out=2]",
        "conv.bias: f32[channel_out=2]",
        "conv_transpose.weight: f32[time=2, channel=2, out=3]",
        "conv_transpose.bias: f32[out=3]",
        "batch_norm.weight: f32[channel=2]",
        "batch_norm.bias: f32[channel=2]",
        "batch_norm.running_mean: f32[channel=2]",
        "batch_norm.running_var: f32[channel=2]",
        "group_norm.weight: f32[channel=2]",
        "group_norm.bias: f32[channel=2]",
        "mixture.router.weight: f32[expert=2, channel=2]",
        "mixture.router.bias: f32[expert=2]",
        "mixture.experts.weight: f32[expert=2, out=1, channel=2]",
        "mixture.experts.bias: f32[expert=2, out=1]",
        "routing.logits: f32[position=1, expert=2]",
        "routing.choices: i32[position=1, expert=1]",
        "stacked: f32[layer=2, channel=2]",
        "separate.0: f32[channel=2]",
        "separate.1: f32[channel=2]",
    ];
    let leaves = tree_leaves_with_paths(&loaded)?;
    assert_eq!(leaves.iter().map(|(path, leaf)| format!("{path}: {leaf:?}")).collect::<Vec<_>>(), expected);
    for (number, (path, leaf)) in leaves.iter().enumerate() {
        let values: Vec<f32> = (0..leaf.size()).map(|index| (100 * number + index) as f32).collect();
        assert_eq!(floats(&leaf.cast(DType::F32)?), values, "{path}");
    }
    Ok(())
}
