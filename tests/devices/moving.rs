//! Whole arrays on one device or another.

use axtree::devices::{Config, Mesh, Sharding, bytes_per_device, shard, to_device};
use axtree::prelude::*;
use axtree::{ErrorKind, assert_close};

use crate::{CLOSE, assert_fails, by, counting, devices};

#[test]
fn a_tree_moves_with_its_values_and_computes_there() -> Result<()> {
    let devices = devices();
    let large = counting([("i", 1 << 20)]);
    let tree = (counting([("i", 3)]), vec![NamedArray::scalar(7), counting([("i", 0)]), large], Key::new(5));
    assert_eq!(tree.0.devices(), [devices[0]]);
    let mut moved = tree.clone();
    for device in [devices[3], devices[5], devices[0]] {
        moved = to_device(&moved, device)?;
        for (new, old) in tree_leaves(&moved)?.into_iter().zip(tree_leaves(&tree)?) {
            assert_eq!(new.devices(), [device]);
            assert_eq!(new.to_host()?.as_bytes(), old.to_host()?.as_bytes());
        }
        let doubled = (&moved.0 * 2.0)?;
        assert_eq!((doubled.devices(), doubled.to_vec::<f32>()?), (vec![device], vec![0.0, 2.0, 4.0]));
        assert_eq!(Vec::from_iter(bytes_per_device(&(doubled.clone(), doubled))?), [(device, 12)]);
        assert!(to_device(&moved.0, device)?.shares_memory(&moved.0));
    }
    Ok(())
}

#[test]
fn one_jitted_function_serves_every_device_with_one_trace() -> Result<()> {
    let halve = jit(|x: &mut NamedArray| (&*x * 0.5).map(|half| *x = half));
    for device in devices().into_iter().take(3) {
        let mut x = to_device(&counting([("i", 2)]), device)?;
        halve.call(&mut x)?;
        assert_eq!((x.devices(), x.to_vec::<f32>()?), (vec![device], vec![0.0, 0.5]));
    }
    assert_eq!(halve.traces(), 1);
    Ok(())
}

#[test]
fn mixing_devices_is_an_error_that_names_them() -> Result<()> {
    let (devices, x) = (devices(), counting([("i", 4)]));
    let (on_1, on_2, spread) = (to_device(&x, devices[1])?, to_device(&x, devices[2])?, shard(&x, &by(&[]))?);
    assert_fails(&on_1 + &on_2, ErrorKind::Device, &["cpu:1", "cpu:2", "to_device"]);
    assert_fails(&x + &on_1, ErrorKind::Device, &["cpu:0", "cpu:1"]);
    assert_fails(&x + &spread, ErrorKind::Device, &["is on cpu:0", "[data=4, model=2]"]);
    let other = shard(&x, &Sharding::new(&Mesh::new([("all", 8)])?, [])?)?;
    assert_fails(&other + &spread, ErrorKind::Device, &["[all=8]", "[data=4, model=2]"]);

    let mut updated = on_1.clone();
    let add = jit(|a: &mut NamedArray, b: &NamedArray| (&*a + b).map(|sum| *a = sum));
    assert_fails(add.call(&mut updated, &x), ErrorKind::Device, &["cpu:0", "cpu:1"]);
    assert!(updated.shares_memory(&on_1));
    assert_fails(jit(|x: &NamedArray| to_device(x, devices[1])).call(&x), ErrorKind::Device, &["traced"]);
    Ok(())
}

#[test]
fn arrays_made_from_no_data_follow_the_others() -> Result<()> {
    let x = counting([("i", 4)]);
    let [key, _] = Key::new(1).split()?;
    let noise = (random::normal(&key, x.axes(), DType::F32)? + NamedArray::arange(("i", 4), DType::F32))?;
    let with_table = jit(|x: &NamedArray| x * NamedArray::from_slice(&[1.0f32, 0.0, 0.0, 2.0], [("i", 4)]));
    for placed in [to_device(&x, devices()[4])?, shard(&x, &by(&[("i", "data")]))?] {
        let sum = (&placed + &noise)?;
        assert_eq!(sum.devices(), placed.devices());
        assert_close(&sum, &(&x + &noise)?, CLOSE);
        assert_eq!(with_table.call(&placed)?.to_vec::<f32>()?, [0.0, 0.0, 0.0, 6.0]);
        assert_fails(&placed + to_device(&noise, devices()[0]), ErrorKind::Device, &["is on cpu:0"]);
    }
    Ok(())
}

#[test]
fn configuration_is_checked_and_refused_after_first_use() {
    devices();
    assert_fails(Config::new().apply(), ErrorKind::InvalidArgument, &["already started"]);
    assert_fails(Config::new().cpu_devices(0).apply(), ErrorKind::InvalidArgument, &["from 1"]);
    assert_fails(Config::new().gpu_memory_fraction(f32::NAN).apply(), ErrorKind::InvalidArgument, &["NaN"]);
}

#[test]
fn a_mesh_must_fit_the_devices() {
    let devices = devices();
    assert_fails(
        Mesh::new([("a", 3), ("b", 3)]),
        ErrorKind::Device,
        &["9 devices, but can use only 8", "AXTREE_CPU_DEVICES"],
    );
    assert_fails(Mesh::new([("a", 0)]), ErrorKind::Axis, &["no devices"]);
    assert_fails(Mesh::new([("a", 2), ("a", 2)]), ErrorKind::Axis, &["twice"]);
    assert_fails(Mesh::with_devices([("a", 2)], &devices[..3]), ErrorKind::Device, &["2 devices, but was given 3"]);
    assert_fails(Mesh::with_devices([("a", 2)], &[devices[1]; 2]), ErrorKind::Device, &["cpu:1", "twice"]);
    assert_fails(Sharding::new(&by(&[]).mesh(), [("batch", "dta")]), ErrorKind::Axis, &["`dta`", "data=4"]);
}

#[test]
fn an_arena_keeps_its_parameters_when_it_moves_and_is_resized_there() -> Result<()> {
    use axtree::arena::{Arena, Kind, Layout};

    let (device, bias) = (devices()[2], counting([("i", 3)]));
    let mut arena =
        Arena::new(&Layout::new().add("bias", Kind::fixed(), &bias)?.add("x", Kind::time(1), &bias)?, 2, 2)?;
    arena.write("bias", &bias)?;
    arena = to_device(&arena, device)?;
    let add_bias = jit(|arena: &mut Arena| arena.write("x", &(arena.read("x")? + arena.read("bias"))?));
    for time in [1, 5] {
        arena.resize(time, 1)?;
        add_bias.call(&mut arena)?;
        let x = arena.read("x")?;
        assert_eq!((x.devices(), x.to_vec::<f32>()?), (vec![device], [0.0, 1.0, 2.0].repeat(time)));
    }
    Ok(())
}

#[test]
fn ragged_lists_are_computed_on_where_they_lie() -> Result<()> {
    let device = devices()[1];
    let lists =
        to_device(&axtree::Ragged::from_vecs(&[vec![1, -2], vec![3], vec![4]])?, device)?.with_capacity(40, 40)?;
    let mask = to_device(&NamedArray::from_slice(&[true, false, true], [("list", 3)])?, device)?;
    let kept = lists.filter(|x| x.gt(0))?.select(&mask)?;
    assert_eq!((kept.sum()?.devices(), kept.to_vecs::<i32>()?), (vec![device], vec![vec![1], vec![4]]));
    Ok(())
}
