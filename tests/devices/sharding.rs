//! Arrays spread over a mesh. The same work on one device gives the expected values.

use axtree::checkpoint::{self, LoadOptions};
use axtree::devices::{Mesh, Sharding, bytes_per_device, shard, to_device};
use axtree::prelude::*;
use axtree::{ErrorKind, assert_close, cast_floats};

use crate::{CLOSE, assert_fails, assert_share, by, counting, devices};

#[test]
fn any_mapping_gives_back_the_values_and_agrees_with_xla_about_the_blocks() -> Result<()> {
    let x = counting([("a", 8), ("b", 4), ("c", 8)]);
    let mappings: [(&[_], _); 6] = [
        (&[], [8, 4, 8]),
        (&[("a", "data")], [2, 4, 8]),
        (&[("b", "model")], [8, 2, 8]),
        (&[("c", "data"), ("a", "model")], [4, 4, 2]),
        (&[("c", "model"), ("c", "data")], [8, 4, 1]),
        (&[("b", "data"), ("a", "data")], [8, 1, 8]),
    ];
    let mut previous = shard(&x, &by(&[("c", "model")]))?;
    for (mapping, [a, b, c]) in mappings {
        let uploaded = shard(&x, &by(mapping))?;
        // This one is laid out by XLA, so a mistake made alike in our writing and reading would show.
        previous = shard(&previous, &by(mapping))?;
        for sharded in [&uploaded, &previous] {
            assert_share(sharded, [("a", a), ("b", b), ("c", c)]);
            assert_eq!(sharded.to_host()?, x.to_host()?);
            assert_eq!(Vec::from_iter(bytes_per_device(sharded)?.into_values()), [4 * a * b * c; 8]);
        }
        assert_eq!(to_device(&uploaded, devices()[2])?.to_host()?, x.to_host()?);
    }
    Ok(())
}

#[test]
fn a_mesh_can_take_any_devices_in_any_order() -> Result<()> {
    let chosen = [6, 1, 4, 3].map(|index| devices()[index]);
    let sharding = Sharding::new(&Mesh::with_devices([("data", 4)], &chosen)?, [("i", "data")])?;
    let sums = shard(&counting([("i", 4)]), &sharding)?.cumsum("i")?;
    assert_eq!((sums.devices(), sums.to_vec::<f32>()?), (chosen.to_vec(), vec![0.0, 1.0, 3.0, 6.0]));
    Ok(())
}

#[test]
fn a_size_that_does_not_divide_suggests_the_padded_size() -> Result<()> {
    let sharding = by(&[("vocab", "data")]);
    let odd = vec![counting([("vocab", 10)])];
    assert_fails(shard(&odd, &sharding), ErrorKind::Axis, &["at `0`", "vocab=10", "4 devices", "pad it to 12"]);
    assert_fails(jit(|x: &Vec<NamedArray>| shard(x, &sharding)).call(&odd), ErrorKind::Axis, &["pad it to 12"]);
    let even = shard(&counting([("vocab", 8)]), &sharding)?;
    assert_fails(resize_axis(&even, "vocab", 13, Fill::mean()), ErrorKind::Axis, &["pad it to 16"]);
    // A result that is only passing through is made whole instead.
    let part = even.slice("vocab", 1..4)?;
    assert_share(&part, [("vocab", 3)]);
    assert_eq!(part.to_vec::<f32>()?, [1.0, 2.0, 3.0]);
    Ok(())
}

type Model = (NamedArray, Stacked<NamedArray>);

fn model() -> Result<Model> {
    let layers = Stacked::new(("layer", 3), counting([("layer", 3), ("embed", 4), ("mlp", 6)]).sin()?)?;
    Ok((counting([("vocab", 8), ("embed", 4)]).cos()?, layers))
}

#[test]
fn maps_resizing_and_gradients_keep_the_values_and_the_sharding() -> Result<()> {
    let (model, sharding) = (model()?, by(&[("vocab", "data"), ("embed", "data"), ("mlp", "model")]));
    let sharded = shard(&model, &sharding)?;
    let works: [fn(&Model) -> Result<Model>; 8] = [
        |model| tree_map(model, |x| x * 2.0),
        |model| tree_map(model, NamedArray::zeros_like),
        |model| tree_zip_map([model, model], |[x, y]| x * y),
        |model| stacked_map(model, |x| x / x.norm()?),
        |model| resize_axis(model, "vocab", 12, Fill::truncated_normal(&Key::new(1))),
        |model| resize_axis(model, "mlp", 2, Fill::mean()),
        |model| resize_axis(model, "layer", 5, Fill::mean()),
        |model| grad(model, |model| model.0.dot(model.1.stacked(), "embed")?.tanh()?.sum(..)),
    ];
    for work in works {
        let expected = work(&model)?;
        let placed = shard(&expected, &sharding)?;
        for found in [work(&sharded)?, jit(work).call(&sharded)?] {
            assert_close(&found, &expected, CLOSE);
            for (found, placed) in tree_leaves(&found)?.into_iter().zip(tree_leaves(&placed)?) {
                assert_eq!((found.shard_axes()?, found.devices()), (placed.shard_axes()?, placed.devices()));
            }
        }
    }
    Ok(())
}

