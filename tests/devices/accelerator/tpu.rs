//! The forms that only a TPU is given, run by the CPU under a TPU's name.

use std::process::Command;

use axtree::prelude::*;

use super::{is_on_standin, on_standin};

/// Whether the test has just passed in another process, whose plugin calls itself a TPU.
fn ran_as_on_a_tpu() -> bool {
    !is_on_standin() && {
        on_standin(&[("STANDIN_PLATFORM", "tpu")]);
        true
    }
}

#[test]
fn a_product_of_64_bit_integers_is_exact() -> Result<()> {
    if ran_as_on_a_tpu() {
        return Ok(());
    }
    let big = (1i64 << 53) + 1;
    let x = NamedArray::from_slice(&[big, 2, 3, 4], [("batch", 2), ("k", 2)])?;
    let y = NamedArray::from_slice(&[1i64, -1, 10, 20, 5, 6, 7, 8], [("k", 2), ("batch", 2), ("out", 2)])?;
    let product = x.dot(&y, "k")?.rearrange(["batch", "out"])?;
    assert_eq!(product.to_vec::<i64>()?, [big + 10, 12 - big, 58, 92]);
    Ok(())
}

#[test]
#[ignore = "slow"]
fn arguments_that_go_as_a_tuple_keep_their_places() -> Result<()> {
    if ran_as_on_a_tpu() {
        return Ok(());
    }
    let leaves = (0..2001).map(|value| NamedArray::from_slice(&[value], [("i", 1)])).collect::<Result<Vec<_>>>()?;
    let joined = jit(|leaves: &Vec<NamedArray>| NamedArray::concatenate("i", leaves)).call(&leaves)?;
    assert_eq!(joined.to_vec::<i32>()?, Vec::from_iter(0..2001));
    Ok(())
}

#[test]
fn only_the_first_upload_of_f64_warns_that_it_is_rounded() -> Result<()> {
    if ran_as_on_a_tpu() {
        return Ok(());
    }
    if let Some(dtype) = std::env::var_os("UPLOAD") {
        NamedArray::from_slice(&[0.1f32], [("i", 1)])?;
        return (0..if dtype == "f64" { 2 } else { 0 })
            .try_for_each(|_| NamedArray::from_slice(&[0.1f64], [("i", 1)]).map(drop));
    }
    for (dtype, warnings) in [("f32", 0), ("f64", 1)] {
        let mut uploading = Command::new(std::env::current_exe().unwrap());
        let run = uploading.args(std::env::args().skip(1)).env("UPLOAD", dtype).output().unwrap();
        assert!(run.status.success(), "{run:?}");
        assert_eq!(String::from_utf8_lossy(&run.stderr).matches("f64 as two f32").count(), warnings);
    }
    Ok(())
}
