//! The 8-bit floats. The golden tests hold their casts and products to JAX's.

use std::collections::BTreeMap;

use axtree::checkpoint::{Layout, LoadOptions, Published};
use axtree::prelude::*;
use axtree::{ErrorKind, Ragged, Tolerance, assert_close, cast_floats};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::common::{array, assert_fails, floats};

const FORMATS: [(DType, Dtype); 2] = [(DType::F8E4M3FN, Dtype::F8_E4M3), (DType::F8E5M2, Dtype::F8_E5M2)];

fn named(leaf: NamedArray) -> BTreeMap<String, NamedArray> {
    BTreeMap::from([("weight".into(), leaf)])
}

#[test]
fn released_dtypes_keep_their_discriminants() {
    assert_eq!([DType::Bool as u8, DType::F16 as u8, DType::F64 as u8, DType::Key as u8], [0, 9, 12, 13]);
}

#[test]
fn every_bit_pattern_is_loaded_moved_and_saved_unchanged() -> Result<()> {
    let (folder, bytes) = (tempfile::tempdir().unwrap(), Vec::from_iter(0..=255u8));
    for (dtype, stored) in FORMATS {
        let [theirs, ours] = ["theirs", "ours"].map(|name| folder.path().join(format!("{name}-{dtype}.safetensors")));
        let tensor = TensorView::new(stored, vec![256], &bytes).unwrap();
        safetensors::serialize_to_file([("weight", tensor)], None, &theirs).unwrap();
        let template = named(NamedArray::placeholder([("i", 256)], dtype)?);
        let loaded = checkpoint::load(&template, &theirs)?;
        let published = Published::open(&theirs)?.load(&template, &Layout::new())?;
        assert_eq!(published["weight"].to_host()?.as_bytes(), bytes);

        let there_and_back = jit(|x: &NamedArray| x.roll("i", 3)?.roll("i", -3));
        checkpoint::save(&named(there_and_back.call(&loaded["weight"])?), &ours)?;
        let file = std::fs::read(&ours).unwrap();
        let saved = SafeTensors::deserialize(&file).unwrap().tensor("weight").unwrap();
        assert_eq!((saved.dtype(), saved.data()), (stored, &bytes[..]));
    }
    Ok(())
}

#[test]
fn a_published_model_is_never_cast_to_or_from_8_bits() -> Result<()> {
    let (folder, options) = (tempfile::tempdir().unwrap(), LoadOptions::new().cast_floats());
    for (stored, wanted, why) in [(DType::F8E4M3FN, DType::F32, "is quantized"), (DType::F32, DType::F8E5M2, "is f32")]
    {
        let path = folder.path().join(format!("{stored}.safetensors"));
        checkpoint::save(&named(NamedArray::ones([("i", 2)], stored)?), &path)?;
        let template = named(NamedArray::placeholder([("i", 2)], wanted)?);
        assert_fails(
            Published::open(&path)?.load_with(&template, &Layout::new(), &options),
            ErrorKind::Checkpoint,
            &[why],
        );
    }
    Ok(())
}

#[test]
fn operations_give_the_rounded_f32_result() -> Result<()> {
    let operations = jit(|x: &NamedArray| {
        let (positions, offsets) = (array(&[1, 1, 7], [("j", 3)]), array(&[0, 2, 4], [("list", 3)]));
        Ok(vec![
            (x * x)?,
            (x - 0.5)?,
            x.erf()?,
            x.abs()?.log()?,
            x.sum(..)?,
            x.mean(..)?,
            x.minimum(-0.5)?.max(..)?,
            x.min(..)?,
            x.cumsum("i")?,
            x.softmax("i")?,
            x.sort("i")?,
            x.top_k("i", 2)?.0,
            x.argmax("i")?,
            x.dot(x, "i")?,
            x.take("i", &positions)?,
            x.take("i", &positions)?.is_finite()?,
            x.scatter_add("i", &positions, 0.25)?,
            x.pad("i", 1, 0, 2)?,
            Ragged::from_offsets(&offsets, x, "i")?.max()?.slice("list", ..2)?,
            NamedArray::arange(("i", 40), x.dtype())?,
            grad(x, |x| x.square()?.sum(..))?,
        ])
    });
    let x = array(&[1.5f32, -0.25, 3.0, -6.0], [("i", 4)]);
    let expected = operations.call(&x)?;
    for (dtype, _) in FORMATS {
        assert_close(&operations.call(&x.cast(dtype)?)?, &cast_floats(&expected, dtype)?, Tolerance::EXACT);
    }
    Ok(())
}

#[test]
fn a_cast_there_and_back_rounds_inside_one_program() -> Result<()> {
    let rounded = jit(|x: &NamedArray| x.cast(DType::F8E4M3FN)?.cast(DType::F32));
    assert_eq!(floats(&rounded.call(&array(&[1.1f32, 19.0, 1e-4], [("i", 3)]))?), [1.125, 20.0, 0.0]);
    Ok(())
}

#[test]
fn what_8_bit_floats_cannot_do_says_what_to_do_instead() -> Result<()> {
    let x = array(&[0.5f32, -448.0], [("i", 2)]).cast(DType::F8E4M3FN)?;
    assert_eq!(x.to_string(), "f8e4m3fn[i=2] [0.5, -448.0]");
    assert_fails(&x * 1000, ErrorKind::DType, &["1000 is beyond ±448", "cast the array"]);
    assert_fails(x.maximum(f64::NEG_INFINITY), ErrorKind::DType, &["beyond ±448"]);
    assert_fails(x.to_vec::<u8>(), ErrorKind::DType, &["cast it first"]);
    assert_fails(random::normal(&Key::new(0), x.axes(), x.dtype()), ErrorKind::DType, &["draw f32 values and cast"]);
    Ok(())
}
