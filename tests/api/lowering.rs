//! The forms that are chosen for speed give the same values as the plain ones.

use axtree::prelude::*;
use axtree::{Tolerance, assert_close};

/// Small whole numbers, whose sums are exact in any order.
fn numbers(axes: &[(&str, usize)]) -> NamedArray {
    let count: usize = axes.iter().map(|axis| axis.1).product();
    let values: Vec<f32> = (0..count).map(|index| (index * 31 % 101 % 7) as f32 - 3.0).collect();
    NamedArray::from_slice(&values, axes).unwrap()
}

#[test]
fn large_products_are_the_same_in_every_layout() -> Result<()> {
    let (m, n, k, j) = (("m", 24), ("n", 300), ("k", 40), ("j", 6));
    let cases: [(&[_], &[_]); 8] = [
        (&[m, k, j], &[k, j, n]),
        (&[m, k, j], &[n, j, k]),
        (&[j, m, k], &[k, ("o", 2), n, j]),
        (&[n, k, j], &[k, j, m]),
        // Vectors, and a right side that is taken in blocks with a short last one.
        (&[j, ("one", 1), k], &[k, j, ("o", 2), n]),
        (&[k, j, n], &[k, j]),
        (&[("k", 211), ("j", 1)], &[("k", 211), ("j", 1), ("n", 400)]),
        (&[("m", 2), ("k", 4300), ("j", 1)], &[("k", 4300), ("j", 1), ("n", 1000)]),
    ];
    for (a, b) in cases {
        let (a, b) = (numbers(a), numbers(b));
        // No product of f64 is rearranged.
        let plain = jit(|a: &NamedArray, b: &NamedArray| {
            a.cast(DType::F64)?.dot(&b.cast(DType::F64)?, ["k", "j"])?.cast(DType::F32)
        });
        let (got, expected) = (a.dot(&b, ["k", "j"])?, plain.call(&a, &b)?);
        assert_eq!(got.axes(), expected.axes());
        assert_close(&got, &expected, Tolerance::new(0.0, 0.0));
    }
    Ok(())
}

/// Writes the carry into each layer's row at `at`, and adds what the step then reads to the carry.
fn write_rows(cache: &NamedArray, at: &NamedArray, reads_old: bool) -> Result<(NamedArray, NamedArray)> {
    scan("layer", &NamedArray::scalar(1.0f32), cache, |carry, row| {
        let new = row.update_slice([("key", at)], carry)?;
        Ok((if reads_old { row } else { &new }.sum(..)?, new))
    })
}

#[test]
fn a_scan_writes_a_window_of_each_layer_without_touching_its_input() -> Result<()> {
    let values = [1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0];
    let cache = NamedArray::from_slice(&values, [("layer", 3), ("key", 2)])?;
    // The start is past the end, and so is clamped.
    let at = NamedArray::scalar(9);
    for cache in [cache.clone(), cache.rearrange(["key", "layer"])?] {
        let (last, written) = write_rows(&cache, &at, false)?;
        assert_eq!((last.item::<f32>()?, written.to_vec::<f32>()?), (10.0, vec![1.0, 1.0, 3.0, 2.0, 5.0, 5.0]));
    }
    let (last, written) = write_rows(&cache, &at, true)?;
    assert_eq!((last.item::<f32>()?, written.to_vec::<f32>()?), (11.0, vec![1.0, 1.0, 3.0, 3.0, 5.0, 7.0]));
    assert_eq!(cache.to_vec::<f32>()?, values);

    let slopes = grad(&cache, |cache| write_rows(cache, &at, false)?.1.sum(..))?;
    assert_eq!(slopes.to_vec::<f32>()?, [3.0, 0.0, 2.0, 0.0, 1.0, 0.0]);
    Ok(())
}

#[test]
fn a_cache_that_a_scan_updates_is_written_once_a_step() -> Result<()> {
    let step = jit(|cache: &mut NamedArray, at: &NamedArray| write_rows(cache, at, false).map(|new| *cache = new.1));
    let cache = NamedArray::placeholder([("layer", 3), ("key", 64)], DType::F32)?;
    let text = step.lower(&cache, &NamedArray::scalar(0))?.stablehlo()?;
    let writes: Vec<&str> = text.lines().filter(|line| line.contains("dynamic_update_slice")).collect();
    assert!(matches!(writes[..], [write] if write.contains("(tensor<3x64xf32>, tensor<1x1xf32>")), "{text}");
    Ok(())
}

#[test]
fn shared_leaves_before_a_large_one_are_updated_and_their_other_holders_keep_them() -> Result<()> {
    let held = numbers(&[("i", 2)]);
    let mut tree = [NamedArray::scalar(1.0f32), held.clone(), held.clone(), numbers(&[("i", 1 << 20)])];
    jit(|tree: &mut [NamedArray; 4]| tree_map(&*tree, |x| x + 1.0).map(|new| *tree = new)).call(&mut tree)?;
    let first = |x: &NamedArray| x.to_vec::<f32>().unwrap()[0];
    assert_eq!((tree.each_ref().map(first), first(&held)), ([2.0, -2.0, -2.0, -2.0], -3.0));
    Ok(())
}

#[test]
fn top_k_is_no_full_sort() -> Result<()> {
    let logits = NamedArray::placeholder([("batch", 8), ("vocab", 50257)], DType::F32)?;
    let lowered = jit(|logits: &NamedArray| logits.top_k("vocab", 40)).lower(&logits)?;
    for platform in ["cpu", "cuda", "tpu"] {
        let text = axtree::__private::fused_stablehlo(&lowered, platform)?;
        assert!(text.contains("chlo.top_k") && !text.contains("stablehlo.sort"), "{text}");
    }
    Ok(())
}

#[test]
fn only_the_cpu_gets_the_scatter_that_keeps_a_value_in_memory() -> Result<()> {
    use axtree::arena::{Arena, Kind, Layout};
    let layout = Layout::new().add("x", Kind::fixed(), &numbers(&[("i", 4)]))?;
    let idle = NamedArray::placeholder([("idle", 1 << 15)], DType::F32)?;
    let arena = eval_shape(|| Arena::new(&layout.add("idle", Kind::fixed(), &idle)?, 0, 0))?;
    let lowered = jit(|arena: &Arena| arena.read("x")).lower(&arena)?;
    for platform in ["cpu", "cuda", "tpu"] {
        assert_eq!(axtree::__private::fused_stablehlo(&lowered, platform)?.contains("scatter"), platform == "cpu");
    }
    Ok(())
}