#[test]
fn results_are_split_as_axes_of_their_names_are() -> Result<()> {
    let sharding = by(&[("batch", "data"), ("embed", "data"), ("mlp", "model")]);
    let (x, w) = shard(&(counting([("batch", 8), ("embed", 4)]), counting([("embed", 4), ("mlp", 6)])), &sharding)?;
    assert_share(&x.dot(&w, "embed")?, [("batch", 2), ("mlp", 3)]);
    assert_share(&x.rename("batch", "row")?, [("row", 2), ("embed", 4)]);
    assert_share(&jit(|x: &NamedArray| x.rename("batch", "row")?.sum("embed")).call(&x)?, [("row", 2)]);
    assert_eq!(x.sum(..)?.devices().len(), 8);
    assert!(shard(&counting([("batch", 0), ("mlp", 2)]), &sharding)?.sin()?.to_vec::<f32>()?.is_empty());
    Ok(())
}

#[test]
fn constraints_hold_inside_jit_vmap_scan_and_grad() -> Result<()> {
    let (rows, columns) = (by(&[("a", "data")]), by(&[("b", "model")]));
    let x = (counting([("a", 4), ("b", 6)]) * 0.1)?;
    let relay = jit(|x: &NamedArray| shard(&shard(x, &rows)?.sin()?, &columns));
    assert!(relay.lower(&x)?.stablehlo()?.contains("sdy.sharding_constraint"));
    for input in [x.clone(), shard(&x, &rows)?] {
        assert_share(&relay.call(&input)?, [("a", 4), ("b", 3)]);
        assert_close(&relay.call(&input)?, &x.sin()?, CLOSE);
    }

    let sharded = shard(&x, &rows)?;
    let mapped = vmap("a", &sharded, |row| shard(&row.sin()?, &columns))?;
    assert_share(&mapped, [("a", 1), ("b", 3)]);
    assert_close(&mapped, &x.sin()?, CLOSE);
    let slope = grad(&sharded, |x| {
        let total = NamedArray::zeros([("b", 6)], DType::F32)?;
        fold("a", &total, x, |total, row| shard(&(total + row.sin())?, &columns))?.sum(..)
    })?;
    assert_close(&slope, &x.cos()?, CLOSE);
    Ok(())
}

#[test]
fn an_update_in_place_leaves_other_holders_their_values() -> Result<()> {
    let mut x = shard(&counting([("i", 4)]), &by(&[("i", "data")]))?;
    let (old, step) = (x.clone(), jit(|x: &mut NamedArray| (&*x + x.sum(..)).map(|new| *x = new)));
    step.call(&mut x)?;
    step.call(&mut x)?;
    assert_eq!((old.to_vec::<f32>()?, x.to_vec::<f32>()?), (vec![0.0, 1.0, 2.0, 3.0], vec![36.0, 37.0, 38.0, 39.0]));
    Ok(())
}

