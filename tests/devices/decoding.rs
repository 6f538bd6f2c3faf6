//! The choices that the examples make for an accelerator give the CPU's results.

use axtree::assert_close;
use axtree::devices::shard;
use axtree::nn::blocked_cross_entropy;
use axtree::prelude::*;

use crate::models::{Greedy, LanguageModel, Llama, LlamaConfig, Storage};
use crate::{CLOSE, by, devices};

const CONFIG: LlamaConfig = LlamaConfig {
    vocab_size: 64,
    hidden_size: 16,
    intermediate_size: 32,
    num_attention_heads: 4,
    num_key_value_heads: Some(2),
    head_dim: None,
    num_hidden_layers: 2,
    rms_norm_eps: 1e-5,
    rope_theta: None,
    tie_word_embeddings: false,
};

#[test]
fn decoding_with_separate_layers_and_a_step_ahead_gives_the_logits_of_the_whole_text() -> Result<()> {
    devices();
    let stacked = jit(|key: &Key| Llama::init(&CONFIG, key)).call(&Key::new(0))?;
    let separate =
        jit(|model: &Llama| model.stored_as(Storage { dtype: DType::F32, is_separate: true })).call(&stacked)?;
    let (mut greedy, mut text, mut logits) = (Greedy::new()?, vec![3, 1, 4], Vec::new());
    greedy.runs_ahead = true;
    greedy.generate(&separate, &text.clone(), 5, |id, row| {
        text.push(id);
        logits.push(row.clone());
        Ok(true)
    })?;
    assert_eq!(greedy.compilations(), 2);
    let expected = jit(|model: &Llama, ids: &NamedArray| model.logits(ids)?.slice("position", 2..))
        .call(&stacked, &NamedArray::from_slice(&text[..7], [("position", 7)])?)?;
    assert_close(&NamedArray::stack("position", &logits)?, &expected, CLOSE);
    assert_eq!(expected.argmax("vocab")?.to_vec::<i32>()?, text[3..]);
    Ok(())
}

#[test]
fn the_blocked_loss_and_its_gradient_are_the_same_sharded() -> Result<()> {
    devices();
    let step = |block: usize| {
        jit(move |inputs: &[NamedArray; 2], targets: &NamedArray| {
            value_and_grad(inputs, |[hidden, table]| {
                blocked_cross_entropy(hidden, table, ("vocab", block), targets)?.mean(..)
            })
        })
    };
    // The blocks divide the first size, and the second is padded.
    for classes in [48, 46] {
        let (inputs, targets) = jit(|key: &Key| {
            let [a, b, c] = key.split()?;
            let hidden = random::normal(&a, [("batch", 8), ("embed", 6)], DType::F32)?;
            let table = random::normal(&b, [("vocab", classes), ("embed", 6)], DType::F32)?;
            Ok(([hidden, table], random::randint(&c, [("batch", 8)], 0..46)?))
        })
        .call(&Key::new(0))?;
        let expected = step(classes).call(&inputs, &targets)?;
        let (inputs, targets) = shard(&(inputs, targets), &by(&[("batch", "data"), ("vocab", "model")]))?;
        assert_close(&step(16).call(&inputs, &targets)?, &expected, CLOSE);
    }
    Ok(())
}
