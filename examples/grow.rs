//! Trains a small language model, and then grows its vocabulary, MLP width and depth together with the Adam state. It
//! saves and reloads both, and continues training.
//!
//! `cargo run --release --example grow`

mod models;

use axtree::optim::{Adam, Optimizer};
use axtree::prelude::*;
use models::{Gpt2, Gpt2Config, LanguageModel};

const TEXT: &str = "a tree of arrays is a model and every array in it has named axes so an axis can grow by \
    its name in all the leaves that have it and the state of the optimizer is one more tree that grows with \
    the model while the new rows of a table start at the mean of the old ones and a new unit or a new layer \
    starts with no effect on the output so the loss stays where it was and training goes on from there";

#[derive(Clone, Tree)]
struct Run {
    model: Gpt2,
    optimizer: Optimizer,
}

fn init_run() -> Result<Run> {
    let config = Gpt2Config {
        vocab_size: 27,
        n_positions: 16,
        n_embd: 32,
        n_inner: Some(32),
        n_head: 4,
        n_layer: 2,
        layer_norm_epsilon: 1e-5,
    };
    let model = Gpt2::init(&config, &Key::new(0))?;
    Ok(Run { optimizer: Adam::new(5e-3).clip_norm(1.0).init(&model)?, model })
}

/// Grows the model while nearly preserving its outputs. New MLP units get random input weights and the new layer copies
/// the last one, but the output projections of both start at zero. New optimizer moments are always zero.
fn grow(run: &Run) -> Result<Run> {
    let zero_outputs = |other_fill: Fill| {
        Fill::by_path(move |path| match path.contains("down") || path.contains("attention_out") {
            true => Fill::zeros(),
            false => other_fill.clone(),
        })
    };
    let run = resize_axis(run, "vocab", 32, Fill::mean())?;
    let run = resize_axis(&run, "mlp", 128, zero_outputs(Fill::truncated_normal(&Key::new(1))))?;
    resize_axis(&run, "layer", 3, zero_outputs(Fill::with(|leaf, _| leaf.take("layer", 1))))
}

fn main() -> Result<()> {
    let ids: Vec<i32> = TEXT.bytes().map(|byte| byte.saturating_sub(b'a' - 1).into()).collect();
    let windows: Vec<i32> = ids.windows(17).step_by(8).flatten().copied().collect();
    let batch = NamedArray::from_slice(&windows, [("batch", windows.len() / 17), ("position", 17)])?;

    let step = jit(|run: &mut Run, batch: &NamedArray| {
        let grads = grad(&run.model, |model| model.loss(batch))?;
        run.optimizer.update(&mut run.model, &grads)
    });
    let loss = jit(Gpt2::loss);
    let report = |when: &str, run: &Run| -> Result<f32> {
        let loss = loss.call(&run.model, &batch)?.item()?;
        let parameters: usize = tree_leaves(&run.model)?.iter().map(|leaf| leaf.size()).sum();
        println!(
            "{when:<18} step {:>3}  {parameters} parameters  loss {loss:.3}",
            run.optimizer.steps().item::<i32>()?
        );
        Ok(loss)
    };

    let mut run = init_run()?;
    report("new", &run)?;
    (0..60).try_for_each(|_| step.call(&mut run, &batch))?;
    let before = report("trained", &run)?;

    let folder = tempfile::tempdir().map_err(axtree::Error::other)?;
    let path = folder.path().join("run.safetensors");
    checkpoint::save(&grow(&run)?, &path)?;
    // The template has the old sizes and no values. `load` takes the new sizes from the file.
    let mut run = checkpoint::load(&eval_shape(init_run)?, &path)?;
    let after = report("grown and loaded", &run)?;

    // The new weights get their own bias correction, so training needs no second warmup.
    (0..60).try_for_each(|_| step.call(&mut run, &batch))?;
    let last = report("trained again", &run)?;
    assert!((after - before).abs() < 0.05 * before && last < 0.5 * before);
    Ok(())
}
