//! A causal convolution and a recurrent cell, run over a sequence in chunks.

use axtree::arena::{Arena, Kind, Layout};
use axtree::prelude::*;
use axtree::{Tolerance, assert_close};

/// How many earlier inputs the convolution sees.
const REACH: usize = 3;
const BATCH: (&str, usize) = ("batch", 2);
const HIDDEN: (&str, usize) = ("hidden", 4);

#[derive(Clone, Tree)]
struct Weights {
    taps: NamedArray,
    recurrent: NamedArray,
}

impl Weights {
    /// The states after each of `inputs` but the first `REACH`, from the state `before`.
    fn states(&self, inputs: &NamedArray, before: &NamedArray) -> Result<NamedArray> {
        let steps = inputs.axis("time")?.size() - REACH;
        let windows = (0..=REACH).map(|tap| inputs.slice("time", tap..tap + steps)).collect::<Result<Vec<_>>>()?;
        let drive = NamedArray::stack("tap", &windows)?.dot(&self.taps, "tap")?;
        let scanned = scan("time", before, &drive, |state, drive| {
            let next = (state.dot(&self.recurrent, "hidden")?.rename("next", "hidden")? + drive)?.tanh()?;
            Ok((next.clone(), next))
        });
        Ok(scanned?.1)
    }
}

#[test]
fn chunks_with_their_context_give_the_outputs_of_the_whole_sequence() -> Result<()> {
    let normal = |seed, axes: &[(&str, usize)]| random::normal(&Key::new(seed), axes, DType::F32);
    let weights =
        Weights { taps: normal(0, &[("tap", REACH + 1), HIDDEN])?, recurrent: normal(1, &[HIDDEN, ("next", 4)])? };
    let sequence = normal(2, &[("time", 16), BATCH])?;
    let whole =
        weights.states(&sequence.pad("time", REACH, 0, 0.0)?, &NamedArray::zeros([BATCH, HIDDEN], DType::F32)?)?;

    let layout = Layout::new()
        .add("weights", Kind::fixed(), &weights)?
        .add("input", Kind::time(REACH), &NamedArray::scalar(0.0f32))?
        .add("state", Kind::time(1), &NamedArray::placeholder([HIDDEN], DType::F32)?)?;
    let mut arena = Arena::new(&layout, 0, BATCH.1)?;
    arena.write("weights", &weights)?;
    let step = jit(|arena: &mut Arena, chunk: &NamedArray| {
        let context = arena.take_context()?;
        arena.resize(chunk.axis("time")?.size(), BATCH.1)?;
        arena.apply_context(&context)?;
        arena.write("input", chunk)?;
        let before = arena.read_with_context("state")?.take("time", 0)?;
        let states = arena.read_tree("weights", &weights)?.states(&arena.read_with_context("input")?, &before)?;
        arena.write("state", &states)?;
        arena.read("state")
    });

    // Chunks of 1 and 2 are shorter than the context of the input.
    let chunks = [0..5, 5..6, 6..7, 7..9, 9..16].map(|steps| step.call(&mut arena, &sequence.slice("time", steps)?));
    let chunks = chunks.into_iter().collect::<Result<Vec<_>>>()?;
    assert_close(&NamedArray::concatenate("time", &chunks)?, &whole, Tolerance::default());

    // With the context zeroed, the sequence can start again.
    arena.resize(5, BATCH.1)?;
    assert_close(&step.call(&mut arena, &sequence.slice("time", ..5)?)?, &chunks[0], Tolerance::default());
    Ok(())
}
