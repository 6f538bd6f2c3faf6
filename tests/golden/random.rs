use axtree::Tolerance;
use axtree::prelude::*;

use crate::cases::*;

#[test]
fn seeds_give_jax_keys() {
    each("random", "keys", |case| {
        assert_eq!(Key::new(case["seed"].as_u64().unwrap()).seed()?.item::<u64>()?, seed(&case["result"]));
        Ok(())
    });
}

#[test]
fn split_and_fold_in_give_jax_keys() {
    each("random", "derived", |case| {
        let key = Key::new(seed(&case["key"]));
        if text(&case["op"]) == "split" {
            let expected: Vec<u64> = items(&case["result"]).iter().map(seed).collect();
            assert_eq!(key.split_along(("n", size(&case["n"])))?.seed()?.to_vec::<u64>()?, expected);
            for (key, expected) in key.split::<3>()?.iter().zip(expected) {
                assert_eq!(key.seed()?.item::<u64>()?, expected);
            }
        } else {
            assert_eq!(key.fold_in(size(&case["data"]))?.seed()?.item::<u64>()?, seed(&case["result"]));
        }
        Ok(())
    });
}

#[test]
fn samples_are_jax_numbers() {
    each("random", "samples", |case| {
        let (key, args, expected) = (Key::new(seed(&case["key"])), &case["args"], array(&case["result"]));
        let (axes, range) = (expected.axes(), || float(&args["low"])..float(&args["high"]));
        let actual = match text(&case["op"]) {
            "bits" => random::bits(&key, axes, DType::U32),
            "uniform" => random::uniform(&key, axes, DType::F32, range()),
            "normal" => random::normal(&key, axes, DType::F32),
            "truncated_normal" => random::truncated_normal(&key, axes, DType::F32, range()),
            "bernoulli" => random::bernoulli(&key, axes, float(&args["p"])),
            "randint" => random::randint(&key, axes, range().start as i32..range().end as i32),
            other => panic!("unknown op {other}"),
        };
        assert_matches(&actual?, &expected, Tolerance::default());
        Ok(())
    });
}