#[test]
fn a_sharded_tree_is_saved_whole_and_loads_onto_any_mesh() -> Result<()> {
    let (model, folder) = (model()?, tempfile::tempdir().unwrap());
    let [plain, spread] = ["plain", "spread"].map(|name| folder.path().join(name));
    checkpoint::save(&model, &plain)?;
    checkpoint::save(&shard(&model, &by(&[("embed", "data"), ("mlp", "model")]))?, &spread)?;
    assert_eq!(std::fs::read(&plain).unwrap(), std::fs::read(&spread).unwrap());

    let shapes = eval_shape(|| Ok(model.clone()))?;
    let template = shard(&shapes, &by(&[("vocab", "data"), ("mlp", "model")]))?;
    let loaded = checkpoint::load(&template, &spread)?;
    assert_close(&loaded, &model, axtree::Tolerance::new(0.0, 0.0));
    assert_share(&loaded.0, [("vocab", 2), ("embed", 4)]);
    assert_share(loaded.1.stacked(), [("layer", 3), ("embed", 4), ("mlp", 3)]);
    assert_eq!(checkpoint::load(&to_device(&shapes, devices()[6])?, &plain)?.0.devices(), [devices()[6]]);

    let mut other = cast_floats(&template, DType::F64)?;
    other.0 = other.0.rearrange(["embed", "vocab"])?;
    let converted = checkpoint::load_with(&other, &plain, &LoadOptions::new().cast_floats())?;
    assert_share(&converted.0, [("embed", 4), ("vocab", 2)]);
    assert_close(&cast_floats(&converted, DType::F32)?, &model, CLOSE);

    checkpoint::save(&resize_axis(&model, "vocab", 9, Fill::mean())?, &plain)?;
    assert_fails(checkpoint::load(&template, &plain), ErrorKind::Axis, &["at `0`", "pad it to 12"]);
    Ok(())
}

#[test]
fn large_shards_load_whichever_axis_is_split() -> Result<()> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let stack = Stacked::new(("layer", 4), counting([("layer", 4), ("row", 1000), ("column", 300)]))?;
    checkpoint::save(&stack, &file)?;
    for axis in ["layer", "row", "column"] {
        let loaded = checkpoint::load(&shard(&eval_shape(|| Ok(stack.clone()))?, &by(&[(axis, "model")]))?, &file)?;
        assert!(loaded.stacked().to_host()?.as_bytes() == stack.stacked().to_host()?.as_bytes(), "{axis}");
    }
    Ok(())
}

#[test]
fn windows_across_shards_are_right_from_every_start() -> Result<()> {
    let x = counting([("a", 8), ("b", 4)]);
    let sharded = shard(&x, &by(&[("a", "data"), ("b", "model")]))?;
    let windows = jit(|x: &NamedArray, start: &NamedArray| {
        let mut results = Vec::new();
        for size in [1, 2, 4] {
            let window = x.dynamic_slice([(("a", size), start)])?;
            results.extend([x.update_slice([("a", start)], &(-&window)?)?, window]);
            results.push(x.dynamic_slice([(("a", size), start), (("b", 2), start)])?);
        }
        Ok(results)
    });
    for start in (-1..10).map(NamedArray::scalar) {
        assert_close(&windows.call(&sharded, &start)?, &windows.call(&x, &start)?, CLOSE);
    }
    Ok(())
}

#[test]
fn published_weights_are_transposed_into_a_sharded_template_and_saved_from_it() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let (source, output) = (folder.path().join("in.safetensors"), folder.path().join("out.safetensors"));
    let x = counting([("a", 8), ("b", 4)]);
    checkpoint::save(&vec![x.clone()], &source)?;
    let (published, layout) = (checkpoint::Published::open(&source)?, checkpoint::Layout::new());
    let template = vec![NamedArray::placeholder([("b", 4), ("a", 8)], DType::F32)?];
    let loaded = published.load(&shard(&template, &by(&[("a", "data"), ("b", "model")]))?, &layout)?;
    assert_share(&loaded[0], [("b", 2), ("a", 2)]);
    assert_eq!(loaded[0].to_vec::<f32>()?, x.rearrange(["b", "a"])?.to_vec::<f32>()?);
    published.save(&loaded, &layout, &output)?;
    assert_eq!(std::fs::read(output).unwrap(), std::fs::read(source).unwrap());
    Ok(())
}

#[test]
fn a_nan_on_any_device_reaches_the_extremes() -> Result<()> {
    let sharding = by(&[("i", "data")]);
    let extremes = jit(|x: &NamedArray| {
        let spoiled = [x.max("i")?, x.min("i")?, x.logsumexp("i")?, x.softmax("i")?.take("i", 0)?];
        Ok((NamedArray::stack("which", &spoiled)?.is_nan()?, x.argmax("i")?, x.argmin("i")?))
    });
    for dtype in [DType::F32, DType::BF16] {
        for position in 0..8 {
            let mut values = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0];
            values[position] = f32::NAN;
            let x = shard(&NamedArray::from_slice(&values, [("i", 8)])?.cast(dtype)?, &sharding)?;
            let (is_nan, greatest, least) = extremes.call(&x)?;
            assert_eq!(is_nan.to_vec::<bool>()?, [true; 4]);
            assert_eq!([greatest.item::<i32>()?, least.item()?], [position as i32; 2]);
        }
    }
    Ok(())
}
