//! Derive a tree, train it, grow its vocabulary, save it and load it.
//!
//! `cargo run --release --example quickstart`

use axtree::prelude::*;

#[derive(Clone, Tree)]
struct Lm {
    vocab: Axis,
    table: NamedArray,
    /// One [embed, out] weight for each layer, stacked along a leading "layer" axis.
    layers: Stacked<NamedArray>,
    #[tree(static)]
    residual_scale: f32,
}

impl Lm {
    fn init(key: &Key) -> Result<Self> {
        let (vocab, embed) = (Axis::new("vocab", 10), Axis::new("embed", 16));
        let [table_key, layers_key] = key.split()?;
        let weight = |key: &Key| random::normal(key, [embed, Axis::new("out", 16)], DType::F32)? * 0.25;
        Ok(Self {
            vocab,
            table: (random::normal(&table_key, [vocab, embed], DType::F32)? * 0.25)?,
            layers: Stacked::init(("layer", 2), &layers_key, weight)?,
            residual_scale: 0.5,
        })
    }

    fn logits(&self, ids: &NamedArray) -> Result<NamedArray> {
        let hidden = self.layers.fold(&self.table.take("vocab", ids)?, |x, weight| {
            x + x.dot(weight, "embed")?.tanh()?.rename("out", "embed")? * self.residual_scale
        })?;
        hidden.dot(&self.table, "embed")
    }
}

fn main() -> Result<()> {
    // The task is counting: given a digit, predict the next one.
    let digits = NamedArray::arange(("position", 10), DType::I32)?;
    let next = digits.roll("position", -1)?;

    let step = jit(|model: &mut Lm| {
        let (loss, gradient) = value_and_grad(&*model, |model| {
            model.logits(&digits)?.log_softmax("vocab")?.take("vocab", &next)?.mean(..)? * -1.0
        })?;
        *model = tree_zip_map([&*model, &gradient], |[weight, gradient]| weight - gradient * 0.5)?;
        Ok(loss)
    });
    let mut model = Lm::init(&Key::new(0))?;
    for index in 0..=200 {
        let loss = step.call(&mut model)?;
        if index % 50 == 0 {
            println!("step {index:3}: loss {:.3}", loss.item::<f32>()?);
        }
    }

    let grown = resize_axis(&model, "vocab", 16, Fill::mean())?;
    let folder = tempfile::tempdir().map_err(axtree::Error::other)?;
    let file = folder.path().join("lm.safetensors");
    checkpoint::save(&grown, &file)?;

    // The template has shapes but no values. `load` takes the grown size of `vocab` from the file.
    let loaded = checkpoint::load(&eval_shape(|| Lm::init(&Key::new(0)))?, &file)?;
    println!("\n{}\n", loaded.display());
    println!(
        "with {}, after 0 to 9 come {:?}",
        loaded.vocab,
        loaded.logits(&digits)?.argmax("vocab")?.to_vec::<i32>()?
    );
    Ok(())
}
