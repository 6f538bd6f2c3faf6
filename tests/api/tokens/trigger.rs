use std::ops::Range;

use axtree::prelude::*;
use axtree::tokens::{Batch, Placeholder, Trigger, TriggerOptions};

use super::*;

fn plain() -> TriggerOptions {
    TriggerOptions::new().slots(2).no_template()
}

fn pet(options: TriggerOptions) -> Trigger {
    Trigger::new(&load("wordpiece"), "<pet>", options).unwrap()
}

#[test]
fn a_trigger_is_one_token_in_every_kind_of_tokenizer_and_the_callers_is_unchanged() -> Result<()> {
    for name in ["bpe", "wordpiece", "unigram"] {
        let tokenizer = load(name);
        let trigger = Trigger::new(&tokenizer, "<Pet>", plain())?;
        let prompt = trigger.bind("<Pet> of a<Pet><Pet>s, <pet>")?;
        assert_eq!(prompt.occurrence_indices(), [0, 0, 1, 1, 2, 2], "{name}");
        let own = tokenizer.vocab_size() as u32;
        assert_eq!(prompt.ids().iter().map(|&id| id == own).collect::<Vec<_>>(), prompt.trigger_mask(), "{name}");
        assert!(trigger.lookup_id().unwrap() < own);
        tokenizer.check_parity(&load(name), "a <Pet>")?;
    }
    Ok(())
}

#[test]
fn only_the_exact_spelling_of_an_existing_word_gets_slots() -> Result<()> {
    let prompt = Trigger::new(&load("wordpiece"), "cat", plain())?.bind("CAT cat")?;
    assert_eq!((prompt.ids(), prompt.token_spans()), (&[2, 8, 8, 8, 3][..], &[Range { start: 2, end: 4 }][..]));
    Ok(())
}

#[test]
fn a_trigger_must_be_one_known_token() {
    for (name, word, words) in [
        ("wordpiece", "[UNK]", "unknown"),
        ("unigram", "<unk>", "unknown"),
        ("wordpiece", " ", "removes every character"),
    ] {
        assert_fails(Trigger::new(&load(name), word, plain()), ErrorKind::TriggerAtomicity, words);
    }
    let inside_another = Trigger::new(&load("bpe"), "urn", plain()).unwrap().bind("urn <turn>");
    assert_fails(inside_another, ErrorKind::TriggerAtomicity, "at byte 6");
}

#[test]
fn ids_outside_the_table_are_refused() {
    let small_table = pet(plain().vocab_limit(20));
    assert_fails(small_table.bind("z <pet>"), ErrorKind::Tokenizer, "`z`");
    assert_fails(pet(plain().pad_id(9999)).batch(["<pet>"]), ErrorKind::TriggerBinding, "9999");
}

#[test]
fn unusable_options_are_errors() {
    for options in [plain().slots(0), plain().pad_to_multiple_of(0)] {
        assert_eq!(Trigger::new(&load("bpe"), "<pet>", options).unwrap_err().kind(), ErrorKind::TriggerBinding);
    }
    for options in [plain().slots(usize::MAX), plain().pad_to_multiple_of(usize::MAX)] {
        assert_eq!(pet(options).batch(["<pet>"]).unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
}

#[test]
fn a_cut_keeps_the_closing_token_and_never_a_part_of_the_trigger() -> Result<()> {
    let own = pet(plain()).id().unwrap();
    assert_eq!(pet(plain().max_length(5)).bind("<pet> of the cat")?.ids(), [2, own, own, 5, 3]);
    assert_eq!(pet(plain().max_length(4)).bind("<pet> of the cat")?.ids(), [2, own, own, 3]);
    for length in 0..4 {
        assert_fails(pet(plain().max_length(length)).bind("<pet> of"), ErrorKind::TriggerTruncation, "needs 4");
    }
    Ok(())
}

#[test]
fn a_conflict_is_judged_on_the_result() -> Result<()> {
    assert_eq!(Placeholder::default().replace("a [trigger]", "trigger")?.text(), "a trigger");
    assert_fails(Placeholder::default().replace("a[trigger]", "aa"), ErrorKind::TriggerConflict, "already contains");
    Ok(())
}

#[test]
fn a_batch_is_padded_to_a_multiple_but_not_past_the_limit() -> Result<()> {
    let length = |options| pet(options).batch(["<pet>", "a <pet>"])?.ids.axis("position").map(|axis| axis.size());
    assert_eq!(length(plain())?, 5);
    assert_eq!(length(plain().pad_to_multiple_of(8))?, 8);
    assert_eq!(length(plain().pad_to_multiple_of(8).max_length(7))?, 7);
    assert_fails(pet(plain()).batch(["<pet>", "a cat"]), ErrorKind::TriggerNotFound, "text 1");
    Ok(())
}

#[test]
fn vectors_go_into_their_slots_inside_jit_with_gradients() -> Result<()> {
    let batch = pet(plain()).batch(["<pet> of <pet>", "<pet>"])?;
    let vocab = ("vocab", load("wordpiece").vocab_size());
    let table = NamedArray::arange(vocab, DType::BF16)?.broadcast([("width", 1)])?;
    let vectors = NamedArray::from_slice(&[-1.0f32, -2.0], [("slot", 2), ("width", 1)])?;
    let step = jit(|table: &NamedArray, vectors: &NamedArray, batch: &Batch| {
        let embed = |(table, vectors): &(NamedArray, NamedArray)| {
            batch.insert(&table.take("vocab", batch.lookup_ids()?)?, vectors)?.cast(DType::F32)
        };
        let both = (table.clone(), vectors.clone());
        let (for_table, for_vectors) = grad(&both, |both| embed(both)?.square()?.sum(["batch", "position", "width"]))?;
        Ok((embed(&both)?, for_table.cast(DType::F32)?, for_vectors))
    });
    let (inputs, for_table, for_vectors) = step.call(&table, &vectors, &batch)?;
    assert_eq!(inputs.to_vec::<f32>()?, [2., -1., -2., 5., -1., -2., 3., 2., -1., -2., 3., 0., 0., 0.]);
    // Each vector stands in three places, and the slope of x² is 2x.
    assert_eq!(for_vectors.to_vec::<f32>()?, [-6.0, -12.0]);
    let for_table = for_table.to_vec::<f32>()?;
    assert_eq!((for_table[5], for_table[pet(plain()).lookup_id().unwrap() as usize]), (10.0, 0.0));
    Ok(())
}

#[test]
fn vectors_of_the_wrong_shape_are_refused() -> Result<()> {
    let batch = pet(plain()).batch(["<pet>"])?;
    let embeddings = NamedArray::placeholder([("batch", 1), ("position", 4), ("embed", 3)], DType::F32)?;
    let insert = |axes: [(&str, usize); 2]| batch.insert(&embeddings, &NamedArray::placeholder(axes, DType::F32)?);
    insert([("embed", 3), ("slot", 2)])?;
    assert_fails(insert([("slot", 3), ("embed", 3)]), ErrorKind::Axis, "has 2 slots");
    assert_fails(insert([("slot", 2), ("embd", 3)]), ErrorKind::Axis, "do not fit");
    assert_fails(insert([("token", 2), ("embed", 3)]), ErrorKind::Axis, "no axis `slot`");
    Ok(())
}
